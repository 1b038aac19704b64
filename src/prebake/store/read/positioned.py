"""Reading shards by positioned reads, with a bounded number of open files, for a cache that outgrows memory."""

import errno
import os
import threading
import weakref
from collections import OrderedDict, defaultdict
from io import FileIO

from prebake.store.read.base import Lend, Reader
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_OPEN_FILES = 64


class PositionedReader(Reader):
    """Reads only what is asked for, which a map does not, and survives a file that shrinks."""

    def __init__(self, storage: Storage, lend: Lend) -> None:
        self._storage = storage
        self._lend = lend
        self._sizes: dict[int, int] = {}
        weakref.finalize(self, _POOL.release, id(self))

    def open(self, shard: int) -> int:
        if shard not in self._sizes:
            self._sizes[shard] = self._lend(shard, os.path.getsize)
        return self._sizes[shard]

    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array:
        flat, width = out.reshape(-1).data, out.shape[1]
        wanted: dict[int, list[tuple[memoryview, int]]] = defaultdict(list)
        for row, (shard, offset, size) in enumerate(
            zip(shards.tolist(), offsets.tolist(), sizes.tolist(), strict=True)
        ):
            wanted[shard].append((flat[row * width : row * width + size], offset))
        numbers = sorted(wanted)
        with self._storage.reading("shards"):
            for first in range(0, len(numbers), _OPEN_FILES // 2):
                some = {shard: wanted[shard] for shard in numbers[first : first + _OPEN_FILES // 2]}
                try:
                    self._read_ranges(some)
                except OSError as error:
                    if error.errno != errno.ESTALE:
                        raise
                    # Another machine has replaced or deleted a shard. Opening it by name tells which.
                    _POOL.release(id(self))
                    self._read_ranges(some)
        return out

    def _read_ranges(self, wanted: dict[int, list[tuple[memoryview, int]]]) -> None:
        """Fill each target from its offset, in as many shards as may be open together."""
        late = []
        for shard, ranges in wanted.items():
            file = _POOL.get(id(self), shard, self._lend)
            late += [(file, target, offset) for target, offset in ranges if not _read_cached(file, target, offset)]
        if hasattr(os, "posix_fadvise"):
            # Announcing them all first lets the disk work on them together.
            for file, target, offset in late:
                os.posix_fadvise(file.fileno(), offset, len(target), os.POSIX_FADV_WILLNEED)
        for file, target, offset in late:
            _read(file, target, offset)


def _read_cached(file: FileIO, target: memoryview, offset: int) -> bool:
    """Whether the page cache had the whole range."""
    try:
        return os.preadv(file.fileno(), [target], offset, os.RWF_NOWAIT) == len(target)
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
