"""Bounds on what one input may cost, set well above real use. docs/sources.md lists them."""

PICTURE_PIXELS = 250_000_000
PICTURE_BYTES = 1 << 30
MEMBER_BYTES = 1 << 30  # of a file in an archive
CAPTION_BYTES = 1 << 20
CAPTION_VARIANTS = 1_000  # of one row
REFERENCES = 100  # of one row
JSON_DEPTH = 100
RARE_NAME = 32  # a name of the metadata is rare if fewer than one row in so many has it
RARE_COLUMNS = 256  # rare names that get a column each
OUTLINE_PIXELS = 1_000_000  # the length of one polygon's outline


class Unusable(Exception):
    """An input is rejected for what it holds. The text is the reason, without the input's name."""


class Unavailable(Unusable):
    """The fault is this machine's, so the next build tries again."""
