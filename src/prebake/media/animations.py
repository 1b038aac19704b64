"""Animated GIF, WebP, PNG and AVIF files as clips."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from fractions import Fraction
from itertools import accumulate

import numpy as np
from PIL import Image

from prebake.media.clips import Clip, Timing, check_reaches, timing_of
from prebake.media.colour import Colour
from prebake.media.images import adopt_tags, decode_upright, opened
from prebake.media.orientation import upright
from prebake.media.resizing import cut_crops
from prebake.media.sizing import Placement
from prebake.media.traits import ORDINARY, Trait
from prebake.store.tensor import Array

_TICK = Fraction(1, 1_000_000)  # seconds, in which delays are counted
_DEFAULT_DELAY = 100_000  # which browsers give a frame that states none, or next to none


def animation_timing(content: bytes, image: Image.Image) -> tuple[Timing, Trait]:
    """No frames for a still. The pages of a TIFF, and the views of an MPO or HEIC file, are no animation."""
    if image.format not in _DELAYS or not (image.format == "GIF" or getattr(image, "is_animated", False)):
        return Timing(), ORDINARY
    starts, whole = _starts(content, image)
    if len(starts) < 2:
        return Timing(), ORDINARY
    return timing_of(starts, _TICK), Trait.ANIMATED if whole else Trait.ANIMATED | Trait.CUT


def decode_animation(content: bytes, placements: list[Placement], background: Colour, turn: int | None) -> list[Array]:
    """uint8 (frames, height, width, 3) for each placement."""
    clip = placements[0].clip or Clip()
    width, height = placements[0].target
    crops = [np.empty((clip.frames, height, width, 3), np.uint8) for _ in placements]
    with opened(content) as (image, _):
        starts = [float(start * _TICK) for start in _starts(content, image)[0]]
    check_reaches(clip, clip.times()[-1] - starts[-1], starts[-1] - starts[-2])
    with opened(content) as (image, orientation):
        hidden = int(bool(image.info.get("default_image")))  # a PNG's stand-in for viewers that cannot animate
        for step, time in enumerate(clip.times()):
            image.seek(hidden + bisect_right(starts, time) - 1)
            adopt_tags(content, image)
            frame = upright(decode_upright(image, 1, background), turn or orientation)
            for crop, pixels in zip(crops, cut_crops(frame, placements), strict=True):
                crop[step] = pixels
    return crops


def _starts(content: bytes, image: Image.Image) -> tuple[list[int], bool]:
    """When each frame appears, and whether the file has all of them."""
    delays = []
    whole = True
    try:
        for delay in _DELAYS[image.format or ""](content, image):
            delays.append(delay or _DEFAULT_DELAY)
    except (IndexError, struct.error, OSError, RuntimeError):
        whole = False
    return list(accumulate(delays, initial=0))[:-1], whole


# Pillow tells a frame's delay only by decoding it, which would slow a build that wants just the first frame.
def _gif_delays(content: bytes, _: Image.Image) -> Iterator[int]:
    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    place = 13 + palette_bytes(content[10])
    hundredths = 0
    while (introducer := content[place : place + 1]) not in (b";", b""):
        if introducer == b"!":
            if content[place + 1] == 0xF9:
                (hundredths,) = struct.unpack_from("<H", content, place + 4)
            place += 2
        elif introducer == b",":
            yield hundredths * 10_000 if hundredths > 1 else 0
            hundredths = 0
            place += 11 + palette_bytes(content[place + 9])
        else:
            place += 1
            continue
        while size := content[place]:
            place += size + 1
        place += 1


def _webp_delays(content: bytes, _: Image.Image) -> Iterator[int]:
    place = 12
    end = 8 + int.from_bytes(content[4:8], "little")
    while place < end:
        kind, size = struct.unpack_from("<4sI", content, place)
        if kind == b"ANMF":
            milliseconds = int.from_bytes(content[place + 20 : place + 23], "little")
            yield milliseconds * 1000 if milliseconds > 10 else 0
        place += 8 + size + size % 2


def _png_delays(content: bytes, _: Image.Image) -> Iterator[int]:
    place = 8
    kind = b""
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", content, place)
        if kind == b"fcTL":
            numerator, denominator = struct.unpack_from(">2H", content, place + 28)
            yield round(numerator * 1_000_000 / (denominator or 100))
        place += size + 12


def _avif_delays(_: bytes, image: Image.Image) -> Iterator[int]:
    """From the frames' times, since delays that are each rounded to milliseconds would not add up."""
    times = []
    for number in range(getattr(image, "n_frames", 1)):
        image.seek(number)
        image.load()
        times.append(image.info["timestamp"] * 1000)
        if number:
            yield times[-1] - times[-2]
    yield 0


_DELAYS = {"GIF": _gif_delays, "WEBP": _webp_delays, "PNG": _png_delays, "AVIF": _avif_delays}
