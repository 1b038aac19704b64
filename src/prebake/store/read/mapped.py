"""Reading shards through memory maps, for a cache that fits in memory."""

import mmap
import threading
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from prebake.store.read.base import Lend
from prebake.store.storage.base import mapped
from prebake.store.tensor import Array

_LARGEST_UNIT = 1 << 16


class MappedReader:
    def __init__(self, lend: Lend, shards: int) -> None:
        self._lend = lend
        self._views: dict[int, memoryview] = {}
        self._addresses = np.zeros(shards, np.int64)
        self._zeros = pa.py_buffer(mmap.mmap(-1, _LARGEST_UNIT))  # a map, so that it lies near the others
        self._span = self._zeros.address, self._zeros.address + _LARGEST_UNIT
        self._windows: dict[int, tuple[int, Array]] = {}
        self._lock = threading.Lock()

    def open(self, shard: int) -> int:
        with self._lock:
            if shard not in self._views:
                buffer = self._lend(shard, mapped)
                if buffer.size:
                    low, high = self._span
                    self._span = min(low, buffer.address), max(high, buffer.address + buffer.size)
                    self._addresses[shard] = buffer.address
                    self._windows = {}
                self._views[shard] = memoryview(buffer).cast("B") if buffer.size else memoryview(b"")
        return len(self._views[shard])

    def gather(self, shards: Array, offsets: Array, size: int) -> Array:
        found = self._windows.get(size) or self._window(size)
        if found is None:
            out = np.empty((len(shards), size), np.uint8)
            return self._fill(out, shards, offsets, np.full(len(shards), size))
        places = self._addresses.take(shards)
        places += offsets
        places -= found[0]
        rows: Array = found[1][places]
        return rows

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        found = (self._windows.get(unit) or self._window(unit)) if 128 <= unit <= _LARGEST_UNIT else None
        if found is None:
            return self._fill(np.zeros((len(shards), length * unit), np.uint8), shards, offsets, counts * unit)
        steps, starts = np.arange(length), self._addresses.take(shards) + offsets
        places = np.where(steps < counts[:, None], starts[:, None] + steps * unit, self._zeros.address)
        rows: Array = found[1][places - found[0]].reshape(len(shards), length * unit)
        return rows

    def _window(self, size: int) -> tuple[int, Array] | None:
        """All maps as one array, in which row i is the `size` bytes from the lowest address plus i.

        Indexing it gathers from any number of shards in one call, without the GIL. Its rows between the
        maps are not readable, so it must only ever be indexed with checked ranges.
        """
        with self._lock:
            low, high = self._span
            if not 0 < (high - low) * size < 1 << 62:
                return None
            layout = {"data": (low, True), "shape": (high - low - size + 1, size), "strides": (1, 1)}
            interface = SimpleNamespace(__array_interface__={"version": 3, "typestr": "|u1", **layout})
            self._windows[size] = low, np.asarray(interface)
            return self._windows[size]

    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array:
        target, width, views = out.reshape(-1).data, out.shape[1], self._views
        for row, (shard, offset, size) in enumerate(
            zip(shards.tolist(), offsets.tolist(), sizes.tolist(), strict=True)
        ):
            target[row * width : row * width + size] = views[shard][offset : offset + size]
        return out
