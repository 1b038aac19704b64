"""EXIF's eight orientations."""

from PIL import Image

from prebake.media.resizing import Box
from prebake.media.sizing import Size

TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Each turn as steps: swap the axes, and then mirror.
_SWAPPED = (5, 6, 7, 8)
_MIRRORED_ACROSS = (2, 3, 6, 7)
_MIRRORED_DOWN = (3, 4, 7, 8)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TRANSPOSES[orientation]) if orientation in TRANSPOSES else image


def upright_box(box: Box, size: Size, orientation: int) -> Box:
    """A reduced JPEG ends in part of a pixel. This finds the true picture's box once it is turned."""
    width, height = (box[3], box[2]) if orientation in _SWAPPED else (box[2], box[3])
    whole_width, whole_height = turned(size, orientation)
    left = whole_width - width if orientation in _MIRRORED_ACROSS else 0
    top = whole_height - height if orientation in _MIRRORED_DOWN else 0
    return left, top, min(left + width, whole_width), min(top + height, whole_height)


def turned(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in _SWAPPED else size
