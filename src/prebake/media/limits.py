"""Bounds on what one input may cost, set well above real use."""

PICTURE_PIXELS = 250_000_000
PICTURE_BYTES = 1 << 30
MEMBER_BYTES = 1 << 30  # of a file in an archive
CAPTION_BYTES = 1 << 20


class Unusable(Exception):
    """An input is rejected for what it holds. The text is the reason, without the input's name."""
