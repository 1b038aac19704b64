"""Reading one encoder's entries by slot, each checked the first time that it is read."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, TypeAlias, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from prebake.errors import CorruptCacheError, PrebakeError, printable
from prebake.store.format.documents import REMEDY, damaged
from prebake.store.format.index import FieldIndex, Index, index_path
from prebake.store.format.schema import EncoderRecord
from prebake.store.format.shard import check_copy
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.base import Reader
from prebake.store.read.mapped import MappedReader
from prebake.store.read.positioned import PositionedReader
from prebake.store.read.ranges import ExtentReader, places_of
from prebake.store.storage.base import Storage
from prebake.store.storage.remote import RemoteStorage
from prebake.store.tensor import DTYPES, Array, Shape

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


class _Field:
    def __init__(self, index: FieldIndex) -> None:
        self.index = index
        self.shapes: list[Shape] = [tuple(shape) for shape in index.shapes.tolist()]
        self.sizes = index.sizes()
        self.checked = np.zeros(len(index.offsets), bool)


class _Located:
    """All that depends on one index, so that a reload swaps it in a single step."""

    def __init__(self, snapshot: Snapshot, index: Index, method: Method) -> None:
        self.index, self.access = index, Access(snapshot.storage, index, method)
        self.fields, self.reader = {name: _Field(field) for name, field in index.fields.items()}, self.access.reader


class Entries:
    def __init__(
        self, snapshot: Snapshot, record: EncoderRecord, index: Index, method: Method, checksums: bool
    ) -> None:
        self._snapshot, self._record, self._method = snapshot, record, method
        self._checksums = checksums or method == "extents"
        self._located = _Located(snapshot, index, method)

    def expect(self, names: Sequence[str], slots: Array) -> list[Fetch]:
        """The fetches that would have these fields of these slots at hand."""
        return self._located.access.expect(names, slots)

    def field(self, name: str) -> FieldIndex:
        return self._located.index.fields[name]

    def identities(self, name: str, slots: Array) -> Array:
        """Two columns that are equal where slots share an entry."""
        return np.column_stack([self._located.index.shard_ids[slots], self.field(name).offsets[slots]])

    def read(self, name: str, slots: Array, length: int | None = None) -> tuple[Array, Shape]:
        """A new uint8 row for each slot, and their shape. `length` pads the first axis with zeros."""
        # A local copy that has gone bad is dropped, and fetched once more.
        for last in (True,) if self._snapshot.storage.root else (False, False, True):
            try:
                return self._read(self._located, name, slots, length)
            except FileNotFoundError:
                break
            except CorruptCacheError:
                if last:
                    raise
                if self._method != "extents":
                    self._located = _Located(self._snapshot, self._located.index, self._method)
        # gc or a repair may have moved the entries. Failing that, the shards themselves have the last word.
        self._snapshot.require()
        index, reindex = self._snapshot.index, self._snapshot.reindex
        for locate in (index, index, reindex, index) if self._snapshot.storage.lists else (index,):
            self._located = _Located(self._snapshot, locate(self._record), self._method)
            with suppress(FileNotFoundError):
                return self._read(self._located, name, slots, length)
        raise CorruptCacheError(f"{self._snapshot.storage.label}: a shard of {self._record.name} is missing. {REMEDY}")

    def _read(self, located: _Located, name: str, slots: Array, length: int | None) -> tuple[Array, Shape]:
        field = located.fields[name]
        shards, offsets = located.index.shard_ids.take(slots), field.index.offsets.take(slots)
        seen = field.checked.take(slots)
        fresh = None if np.count_nonzero(seen) == len(seen) else np.flatnonzero(~seen)
        if fresh is not None:
            self._check_ranges(located, field, slots[fresh])
        kinds = field.index.shape_ids.take(slots) if len(field.shapes) > 1 or length is not None else None
        kind = 0 if kinds is None else kinds[0]
        shape = field.shapes[kind]
        if kinds is not None and length is not None:
            shape = (length, *shape[1:])
            unit, counts = math.prod(shape[1:]) * DTYPES[field.index.dtype].size, field.index.shapes[kinds, 0]
            self._require(counts.max() <= length and (counts * unit == field.sizes[kinds]).all())
            out = located.reader.padded(shards, offsets, counts, unit, length)
        else:
            self._require(kinds is None or (kinds == kind).all())
            out = located.reader.gather(shards, offsets, int(field.sizes[kind]))
        if fresh is not None:
            if self._checksums:
                self._check_sums(located, field, out, fresh, slots[fresh])
            field.checked[slots[fresh]] = self._method != "extents"  # whose next read is of another copy
        return out, shape

    def _require(self, condition: object) -> None:
        if not condition:
            raise damaged(self._snapshot.storage, index_path(self._record.keys), "it does not fit the snapshot")

    def _check_ranges(self, located: _Located, field: _Field, slots: Array) -> None:
        shards = located.index.shard_ids[slots]
        if shards.min() < 0:
            raise CorruptCacheError(
                f"{self._snapshot.storage.label}: {self._name(slots[shards.argmin()])} is in no shard "
                f"(was one deleted or damaged?). {REMEDY}"
            )
        numbers, places = np.unique(shards, return_inverse=True)
        limits = np.array([located.reader.open(number) for number in numbers.tolist()])[places]
        beyond = field.index.offsets[slots] + field.sizes[field.index.shape_ids[slots]] > limits
        if beyond.any():
            located.access.forget(shards[beyond.argmax()], 0)
            raise self._damage(located, slots[beyond.argmax()], "lies past the end of the file")

    def _check_sums(self, located: _Located, field: _Field, out: Array, rows: Array, slots: Array) -> None:
        data, starts = out.reshape(-1).data, rows * out.shape[1]
        bounds = zip(starts.tolist(), (starts + field.sizes[field.index.shape_ids[slots]]).tolist(), strict=True)
        sums = np.array([xxh3_64_intdigest(data[start:stop]) for start, stop in bounds], np.uint64)
        wrong = sums != field.index.checksums[slots]
        if wrong.any():
            for slot in slots[wrong].tolist():
                located.access.forget(located.index.shard_ids[slot], field.index.offsets[slot])
            raise self._damage(located, slots[wrong.argmax()], "fails its checksum")

    def _damage(self, located: _Located, slot: int, cause: str) -> CorruptCacheError:
        path = located.index.shards[located.index.shard_ids[slot]][0]
        return damaged(self._snapshot.storage, path, f"{self._name(slot)} {cause}")

    def _name(self, slot: int) -> str:
        rows = self._snapshot.rows
        if slot >= rows.slots.count(self._record.varies):
            return f"the {self._record.name} entry of the empty caption"
        owner = rows.slots.locate(self._record.varies, np.array([slot]))[0]
        return f"the {self._record.name} entry of {printable(rows.take('id', owner)[0])}"
