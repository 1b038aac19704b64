"""Collects one encoder's entries and seals them into shards."""

import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, TypeAlias

import numpy as np
import xxhash
from xxhash import xxh3_64_intdigest

from prebake.errors import EncoderError
from prebake.store.format.container import entry_bytes, make_header
from prebake.store.format.documents import damaged
from prebake.store.format.shard import SHARD_FORMAT, FieldTable, Shard, parse_shard
from prebake.store.storage.base import TEMPORARY, Storage
from prebake.store.tensor import DTYPES, Array, RawTensor, Shape

SHARD_BYTES = 256 << 20
SHARD_SECONDS = 30.0
_ENTRY_OVERHEAD = 64  # tiny entries must fill a shard too, since their table is held in memory


@dataclass
class _Field:
    dtype: str
    spool: IO[bytes]
    shapes: list[Shape] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)

    def stored_shape(self) -> Shape:
        if len(set(self.shapes)) == 1:
            return (len(self.shapes), *self.shapes[0])
        return (sum(map(math.prod, self.shapes)),)


class ShardWriter:
    """Data is spooled to disk as it comes, so memory holds only the table. For one thread at a time."""

    def __init__(
        self, storage: Storage, name: str, fingerprint: str, about: Mapping[str, Any], limit: int, timed: bool = True
    ) -> None:
        self._seconds = SHARD_SECONDS if timed else math.inf
        self.sealed: list[Shard] = []
        self._storage, self._name, self._limit = storage, name, limit
        self._metadata = {"format": str(SHARD_FORMAT), "fingerprint": fingerprint, "about": json.dumps(about)}
        self._layout: dict[str, tuple[str, int]] | None = None
        self._fields: dict[str, _Field] = {}
        self.discard()

    def add(self, key: bytes, tensors: Mapping[str, RawTensor], note: str = "", place: int = 0) -> None:
        """A shard holds its entries in order of `place`, so that a run of rows is one range of bytes."""
        self._check_layout(tensors)
        with self._storage.writing(TEMPORARY):
            for name, tensor in tensors.items():
                if name not in self._fields:
                    self._fields[name] = _Field(tensor.dtype, self._storage.spool())
                target = self._fields[name]
                target.spool.write(tensor.data.data)
                target.shapes.append(tensor.shape)
                target.checksums.append(xxhash.xxh3_64_intdigest(tensor.data.data))
                self._bytes += len(tensor.data)
        self._entries.append((key, note))
        self._places.append(place)
        self._grew()

    def reject(self, key: bytes, reason: str) -> None:
        self._rejected.append((key, reason))
        self._grew()

    def seal_if_due(self) -> None:
        if self._bytes >= self._limit or time.monotonic() >= self._deadline:
            self.seal()

    def seal(self) -> None:
        if not self._entries and not self._rejected:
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
        self._entries: list[tuple[bytes, str]] = []
        self._rejected: list[tuple[bytes, str]] = []
        self._places: list[int] = []
        self._bytes = 0
        self._deadline = math.inf

    def _grew(self) -> None:
        self._bytes += _ENTRY_OVERHEAD
        self._deadline = min(self._deadline, time.monotonic() + self._seconds)
        self.seal_if_due()

    def _check_layout(self, tensors: Mapping[str, RawTensor]) -> None:
        layout = {name: (tensor.dtype, len(tensor.shape)) for name, tensor in tensors.items()}
        if self._layout is None:
            self._layout = layout
        elif layout != self._layout:
            raise EncoderError(
                f"{self._name}: every entry must have the same tensors, dtypes and numbers of axes, "
                f"but {self._layout} was followed by {layout}."
            )

    def _front(self, names: list[str], order: Array) -> bytes:
        texts: dict[str, int] = {"": 0}
        table: dict[str, Array] = {}
        for prefix, pairs in (("", [self._entries[at] for at in order.tolist()]), ("rejected_", self._rejected)):
            keys = np.frombuffer(b"".join(key for key, _ in pairs), np.uint8)
            notes = [texts.setdefault(note, len(texts)) for _, note in pairs]
            table[f"{prefix}keys"] = keys.reshape(-1, 16)
            table[f"{prefix}notes"] = np.array(notes, np.int64)
        for name, spooled in self._fields.items():
            table[f"{name}.shapes"] = np.array(spooled.shapes, np.int64)[order]
            table[f"{name}.checksums"] = np.array(spooled.checksums, np.uint64)[order]
        tensors: dict[str, tuple[str, Shape]] = {name: (array.dtype.name, array.shape) for name, array in table.items()}
        for name in names:
            tensors[f"{name}.data"] = (self._fields[name].dtype, self._fields[name].stored_shape())
        metadata = {"fields": json.dumps(list(self._fields)), "notes": json.dumps(list(texts))}
        header = make_header(tensors, self._metadata | metadata)
        return header + b"".join(array.tobytes() for array in table.values())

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


def read_entry(storage: Storage, shard: Shard, number: int) -> dict[str, RawTensor]:
    return {name: _tensor(storage, shard, table, number) for name, table in shard.fields.items()}


def _tensor(storage: Storage, shard: Shard, table: FieldTable, number: int) -> RawTensor:
    size = int(entry_bytes(table.shapes[number : number + 1], table.dtype)[0])
    data = storage.read(shard.path, int(table.offsets[number]), size)
    if len(data) != size or xxh3_64_intdigest(data) != table.checksums[number]:
        raise damaged(storage, shard.path, "an entry fails its checksum")
    return RawTensor(table.dtype, tuple(table.shapes[number].tolist()), np.frombuffer(data, np.uint8))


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
