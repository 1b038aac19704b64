"""Sizes, buckets and crops: pure functions of a picture's size and digest. Sizes are (width, height)."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import xxhash

from prebake.errors import InputError, whole_number
from prebake.media import limits
from prebake.media.clips import Clip, Clips
from prebake.media.colour import WHITE, Colour
from prebake.media.limits import Unusable
from prebake.store.tensor import Array

Size: TypeAlias = tuple[int, int]


@dataclass(frozen=True)
class Buckets:
    """Aspect buckets from 1:4 to 4:1, each with an area near `side` squared.

    `side="auto"` is the model's own size. Sides are multiples of `step`: by default the largest of 64,
    32, 16 and 8 that divides `side` at least eight times, raised to what the encoders need.
    With `upscale=False`, a small picture keeps its own size, cropped to the step.

    A list of sides gives each picture a row at each, with ids such as `a.jpg@512`. With `upscale=False`, it has the
    smallest, and those others that it can fill.
    """

    side: int | Sequence[int] | Literal["auto"]
    step: int | None = None
    upscale: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.side, list | tuple):
            if not self.side:
                raise InputError("Buckets need a side, or a list of sides such as [512, 768].")
            sides = {_check_area("The side of Buckets", side, side)[0] for side in self.side}
            object.__setattr__(self, "side", tuple(sorted(sides)))
        elif self.side != "auto":
            _check_area("The side of Buckets", self.side, self.side)
        if self.step is not None:
            _check_area("The step of Buckets", self.step, self.step)


def parse_size(size: Any) -> Size | Buckets | Literal["auto"] | None:
    if size is None or isinstance(size, Buckets):
        return size
    if isinstance(size, str) and size == "auto":
        return "auto"
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InputError(
            f"size must be a number, (width, height), Buckets or None, not {size!r}. "
            "Several sizes go in Buckets([512, 768, 1024])."
        )
    return _check_area("size", *sides)


def _check_area(name: str, width: Any, height: Any) -> Size:
    width, height = whole_number(name, width), whole_number(name, height)
    if width * height > limits.PICTURE_PIXELS:
        raise InputError(f"{name} is too large: {width}x{height} is more than {limits.PICTURE_PIXELS:,} pixels.")
    return width, height


def size_label(size: Size | Buckets) -> str:
    """What follows the @ of an id."""
    if isinstance(size, Buckets):
        return str(size.side)
    return str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"


def nominal_area(size: Size | Buckets) -> int:
    if not isinstance(size, Buckets):
        return size[0] * size[1]
    assert isinstance(size.side, int)
    return size.side**2


def side_of(size: Size) -> int:
    """Of the square with its area."""
    return round(math.sqrt(size[0] * size[1]))


def default_step(side: int, multiple: int) -> int:
    step = next((step for step in (64, 32, 16) if side % step == 0 and side >= 8 * step), 8)
    return math.lcm(step, multiple)


@lru_cache(maxsize=64)
def bucket_sizes(side: int, step: int) -> tuple[Size, ...]:
    square = side // step * step
    sizes = {(square, square)}
    for short in range(max(1, math.ceil(side / 2 / step)) * step, square + 1, step):
        long = side * side // short // step * step
        sizes |= {(short, long), (long, short)}
    return tuple(sorted(sizes))


@lru_cache(maxsize=1 << 12)
def choose_bucket(size: Size, side: int, step: int, upscale: bool) -> Size:
    """The nearest by log ratio, so that portraits and landscapes are treated alike."""
    width, height = size
    ratio = math.log(width / height)
    best = min(bucket_sizes(side, step), key=lambda to: (abs(math.log(to[0] / to[1]) - ratio), max(to)))
    if upscale or (best[0] <= width and best[1] <= height):
        return best
    if min(size) < step:
        raise Unusable(f"at {width}x{height} it is smaller than one bucket step ({step}), and upscaling is off")
    return min(best[0], width // step * step), min(best[1], height // step * step)


def cover(size: Size, target: Size) -> Size:
    """The smallest scaling of `size` that covers `target`."""
    scale = max(target[0] / size[0], target[1] / size[1])
    return max(target[0], round(size[0] * scale)), max(target[1], round(size[1] * scale))


def check_scaling(size: Size, resized: Size) -> None:
    if max(resized) >= 1 << 31:
        raise Unusable(f"at {size[0]}x{size[1]} it is too long and thin to scale. Crop it")


class Placement(NamedTuple):
    """Scale to `resized`, cut `target` at (`left`, `top`), and then mirror if `flip`."""

    resized: Size
    target: Size
    left: int
    top: int
    flip: bool
    clip: Clip | None = None

    def numbers(self) -> tuple[int, ...]:
        return *self.resized, *self.target, self.left, self.top, self.flip

    def code(self) -> bytes:
        """Its part of a key."""
        packed = struct.pack("<7I", *self.numbers())
        return packed + self.clip.code() if self.clip else packed

    def cut(self, resized: Array) -> Array:
        crop = resized[self.top : self.top + self.target[1], self.left : self.left + self.target[0]]
        return np.ascontiguousarray(crop[:, ::-1] if self.flip else crop)


@dataclass(frozen=True)
class Framing:
    """How a build turns pictures into variants: each crop, and after it its mirror image."""

    size: Size | Buckets | None  # Buckets have their side and step settled
    flip: bool
    crops: int
    seed: int
    background: Colour = WHITE
    clips: Clips | None = None  # with its frames settled
    stills: bool = True  # whether a clip may be one frame

    @property
    def flips(self) -> list[bool]:
        return ([False, True] if self.flip else [False]) * self.crops

    def place(self, size: Size, digest: bytes, clip: Clip | None = None) -> tuple[Placement, ...]:
        resized, target = self._sizes(size)
        check_scaling(size, resized)
        slack = resized[0] - target[0], resized[1] - target[1]
        corners = [(slack[0] // 2, slack[1] // 2)]
        if self.crops > 1:
            draws = (xxhash.xxh3_128_intdigest(b"%d %d " % (self.seed, k) + digest) for k in range(self.crops))
            corners = [((draw >> 64) % (slack[0] + 1), draw % (slack[1] + 1)) for draw in draws]
        flips = (False, True) if self.flip else (False,)
        return tuple(Placement(resized, target, *corner, flip, clip) for corner in corners for flip in flips)

    def is_filled_by(self, size: Size) -> bool:
        """False if upscaling is off, and a picture of this size is too small for its bucket."""
        if not isinstance(self.size, Buckets) or self.size.upscale:
            return True
        width, height = choose_bucket(size, *self._side_and_step(), upscale=True)
        return width <= size[0] and height <= size[1]

    def _side_and_step(self) -> tuple[int, int]:
        assert isinstance(self.size, Buckets)
        assert isinstance(self.size.side, int)
        assert self.size.step is not None
        return self.size.side, self.size.step

    def _sizes(self, size: Size) -> tuple[Size, Size]:
        if not isinstance(self.size, Buckets):
            return cover(size, self.size or size), self.size or size
        side, step = self._side_and_step()
        target = choose_bucket(size, side, step, self.size.upscale)
        if not self.size.upscale and target == (size[0] // step * step, size[1] // step * step):
            return size, target  # cropping alone is enough, and sharper than scaling by a few per cent
        return cover(size, target), target
