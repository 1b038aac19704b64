"""JPEG through simplejpeg, and telling one whose data stops early. Pillow fills that with grey, without a word."""

import io
import re

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL import Image, ImageChops

from prebake.media.formats import CUT
from prebake.media.limits import Unusable
from prebake.store.tensor import Array

FORMATS = ("JPEG", "MPO")  # as Pillow names them
_SPACES = {"RGB": "RGB", "L": "GRAY"}
_MARKER = re.compile(rb"\xff[^\0\x01\xd0-\xd8\xff]")  # that starts a segment, or ends the picture
_SCAN, _END = 0xDA, 0xD9
_DATA = bytes(number * 167 % 251 for number in range(1024))  # with no 0xff, which would be a marker
_FILLER = b"".join(_DATA + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8)) + _DATA


def decode_jpeg(content: bytes, image: Image.Image) -> Array | None:
    """Pillow's very pixels at the size that `image` has been drafted to, or None for a file that is left to Pillow."""
    width, height = image.size
    if image.mode in _SPACES:
        try:
            pixels: Array = simplejpeg.decode_jpeg(
                content,
                _SPACES[image.mode],
                strict=True,
                fastdct=False,
                fastupsample=False,
                min_width=width,
                min_height=height,
            )
        except ValueError:  # it refuses any flaw
            pass
        else:
            _check_scans(content, image)
            if pixels.shape[:2] != (height, width):
                return None
            return pixels if image.mode == "RGB" else np.squeeze(pixels, 2)
    check_whole(content, image)
    return None


def check_whole(content: bytes, image: Image.Image) -> None:
    """Raises Unusable if it is a JPEG whose data stops before its picture does."""
    if image.format not in FORMATS:
        return
    _check_scans(content, image)
    try:
        simplejpeg.decode_jpeg(content, "CMYK" if image.mode == "CMYK" else "GRAY", min_width=1, min_height=1)
    except ValueError:
        # libjpeg tells only its first complaint, and a harmless one may hide the one that matters.
        if _wants_more(content):
            raise Unusable(CUT) from None


def _layers(image: Image.Image) -> list[tuple[int, int, int, int]]:
    """Each channel's id, its blocks across and down in one unit of coding, and its quantisation table."""
    return getattr(image, "layer", [])


def _segments(content: bytes) -> list[tuple[int, int]]:
    """The marker and the place of each, up to the end mark. Thumbnails lie within segments, and are passed over."""
    found = []
    place = 2
    while match := _MARKER.search(content, place):
        found.append((match[0][1], match.start()))
        if match[0][1] == _END:
            break
        place = match.end() + int.from_bytes(content[match.end() : match.end() + 2], "big")
    return found


def _check_scans(content: bytes, image: Image.Image) -> None:
    """A progressive file that stops between two scans is only blurred, and draws no complaint."""
    if not image.info.get("progressive"):
        return
    brightness = _layers(image)[0][0]
    finished: set[int] = set()
    for marker, place in _segments(content):
        if marker != _SCAN:
            continue
        header = content[place + 5 : place + 2 + int.from_bytes(content[place + 2 : place + 4], "big")]
        if len(header) >= 5 and brightness in header[:-3:2] and not header[-1] & 15:
            finished.update(range(header[-3], header[-2] + 1))
    if len(finished) < 64:
        raise Unusable(CUT)


def _wants_more(content: bytes) -> bool:
    """Whether data put before the end mark changes the picture. A whole file's decoder has stopped by then."""
    marker, end = _segments(content)[-1]
    if marker != _END:
        return False  # Pillow judges a file with no end mark
    end = len(content[:end].rstrip(b"\xff"))
    plain, filled = (Image.open(io.BytesIO(content[:end] + more + b"\xff\xd9")) for more in (b"", _FILLER))
    changed = ImageChops.difference(plain, filled).getbbox()
    # Some encoders leave out the last few bits. That costs at most the last block, whose chroma its neighbours share.
    block_width, block_height = (8 * max(layer[axis] for layer in _layers(plain)) for axis in (1, 2))
    left = (plain.width - 1) // block_width * block_width - 1
    top = (plain.height - 1) // block_height * block_height - 1
    return changed is not None and (changed[0] < left or changed[1] < top or max(left, top) < 0)
