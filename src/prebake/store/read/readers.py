"""Two ways to copy byte ranges out of many shards, both with a bounded number of open files."""

import mmap
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from io import FileIO
from types import SimpleNamespace
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa

from prebake.store.storage.base import Storage, mapped
from prebake.store.tensor import Array

_OPEN_FILES = 64
_LARGEST_UNIT = 1 << 16
_Out = TypeVar("_Out")


class Reader(Protocol):
    """Callers `open` a shard, and check ranges against the size that it returns, before they copy."""

    def open(self, shard: int) -> int: ...

    def gather(self, shards: Array, offsets: Array, size: int) -> Array:
        """A new (ranges, size) uint8 array."""

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        """A new (ranges, length x unit) array: `counts` units from each offset, and then zeros."""


class Lend(Protocol):
    def __call__(self, shard: int, use: Callable[[str], _Out], /) -> _Out:
        """Call `use` with the path of a local file that is this shard."""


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


class CopyingReader(ABC):
    def gather(self, shards: Array, offsets: Array, size: int) -> Array:
        out = np.empty((len(shards), size), np.uint8)
        return self._fill(out, shards, offsets, np.full(len(shards), size))

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        return self._fill(np.zeros((len(shards), length * unit), np.uint8), shards, offsets, counts * unit)

    @abstractmethod
    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array: ...


class PositionedReader(CopyingReader):
    """Reads only what is asked for, which a map does not, and survives a file that shrinks."""

    def __init__(self, storage: Storage, lend: Lend) -> None:
        self._storage, self._lend = storage, lend
        self._sizes: dict[int, int] = {}
        weakref.finalize(self, _POOL.release, id(self))

    def open(self, shard: int) -> int:
        if shard not in self._sizes:
            self._sizes[shard] = self._lend(shard, os.path.getsize)
        return self._sizes[shard]

    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array:
        target, width = out.reshape(-1).data, out.shape[1]
        order = np.argsort(shards, kind="stable")
        ranges = list(
            zip(*(each.tolist() for each in (order, shards[order], offsets[order], sizes[order])), strict=True)
        )
        numbers = np.unique(shards)
        start = 0
        for first in range(0, len(numbers), _OPEN_FILES // 2):
            group = numbers[first : first + _OPEN_FILES // 2].tolist()
            stop = int(np.count_nonzero(shards <= group[-1]))
            with self._storage.reading("shards"):
                files = {shard: _POOL.get(id(self), shard, self._lend) for shard in group}
                late = [each for each in ranges[start:stop] if not _read_cached(files[each[1]], target, width, *each)]
                # Announcing them all first lets the disk work on them together.
                for _, shard, offset, size in late if hasattr(os, "posix_fadvise") else ():
                    os.posix_fadvise(files[shard].fileno(), offset, size, os.POSIX_FADV_WILLNEED)
                for row, shard, offset, size in late:
                    _read(files[shard], target[row * width : row * width + size], offset)
            start = stop
        return out


def _read_cached(file: FileIO, target: memoryview, width: int, row: int, _: int, offset: int, size: int) -> bool:
    """Whether the page cache had the whole range."""
    try:
        return os.preadv(file.fileno(), [target[row * width : row * width + size]], offset, os.RWF_NOWAIT) == size
    except (AttributeError, OSError, NotImplementedError):
        return False


def _read(file: FileIO, target: memoryview, offset: int) -> None:
    while len(target):
        if hasattr(os, "preadv"):
            count = os.preadv(file.fileno(), [target], offset)
        else:
            with _POOL.lock:
                file.seek(offset)
                count = file.readinto(target) or 0
        if not count:
            raise OSError(f"{os.path.basename(file.name)} ends early")
        target, offset = target[count:], offset + count


class _Descriptor(FileIO):
    """Closes quietly when its last user lets go, so that eviction cannot pull it from under a read."""

    def __del__(self) -> None:
        self.close()


class _FilePool:
    """One for the process, so that the bound holds however many caches and encoders are read."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()
        self._files: OrderedDict[tuple[int, int], FileIO] = OrderedDict()

    def get(self, owner: int, shard: int, lend: Lend) -> FileIO:
        key = owner, shard
        file = self._files.get(key) or lend(shard, _Descriptor)  # outside the lock, since it may be a download
        with self.lock:
            self._files[key] = file
            self._files.move_to_end(key)
            if len(self._files) > _OPEN_FILES:
                self._files.popitem(last=False)
        return file

    def release(self, owner: int) -> None:
        with self.lock:
            for key in [key for key in list(self._files) if key[0] == owner]:
                self._files.pop(key, None)


_POOL = _FilePool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.reset)
