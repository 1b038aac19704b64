"""Assembling a batch from one snapshot."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from prebake.errors import InputError, listed
from prebake.loading.dropout import is_zeroed
from prebake.loading.metadata import is_numeric, metadata_names, number_tensor
from prebake.store.format.index import Index, distinct_rows
from prebake.store.format.schema import Column, Content, EncoderRecord
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.entries import Entries, Fetch, Method, choose_methods
from prebake.store.tensor import Array, Shape
from prebake.transforms.base import Batch

_CHUNK_BYTES = 64 << 20


class ColumnReader(Protocol):
    def read(self, slots: Array, length: int | None) -> torch.Tensor:
        """A new tensor. `length` is what a ragged column is padded to."""


class StoredColumn:
    def __init__(self, entries: Entries, column: Column) -> None:
        self._entries, self._field, self._dtype = entries, column.field, getattr(torch, column.dtype)
        self._carrier = np.dtype("int16" if column.dtype == "bfloat16" else column.dtype)

    def read(self, slots: Array, length: int | None) -> torch.Tensor:
        data, shape = self._entries.read(self._field, slots, length)
        if not data.size:
            return torch.zeros((len(slots), *shape), dtype=self._dtype, device="cpu")
        tensor = torch.from_numpy(np.ndarray((len(slots), *shape), self._carrier, data))
        return tensor if tensor.dtype is self._dtype else tensor.view(self._dtype)


class PreloadedColumn:
    """Holds each distinct entry of `slots` once, in one stack for each shape."""

    def __init__(self, entries: Entries, column: Column, slots: Array, device: torch.device) -> None:
        field, stored = entries.field(column.field), StoredColumn(entries, column)
        self._device, self._kinds, self._shapes = device, field.shape_ids, field.shapes
        self._on_host = device.type == "cpu"
        self._places = np.zeros(len(self._kinds), np.int64)
        self._stacks: dict[int, torch.Tensor] = {}
        for kind in np.unique(self._kinds[slots]).tolist():
            members = slots[self._kinds[slots] == kind]
            firsts, self._places[members] = distinct_rows(entries.identities(column.field, members))
            self._stacks[kind] = self._stack(stored, members[firsts], int(field.sizes()[kind]))
        self._only = next(iter(self._stacks.values())) if len(self._stacks) == 1 else None
        if column.padding:
            self._join()

    def _stack(self, stored: StoredColumn, slots: Array, size: int) -> torch.Tensor:
        first = stored.read(slots[:1], None)
        stack = self._empty((len(slots), *first.shape[1:]), first.dtype)
        step = max(1, _CHUNK_BYTES // max(size, 1))
        for start in range(0, len(slots), step):
            stack[start : start + step] = stored.read(slots[start : start + step], None)
        return stack

    def _join(self) -> None:
        """Ragged entries become one list of positions after a zero one, so that a batch is one lookup."""
        stacks, starts = self._stacks, np.zeros(len(self._shapes), np.int64)
        sample = next(iter(stacks.values()))
        total = 1 + sum(stack.shape[0] * stack.shape[1] for stack in stacks.values())
        self._positions, filled = sample.new_zeros((total, *sample.shape[2:])), 1
        self._only = None
        for kind in list(stacks):
            flat = stacks.pop(kind).flatten(0, 1)
            self._positions[filled : filled + len(flat)] = flat
            starts[kind], filled = filled, filled + len(flat)
        self._places = starts[self._kinds] + self._places * self._shapes[self._kinds, 0]

    def read(self, slots: Array, length: int | None) -> torch.Tensor:
        places = self._places.take(slots)
        if length is None:
            stack = self._only if self._only is not None else self._stacks[self._kinds[slots[0]]]
            return self._select(stack, places)
        steps = np.arange(length)
        places = np.where(steps < self._shapes[self._kinds[slots], :1], places[:, None] + steps, 0)
        return self._select(self._positions, places.ravel()).view(*places.shape, *self._positions.shape[1:])

    def _select(self, stack: torch.Tensor, places: Array) -> torch.Tensor:
        index = torch.from_numpy(places)
        if not self._on_host:
            return stack.index_select(0, index.to(self._device, non_blocking=True))
        return torch.index_select(stack, 0, index, out=self._empty((len(places), *stack.shape[1:]), stack.dtype))

    def _empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        if not self._on_host or not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device=self._device)
        # numpy asks for huge pages, and on a thread its blocks are reused where torch's are faulted in anew.
        return torch.from_numpy(np.empty(shape, f"i{dtype.itemsize}")).view(dtype)


_GEOMETRY = ("original_size", "resized_size", "crop_top_left", "target_size")
_FEW_TEXTS = 1 << 19  # up to here, ids and captions are kept as Python strings, which index far quicker


class Draws(NamedTuple):
    """Rows and what was drawn for each. None stands for the first variant, and for none dropped."""

    rows: Array
    captions: Array | None = None
    variants: Array | None = None
    dropped: Array | None = None

    def part(self, which: Any) -> "Draws":
        return Draws(self.rows[which], *(each if each is None else each[which] for each in self[1:]))


@dataclass(frozen=True)
class Reading:
    method: str = "auto"
    checksums: bool = True
    unconditional: str = "auto"
    copies: bool = True  # keep local copies of a remote cache's files


def default_names(contents: Sequence[Content]) -> list[str]:
    """Of one cache or a mix, whose caches differ only in their metadata."""
    content = contents[0]
    names = ["id", "caption", *(column.name for column in content.columns)]
    if content.classes:
        names.append("label")
    if "is_reg" in metadata_names(contents):
        names.append("is_reg")
    if content.buckets[0].size:
        names += _GEOMETRY
    return names


def chosen_names(contents: Sequence[Content], wanted: Sequence[str] | None) -> list[str]:
    """What to read. A ragged column's mask comes with it."""
    content, usual = contents[0], default_names(contents)
    if wanted is None:
        return usual
    masks = {each.padding.mask: each.name for each in content.columns if each.padding and each.padding.mask}
    known = usual + ["flipped"] * bool(content.buckets[0].size) + metadata_names(contents)
    names = [masks.get(name, name) for name in ([wanted] if isinstance(wanted, str) else wanted)]
    if unknown := [str(name) for name in names if name not in (*known, "valid", "weight", "dropped", "source")]:
        raise InputError(f"The cache has no column {listed(unknown)}. It has {listed(known, 40)}.")
    return [name for name in dict.fromkeys(names) if name in known]


def _read_records(content: Content, names: Sequence[str]) -> list[EncoderRecord]:
    encoders = {column.encoder for column in content.columns if column.name in names}
    return [record for record in content.encoders if record.name in encoders]


def gatherers(snapshots: Sequence[Snapshot], names: Sequence[str], reading: Reading) -> list["Gatherer"]:
    """For snapshots that are read together, and so share the memory and the local disk."""
    indexes = [_read_indexes(snapshot, names) for snapshot in snapshots]
    wanted = [(snapshot.storage, own) for snapshot, own in zip(snapshots, indexes, strict=True)]
    methods = choose_methods(wanted, reading.method, reading.copies)
    return [
        Gatherer(snapshot, names, reading, (own, method))
        for snapshot, own, method in zip(snapshots, indexes, methods, strict=True)
    ]


def _read_indexes(snapshot: Snapshot, names: Sequence[str]) -> list[Index]:
    return [snapshot.index(record) for record in _read_records(snapshot.content, names)]


class Gatherer:
    def __init__(
        self,
        snapshot: Snapshot,
        names: Sequence[str],
        reading: Reading,
        settled: tuple[list[Index], Method] | None = None,
    ) -> None:
        """`settled` has the indexes and how their shards are read, where that was chosen along with other caches."""
        content = snapshot.content
        self._rows, self._content, self._unconditional = snapshot.rows, content, reading.unconditional
        self.columns = [column for column in content.columns if column.name in names]
        records = _read_records(content, names)
        if settled is None:
            indexes = _read_indexes(snapshot, names)
            settled = indexes, choose_methods([(snapshot.storage, indexes)], reading.method, reading.copies)[0]
        indexes, self.method = settled
        self.remote = snapshot.storage.root is None
        self._entries = {
            record.name: Entries(snapshot, record, index, self.method, reading.checksums)
            for record, index in zip(records, indexes, strict=True)
        }
        self._empty_slots = {record.name: record.slots - 1 for record in records if record.empty_key}
        self._readers: dict[str, ColumnReader] = {
            column.name: StoredColumn(self._entries[column.encoder], column) for column in self.columns
        }
        self._getters = {name: self._getter(name) for name in names if name not in self._readers}
        self._texts: dict[str, Array] = {}

    def preload(self, rows: Array, device: torch.device) -> None:
        for column in self.columns:
            slots = self._all_slots(column, np.unique(rows))
            self._readers[column.name] = PreloadedColumn(self._entries[column.encoder], column, slots, device)
        self.remote = False

    def expect(self, rows: Array, dropout: bool) -> list[Fetch]:
        """The fetches that would have all these rows' variants at hand."""
        rows, fetches = np.unique(rows), []
        for encoder, entries in self._entries.items() if self.remote else ():
            columns = [column for column in self.columns if column.encoder == encoder]
            fetches += entries.expect([each.field for each in columns], self._all_slots(columns[0], rows, dropout))
        return fetches

    def _all_slots(self, column: Column, rows: Array, empty: bool = True) -> Array:
        firsts, ends = (self._rows.slots.slot(column.varies, rows.astype(np.int64) + n, None, None) for n in (0, 1))
        counts = ends - firsts
        slots: Array = np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum())
        if empty and column.encoder in self._empty_slots:
            # Twice, since it is shared.
            return np.append(slots, [self._empty_slots[column.encoder]] * 2)
        return slots

    def lengths(self, column: Column, draws: Draws) -> Array:
        field = self._entries[column.encoder].field(column.field)
        lengths: Array = field.shapes[field.shape_ids[self._slots(column, draws)], 0]
        return lengths

    def batch(self, draws: Draws, lengths: Mapping[str, int]) -> Batch:
        """`lengths` says what each ragged column is padded to."""
        batch = {name: getter(draws) for name, getter in self._getters.items()}
        for column in self.columns:
            length = lengths[column.name] if column.padding else None
            tensor = batch[column.name] = self._readers[column.name].read(self._slots(column, draws), length)
            if draws.dropped is not None and is_zeroed(column, self._unconditional):
                tensor[torch.from_numpy(draws.dropped)] = 0
            if length is not None and column.padding and column.padding.mask:
                batch[column.padding.mask] = torch.from_numpy(np.arange(length) < self.lengths(column, draws)[:, None])
        return batch

    def _slots(self, column: Column, draws: Draws) -> Array:
        slots = self._rows.slots.slot(column.varies, draws.rows, draws.captions, draws.variants)
        if draws.dropped is not None and column.encoder in self._empty_slots:
            return np.where(draws.dropped, self._empty_slots[column.encoder], slots)
        return slots

    def _getter(self, name: str) -> Callable[[Draws], Any]:
        special: dict[str, Callable[[Draws], Any]] = {
            "id": self._ids,
            "caption": self._captions,
            "crop_top_left": self._corners,
            "target_size": self._targets,
            "flipped": self._flips,
        }
        if name in special:
            return special[name]
        if name not in self._content.metadata:
            return partial(self._numbers, name)
        column = self._rows.table()[f"meta:{name}"]
        if is_numeric(column.type) and not column.null_count:
            return partial(self._numbers, f"meta:{name}")
        return lambda draws: self._rows.take(f"meta:{name}", draws.rows)

    def _numbers(self, name: str, draws: Draws) -> torch.Tensor:
        return number_tensor(self._rows.pick(name, draws.rows))

    def _ids(self, draws: Draws) -> list[str]:
        if len(self._rows) > _FEW_TEXTS:
            return self._rows.take("id", draws.rows)
        return self._strings("id", draws.rows)

    def _captions(self, draws: Draws) -> list[str]:
        if not self._content.captioned:
            return [""] * len(draws.rows)
        if self._content.captions > _FEW_TEXTS // 8:
            which = np.zeros_like(draws.rows) if draws.captions is None else draws.captions
            texts = self._rows.take("captions", draws.rows, which)
        else:
            texts = self._strings("captions", self._rows.slots.slot("caption", draws.rows, draws.captions, None))
        if draws.dropped is None:
            return texts
        return ["" if dropped else text for text, dropped in zip(texts, draws.dropped.tolist(), strict=True)]

    def _strings(self, name: str, places: Array) -> list[str]:
        if name not in self._texts:
            chunks = [chunk if name == "id" else chunk.flatten() for chunk in self._rows.table()[name].chunks]
            self._texts[name] = np.concatenate([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
        texts: list[str] = self._texts[name].take(places).tolist()
        return texts

    def _corners(self, draws: Draws) -> torch.Tensor:
        corners = self._rows.pick("crop_top_left", draws.rows).reshape(len(draws.rows), -1, 2)
        chosen = corners[:, 0] if draws.variants is None else corners[np.arange(len(corners)), draws.variants]
        return torch.from_numpy(chosen.astype(np.int64))

    def _targets(self, draws: Draws) -> torch.Tensor:
        size = self._content.buckets[self._rows.numbers("bucket")[draws.rows[0]]].size
        return torch.from_numpy(np.array([size], np.int64).repeat(len(draws.rows), axis=0))

    def _flips(self, draws: Draws) -> torch.Tensor:
        variants = np.zeros_like(draws.rows) if draws.variants is None else draws.variants
        return torch.from_numpy(np.array(self._content.flips)[variants])
