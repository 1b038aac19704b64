"""Moving one encoder's entries into a copy's shards, a few megabytes at a time, and indexing them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from prebake._progress import Progress
from prebake.errors import CorruptCacheError
from prebake.maintenance.copies.slots import EncoderCopy, Origin, Run, absent_shape, lost_entries, stored_keys
from prebake.store.format.codecs import stored_dtype
from prebake.store.format.documents import damaged, parsing
from prebake.store.format.index import Index, KeyIndex, make_index, read_key_indexes, write_index
from prebake.store.format.shard import Shard, read_shard
from prebake.store.format.writer import SHARD_BYTES, ShardWriter
from prebake.store.keys import first_places
from prebake.store.read.ranges import Extents, places_of
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array, RawTensor

CHUNK_BYTES = 32 << 20
_CHUNK_ENTRIES = 1 << 14


def copy_entries(encoder: EncoderCopy, storage: Storage) -> None:
    """Those that `storage` lacks. Rows that share an entry still do."""
    record, keys = encoder.record, encoder.keys()
    stored = read_key_indexes(storage, [record.fingerprint])[0][record.fingerprint]
    missing = (stored.table().find(keys) < 0) & (first_places(keys) == np.arange(len(keys)))
    writers = _Writers(encoder, storage)
    first = 0
    try:
        with Progress(f"copying {record.name}", int(missing.sum())) as progress:
            for run in encoder.runs:
                wanted = np.flatnonzero(missing[first : first + len(run.keys)])
                first += len(run.keys)
                if len(wanted):
                    _copy_run(run, wanted, writers, progress)
        stored = KeyIndex([*stored.shards, *writers.seal()])
    finally:
        writers.discard()
    write_index(storage, record.keys, make_index(record.name, stored, stored.table().find(keys)))


class _Writers:
    """One for each `about`, since a shard has only one."""

    def __init__(self, encoder: EncoderCopy, storage: Storage) -> None:
        self.columns = encoder.columns
        self._record, self._storage = encoder.record, storage
        self._dtypes = {column.field: stored_dtype(column) for column in encoder.columns}
        self._writers: dict[str, ShardWriter] = {}

    def add(
        self, about: Mapping[str, Any], keys: Array, batches: Mapping[str, RawTensor], notes: Sequence[str]
    ) -> None:
        name = json.dumps(about, sort_keys=True)
        if name not in self._writers:
            record = self._record
            self._writers[name] = ShardWriter(
                self._storage, record.name, record.fingerprint, about, SHARD_BYTES, timed=False, capped=True
            )
        batches = {field: _widened(batches[field], dtype) for field, dtype in self._dtypes.items()}
        # Equal places keep the order in which they come.
        self._writers[name].add_batch(keys.tobytes(), batches, notes, [0] * len(notes))

    def seal(self) -> list[Shard]:
        for writer in self._writers.values():
            writer.seal()
        return [shard for writer in self._writers.values() for shard in writer.sealed]

    def discard(self) -> None:
        for writer in self._writers.values():
            writer.discard()


def _widened(batch: RawTensor, dtype: str) -> RawTensor:
    if batch.dtype == dtype or not len(batch.data):
        return RawTensor(dtype, batch.shape, batch.data)
    values = torch.from_numpy(batch.data).view(getattr(torch, batch.dtype))  # numpy has no bfloat16
    return RawTensor(dtype, batch.shape, values.to(getattr(torch, dtype)).view(torch.uint8).numpy())


def _copy_run(run: Run, wanted: Array, writers: _Writers, progress: Progress) -> None:
    """`wanted` are places in the run, whose keys all differ."""
    keys, origin = run.keys[wanted], run.origin
    if origin is None:
        nothing = np.zeros(0, np.uint8)
        batches = {
            column.field: RawTensor(column.dtype, (1, *absent_shape(column)), nothing) for column in writers.columns
        }
        writers.add({}, keys, batches, [""])
        progress.advance(1)
        return
    key_index = _shards_of(origin, run.slots[wanted])
    entries = key_index.table().find(stored_keys(origin, run.slots[wanted]))
    if entries.min() < 0:
        raise lost_entries(origin)
    index, notes = make_index(origin.record.name, key_index, entries), key_index.notes()
    tables = {shard.path: shard for shard in key_index.shards}
    abouts = [_about(tables[path], origin) for path, _ in index.shards]
    about_ids = np.array([abouts.index(about) for about in abouts], np.int32)[index.shard_ids]
    for chunk in _chunks(index):
        contents = {name: _read(origin.snapshot.storage, index, name, chunk) for name in index.fields}
        for start, stop in _alike(index, about_ids, chunk):
            first, batches = chunk.start + start, {}
            for name, field in index.fields.items():
                data = np.frombuffer(bytearray().join(contents[name][start:stop]), np.uint8)
                shape = field.shapes[field.shape_ids[first]].tolist()
                batches[name] = RawTensor(field.dtype, (stop - start, *shape), data)
            span = slice(first, chunk.start + stop)
            own_notes = [notes.get(entry, "") for entry in entries[span].tolist()]
            writers.add(abouts[about_ids[first]], keys[span], batches, own_notes)
        progress.advance(chunk.stop - chunk.start)


def _shards_of(origin: Origin, slots: Array) -> KeyIndex:
    """The tables of the shards that hold these slots, for their notes and their `about`."""
    snapshot, record, storage = origin.snapshot, origin.record, origin.snapshot.storage

    def tables(index: Index) -> KeyIndex:
        paths = [index.shards[number][0] for number in np.unique(index.shard_ids[slots]).tolist() if number >= 0]
        return KeyIndex(filter(None, storage.each(lambda path: read_shard(storage, path, [record.fingerprint]), paths)))

    try:
        return tables(snapshot.index(record))
    except CorruptCacheError as error:
        if error._kind != "missing" or not storage.lists:
            raise
    return tables(snapshot.reindex(record))  # the index is out of date


def _about(shard: Shard, origin: Origin) -> dict[str, Any]:
    """Nothing has compared one cache's model with another's, so a later spot check must sample each cache's entries."""
    lineage = shard.about.get("lineage", 0)
    is_checked = "precision" in origin.record.identity or origin.record.kind == "function"
    if not is_checked or not isinstance(lineage, int):
        return shard.about
    renumbered = lineage * origin.total + origin.number
    return shard.about | {"lineage": renumbered} if renumbered else shard.about


def _chunks(index: Index) -> Iterator[slice]:
    sizes = np.sum([field.sizes()[field.shape_ids] for field in index.fields.values()], axis=0)
    ends, start = np.cumsum(sizes), 0
    while start < len(ends):
        fitting = int(np.searchsorted(ends, ends[start] + CHUNK_BYTES, "right"))
        stop = min(fitting, start + _CHUNK_ENTRIES)
        yield slice(start, stop)
        start = stop


def _alike(index: Index, about_ids: Array, chunk: slice) -> Iterator[tuple[int, int]]:
    """Spans within a chunk whose entries have the same `about` and the same shapes."""
    labels = np.column_stack([about_ids[chunk], *(field.shape_ids[chunk] for field in index.fields.values())])
    changes = np.flatnonzero((labels[1:] != labels[:-1]).any(axis=1)) + 1
    return pairwise([0, *changes.tolist(), len(labels)])


def _read(storage: Storage, index: Index, name: str, chunk: slice) -> list[memoryview]:
    """One field of each entry, checked. Entries that lie together are read as one range."""
    field = index.fields[name]
    places, sizes = places_of(index.shard_ids[chunk], field.offsets[chunk]), field.sizes()[field.shape_ids[chunk]]
    filled = np.flatnonzero(sizes)
    extents = Extents.of(places[filled], sizes[filled], field.checksums[chunk][filled])

    def fetch(number: int) -> memoryview:
        shard, start, size = extents.span(number)
        path, _ = index.shards[shard]
        with parsing(storage, path):
            content = storage.read(path, start, size)
        if not extents.is_whole(number, content):
            raise damaged(storage, path, "an entry fails its checksum")
        return memoryview(content)

    fetched = list(storage.each(fetch, range(len(extents.firsts) - 1)))
    homes = extents.find(places[filled])
    starts = places[filled] - extents.places[extents.firsts[homes]]
    contents = [memoryview(b"")] * len(sizes)
    for entry, home, start, size in np.column_stack([filled, homes, starts, sizes[filled]]).tolist():
        contents[entry] = fetched[home][start : start + size]
    return contents
