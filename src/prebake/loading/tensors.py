"""One column's tensors by slot: from the shards, or held on a device."""

import math
from typing import Protocol

import numpy as np
import torch

from prebake.store.format.index import distinct_rows
from prebake.store.format.schema import Column
from prebake.store.read.entries import Entries
from prebake.store.tensor import Array, Shape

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
