"""Scaling a decoded picture and cutting its crops. The pixels are always those of Pillow's Lanczos filter."""

from functools import partial
from typing import TypeAlias

import numpy as np
from PIL import Image

from prebake.media.colour import to_srgb
from prebake.media.lanczos import apply_filters, make_filter
from prebake.media.sizing import Placement, Size
from prebake.store.tensor import Array

Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom
# As its decoder left it: opaque RGB, whose colour profile is still to be applied, or sRGB as uint8 (height, width, 3).
Decoded: TypeAlias = Image.Image | Array

# Outside these bounds Pillow is faster, or needs less memory.
_LEAST_PIXELS = 200 * 200
_MOST_PIXELS = 64_000_000
_LEAST_SIDE = 32
_LONGEST_SIDE = 16_384
_MOST_SHRINKING = 16


def cut_crops(picture: Decoded, placements: list[Placement], box: Box | None = None) -> list[Array]:
    """uint8 (height, width, 3) for each placement. `box` is the part of the picture that is scaled, by default all."""
    size = picture.size if isinstance(picture, Image.Image) else (picture.shape[1], picture.shape[0])
    resized = placements[0].resized
    target = placements[0].target
    everything = (0, 0, size[0], size[1])
    box = box or everything
    if resized == size and box == everything:
        whole = _as_array(picture)
    elif resized[0] * resized[1] > 16 * target[0] * target[1]:
        # Scaling all of a very long picture could take gigabytes.
        image = _as_image(picture)
        return [_scale_crop_alone(image, box, placement) for placement in placements]
    elif _suits_matrices(size, resized):
        return _cut_by_matrices(picture, size, box, placements)
    else:
        whole = _pixels(_as_image(picture).resize(resized, Image.Resampling.LANCZOS, box))
    return [placement.cut(whole) for placement in placements]


def _suits_matrices(size: Size, resized: Size) -> bool:
    width, height = size
    lost_columns = width - resized[0]
    lost_rows = height - resized[1]
    if lost_rows > max(0, 2 * lost_columns) or height > 100 * width:
        return False  # some versions of Pillow scale such a picture's height first, which gives other pixels
    return (
        _LEAST_PIXELS <= max(width * height, resized[0] * resized[1]) <= _MOST_PIXELS
        and min(resized) >= _LEAST_SIDE
        and max(*size, *resized) <= _LONGEST_SIDE
        and width <= _MOST_SHRINKING * resized[0]
    )


def _cut_by_matrices(picture: Decoded, size: Size, box: Box, placements: list[Placement]) -> list[Array]:
    """Makes only the rectangle that holds the crops."""
    resized = placements[0].resized
    target = placements[0].target
    lefts = [placement.left for placement in placements]
    tops = [placement.top for placement in placements]
    columns = range(min(lefts), max(lefts) + target[0])
    rows = range(min(tops), max(tops) + target[1])
    across = make_filter(size[0], box[0], box[2], resized[0], columns)
    down = make_filter(size[1], box[1], box[3], resized[1], rows)
    rectangle = apply_filters(partial(_part, picture), across, down)
    return [
        placement._replace(left=placement.left - columns.start, top=placement.top - rows.start).cut(rectangle)
        for placement in placements
    ]


def _part(picture: Decoded, rows: range, columns: range) -> Array:
    if isinstance(picture, Image.Image):
        return _as_array(picture.crop((columns.start, rows.start, columns.stop, rows.stop)))
    return picture[rows.start : rows.stop, columns.start : columns.stop]


def _scale_crop_alone(image: Image.Image, box: Box, placement: Placement) -> Array:
    width, height = placement.target
    across = (box[2] - box[0]) / placement.resized[0]
    down = (box[3] - box[1]) / placement.resized[1]
    left = box[0] + placement.left * across
    top = box[1] + placement.top * down
    part = left, top, min(left + width * across, box[2]), min(top + height * down, box[3])
    crop = _pixels(image.resize(placement.target, Image.Resampling.LANCZOS, part))
    return np.ascontiguousarray(crop[:, ::-1] if placement.flip else crop)


def _as_array(picture: Decoded) -> Array:
    return _pixels(to_srgb(picture)) if isinstance(picture, Image.Image) else picture


def _as_image(picture: Decoded) -> Image.Image:
    return to_srgb(picture) if isinstance(picture, Image.Image) else Image.fromarray(picture)


def _pixels(image: Image.Image) -> Array:
    width, height = image.size
    return np.ndarray((height, width, 3), np.uint8, image.tobytes())  # quicker than np.asarray
