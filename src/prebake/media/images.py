"""Opening picture files: their upright size, and their pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, UnidentifiedImageError

from prebake.errors import MissingExtraError, PrebakeError, gist, import_extra
from prebake.media import limits
from prebake.media.colour import WHITE, Colour, to_srgb
from prebake.media.limits import Unavailable, Unusable
from prebake.media.orientation import TRANSPOSES, turned, upright
from prebake.media.pillow import strict_pillow
from prebake.media.sizing import Placement, Size
from prebake.store.tensor import Array, RawTensor

Content: TypeAlias = bytes | RawTensor  # a file's bytes, or pixels that a source holds
Box: TypeAlias = tuple[float, float, float, float]

# Part of every picture encoder's fingerprint: raise it when a change here alters any pixel.
PREPROCESSING = 1
EXTENSIONS = frozenset({"jpg", "jpeg", "jpe", "jfif", "png", "webp", "avif", "tif", "tiff", "bmp", "gif"})
EXTENSIONS |= {"heic", "heif"}
# Named, because some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
_ORIENTATION = 0x0112


@contextmanager
def opened(content: bytes) -> Iterator[tuple[Image.Image, int]]:
    """A picture that is not yet decoded, and its EXIF orientation. Failures become Unusable."""
    try:
        with strict_pillow():
            image = Image.open(io.BytesIO(content), formats=_formats(content))
            if image.width * image.height > limits.PICTURE_PIXELS:
                raise Unusable(f"it has more than {limits.PICTURE_PIXELS:,} pixels. Scale it down")
            yield image, _orientation(image)
    except (Unusable, PrebakeError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        cause = "is not a picture in a known format" if content else "is empty"
        raise Unusable(f"the file {cause}. Replace or remove it") from error
    except Exception as error:  # decoders raise errors of every kind
        if "truncated" in str(error).lower():
            raise Unusable("the file ends early (half a download?). Replace or remove it") from error
        raise Unusable(f"the file cannot be decoded ({gist(error)}). Replace or remove it") from error


def _formats(content: bytes) -> tuple[str, ...]:
    brands = content[8 : int.from_bytes(content[:4], "big")][:64] if content[4:8] == b"ftyp" else b""
    if b"avi" in brands or not any(brand in brands for brand in (b"hei", b"hev", b"mif1", b"msf1")):
        return _FORMATS
    try:
        _register_heif()
    except MissingExtraError as error:
        raise Unavailable('it is a HEIC file. To read it, run: pip install "prebake[heic]"') from error
    return ("HEIF",)


@cache
def _register_heif() -> None:
    import_extra("pillow_heif", "heic").register_heif_opener()


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these itself
    try:
        # The base method reads the header alone, where PNG's own would decode the whole picture.
        value = Image.Image.getexif(image).get(_ORIENTATION)
    except Exception:  # viewers show a picture whose EXIF is broken
        return 1
    return int(value) if value in TRANSPOSES else 1


def picture_header(content: Content) -> tuple[Size, int]:
    """The upright size and the EXIF orientation, from the header alone."""
    if isinstance(content, RawTensor):
        if len(content.shape) < 2 or 0 in content.shape:
            raise Unusable(f"a tensor of shape {content.shape} is not a picture")
        return (content.shape[-1], content.shape[-2]), 1
    with opened(content) as (image, orientation):
        return turned(image.size, orientation), orientation


def decode_picture(
    content: Content, placements: list[Placement], background: Colour = WHITE, turn: int | None = None
) -> list[Array]:
    """uint8 (height, width, 3) for each placement, all of one resized size. `turn` replaces the orientation."""
    resized = placements[0].resized
    if isinstance(content, RawTensor):
        pixels = _from_tensor(content)
        if resized == pixels.shape[1::-1] and not turn:
            return [placement.cut(pixels) for placement in placements]
        image, box = upright(Image.fromarray(pixels), turn or 1), None
    else:
        with opened(content) as (image, orientation):
            orientation = turn or orientation
            # JPEG can decode at 1/2, 1/4 or 1/8. Leaving the last halving to Lanczos keeps the detail.
            drafted = image.draft(None, turned((resized[0] * 2, resized[1] * 2), orientation))
            image.load()
            box = drafted and _upright_box(drafted[1], image.size, orientation)
            image = upright(to_srgb(image, background), orientation)
    return _cut(image, box or (0, 0, *image.size), placements)


def _from_tensor(tensor: RawTensor) -> Array:
    if not tensor.dtype.startswith(("uint8", "float")) or tensor.shape[:-2] not in ((), (1,), (3,)):
        raise Unusable(f"a picture must be uint8 or float (3, H, W) or (1, H, W), not {tensor.dtype} {tensor.shape}")
    planes = tensor.array().reshape(-1, *tensor.shape[-2:])
    if tensor.dtype != "uint8":
        if not 0 <= planes.min() <= planes.max() <= 1:
            raise Unusable("a float picture must run from 0 to 1. Leave out its normalisation")
        planes = np.rint(planes * np.float32(255)).astype(np.uint8)
    return (planes if len(planes) == 3 else planes.repeat(3, axis=0)).transpose(1, 2, 0)


def _upright_box(box: Any, size: Size, orientation: int) -> Box:
    """A reduced JPEG ends in part of a pixel. This finds the true picture's box once it is turned."""
    width, height = (box[3], box[2]) if orientation >= 5 else (box[2], box[3])
    whole = turned(size, orientation)
    left = whole[0] - width if orientation in (2, 3, 6, 7) else 0
    top = whole[1] - height if orientation in (3, 4, 7, 8) else 0
    return left, top, min(left + width, whole[0]), min(top + height, whole[1])


def _cut(image: Image.Image, box: Box, placements: list[Placement]) -> list[Array]:
    resized, (width, height) = placements[0][:2]
    # Scaling all of a very long picture could take gigabytes, so then only the crop is scaled.
    if resized[0] * resized[1] <= 16 * width * height:
        whole = np.asarray(image.resize(resized, Image.Resampling.LANCZOS, box))
        return [placement.cut(whole) for placement in placements]
    across, down = (box[2] - box[0]) / resized[0], (box[3] - box[1]) / resized[1]
    crops = []
    for _, _, left, top, flip, _ in placements:
        x, y = box[0] + left * across, box[1] + top * down
        part = x, y, min(x + width * across, box[2]), min(y + height * down, box[3])
        crop = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS, part))
        crops.append(np.ascontiguousarray(crop[:, ::-1] if flip else crop))
    return crops
