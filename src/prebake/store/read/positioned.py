"""Reading shards by positioned reads, with a bounded number of open files, for a cache that outgrows memory."""

import os
import threading
import weakref
from collections import OrderedDict
from io import FileIO

import numpy as np

from prebake.store.read.base import Lend, Reader
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_OPEN_FILES = 64


class PositionedReader(Reader):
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
