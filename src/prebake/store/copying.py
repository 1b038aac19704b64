"""Checking a shard's entries, and moving good ones into new shards."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from prebake.store.container import entry_bytes
from prebake.store.documents import damaged
from prebake.store.shard import FieldTable, Shard
from prebake.store.storage import Storage
from prebake.store.tensor import Array, RawTensor
from prebake.store.writer import SHARD_BYTES, ShardWriter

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
