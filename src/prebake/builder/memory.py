"""What to tell a user whose encoder has run out of memory."""

from collections.abc import Sequence

from prebake.encoders.base import PreparedEncoder

_MORE_MEMORY = "a device with more memory"


def advice_for_opening(encoder: PreparedEncoder) -> str:
    return f"Try {_either([*_smaller_weights(encoder), _MORE_MEMORY])}."


def advice_for_encoding(encoder: PreparedEncoder) -> str:
    """For a batch that cannot be halved."""
    return f"Try {_either([*_smaller_inputs(encoder), *_smaller_weights(encoder), _MORE_MEMORY])}."


def advice_for_workers(encoders: Sequence[PreparedEncoder]) -> str:
    """For a worker that was ended while it ran these, with no chance to halve its batch or to offload."""
    options = [option for encoder in encoders for option in (*_smaller_inputs(encoder), *_smaller_weights(encoder))]
    return f"If memory ran out, try {_either(['fewer --workers', 'a smaller --batch-size', *dict.fromkeys(options)])}."


def _smaller_inputs(encoder: PreparedEncoder) -> list[str]:
    options = []
    if "tiling" in encoder.settings and not encoder.settings["tiling"]["tiled"]:
        options.append("--tiling")
    if encoder.framed:
        options.append("a smaller size (--size)")
    if encoder.frames:
        options.append("fewer frames (--frames)")
    return options


def _smaller_weights(encoder: PreparedEncoder) -> list[str]:
    if encoder.fitted:
        return encoder.fitted.remedies()
    return ["--precision bf16"] if encoder.settings.get("precision") == "fp32" else []


def _either(options: Sequence[str]) -> str:
    *others, last = options
    return f"{', '.join(others)} or {last}" if others else last
