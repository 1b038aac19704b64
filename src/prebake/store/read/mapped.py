"""Reading shards through memory maps, for a cache that fits in memory."""

import mmap
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebake.store.read.base import Copier, Lend, Reader
from prebake.store.storage.base import mapped
from prebake.store.tensor import Array

# Of a padded entry's positions, in bytes. Outside these, copying entry by entry is quicker than by position.
_SMALLEST_UNIT = 128
_LARGEST_UNIT = 1 << 16


class _Window(NamedTuple):
    """All maps as one array, in which row i is some number of bytes from the address `low` + i.

    Indexing it gathers from any number of shards in one call, without the GIL. Its rows between the
    maps are not readable, so it must only ever be indexed with checked ranges.
    """

    low: int
    rows: Array


class MappedReader(Reader):
    """Keeps every shard that it has opened mapped, and none of them open."""

    def __init__(self, lend: Lend, shards: int) -> None:
        self._lend = lend
        self._views: dict[int, memoryview] = {}
        self._addresses = np.zeros(shards, np.int64)
        self._zeros = pa.py_buffer(mmap.mmap(-1, _LARGEST_UNIT))  # a map, so that it lies near the others
        self._low = self._zeros.address
        self._high = self._zeros.address + _LARGEST_UNIT
        self._windows: dict[int, _Window] = {}  # by the size of their rows
        self._lock = threading.Lock()

    def open(self, shard: int) -> int:
        with self._lock:
            if shard not in self._views:
                buffer = self._lend(shard, mapped)
                if buffer.size:
                    self._low = min(self._low, buffer.address)
                    self._high = max(self._high, buffer.address + buffer.size)
                    self._addresses[shard] = buffer.address
                    self._windows = {}
                self._views[shard] = memoryview(buffer).cast("B") if buffer.size else memoryview(b"")
        return len(self._views[shard])

    def copier(self, shards: Array, offsets: Array) -> Copier:
        addresses = self._addresses.take(shards) + offsets
        one_by_one = super().copier(shards, offsets)

        def copy(span: slice, size: int) -> Array:
            window = self._window(size)
            return one_by_one(span, size) if window is None else window.rows[addresses[span] - window.low]

        return copy

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        window = self._window(unit) if _SMALLEST_UNIT <= unit <= _LARGEST_UNIT else None
        if window is None:
            return super().padded(shards, offsets, counts, unit, length)
        positions = np.arange(length)
        starts = self._addresses[shards] + offsets - window.low
        padding = self._zeros.address - window.low
        places = np.where(positions < counts[:, None], starts[:, None] + positions * unit, padding)
        rows: Array = window.rows[places].reshape(len(shards), length * unit)
        return rows

    def _window(self, size: int) -> _Window | None:
        """None where numpy could not count its bytes."""
        if window := self._windows.get(size):
            return window
        with self._lock:
            extent = self._high - self._low
            if not 0 < extent * size < 1 << 62:
                return None
            interface = {
                "version": 3,
                "typestr": "|u1",
                "data": (self._low, True),
                "shape": (extent - size + 1, size),
                "strides": (1, 1),
            }
            owner = SimpleNamespace(__array_interface__=interface)
            self._windows[size] = _Window(self._low, np.asarray(owner))
            return self._windows[size]

    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array:
        target = out.reshape(-1).data
        ranges = zip(shards.tolist(), offsets.tolist(), sizes.tolist(), strict=True)
        for row, (shard, offset, size) in enumerate(ranges):
            start = row * out.shape[1]
            target[start : start + size] = self._views[shard][offset : offset + size]
        return out
