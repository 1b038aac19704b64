"""How an index's shards are reached: mapped, read in place, copied here whole, or fetched in stretches."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from prebake.errors import PrebakeError
from prebake.store.documents import damaged
from prebake.store.extents import ExtentReader, places_of
from prebake.store.index import Index
from prebake.store.readers import MappedReader, PositionedReader, Reader
from prebake.store.remote import RemoteStorage
from prebake.store.shard import check_copy
from prebake.store.storage import Storage
from prebake.store.tensor import Array

Method: TypeAlias = Literal["mmap", "pread", "extents"]
Fetch: TypeAlias = Callable[[], object]
_MOST_MAPS = 16_000  # Linux allows a process 65,530
_Out = TypeVar("_Out")


def choose_methods(caches: Sequence[tuple[Storage, Sequence[Index]]], asked: str, copies: bool) -> list[Method]:
    """For each of some caches that are read together, and so share the local disk, the memory and the maps.

    Without `copies`, a remote cache is read entry by entry, as suits a look at a few rows.
    """
    remote_bytes = _bytes([cache for cache in caches if isinstance(cache[0], RemoteStorage)])
    in_extents = [
        isinstance(storage, RemoteStorage) and (not copies or remote_bytes > 0.9 * storage.mirror.room())
        for storage, _ in caches
    ]
    whole = [cache for cache, extents in zip(caches, in_extents, strict=True) if not extents]
    maps = sum(len(index.shards) for _, indexes in whole for index in indexes)
    fits = maps <= _MOST_MAPS and _bytes(whole) <= _memory() // 2
    method: Method = "mmap" if asked == "mmap" or (asked == "auto" and fits) else "pread"
    return ["extents" if extents else method for extents in in_extents]


def _bytes(caches: Sequence[tuple[Storage, Sequence[Index]]]) -> int:
    """Views of one cache map its shards again, but share their pages and their local copies."""
    sizes = {
        (storage.label, path): size for storage, indexes in caches for index in indexes for path, size in index.shards
    }
    return sum(sizes.values())


def _memory() -> int:
    total = 8 << 30
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError), open(limit) as file:
            total = min(total, int(file.read()))
    return total


def _lend(storage: Storage, index: Index, shard: int, use: Callable[[str], _Out]) -> _Out:
    path = index.shards[shard][0]
    if not isinstance(storage, RemoteStorage):
        return storage.load(path, use)
    try:
        return storage.load(path, use, partial(check_copy, path))
    except PrebakeError:  # a newer format is no damage
        raise
    except ValueError as error:
        raise damaged(storage, path, f"the file is damaged ({error})") from error


class Access:
    def __init__(self, storage: Storage, index: Index, method: Method) -> None:
        self._storage, self._index = storage, index
        self.reader: Reader
        if method == "extents" and isinstance(storage, RemoteStorage):
            self.reader = ExtentReader(storage, index.shards)
        elif method == "mmap":
            self.reader = MappedReader(partial(_lend, storage, index), len(index.shards))
        else:
            self.reader = PositionedReader(storage, partial(_lend, storage, index))

    def expect(self, names: Sequence[str], slots: Array) -> list[Fetch]:
        slots = slots[self._index.shard_ids[slots] >= 0]
        shards, fields = self._index.shard_ids[slots], [self._index.fields[name] for name in names]
        if not isinstance(self.reader, ExtentReader):
            numbers, firsts = np.unique(shards, return_index=True)
            return [
                partial(_lend, self._storage, self._index, each, str) for each in numbers[firsts.argsort()].tolist()
            ]
        return self.reader.expect(
            np.concatenate([places_of(shards, field.offsets[slots]) for field in fields]),
            np.concatenate([field.sizes()[field.shape_ids[slots]] for field in fields]),
            np.concatenate([field.checksums[slots] for field in fields]),
        )

    def forget(self, shard: int, offset: int) -> None:
        """Drop the local copy, if there is one, of an entry that was found damaged."""
        if isinstance(self.reader, ExtentReader):
            self.reader.forget(shard, offset)
        elif isinstance(self._storage, RemoteStorage):
            self._storage.mirror.forget(self._storage.describe(self._index.shards[shard][0]))
