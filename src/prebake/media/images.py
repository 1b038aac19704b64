"""Opening picture files: their upright size, and their pixels."""

import io
from functools import cache
from typing import TypeAlias

import numpy as np
from PIL import Image, UnidentifiedImageError

from prebake.errors import MissingExtraError, PrebakeError, gist, import_extra
from prebake.media import formats, jpeg, limits
from prebake.media.cicp import picture_tags
from prebake.media.colour import WHITE, Colour, is_opaque_rgb, is_srgb, to_srgb
from prebake.media.limits import Unavailable, Unusable
from prebake.media.orientation import TRANSPOSES, turned, upright, upright_box
from prebake.media.pillow import hold_switches, release_switches
from prebake.media.resizing import Box, Decoded, cut_crops
from prebake.media.sizing import Placement, Size
from prebake.store.tensor import Array, RawTensor

Content: TypeAlias = bytes | RawTensor  # a file's bytes, or pixels that a source holds

# Part of every picture encoder's fingerprint: raise it when a change here alters the pixels of ordinary pictures.
# A correction for only some files is a `Trait`.
PREPROCESSING = 1
EXTENSIONS = frozenset({"jpg", "jpeg", "jpe", "jfif", "jif", "pjpeg", "pjp", "mpo", "png", "apng", "webp", "gif"})
EXTENSIONS |= {"avif", "avifs", "heic", "heif", "hif", "tif", "tiff", "bmp", "jp2", "j2k", "j2c", "jpf", "jpx"}
EXTENSIONS |= {"ppm", "pgm", "pbm", "pnm", "tga", "qoi", "pcx", "sgi", "dds"}
_ORIENTATION = 0x0112
_ORIENTATION_HOLDERS = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})  # keys of `info`


class opened:
    """Gives a picture that is not yet decoded, and its EXIF orientation. Failures in the block become Unusable.

    It is a class because a generator's overhead shows on tiny pictures.
    """

    __slots__ = ("_content",)

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __enter__(self) -> tuple[Image.Image, int]:
        hold_switches()
        try:
            image = Image.open(io.BytesIO(self._content), formats=[_reader(self._content)])
            width, height = image.size
            if width * height > limits.PICTURE_PIXELS:
                raise Unusable(f"it has more than {limits.PICTURE_PIXELS:,} pixels. Scale it down")
            return image, _orientation(image)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        release_switches()
        # Decoders raise errors of every kind.
        if isinstance(error, Exception) and not isinstance(error, Unusable | PrebakeError | MemoryError):
            raise Unusable(f"the file {_fault(error, self._content)}. Replace or remove it") from error


def _fault(error: Exception, content: bytes) -> str:
    if isinstance(error, UnidentifiedImageError) and (format := formats.identify(content)):
        return f"is {format.name} whose header cannot be decoded"
    if "truncated" in str(error).lower():
        return "ends early (half a download?)"
    return f"cannot be decoded ({gist(error)})"


def _reader(content: bytes) -> str:
    """Pillow is told the format, because some of its other readers start outside programs."""
    format = formats.identify(content)
    if format is None:
        raise Unusable(formats.UNKNOWN if content else formats.EMPTY)
    if format.kind != "picture":
        raise Unusable(format.refusal)
    if format.reader != "HEIF":
        return format.reader
    try:
        _register_heif()
    except MissingExtraError as error:
        raise Unavailable('it is a HEIC file. To read it, run: pip install "prebake[heic]"') from error
    return format.reader


@cache
def _register_heif() -> None:
    import_extra("pillow_heif", "heic").register_heif_opener()


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow turns these itself
    if _ORIENTATION_HOLDERS.isdisjoint(image.info):
        return 1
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


def check_picture(content: bytes) -> None:
    """Raises Unusable for the damage that Pillow alone would let pass. `decode_picture` checks for itself."""
    if content.startswith(b"\xff\xd8"):
        with opened(content) as (image, _):
            jpeg.check_whole(content, image)


def decode_picture(
    content: Content, placements: list[Placement], background: Colour = WHITE, turn: int | None = None
) -> list[Array]:
    """uint8 (height, width, 3) for each placement. `turn` replaces the orientation.

    Several sizes share a decoding, unless a JPEG would be decoded at another scale for one of them alone: an entry
    must not depend on which other sizes its build had.
    """
    by_size: dict[tuple[Size, Size], list[Placement]] = {}
    for placement in placements:
        by_size.setdefault((placement.resized, placement.target), []).append(placement)
    crops: dict[Placement, Array] = {}
    decodings: dict[Size, Decoded] = {}  # by the size at which the file is decoded
    for (resized, _), alike in by_size.items():
        if isinstance(content, RawTensor):
            pixels = _from_tensor(content)
            cut = cut_crops(np.asarray(upright(Image.fromarray(pixels), turn)) if turn else pixels, alike)
        else:
            with opened(content) as (image, orientation):
                box = _draft(image, resized, turn or orientation)
                if (scale := image.size) not in decodings:
                    decodings[scale] = _decoded(content, image, turn or orientation, background)
                cut = cut_crops(decodings[scale], alike, box)
        crops.update(zip(alike, cut, strict=True))
    return [crops[placement] for placement in placements]


def _decoded(content: bytes, image: Image.Image, orientation: int, background: Colour) -> Decoded:
    if image.format not in jpeg.FORMATS:
        adopt_tags(content, image)
    elif (decoded := jpeg.decode_jpeg(content, image)) is not None:
        if orientation == 1 and is_srgb(image):
            return decoded
        info = image.info
        image = Image.fromarray(decoded)
        image.info = info
    return decode_upright(image, orientation, background)


def adopt_tags(content: bytes, image: Image.Image) -> None:
    """Give it a profile for the colours that it states by number."""
    if (tags := picture_tags(content, image)) and tags.profile:
        image.info["icc_profile"] = tags.profile


def _draft(image: Image.Image, resized: Size, orientation: int) -> Box | None:
    """Asks for a smaller decoding, as JPEG has at 1/2, 1/4 and 1/8, and returns the picture's box within it.

    Leaving the last halving to Lanczos keeps the detail.
    """
    width, height = turned(resized, orientation)
    if image.width < 2 * width:
        return None
    drafted = image.draft(None, (2 * width, 2 * height))
    return upright_box(drafted[1], image.size, orientation) if drafted else None


def decode_upright(image: Image.Image, orientation: int, background: Colour) -> Image.Image:
    image.load()
    if is_opaque_rgb(image):
        return upright(image, orientation)  # its profile is applied later, to the part that is needed
    image = upright(to_srgb(image, background), orientation)
    image.info = {}  # which may still name a profile or a clear colour
    return image


def _from_tensor(tensor: RawTensor) -> Array:
    if not tensor.dtype.startswith(("uint8", "float")) or tensor.shape[:-2] not in ((), (1,), (3,)):
        raise Unusable(f"a picture must be uint8 or float (3, H, W) or (1, H, W), not {tensor.dtype} {tensor.shape}")
    planes = tensor.array().reshape(-1, *tensor.shape[-2:])
    if tensor.dtype != "uint8":
        if not 0 <= planes.min() <= planes.max() <= 1:
            raise Unusable("a float picture must run from 0 to 1. Leave out its normalisation")
        planes = np.rint(planes * np.float32(255)).astype(np.uint8)
    if len(planes) == 1:
        planes = planes.repeat(3, axis=0)
    return planes.transpose(1, 2, 0)
