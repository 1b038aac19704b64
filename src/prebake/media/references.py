"""The size at which a model is given a reference picture: pure functions of its own size and its target's place."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from prebake.errors import InputError
from prebake.media.limits import Unusable
from prebake.media.sizing import Buckets, Placement, Size, check_scaling, choose_bucket, cover, default_step, side_of

Rule: TypeAlias = Callable[[Size, int], Placement]  # is given the multiple that the model needs of each side
ReferenceSize: TypeAlias = Literal["auto", "target", "own"] | int

_AREA = 1024 * 1024
_KONTEXT_TALL = ((672, 1568), (688, 1504), (720, 1456), (752, 1392), (800, 1328), (832, 1248), (880, 1184), (944, 1104))
_KONTEXT_SIZES = (*_KONTEXT_TALL, (1024, 1024), *((height, width) for width, height in _KONTEXT_TALL))


class Sizing(NamedTuple):
    """How one encoder takes references."""

    rule: Rule | None = None  # its family's
    multiple: int = 1
    area: int | None = None  # if it sees a smaller copy of what the VAE is given
    optional: bool = True  # whether it can do with a picture of no pixels, where a row has fewer


def parse_reference_size(size: Any) -> ReferenceSize:
    if isinstance(size, str) and size in ("auto", "target", "own"):
        return size  # type: ignore[return-value]
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise InputError(f"reference_size must be 'auto', 'target', 'own' or a side such as 512, not {size!r}.")
    Buckets(size)
    return int(size)


def kontext(size: Size, multiple: int) -> Placement:
    """Stretched to the nearest of its sizes. The pipeline takes the ratio after rounding the sides down."""
    width, height = (side // multiple * multiple or side for side in size)
    _, across, down = min((abs(width / height - across / down), across, down) for across, down in _KONTEXT_SIZES)
    return _stretched((across // multiple * multiple, down // multiple * multiple))


def flux2(size: Size, multiple: int) -> Placement:
    """Never enlarged, and cropped at the centre."""
    width, height = size
    if min(size) < 64 or max(size) > 8 * min(size):
        raise Unusable(f"at {width}x{height} it is under 64 pixels or beyond 8:1, which FLUX.2 refuses")
    scale = min(1.0, math.sqrt(_AREA / (width * height)))
    return _trimmed((int(width * scale), int(height * scale)), multiple)


def qwen_edit(size: Size, multiple: int) -> Placement:
    return _stretched(_at_area(size, _AREA))


RULES: dict[str, Rule] = {rule.__name__: rule for rule in (kontext, flux2, qwen_edit)}


def _at_area(size: Size, area: int) -> Size:
    ratio = size[0] / size[1]
    width = math.sqrt(area * ratio)
    sides = round(width / 32) * 32, round(width / ratio / 32) * 32
    if not min(sides) or max(ratio, 1 / ratio) > 100:  # Qwen's image processor refuses 200:1
        raise Unusable(f"at {size[0]}x{size[1]} it is too long and thin. Crop it")
    return sides


def _stretched(size: Size) -> Placement:
    return Placement(size, size, 0, 0, False)


def _centred(resized: Size, target: Size) -> Placement:
    return Placement(resized, target, (resized[0] - target[0]) // 2, (resized[1] - target[1]) // 2, False)


def _trimmed(size: Size, multiple: int) -> Placement:
    if min(size) < multiple:
        raise Unusable(f"at {size[0]}x{size[1]} it is smaller than the {multiple} pixels that the encoders need")
    return _centred(size, (size[0] // multiple * multiple, size[1] // multiple * multiple))


def place_reference(
    size: Size, sizing: Sizing, asked: ReferenceSize, target: Placement, of_rows: Size | Buckets | None, multiple: int
) -> Placement:
    """It is mirrored with `target`. `of_rows` is the size that the row was given, and `multiple` is the build's."""
    if asked == "auto" and sizing.rule:
        placement = _stretched(_at_area(size, sizing.area)) if sizing.area else sizing.rule(size, sizing.multiple)
        return placement._replace(flip=target.flip)
    if asked == "target":
        placement = _like_target(size, target)
    elif asked == "own" or (asked == "auto" and of_rows is None):
        placement = _trimmed(size, multiple)
    else:
        placement = _in_own_bucket(size, of_rows if asked == "auto" else Buckets(int(asked)), multiple)
    check_scaling(size, placement.resized)
    if sizing.area:
        placement = _scaled(placement, _at_area(placement.target, sizing.area))
    return placement._replace(flip=target.flip)


def _like_target(size: Size, target: Placement) -> Placement:
    """Its crop lies as far along as the target's, so that a pair of one shape stays aligned."""
    resized = target.resized if _is_scaling_of(size, target.resized) else cover(size, target.target)
    corner = []
    for side, start, whole, kept in zip(resized, (target.left, target.top), target.resized, target.target, strict=True):
        is_centred = start == (whole - kept) // 2
        corner.append((side - kept) // 2 if is_centred else round(start * (side - kept) / (whole - kept)))
    return Placement(resized, target.target, corner[0], corner[1], False)


def _is_scaling_of(size: Size, other: Size) -> bool:
    """To within the rounding of a side."""
    return abs(size[0] * other[1] - size[1] * other[0]) <= max(size) / 2


def _in_own_bucket(size: Size, of_rows: Size | Buckets | None, multiple: int) -> Placement:
    assert of_rows is not None
    buckets = of_rows if isinstance(of_rows, Buckets) else Buckets(side_of(of_rows))
    assert isinstance(buckets.side, int)
    step = buckets.step or default_step(buckets.side, multiple)
    bucket = choose_bucket(size, max(buckets.side, step), step, buckets.upscale)
    return _centred(cover(size, bucket), bucket)


def _scaled(placement: Placement, target: Size) -> Placement:
    """The same part of the picture, at another size."""
    across, down = target[0] / placement.target[0], target[1] / placement.target[1]
    width, height = round(placement.resized[0] * across), round(placement.resized[1] * down)
    left = min(round(placement.left * across), width - target[0])
    top = min(round(placement.top * down), height - target[1])
    return Placement((width, height), target, left, top, False)
