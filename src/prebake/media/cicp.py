"""Colours that a file states by number (ITU-T H.273), in place of an ICC profile."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

from prebake.media.traits import ORDINARY, Trait
from prebake.store.tensor import Array

# Unstated, BT.709 and those of standard-definition television, which ffmpeg and browsers show as they are.
_PLAIN_PRIMARIES = (0, 1, 2, 3, 5, 6, 7, 22)
_PLAIN_CURVES = (0, 1, 2, 3, 4, 6, 7, 11, 12, 13, 14, 15)
_HDR_CURVES = (16, 18)  # PQ and HLG
# The x and y of red, green and blue. All share one white.
_SRGB = ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06))
_WIDE_GAMUTS = {
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
_D65 = (0.3127, 0.3290)


class ColourTags(NamedTuple):
    primaries: int = 2
    curve: int = 2
    narrow: bool = False  # whether the decoder leaves black above 0

    @property
    def traits(self) -> Trait:
        if self.curve in _HDR_CURVES:
            return Trait.HDR
        if self.curve not in _PLAIN_CURVES or self.narrow:
            return Trait.ODD_COLOURS
        if self.primaries in _WIDE_GAMUTS:
            return Trait.WIDE_GAMUT
        return ORDINARY if self.primaries in _PLAIN_PRIMARIES else Trait.ODD_COLOURS

    @property
    def profile(self) -> bytes | None:
        """The ICC profile that says the same, if the colours are to be converted."""
        return _profile(self.primaries) if self.traits == Trait.WIDE_GAMUT else None


def picture_tags(content: bytes, image: Image.Image) -> ColourTags | None:
    """None if it has none that count. An ICC profile goes before them, but cannot make HDR ordinary."""
    tags = None
    if image.format == "PNG":
        tags = _png_tags(content)
    elif image.format == "AVIF":
        with suppress(LookupError, struct.error):
            tags = _avif_tags(memoryview(content))
    elif stated := image.info.get("nclx_profile"):
        tags = ColourTags(stated["color_primaries"], stated["transfer_characteristics"])
    if tags is None or tags.traits == Trait.HDR:
        return tags
    if image.info.get("icc_profile"):
        return None
    is_grey = Image.getmodebase(image.mode) == "L"
    return tags._replace(primaries=2) if is_grey else tags


def _png_tags(content: bytes) -> ColourTags | None:
    place = 8
    while (kind := content[place + 4 : place + 8]) not in (b"IDAT", b""):
        size = int.from_bytes(content[place : place + 4], "big")
        if kind == b"cICP" and size == 4:
            primaries, curve, _, full_range = content[place + 8 : place + 12]
            return ColourTags(primaries, curve, narrow=not full_range)
        place += size + 12
    return None


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        size, kind = struct.unpack_from(">I4s", data)
        start = 8
        if size == 1:
            (size,) = struct.unpack_from(">Q", data, 8)
            start = 16
        size = max(size or len(data), start)
        yield kind, data[start:size]
        data = data[size:]


def _avif_tags(content: memoryview) -> ColourTags | None:
    """Those of the primary item, since a gain map has tags of its own. Pillow does not pass them on."""
    meta = dict(_boxes(dict(_boxes(content))[b"meta"][4:]))
    properties = dict(_boxes(meta[b"iprp"]))
    listed = list(_boxes(properties[b"ipco"]))
    for number in _properties_of(int.from_bytes(meta[b"pitm"][4:], "big"), properties[b"ipma"]):
        kind, body = listed[number - 1]
        if number and kind == b"colr" and bytes(body[:4]) == b"nclx":
            return ColourTags(*struct.unpack_from(">2H", body, 4))
    return None


def _properties_of(item: int, associations: memoryview) -> list[int]:
    """They count from 1. The top bit of each says only whether it is essential."""
    item_code = ">IB" if associations[0] else ">HB"
    code, mask = ("H", 0x7FFF) if associations[3] & 1 else ("B", 0x7F)
    place = 8
    while place < len(associations):
        owner, count = struct.unpack_from(item_code, associations, place)
        place += struct.calcsize(item_code)
        if owner == item:
            return [number & mask for number in struct.unpack_from(f">{count}{code}", associations, place)]
        place += count * struct.calcsize(code)
    return []


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Array:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    matrix: Array = columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
    return matrix


@cache
def _profile(primaries: int) -> bytes:
    """sRGB's own with other primaries, which are mixed from its red, green and blue and so share their white."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    entries = (profile.index(tag, 132) for tag in (b"rXYZ", b"gXYZ", b"bXYZ"))
    places = [struct.unpack_from(">I", profile, entry + 4)[0] + 8 for entry in entries]
    srgb = np.array([struct.unpack_from(">3i", profile, place) for place in places]).T
    wide = srgb @ np.linalg.solve(_to_xyz(_SRGB), _to_xyz(_WIDE_GAMUTS[primaries]))
    for place, primary in zip(places, np.rint(wide.T).astype(int).tolist(), strict=True):
        struct.pack_into(">3i", profile, place, *primary)
    return bytes(profile)
