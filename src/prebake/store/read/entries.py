"""Reading one encoder's entries by slot, each checked the first time that it is read, and choosing how."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from prebake._memory import total_memory
from prebake.errors import CorruptCacheError, PrebakeError, printable
from prebake.store.format.documents import REMEDY, damaged
from prebake.store.format.index import FieldIndex, Index, index_path
from prebake.store.format.schema import EncoderRecord, prompt_id
from prebake.store.format.shard import check_copy
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.base import Copier, Reader
from prebake.store.read.mapped import MappedReader
from prebake.store.read.positioned import PositionedReader
from prebake.store.read.ranges import ExtentReader, places_of
from prebake.store.storage.base import Storage
from prebake.store.storage.remote import RemoteStorage
from prebake.store.tensor import DTYPES, Array, Shape

Method: TypeAlias = Literal["mmap", "pread", "extents"]
Fetch: TypeAlias = Callable[[], object]
Stack: TypeAlias = tuple[Array, Shape]  # a new uint8 row for each entry, and the shape of one
_MOST_MAPS = 16_000  # Linux allows a process 65,530
_TINY_ENTRY = 64  # bytes, up to which copying a batch's entries costs less than asking for them
_REMOTE_ATTEMPTS = 3
_Out = TypeVar("_Out")


def choose_methods(caches: Sequence[tuple[Storage, Sequence[Index]]], asked: str, copies: bool) -> list[Method]:
    """For each of some caches that are read together, and so share the local disk, the memory and the maps.

    Without `copies`, a remote cache is read entry by entry, as suits a look at a few rows.
    """
    remote_bytes = _bytes([(storage, indexes) for storage, indexes in caches if isinstance(storage, RemoteStorage)])

    def in_extents(storage: Storage) -> bool:
        if not isinstance(storage, RemoteStorage):
            return False
        return not copies or remote_bytes > 0.9 * storage.disk_cache.room()

    partly = [in_extents(storage) for storage, _ in caches]
    whole = [cache for cache, extents in zip(caches, partly, strict=True) if not extents]
    maps = sum(len(index.shards) for _, indexes in whole for index in indexes)
    fits = maps <= _MOST_MAPS and _bytes(whole) <= total_memory() // 2
    method: Method = "mmap" if asked == "mmap" or (asked == "auto" and fits) else "pread"
    return ["extents" if extents else method for extents in partly]


def _bytes(caches: Sequence[tuple[Storage, Sequence[Index]]]) -> int:
    """Views of one cache map its shards again, but share their pages and their local copies."""
    sizes = {}
    for storage, indexes in caches:
        for index in indexes:
            for path, size in index.shards:
                sizes[storage.label, path] = size
    return sum(sizes.values())


class Entries:
    """One encoder's entries in one snapshot. They are followed if gc or a repair moves them."""

    def __init__(
        self, snapshot: Snapshot, record: EncoderRecord, index: Index, method: Method, checksums: bool
    ) -> None:
        self._snapshot = snapshot
        self._record = record
        self._method = method
        self._checksums = checksums or method == "extents"
        self._opened = _OpenIndex(snapshot.storage, index, method)

    def expect(self, names: Sequence[str], slots: Array) -> list[Fetch]:
        """The fetches that would have these fields of these slots at hand."""
        return self._opened.expect(names, slots)

    def field(self, name: str) -> FieldIndex:
        return self._opened.index.fields[name]

    def identities(self, name: str, slots: Array) -> Array:
        """Two columns that are equal where slots share an entry."""
        return np.column_stack([self._opened.index.shard_ids[slots], self.field(name).offsets[slots]])

    def read(self, name: str, slots: Array, length: int | None = None) -> Stack:
        """One field of these slots. `length` pads the first axis with zeros."""
        storage = self._snapshot.storage
        # A local copy that has gone bad is dropped, and fetched once more.
        for attempts_left in reversed(range(1 if storage.root else _REMOTE_ATTEMPTS)):
            try:
                return self._copy(self._locate(name, slots), slice(None), length)
            except FileNotFoundError:
                break
            except CorruptCacheError:
                if not attempts_left:
                    raise
                if self._method != "extents":
                    self._opened = _OpenIndex(storage, self._opened.index, self._method)
        return self._read_moved(name, slots, length)

    def prepare(self, name: str, slots: Array) -> Callable[[slice, int | None], Stack]:
        """Look up the slots of many batches at once. The result is `read` for a span of them, and for each span once.

        Whatever goes wrong is left to `read`, so that it is mended or reported at the batch that it touches.
        """
        ranges = tiny = None
        if self._snapshot.storage.root:  # to open a remote shard is to wait for it
            with suppress(FileNotFoundError, PrebakeError):
                ranges = self._locate(name, slots)
                if len(ranges.field.sizes) == 1 and ranges.field.sizes[0] <= _TINY_ENTRY:
                    tiny = self._copy(ranges, slice(None), None)

        def read(span: slice, length: int | None) -> Stack:
            if tiny is not None and length is None:
                return tiny[0][span], tiny[1]
            if ranges is not None:
                try:
                    return self._copy(ranges, span, length)
                except (FileNotFoundError, CorruptCacheError):
                    pass
            return self.read(name, slots[span], length)

        return read

    def _read_moved(self, name: str, slots: Array, length: int | None) -> Stack:
        """gc or a repair may have moved the entries, and be moving them still. The shards have the last word."""
        snapshot = self._snapshot
        snapshot.require()
        lookups = [snapshot.index]
        if snapshot.storage.lists:
            lookups += [snapshot.index, snapshot.reindex, snapshot.index]
        for look_up in lookups:
            self._opened = _OpenIndex(snapshot.storage, look_up(self._record), self._method)
            with suppress(FileNotFoundError):
                return self._copy(self._locate(name, slots), slice(None), length)
        raise CorruptCacheError(f"{snapshot.storage.label}: a shard of {self._record.name} is missing. {REMEDY}")

    def _locate(self, name: str, slots: Array) -> "_Ranges":
        opened = self._opened
        field = opened.fields[name]
        shards = opened.index.shard_ids.take(slots)
        offsets = field.index.offsets.take(slots)
        shape_ids = field.index.shape_ids.take(slots) if len(field.shapes) > 1 else np.zeros(len(slots), np.intp)
        checked = field.checked.take(slots)
        unchecked = None if checked.all() else ~checked
        if unchecked is not None:
            self._check_bounds(opened, slots, shards, ends=offsets + field.size_array.take(shape_ids))
        return _Ranges(
            opened=opened,
            field=field,
            slots=slots,
            shards=shards,
            offsets=offsets,
            shape_ids=shape_ids,
            copy=opened.reader.copier(shards, offsets),
            unchecked=unchecked,
        )

    def _copy(self, ranges: "_Ranges", span: slice, length: int | None) -> Stack:
        field = ranges.field
        if length is not None:
            data, shape = self._copy_padded(ranges, span, length)
        else:
            shape_id = 0
            if len(field.shapes) > 1:
                shape_id, *others = set(ranges.shape_ids[span].tolist())
                self._require(not others)
            data, shape = ranges.copy(span, field.sizes[shape_id]), field.shapes[shape_id]
        if ranges.unchecked is not None:
            if self._checksums:
                self._check_sums(ranges, span, data, ranges.unchecked[span], padded=length is not None)
            if self._method != "extents":  # whose next read is of another copy
                field.checked[ranges.slots[span]] = True
        return data, shape

    def _copy_padded(self, ranges: "_Ranges", span: slice, length: int) -> Stack:
        field, shape_ids = ranges.field, ranges.shape_ids[span]
        shape = (length, *field.shapes[shape_ids[0]][1:])
        unit = math.prod(shape[1:]) * DTYPES[field.index.dtype].size
        counts = field.index.shapes[shape_ids, 0]
        self._require(counts.max() <= length and (counts * unit == field.size_array[shape_ids]).all())
        return ranges.opened.reader.padded(ranges.shards[span], ranges.offsets[span], counts, unit, length), shape

    def _require(self, condition: bool) -> None:
        if not condition:
            raise damaged(self._snapshot.storage, index_path(self._record.keys), "it does not fit the snapshot")

    def _check_bounds(self, opened: "_OpenIndex", slots: Array, shards: Array, ends: Array) -> None:
        """Open the shards, and see that each entry ends inside its own."""
        if shards.min() < 0:
            raise CorruptCacheError(
                f"{self._snapshot.storage.label}: {self._name(slots[shards.argmin()])} is in no shard "
                f"(was one deleted or damaged?). {REMEDY}"
            )
        uses = np.bincount(shards)
        shard_sizes = np.empty_like(uses)
        for shard in np.flatnonzero(uses).tolist():
            shard_sizes[shard] = opened.reader.open(shard)
        beyond = ends > shard_sizes.take(shards)
        if beyond.any():
            opened.forget(shards[beyond.argmax()], 0)
            raise self._damage(opened, slots[beyond.argmax()], "lies past the end of the file")

    def _check_sums(self, ranges: "_Ranges", span: slice, data: Array, unchecked: Array, padded: bool) -> None:
        field, slots = ranges.field, ranges.slots[span]
        (rows,) = unchecked.nonzero()
        if len(rows) == len(data) and not padded:
            sums = list(map(xxh3_64_intdigest, data))
        else:
            slots = slots[rows]
            flat = data.reshape(-1).data
            starts = rows * data.shape[1]
            stops = starts + field.size_array[ranges.shape_ids[span][rows]]
            bounds = zip(starts.tolist(), stops.tolist(), strict=True)
            sums = [xxh3_64_intdigest(flat[start:stop]) for start, stop in bounds]
        expected = field.index.checksums[slots]
        if sums != expected.tolist():
            wrong = slots[np.array(sums, np.uint64) != expected].tolist()
            for slot in wrong:
                ranges.opened.forget(ranges.opened.index.shard_ids[slot], field.index.offsets[slot])
            raise self._damage(ranges.opened, wrong[0], "fails its checksum")

    def _damage(self, opened: "_OpenIndex", slot: int, cause: str) -> CorruptCacheError:
        path, _ = opened.index.shards[opened.index.shard_ids[slot]]
        return damaged(self._snapshot.storage, path, f"{self._name(slot)} {cause}")

    def _name(self, slot: int) -> str:
        rows = self._snapshot.rows
        if (beyond := slot - rows.slots.count(self._record.varies)) >= 0:
            owner = prompt_id(beyond) if beyond < len(self._record.prompt_keys) else "the empty caption"
            return f"the {self._record.name} entry of {owner}"
        row = rows.slots.locate(self._record.varies, np.array([slot]))[0]
        return f"the {self._record.name} entry of {printable(rows.take('id', row)[0])}"


class _Field:
    """One named tensor of every entry, and which of them have passed their checks."""

    def __init__(self, index: FieldIndex) -> None:
        self.index = index
        self.shapes: list[Shape] = [tuple(shape) for shape in index.shapes.tolist()]
        self.size_array = index.sizes()
        self.sizes: list[int] = self.size_array.tolist()
        self.checked = np.zeros(len(index.offsets), bool)


class _OpenIndex:
    """An index with a reader of its shards: all that must change in one step when entries move."""

    def __init__(self, storage: Storage, index: Index, method: Method) -> None:
        self._storage = storage
        self.index = index
        self.fields = {name: _Field(field) for name, field in index.fields.items()}
        self.reader: Reader
        if method == "extents" and isinstance(storage, RemoteStorage):
            self.reader = ExtentReader(storage, index.shards)
        elif method == "mmap":
            self.reader = MappedReader(partial(_lend, storage, index), len(index.shards))
        else:
            self.reader = PositionedReader(storage, partial(_lend, storage, index))

    def expect(self, names: Sequence[str], slots: Array) -> list[Fetch]:
        slots = slots[self.index.shard_ids[slots] >= 0]
        shards = self.index.shard_ids[slots]
        if not isinstance(self.reader, ExtentReader):
            in_order_of_use = dict.fromkeys(shards.tolist())
            return [partial(_lend, self._storage, self.index, shard, str) for shard in in_order_of_use]
        fields = [self.index.fields[name] for name in names]
        return self.reader.expect(
            places=np.concatenate([places_of(shards, field.offsets[slots]) for field in fields]),
            sizes=np.concatenate([field.sizes()[field.shape_ids[slots]] for field in fields]),
            checksums=np.concatenate([field.checksums[slots] for field in fields]),
        )

    def forget(self, shard: int, offset: int) -> None:
        """Drop the local copy, if there is one, of an entry that was found damaged."""
        if isinstance(self.reader, ExtentReader):
            self.reader.forget(shard, offset)
        elif isinstance(self._storage, RemoteStorage):
            path, _ = self.index.shards[shard]
            self._storage.disk_cache.forget(self._storage.describe(path))


class _Ranges(NamedTuple):
    """Where one field of some slots lies. Every range is known to be inside its shard."""

    opened: _OpenIndex
    field: _Field
    slots: Array
    shards: Array
    offsets: Array
    shape_ids: Array
    copy: Copier
    unchecked: Array | None  # which have yet to pass their checksums, if any


def _lend(storage: Storage, index: Index, shard: int, use: Callable[[str], _Out]) -> _Out:
    """Call `use` with the path of a shard, or of a local copy that was checked when it arrived."""
    path, _ = index.shards[shard]
    if not isinstance(storage, RemoteStorage):
        return storage.load(path, use)
    try:
        return storage.load(path, use, partial(check_copy, path))
    except PrebakeError:  # a newer format is no damage
        raise
    except ValueError as error:
        raise damaged(storage, path, f"the file is damaged ({error})") from error
