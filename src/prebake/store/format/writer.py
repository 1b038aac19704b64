"""Sealing one encoder's entries into shards, whether they are new or are moved from other shards."""

import json
import math
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
import xxhash
from xxhash import xxh3_64_intdigest

from prebake.errors import EncoderError
from prebake.store.format.container import entry_bytes, make_header
from prebake.store.format.documents import damaged
from prebake.store.format.shard import SHARD_FORMAT, Shard, parse_shard
from prebake.store.storage.base import TEMPORARY, Storage
from prebake.store.tensor import DTYPES, Array, RawTensor, Shape

SHARD_BYTES = 256 << 20
SHARD_SECONDS = 30.0
_ENTRY_OVERHEAD = 64  # its share of the table
_MOST_ENTRIES = 1 << 17  # in a build's shard, since tiny entries would otherwise hold a huge table in memory


@dataclass
class _Field:
    dtype: str
    spool: IO[bytes]
    shapes: list[Shape] = field(default_factory=list)
    checksums: "array[int]" = field(default_factory=lambda: array("Q"))

    def stored_shape(self) -> Shape:
        if len(set(self.shapes)) == 1:
            return (len(self.shapes), *self.shapes[0])
        return (sum(map(math.prod, self.shapes)),)


class ShardWriter:
    """Data is spooled to disk as it comes, so memory holds only the table. For one thread at a time."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        fingerprint: str,
        about: Mapping[str, Any],
        limit: int,
        timed: bool = True,
        capped: bool = False,
    ) -> None:
        """A `timed` shard is sealed after some seconds. It, or one that is `capped`, also is at so many entries."""
        self._seconds = SHARD_SECONDS if timed else math.inf
        self._most_entries = _MOST_ENTRIES if timed or capped else math.inf
        self.sealed: list[Shard] = []
        self._storage, self._name, self._limit = storage, name, limit
        self._metadata = {"format": str(SHARD_FORMAT), "fingerprint": fingerprint, "about": json.dumps(about)}
        self._layout: dict[str, tuple[str, int]] | None = None
        self._fields: dict[str, _Field] = {}
        self.discard()

    def add(self, key: bytes, tensors: Mapping[str, RawTensor], note: str = "", place: int = 0) -> None:
        """A shard holds its entries in order of `place`, so that a run of rows is one range of bytes."""
        self._append(key, {name: tensor.as_batch() for name, tensor in tensors.items()}, [note], [place])

    def add_batch(
        self, keys: bytes, batches: Mapping[str, RawTensor], notes: Sequence[str], places: Sequence[int]
    ) -> None:
        """`add` for each row of these tensors. The keys are joined."""
        size = _ENTRY_OVERHEAD + sum(len(batch.data) for batch in batches.values()) // len(notes)
        start = 0
        while start < len(notes):
            room = min(math.ceil((self._limit - self._bytes) / size), self._most_entries - len(self._notes))
            stop = start + int(room)
            fitting = {name: batch.take(slice(start, stop)) for name, batch in batches.items()}
            self._append(keys[16 * start : 16 * stop], fitting, notes[start:stop], places[start:stop])
            start = stop

    def _append(
        self, keys: bytes, batches: Mapping[str, RawTensor], notes: Sequence[str], places: Sequence[int]
    ) -> None:
        self._check_layout(batches)
        with self._storage.writing(TEMPORARY):
            for name, batch in batches.items():
                if name not in self._fields:
                    self._fields[name] = _Field(batch.dtype, self._storage.spool())
                target = self._fields[name]
                target.spool.write(batch.data.data)
                target.shapes += [batch.shape[1:]] * len(notes)
                target.checksums.extend(map(xxh3_64_intdigest, batch.by_row()))
                self._bytes += len(batch.data)
        self._keys += keys
        self._notes += notes
        self._places.extend(places)
        self._grew(len(notes))

    def reject(self, key: bytes, reason: str) -> None:
        self._rejected.append((key, reason))
        self._grew(1)

    def seal_if_due(self) -> None:
        full = self._bytes >= self._limit or len(self._notes) >= self._most_entries
        if full or time.monotonic() >= self._deadline:
            self.seal()

    def seal(self) -> None:
        if not self._notes and not self._rejected:
            return
        # Widest type first, so that every tensor is aligned.
        names = sorted(self._fields, key=lambda name: -DTYPES[self._fields[name].dtype].size)
        order = np.argsort(self._places, kind="stable")
        front = self._front(names, order)
        path = f"shards/{self._name}/{xxhash.xxh3_128_hexdigest(front)}.safetensors"
        self._storage.write(path, self._chunks(front, names, order))
        self.sealed.append(parse_shard(path, front))
        self.discard()

    def discard(self) -> None:
        """Drop whatever is not sealed."""
        for spooled in self._fields.values():
            with suppress(OSError):  # closing flushes, which a full disk refuses
                spooled.spool.close()
        self._fields = {}
        self._keys = bytearray()
        self._notes: list[str] = []
        self._rejected: list[tuple[bytes, str]] = []
        self._places = array("q")
        self._bytes = 0
        self._deadline = math.inf

    def _grew(self, entries: int) -> None:
        self._bytes += entries * _ENTRY_OVERHEAD
        self._deadline = min(self._deadline, time.monotonic() + self._seconds)
        self.seal_if_due()

    def _check_layout(self, batches: Mapping[str, RawTensor]) -> None:
        layout = {name: (batch.dtype, len(batch.shape) - 1) for name, batch in batches.items()}
        if self._layout is None:
            self._layout = layout
        elif layout != self._layout:
            raise EncoderError(
                f"{self._name}: every entry must have the same tensors, dtypes and numbers of axes, "
                f"but {self._layout} was followed by {layout}."
            )

    def _front(self, names: list[str], order: Array) -> bytes:
        texts: dict[str, int] = {"": 0}

        def numbered(notes: Iterable[str]) -> Array:
            return np.array([texts.setdefault(note, len(texts)) for note in notes], np.int64)

        table: dict[str, Array] = {
            "keys": np.frombuffer(bytes(self._keys), np.uint8).reshape(-1, 16)[order],
            "notes": numbered(map(self._notes.__getitem__, order.tolist())),
            "rejected_keys": np.frombuffer(b"".join(key for key, _ in self._rejected), np.uint8).reshape(-1, 16),
            "rejected_notes": numbered(reason for _, reason in self._rejected),
        }
        for name, spooled in self._fields.items():
            table[f"{name}.shapes"] = np.array(spooled.shapes, np.int64)[order]
            table[f"{name}.checksums"] = np.array(spooled.checksums, np.uint64)[order]
        tensors: dict[str, tuple[str, Shape]] = {name: (part.dtype.name, part.shape) for name, part in table.items()}
        for name in names:
            tensors[f"{name}.data"] = (self._fields[name].dtype, self._fields[name].stored_shape())
        metadata = {"fields": json.dumps(list(self._fields)), "notes": json.dumps(list(texts))}
        header = make_header(tensors, self._metadata | metadata)
        return header + b"".join(part.tobytes() for part in table.values())

    def _chunks(self, front: bytes, names: list[str], order: Array) -> Iterator[bytes]:
        yield front
        runs = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
        for spooled in (self._fields[name] for name in names):
            starts = np.cumsum([0, *map(math.prod, spooled.shapes)]) * DTYPES[spooled.dtype].size
            for start, stop in (starts[[run[0], run[-1] + 1]].tolist() for run in runs):
                spooled.spool.seek(start)
                for at in range(start, stop, 1 << 20):
                    yield spooled.spool.read(min(stop - at, 1 << 20))


Place: TypeAlias = tuple[Shard, int]  # an entry, by its number in a shard
_CHUNK = 4 << 20  # stays in the processor's cache between the read and the hash


def good_entries(storage: Storage, shard: Shard) -> Array:
    """Whether each entry passes its checksums."""
    good = np.ones(len(shard.keys), bool)
    for table in shard.fields.values():
        starts, sizes = table.offsets.tolist(), entry_bytes(table.shapes, table.dtype).tolist()
        base, chunk, sums = 0, memoryview(b""), []
        for start, size in zip(starts, sizes, strict=True):
            if not base <= start <= start + size <= base + len(chunk):
                base, chunk = start, memoryview(storage.read(shard.path, start, max(size, _CHUNK)))
            sums.append(xxh3_64_intdigest(chunk[start - base : start - base + size]))
        good &= np.array(sums, np.uint64) == table.checksums
    return good


def shard_entry_bytes(shard: Shard) -> Array:
    """With each one's share of the table."""
    sizes = sum(
        (entry_bytes(table.shapes, table.dtype) for table in shard.fields.values()), np.zeros(len(shard.keys), int)
    )
    row = 24 + sum(8 + 8 * table.shapes.shape[1] for table in shard.fields.values())
    return np.asarray(sizes + row)


class StoredTensor(NamedTuple):
    """One field of one entry, with all that it takes to read it and nothing of the rest of its shard."""

    path: str
    offset: int
    size: int
    checksum: int
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, shard: Shard, field: str, number: int) -> "StoredTensor":
        table = shard.fields[field]
        size = int(entry_bytes(table.shapes[number : number + 1], table.dtype)[0])
        offset, checksum = int(table.offsets[number]), int(table.checksums[number])
        return cls(shard.path, offset, size, checksum, table.dtype, tuple(table.shapes[number].tolist()))

    def read(self, storage: Storage) -> RawTensor:
        data = storage.read(self.path, self.offset, self.size)
        if len(data) != self.size or xxh3_64_intdigest(data) != self.checksum:
            raise damaged(storage, self.path, "an entry fails its checksum")
        return RawTensor(self.dtype, self.shape, np.frombuffer(data, np.uint8))


def read_entry(storage: Storage, shard: Shard, number: int) -> dict[str, RawTensor]:
    return {field: StoredTensor.of(shard, field, number).read(storage) for field in shard.fields}


def rewrite(storage: Storage, like: Shard, places: Iterable[Place], rejected: Mapping[bytes, str]) -> list[Shard]:
    """New shards of these entries, which must be alike in fingerprint and layout."""
    about: Mapping[str, Any] = like.about
    writer = ShardWriter(storage, like.path.split("/")[1], like.fingerprint, about, SHARD_BYTES, timed=False)
    try:
        for key, reason in rejected.items():
            writer.reject(key, reason)
        for shard, number in places:
            writer.add(shard.keys[number].tobytes(), read_entry(storage, shard, number), shard.notes[number])
        writer.seal()
    finally:
        writer.discard()
    return writer.sealed
