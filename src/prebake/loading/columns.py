"""One snapshot's columns, for drawn rows: tensors from the shards or a device, and the rest from its table."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from prebake._int8 import unpack
from prebake.errors import InputError, listed
from prebake.loading.dropout import is_zeroed, uses_dropout_caption
from prebake.loading.metadata import JoinedMetadata, batch_dtype, is_sparse, list_reader, metadata_names
from prebake.store.format.codecs import stored_dtype
from prebake.store.format.index import Index, distinct_rows
from prebake.store.format.schema import Column, Content, EncoderRecord, Slots
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.values import encoding_of, python_values
from prebake.store.read.entries import Entries, Fetch, Method, choose_methods
from prebake.store.tensor import Array, Shape
from prebake.transforms.base import Batch

Values: TypeAlias = Array | list[Any]  # one for each row
Lengths: TypeAlias = Mapping[str, int]  # what each ragged column is padded to
SpanValues: TypeAlias = Callable[[slice], torch.Tensor | list[Any]]
SpanReader: TypeAlias = Callable[[slice, int | None], torch.Tensor]  # takes a span of the slots, and its padded length

_CHUNK_BYTES = 64 << 20
_GEOMETRY = ("original_size", "resized_size", "crop_top_left", "target_size")
_ADDED_BY_LOADER = ("valid", "weight", "dropped", "source")
_FEW_TEXTS = 1 << 19  # up to here, ids and captions are kept as Python strings, which are quicker to index


class Draws(NamedTuple):
    """Rows and what was drawn for each. None stands for the first variant, and for none dropped."""

    rows: Array
    captions: Array | None = None
    variants: Array | None = None
    dropped: Array | None = None

    def part(self, which: Array | slice) -> "Draws":
        return Draws(
            rows=self.rows[which],
            captions=None if self.captions is None else self.captions[which],
            variants=None if self.variants is None else self.variants[which],
            dropped=None if self.dropped is None else self.dropped[which],
        )


@dataclass(frozen=True)
class Reading:
    """A loader's options for reading entries."""

    method: str = "auto"
    checksums: bool = True
    unconditional: str = "auto"
    copies: bool = True  # keep local copies of a remote cache's files
    packed: Collection[str] = ()  # int8 columns to give as they are stored, for the caller to decode


def default_names(contents: Sequence[Content]) -> list[str]:
    """Of one cache or a mix, whose caches differ only in their metadata and their number of references."""
    content = contents[0]
    names = ["id", "caption", *dict.fromkeys(column.name for own in contents for column in own.columns)]
    if content.classes:
        names.append("label")
    if "is_reg" in metadata_names(contents):
        names.append("is_reg")
    if content.buckets[0].size:
        names += _GEOMETRY
    return names


def mask_names(content: Content) -> dict[str, str]:
    """The column that each padding mask belongs to."""
    return {column.padding.mask: column.name for column in content.columns if column.padding and column.padding.mask}


def chosen_names(snapshots: Sequence[Snapshot], wanted: Sequence[str] | None) -> list[str]:
    """What to read. A ragged column's mask comes with it."""
    contents = [snapshot.content for snapshot in snapshots]
    known = default_names(contents)
    if wanted is None:
        return known
    if contents[0].buckets[0].size:
        known.append("flipped")
    known += metadata_names(contents)
    if isinstance(wanted, str):
        wanted = [wanted]
    masks = mask_names(contents[0])
    names = [masks.get(name, name) for name in wanted]
    others = [name for name in names if name not in known and name not in _ADDED_BY_LOADER]
    if unknown := [str(name) for name in others if not is_sparse(snapshots, name)]:
        raise InputError(f"The cache has no column {listed(unknown)}. It has {listed(known, 40)}.")
    return [name for name in dict.fromkeys(names) if name in known or name in others]


def packed_dtypes(contents: Sequence[Content], names: Sequence[str]) -> dict[str, torch.dtype]:
    """What each int8 column decodes to, if all the caches store it alike, so that their bytes can share a batch."""
    columns = [column for content in contents for column in content.columns if column.name in names]
    return {
        column.name: getattr(torch, column.dtype)
        for column in columns
        if all((own.codec, own.dtype) == ("int8", column.dtype) for own in columns if own.name == column.name)
    }


def decoded(stored: torch.Tensor, column: Column) -> torch.Tensor:
    return unpack(stored, getattr(torch, column.dtype)) if column.codec == "int8" else stored


def in_spans(values: Values) -> SpanValues:
    """For values that were looked up for many batches. No two spans overlap, so each batch owns its part."""
    if isinstance(values, list):
        return values.__getitem__
    return lambda span: torch.from_numpy(values[span])


def gatherers(snapshots: Sequence[Snapshot], names: Sequence[str], reading: Reading) -> list["Gatherer"]:
    """For snapshots that are read together, and so share the memory and the local disk."""
    caches = [(snapshot.storage, _read_indexes(snapshot, names)) for snapshot in snapshots]
    methods = choose_methods(caches, reading.method, reading.copies)
    tensors = {column.name for snapshot in snapshots for column in snapshot.content.columns}
    found = []
    for snapshot, (_, indexes), method in zip(snapshots, caches, methods, strict=True):
        lacking = tensors - {column.name for column in snapshot.content.columns}
        found.append(Gatherer(snapshot, [name for name in names if name not in lacking], reading, (indexes, method)))
    return found


def _encoders_of(content: Content, names: Sequence[str]) -> list[EncoderRecord]:
    encoders = {column.encoder for column in content.columns if column.name in names}
    return [record for record in content.encoders if record.name in encoders]


def _read_indexes(snapshot: Snapshot, names: Sequence[str]) -> list[Index]:
    return [snapshot.index(record) for record in _encoders_of(snapshot.content, names)]


class Gatherer:
    """Gathers batches of the named columns from one snapshot."""

    def __init__(
        self,
        snapshot: Snapshot,
        names: Sequence[str],
        reading: Reading,
        settled: tuple[list[Index], Method] | None = None,
    ) -> None:
        """`settled` has the indexes and how their shards are read, where that was chosen along with other caches."""
        if settled is None:
            indexes = _read_indexes(snapshot, names)
            settled = indexes, choose_methods([(snapshot.storage, indexes)], reading.method, reading.copies)[0]
        indexes, self.method = settled
        self.remote = snapshot.storage.root is None
        self.columns = [column for column in snapshot.content.columns if column.name in names]
        self._rows = snapshot.rows
        records = _encoders_of(snapshot.content, names)
        self._entries = {
            record.name: Entries(snapshot, record, index, self.method, reading.checksums)
            for record, index in zip(records, indexes, strict=True)
        }
        self._empty_slots = {record.name: record.slots - 1 for record in records if record.empty_key}
        self._drops_to_last = uses_dropout_caption(snapshot.content, reading.unconditional)
        self._zeroed = {
            column.name for column in self.columns if is_zeroed(snapshot.content, column, reading.unconditional)
        }
        self._decoded = {column.name for column in self.columns if column.codec != "raw"} - set(reading.packed)
        self._readers: dict[str, StoredColumn | PreloadedColumn] = {
            column.name: StoredColumn(self._entries[column.encoder], column) for column in self.columns
        }
        table = _TableColumns(snapshot, self._drops_to_last)
        self._getters = {name: table.getter(name) for name in names if name not in self._readers}

    def preload(self, rows: Array, device: torch.device) -> None:
        for column in self.columns:
            slots = self._all_slots(column, np.unique(rows), with_empty=True)
            self._readers[column.name] = PreloadedColumn(self._entries[column.encoder], column, slots, device)
        self.remote = False

    def expect(self, rows: Array, dropout: bool) -> list[Fetch]:
        """The fetches that would have all these rows' variants at hand."""
        if not self.remote:
            return []
        rows = np.unique(rows)
        fetches = []
        for encoder, entries in self._entries.items():
            columns = [column for column in self.columns if column.encoder == encoder]
            slots = self._all_slots(columns[0], rows, with_empty=dropout)
            fetches += entries.expect([column.field for column in columns], slots)
        return fetches

    def lengths(self, column: Column, draws: Draws) -> Array:
        """Of a ragged column's entries, before padding."""
        field = self._entries[column.encoder].field(column.field)
        lengths: Array = field.shapes[field.shape_ids[self._slots(column, draws)], 0]
        return lengths

    def batch(self, draws: Draws, lengths: Lengths) -> Batch:
        return self.prepare(draws)(slice(None), lengths)

    def prepare(self, draws: Draws) -> Callable[[slice, Lengths], Batch]:
        """Do all but the copying for many batches at once. The result gives the batch of a span of `draws`."""
        by_span = {name: getter(draws) for name, getter in self._getters.items()}
        readers = [self._readers[column.name].prepare(self._slots(column, draws)) for column in self.columns]
        masked = [column for column in self.columns if column.padding and column.padding.mask]
        own_lengths = {column.name: self.lengths(column, draws)[:, None] for column in masked}

        def gather(span: slice, lengths: Lengths) -> Batch:
            batch: Batch = {name: values(span) for name, values in by_span.items()}
            for column, read in zip(self.columns, readers, strict=True):
                name, padding = column.name, column.padding
                values = read(span, lengths[name] if padding else None)
                if column.optional and not values.numel():
                    continue
                batch[name] = decoded(values, column) if name in self._decoded else values
                if draws.dropped is not None and name in self._zeroed:  # packed zeros decode to zeros
                    batch[name][torch.from_numpy(draws.dropped[span])] = 0
                if padding and padding.mask:
                    batch[padding.mask] = torch.from_numpy(np.arange(lengths[name]) < own_lengths[name][span])
            return batch

        return gather

    def _slots(self, column: Column, draws: Draws) -> Array:
        captions = _caption_numbers(self._rows.slots, draws) if self._drops_to_last else draws.captions
        slots = self._rows.slots.slot(column.varies, draws.rows, captions, draws.variants)
        if draws.dropped is not None and column.encoder in self._empty_slots and not self._drops_to_last:
            return np.where(draws.dropped, self._empty_slots[column.encoder], slots)
        return slots

    def _all_slots(self, column: Column, rows: Array, with_empty: bool) -> Array:
        """The slots of every variant of these rows."""
        rows = rows.astype(np.int64)
        firsts = self._rows.slots.slot(column.varies, rows, None, None)
        ends = self._rows.slots.slot(column.varies, rows + 1, None, None)
        counts = ends - firsts
        slots: Array = np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum())
        if with_empty and column.encoder in self._empty_slots:
            # Twice, which tells a reader of extents that rows share it.
            return np.concatenate([slots, [self._empty_slots[column.encoder]] * 2])
        return slots


def _caption_numbers(slots: Slots, draws: Draws) -> Array | None:
    """With each dropped row's last caption in place of the drawn one."""
    if draws.dropped is None:
        return draws.captions
    return np.where(
        draws.dropped, slots.caption_counts(draws.rows) - 1, 0 if draws.captions is None else draws.captions
    )


class _TableColumns:
    """What a batch takes from the snapshot's table of rows: ids, captions, geometry and metadata."""

    def __init__(self, snapshot: Snapshot, drops_to_last: bool) -> None:
        self._snapshot = snapshot
        self._drops_to_last = drops_to_last
        self._rows = snapshot.rows
        self._content = snapshot.content
        self._texts: dict[str, Array] = {}
        self._bucket_sizes = np.array([bucket.size or (0, 0) for bucket in snapshot.content.buckets], np.int64)

    def getter(self, name: str) -> Callable[[Draws], SpanValues]:
        special: dict[str, Callable[[Draws], SpanValues]] = {
            "id": self._ids,
            "caption": self._captions,
            "crop_top_left": self._corners,
            "target_size": self._targets,
            "flipped": self._flips,
        }
        if name in special:
            return special[name]
        if name in self._content.metadata:
            return self._metadata_getter(f"meta:{name}")
        if name in default_names([self._content]):
            return partial(self._numbers, name, np.dtype(np.int64))
        sparse = JoinedMetadata([self._snapshot], name)
        return lambda draws: in_spans(sparse.read(draws.rows))

    def _metadata_getter(self, name: str) -> Callable[[Draws], SpanValues]:
        table = self._rows.table()
        if (dtype := batch_dtype(table[name])) is not None:
            return partial(self._numbers, name, dtype)
        field = table.schema.field(name)
        return partial(self._objects, name, list_reader(field.type, encoding_of(field) is not None))

    def _numbers(self, name: str, dtype: np.dtype[Any], draws: Draws) -> SpanValues:
        return in_spans(self._rows.pick(name, draws.rows).astype(dtype))

    def _objects(self, name: str, as_list: Callable[[Any], list[Any]], draws: Draws) -> SpanValues:
        """Python objects are taken a batch at a time, which is quicker: they stay in the processor's cache."""
        return lambda span: as_list(self._rows.select(name, draws.rows[span]))

    def _selected(self, name: str, rows: Array, elements: Array | None = None) -> Callable[[slice], list[str]]:
        """For many batches at once, since even one batch reads from most parts of a large table."""
        selected = self._rows.select(name, rows, elements)
        return lambda span: python_values(selected[span])

    def _ids(self, draws: Draws) -> SpanValues:
        if len(self._rows) > _FEW_TEXTS:
            return self._selected("id", draws.rows)
        ids = self._all_ids
        return lambda span: ids[draws.rows[span]].tolist()

    def _captions(self, draws: Draws) -> SpanValues:
        if not self._content.captioned:
            return lambda span: [""] * len(draws.rows[span])
        if self._drops_to_last:
            return self._drawn_captions(draws._replace(captions=_caption_numbers(self._rows.slots, draws)))
        drawn = self._drawn_captions(draws)

        def captions(span: slice) -> list[str]:
            texts = drawn(span)
            if draws.dropped is None:
                return texts
            return ["" if dropped else text for text, dropped in zip(texts, draws.dropped[span].tolist(), strict=True)]

        return captions

    def _drawn_captions(self, draws: Draws) -> Callable[[slice], list[str]]:
        if self._content.captions > _FEW_TEXTS // 8:
            which = np.zeros_like(draws.rows) if draws.captions is None else draws.captions
            return self._selected("captions", draws.rows, which)
        slots = self._rows.slots.slot("caption", draws.rows, draws.captions, None)
        return lambda span: self._all_captions[slots[span]].tolist()

    def _corners(self, draws: Draws) -> SpanValues:
        corners = self._rows.pick("crop_top_left", draws.rows).reshape(len(draws.rows), -1, 2)
        chosen = corners[:, 0] if draws.variants is None else corners[np.arange(len(corners)), draws.variants]
        return in_spans(chosen.astype(np.int64))

    def _targets(self, draws: Draws) -> SpanValues:
        return in_spans(self._bucket_sizes[self._rows.numbers("bucket")[draws.rows]])

    def _flips(self, draws: Draws) -> SpanValues:
        variants = np.zeros_like(draws.rows) if draws.variants is None else draws.variants
        return in_spans(np.array(self._content.flips)[variants])

    @property
    def _all_ids(self) -> Array:
        if "id" not in self._texts:
            self._texts["id"] = _strings(self._rows.table()["id"].chunks)
        return self._texts["id"]

    @property
    def _all_captions(self) -> Array:
        if "captions" not in self._texts:
            self._texts["captions"] = _strings([chunk.flatten() for chunk in self._rows.table()["captions"].chunks])
        return self._texts["captions"]


def _strings(chunks: Sequence[Any]) -> Array:
    return np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])


class StoredColumn:
    """A tensor column that is read from the shards, still in its codec."""

    def __init__(self, entries: Entries, column: Column) -> None:
        self._entries = entries
        self._field = column.field
        dtype = stored_dtype(column)
        self._dtype = getattr(torch, dtype)
        self._numpy_dtype = np.dtype("int16" if dtype == "bfloat16" else dtype)

    def read(self, slots: Array) -> torch.Tensor:
        return self._tensor(*self._entries.read(self._field, slots))

    def prepare(self, slots: Array) -> SpanReader:
        read = self._entries.prepare(self._field, slots)
        return lambda span, length: self._tensor(*read(span, length))

    def _tensor(self, data: Array, shape: Shape) -> torch.Tensor:
        if not data.size:
            return torch.zeros((len(data), *shape), dtype=self._dtype, device="cpu")
        tensor = torch.from_numpy(np.ndarray((len(data), *shape), self._numpy_dtype, data))
        return tensor if tensor.dtype is self._dtype else tensor.view(self._dtype)


class PreloadedColumn:
    """A tensor column that is held on a device: each distinct entry of `slots` once, in one stack for each shape."""

    def __init__(self, entries: Entries, column: Column, slots: Array, device: torch.device) -> None:
        field = entries.field(column.field)
        stored = StoredColumn(entries, column)
        self._device = device
        self._shape_ids = field.shape_ids
        self._shapes = field.shapes
        self._on_host = device.type == "cpu"
        self._places = np.zeros(len(self._shape_ids), np.int64)
        self._stacks: dict[int, torch.Tensor] = {}
        for shape_id in np.unique(self._shape_ids[slots]).tolist():
            members = slots[self._shape_ids[slots] == shape_id]
            firsts, self._places[members] = distinct_rows(entries.identities(column.field, members))
            self._stacks[shape_id] = self._stack(stored, members[firsts], int(field.sizes()[shape_id]))
        self._only = next(iter(self._stacks.values())) if len(self._stacks) == 1 else None
        if column.padding:
            self._join()

    def _stack(self, stored: StoredColumn, slots: Array, size: int) -> torch.Tensor:
        first = stored.read(slots[:1])
        stack = self._empty((len(slots), *first.shape[1:]), first.dtype)
        step = max(1, _CHUNK_BYTES // max(size, 1))
        for start in range(0, len(slots), step):
            stack[start : start + step] = stored.read(slots[start : start + step])
        return stack

    def _join(self) -> None:
        """Ragged entries become one list of positions after a zero one, so that a batch is one lookup."""
        stacks = self._stacks
        starts = np.zeros(len(self._shapes), np.int64)
        sample = next(iter(stacks.values()))
        total = 1 + sum(stack.shape[0] * stack.shape[1] for stack in stacks.values())
        self._positions = sample.new_zeros((total, *sample.shape[2:]))
        filled = 1
        self._only = None
        for shape_id in list(stacks):
            flat = stacks.pop(shape_id).flatten(0, 1)
            self._positions[filled : filled + len(flat)] = flat
            starts[shape_id] = filled
            filled += len(flat)
        self._places = starts[self._shape_ids] + self._places * self._shapes[self._shape_ids, 0]

    def prepare(self, slots: Array) -> SpanReader:
        return lambda span, length: self._read(slots[span], length)

    def _read(self, slots: Array, length: int | None) -> torch.Tensor:
        places = self._places[slots]
        if length is None:
            stack = self._only if self._only is not None else self._stacks[self._shape_ids[slots[0]]]
            return self._select(stack, places)
        steps = np.arange(length)
        places = np.where(steps < self._shapes[self._shape_ids[slots], :1], places[:, None] + steps, 0)
        return self._select(self._positions, places.ravel()).view(*places.shape, *self._positions.shape[1:])

    def _select(self, stack: torch.Tensor, places: Array) -> torch.Tensor:
        index = torch.from_numpy(places)
        if not self._on_host:
            # MPS would read `index` later, when it may have been freed.
            return stack.index_select(0, index.to(self._device, non_blocking=stack.is_cuda))
        return torch.index_select(stack, 0, index, out=self._empty((len(places), *stack.shape[1:]), stack.dtype))

    def _empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        if not self._on_host or not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device=self._device)
        # numpy asks for huge pages, and on a thread its blocks are reused where torch's are faulted in anew.
        return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)
