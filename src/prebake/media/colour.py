"""Any decoded picture to 8-bit sRGB."""

import io
import operator
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageCms, ImageColor

from prebake.errors import InputError
from prebake.media.limits import Unusable

Colour: TypeAlias = tuple[int, int, int]
WHITE = (255, 255, 255)


def parse_colour(colour: Any) -> Colour:
    with suppress(ValueError, TypeError):
        red, green, blue = map(operator.index, ImageColor.getrgb(colour) if isinstance(colour, str) else colour)
        if 0 <= min(red, green, blue) <= max(red, green, blue) <= 255:
            return red, green, blue
    raise InputError(f"background must be a colour such as 'black', '#808080' or (0, 0, 0), not {colour!r}.")


def is_opaque_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and "transparency" not in image.info


def is_srgb(image: Image.Image) -> bool:
    """Whether `to_srgb` has nothing to do."""
    if not is_opaque_rgb(image):
        return False
    profile = image.info.get("icc_profile")
    return not isinstance(profile, bytes) or _transform(profile, "RGB") is None


def to_srgb(image: Image.Image, background: Colour = WHITE) -> Image.Image:
    if is_srgb(image):
        return image
    profile = image.info.get("icc_profile")
    image, alpha = split_alpha(image)
    transform = _transform(profile, image.mode) if isinstance(profile, bytes) else None
    if transform is not None:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, background), alpha)


def split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The picture at 8 bits a channel, and its opacity if it has any."""
    if image.mode.startswith("I") or image.mode == "F":
        return _deep_grey(image)
    grey = image.mode in ("1", "L", "LA", "La")
    if image.has_transparency_data:
        image = image.convert("LA" if grey else "RGBA")
        return image.convert("L" if grey else "RGB"), image.getchannel("A")
    if image.mode in ("L", "RGB", "CMYK"):
        return image, None
    return image.convert("L" if grey else "RGB"), None


def _deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    # Pillow's own conversion clips these at 255 instead of scaling them.
    values = np.asarray(image)
    full = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= full:
        raise Unusable(f"its samples run outside 0 to {full}, so their scale is unknown. Save it with 8 or 16 bits")
    peak = values.max()
    wide = image.mode == "I" and image.format not in ("PNG", "PPM")
    if wide and peak <= 255:
        full = 255  # 32 bits are only ever a container, here of 8
    elif full > 1 and 0 < peak < (4096 if wide else 256):
        raise Unusable(f"its samples reach only {peak} of {full}, which is black. Save it with 8 bits, or scale it")
    grey = Image.fromarray(np.rint(values * np.float32(255 / full)).astype(np.uint8))
    clear = image.info.get("transparency")
    if clear is None:
        return grey, None
    return grey, Image.fromarray((values != clear).astype(np.uint8) * 255)


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> Any:
    """None for a profile that is sRGB already or, as viewers have it, one that is broken or does not fit."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its one-pixel cache, a transform can serve several threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        levels = np.linspace(0, 255, 9).astype(np.uint8)
        cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
        if np.abs(np.asarray(transform.apply(Image.fromarray(cube))) - cube.astype(int)).max() <= 1:
            return None
    return transform
