"""COCO's segmentations as masks, pixel for pixel as its own tools draw them."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.store.tensor import Array

_FINE = 5  # outlines are traced on a grid this many times finer


def draw_segments(segmentations: Iterable[Any], height: int, width: int) -> Array:
    """The bool (height, width) union. Each is a list of polygons, or a dict of run lengths."""
    if not 0 < height * width <= limits.PICTURE_PIXELS or height < 0:
        raise Unusable(f"its size, {width}x{height}, is not from 1 to {limits.PICTURE_PIXELS:,} pixels")
    columns = np.zeros(height * width, bool)  # COCO counts down each column in turn
    try:
        for segmentation in segmentations:
            if isinstance(segmentation, dict):
                _paint(columns, _run_ends(segmentation, height, width))
            else:
                polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
                for polygon in polygons:
                    _paint(columns, _crossings(polygon, height, width))
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise Unusable(f"a segmentation is malformed ({error})") from error
    return columns.reshape(width, height).T


def _paint(columns: Array, toggles: Array) -> None:
    runs = np.diff(toggles, prepend=0, append=len(columns))
    columns |= np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def _run_ends(encoded: dict[str, Any], height: int, width: int) -> Array:
    counts = encoded["counts"]
    runs = np.array(unpack_counts(counts) if isinstance(counts, str) else counts, np.int64)
    fits = runs.ndim == 1 and 0 <= runs.min() <= runs.max() <= runs.sum() == height * width
    if list(encoded["size"]) != [height, width] or not fits:
        raise ValueError(f"its runs do not fill {width}x{height}")
    return np.cumsum(runs)


def unpack_counts(text: str) -> list[int]:
    """Signed numbers of five bits a character, low bits first. From the fourth on, each adds to the last but one."""
    counts: list[int] = []
    value = bits = 0
    for code in text.encode("ascii"):
        if not 48 <= code < 112 or bits > 60:
            raise ValueError("its counts are not packed run lengths")
        more, digit = divmod(code - 48, 32)
        value |= digit << bits
        bits += 5
        if more:
            continue
        if digit >= 16:  # the top bit is the sign
            value -= 1 << bits
        if len(counts) > 2:
            value += counts[-2]
        counts.append(value)
        value = bits = 0
    return counts


def _crossings(polygon: list[float], height: int, width: int) -> Array:
    """Where the outline passes the centre of a column, as sorted places in the columns."""
    points = np.array(polygon, np.float64).reshape(-1, 2)
    if len(points) < 3:
        return np.zeros(0, np.int64)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    if np.abs(np.diff(points, axis=0, append=points[:1], prepend=0)).sum() > limits.OUTLINE_PIXELS:
        raise ValueError(f"an outline is longer than {limits.OUTLINE_PIXELS:,} pixels")
    x, y = _outline(np.trunc(points * _FINE + 0.5)).T
    column, offset = np.divmod(np.where(x[1:] < x[:-1], x[1:], x[1:] - 1), _FINE)
    row = np.ceil((np.minimum(y[1:], y[:-1]) + 0.5) / _FINE - 0.5).clip(0, height).astype(np.int64)
    crossing = (x[1:] != x[:-1]) & (offset == _FINE // 2) & (column >= 0) & (column < width)
    return np.sort((column * height + row)[crossing])


def _outline(corners: Array) -> Array:
    """Each edge in steps of one along its longer axis, measured from its lower end so that direction is moot."""
    spans = np.roll(corners, -1, axis=0) - corners
    longer = (np.abs(spans[:, 0]) < np.abs(spans[:, 1])).astype(np.int64)
    reach = spans[np.arange(len(spans)), longer]
    lengths = np.abs(reach).astype(np.int64)
    origins = np.where(reach[:, None] < 0, corners + spans, corners)
    slopes = spans / np.where(reach == 0, 1, reach)[:, None]
    edges = np.repeat(np.arange(len(spans)), lengths + 1)
    steps = np.arange(len(edges)) - (np.cumsum(lengths + 1) - lengths - 1)[edges]
    steps = np.where(reach[edges] < 0, lengths[edges] - steps, steps)
    rounding = 0.5 * (longer[edges, None] != np.arange(2))
    return np.asarray(origins[edges] + slopes[edges] * steps[:, None] + rounding).astype(np.int64)
