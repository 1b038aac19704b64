"""Pillow's Lanczos filter, bit for bit, as matrix products, which are faster and can make just part of the result.

Pillow scales across, rounds to bytes, and then scales down the picture, with weights of 22 binary places. A byte
times such a weight, and any sum of those, is exact in float64. So the result is the same whatever order BLAS adds in.
"""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from prebake.store.tensor import Array

_LOBES = 3
_WEIGHT_ONE = 1 << 22
# The matrix of weights is a narrow band, so it is cut into blocks of outputs, each with its own window of inputs.
# Windows a whole number of pixels apart need no copy, but drift from the band. So each group of blocks starts afresh.
_BLOCK = 8
_BLOCKS_A_GROUP = 4
_STRIP_VALUES = 120_000  # converted to float64 at a time, to stay in the processor's cache
_ONE_THREAD_PRODUCTS = 1 << 18  # OpenBLAS spreads a larger product over threads, which costs more than it saves
_MOST_KEPT_BYTES = 16 << 20  # of each working array


@dataclass(frozen=True)
class Filter:
    """What makes a run of output pixels along one axis."""

    outputs: int
    inputs: range  # the pixels that it reads
    weights: Array  # (groups, blocks, outputs of a block, window), doubled
    first_window: int  # the pixel at which it starts, which may lie before the picture
    group_step: int  # pixels between the windows of two groups
    block_step: int


@lru_cache(maxsize=128)
def make_filter(length: int, start: float, stop: float, resized: int, wanted: range) -> Filter:
    """Of `length` pixels, the stretch from `start` to `stop` becomes `resized`, of which `wanted` are made."""
    scale = float(np.float32(stop) - np.float32(start)) / resized  # Pillow holds a box in float32
    centres = float(np.float32(start)) + (np.arange(wanted.start, wanted.stop) + 0.5) * scale
    taps, weights = _weigh_taps(centres, max(scale, 1.0), length)

    block_step = round(_BLOCK * scale)
    group_step = round(_BLOCK * _BLOCKS_A_GROUP * scale)
    outputs = np.arange(len(wanted))
    groups, blocks = np.divmod(outputs // _BLOCK, _BLOCKS_A_GROUP)
    columns = taps - (groups * group_step + blocks * block_step)[:, None]
    first_window = int(columns.min())
    columns -= first_window

    # Stored by columns, which BLAS reads a little faster.
    window = int(columns.max()) + 1
    banded = np.zeros((groups[-1] + 1, _BLOCKS_A_GROUP, window, _BLOCK))
    first_places = outputs // _BLOCK * (window * _BLOCK) + outputs % _BLOCK
    banded.reshape(-1)[first_places[:, None] + columns * _BLOCK] = 2 * weights
    return Filter(
        outputs=len(wanted),
        inputs=range(int(taps[0, 0]), min(int(taps[-1, -1]) + 1, length)),
        weights=banded.swapaxes(2, 3),
        first_window=first_window,
        group_step=group_step,
        block_step=block_step,
    )


def _weigh_taps(centres: Array, stretch: float, length: int) -> tuple[Array, Array]:
    """For each output, the input pixels around its centre and their weights, both (outputs, taps)."""
    reach = _LOBES * stretch
    firsts = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + reach + 0.5).astype(np.int64), length)
    taps = firsts[:, None] + np.arange((stops - firsts).max())
    distances = (taps - centres[:, None] + 0.5) * (1 / stretch)
    weights = _lanczos(distances)
    weights[(taps >= stops[:, None]) | (np.abs(distances) >= _LOBES)] = 0
    weights /= weights.sum(axis=1, keepdims=True)
    return taps, np.trunc(weights * _WEIGHT_ONE + np.copysign(0.5, weights)) / _WEIGHT_ONE


def _lanczos(distances: Array) -> Array:
    """sinc(x) sinc(x / 3) from one sine, as sin 3a = 3 sin a - 4 sin³ a, which is cheaper than two."""
    angles = distances * (np.pi / 3)
    angles[angles == 0] = 1e-30
    sines = np.sin(angles)
    weights: Array = (sines / angles) ** 2 * (1 - 4 / 3 * sines**2)
    return weights


def apply_filters(read: Callable[[range, range], Array], across: Filter, down: Filter) -> Array:
    """uint8 (down.outputs, across.outputs, 3).

    `read(rows, columns)` gives that part of the picture, likewise. It is asked for a strip at a time.
    """

    def rows_of_planes(lines: slice) -> Array:
        return read(down.inputs[lines], across.inputs).transpose(2, 0, 1)

    height = len(down.inputs)
    narrowed = _working.array("narrowed", (across.outputs, 3, height), np.int16)
    _filter_lines(rows_of_planes, across, narrowed)

    # Each pass transposes, so the second is like the first, and leaves the channels last.
    columns = narrowed.reshape(1, across.outputs * 3, height)
    scaled = _working.array("scaled", (down.outputs, 1, across.outputs * 3), np.int16)
    _filter_lines(lambda lines: columns[:, lines], down, scaled)
    return scaled.reshape(down.outputs, across.outputs, 3).astype(np.uint8)


def _filter_lines(read: Callable[[slice], Array], filter: Filter, levels: Array) -> None:
    """Fills `levels`, (outputs, planes, lines), with 0 to 255. `read(lines)` gives (planes, lines, inputs)."""
    groups, blocks, _, window = filter.weights.shape
    lines = levels.shape[-1]
    span = (groups - 1) * filter.group_step + (blocks - 1) * filter.block_step + window
    strip_lines = _strip_lines(lines, span, window)

    # Beyond the inputs a strip holds old values, which meet only weights of zero.
    strip = _working.array("strip", (strip_lines, span), np.float64)
    strip_inputs = strip[:, filter.inputs.start - filter.first_window : filter.inputs.stop - filter.first_window]
    windows: Array = np.ndarray(
        shape=(groups, blocks, window, strip_lines),
        dtype=strip.dtype,
        buffer=strip,
        strides=[step * strip.itemsize for step in (filter.group_step, filter.block_step, 1, span)],
    )
    products = _working.array("products", (groups, blocks, _BLOCK, strip_lines), np.float64)
    strip_outputs = products.reshape(-1, strip_lines)[: filter.outputs]

    for first in range(0, lines, strip_lines):
        count = min(strip_lines, lines - first)
        for number, plane in enumerate(read(slice(first, first + count))):
            strip_inputs[:count] = plane
            np.matmul(filter.weights, windows[..., :count], out=products[..., :count])
            levels[:, number, first : first + count] = strip_outputs[:, :count]

    # The doubled weights gave whole half levels, so rounding is done on integers, where it is cheaper.
    levels += 1
    levels >>= 1
    levels.clip(np.int16(0), np.int16(255), out=levels)


def _strip_lines(lines: int, span: int, window: int) -> int:
    """How many lines to filter at a time, so that the strips come out about equal."""
    most = min(max(_STRIP_VALUES // span, 64), _ONE_THREAD_PRODUCTS // (_BLOCK * window))
    strips = math.ceil(lines / max(most, 1))
    return math.ceil(lines / strips)


class _WorkingArrays(threading.local):
    """Each thread's, kept between pictures: the page faults of new ones would add half to the time."""

    def __init__(self) -> None:
        self._kept: dict[str, Array] = {}

    def array(self, name: str, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        """Holds zeros, or what was last written under this name."""
        size = math.prod(shape)
        values = self._kept.get(name)
        if values is None or values.size < size:
            values = np.zeros(size, dtype)
            if values.nbytes <= _MOST_KEPT_BYTES:
                self._kept[name] = values
        return values[:size].reshape(shape)


_working = _WorkingArrays()
