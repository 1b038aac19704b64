"""A column's exact mean and standard deviation for each channel, read a few megabytes at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from prebake.errors import InputError, listed
from prebake.loading.columns import StoredColumn, decoded
from prebake.loading.order import row_offsets
from prebake.store.format.parts import group
from prebake.store.format.schema import Column, EncoderRecord
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.entries import Entries, choose_methods
from prebake.store.tensor import Array

_CHUNK_VALUES = 1 << 20
_CHUNK_ROWS = 1 << 16
_VECTOR_ROLES = ("text", "text_pooled", "features", "features_pooled")


@dataclass(frozen=True, eq=False)
class Stats:
    """float64 tensors with a value for each channel. `std` is the population's, with no correction."""

    mean: torch.Tensor
    std: torch.Tensor


@dataclass(frozen=True)
class _Moments:
    weight: float
    mean: torch.Tensor
    squares: torch.Tensor  # of the distances from the mean, summed

    @classmethod
    def of(cls, values: torch.Tensor, weights: torch.Tensor) -> "_Moments":
        """`values` is (entries, before, channels, after), and each entry has a weight."""
        values = values.to(torch.float64, copy=True)
        weight = float(weights.sum()) * values.shape[1] * values.shape[3]
        mean = weights @ values.sum((1, 3)) / weight
        return cls(weight, mean, weights @ values.sub_(mean[:, None]).square_().sum((1, 3)))

    def merged(self, other: "_Moments") -> "_Moments":
        """Chan's formula. A plain sum of squares would lose a small spread about a large mean."""
        weight = self.weight + other.weight
        share = other.weight / weight
        distance = other.mean - self.mean
        squares = self.squares + other.squares + distance.square() * (self.weight * share)
        return _Moments(weight, self.mean + distance * share, squares)


def channel_stats(snapshots: Sequence[Snapshot], draws: Array, name: str, axis: int | None) -> Stats | None:
    """Over an epoch's `draws`, which are numbered through the snapshots in turn. None if they have no values."""
    known = list(dict.fromkeys(column.name for snapshot in snapshots for column in snapshot.content.columns))
    if name not in known:
        raise InputError(f"The cache has no tensor column {name!r}. It has {listed(known, 40)}.")
    rows, repeats = np.unique(draws, return_counts=True)
    offsets = row_offsets(snapshots)
    total = None
    for number, snapshot in enumerate(snapshots):
        own = slice(*np.searchsorted(rows, offsets[number : number + 2]))
        for moments in _moments(snapshot, rows[own] - offsets[number], repeats[own], name, axis):
            if total is not None and len(total.mean) != len(moments.mean):
                raise InputError(
                    f"{name} has {len(total.mean)} channels in some rows and {len(moments.mean)} in others. "
                    "Name another axis, or select rows of one shape."
                )
            total = moments if total is None else total.merged(moments)
    return None if total is None else Stats(total.mean, (total.squares / total.weight).sqrt())


def _moments(snapshot: Snapshot, rows: Array, repeats: Array, name: str, axis: int | None) -> Iterator[_Moments]:
    content = snapshot.content
    column = next((column for column in content.columns if column.name == name), None)
    if column is None or not len(rows):  # one cache of a mix may have fewer references than another
        return
    record = next(record for record in content.encoders if record.name == column.encoder)
    axis = _channel_axis(column, record) if axis is None else _checked_axis(column, axis)
    for values, weights in _stacks(snapshot, record, column, rows, repeats):
        for piece in _pieces(values, axis):
            yield _Moments.of(piece, weights)


def _channel_axis(column: Column, record: EncoderRecord) -> int | None:
    """Of one row. None where all its values are of one channel."""
    rank = len(column.view_shape)
    is_plane = rank == 2 and (column.role == "pixels" or (column.role == "tensor" and column.views))
    if not rank or is_plane or column.role == "mask":
        return None
    is_vectors = rank < 3 or column.role in _VECTOR_ROLES or record.kind == "image_embeds"
    if not is_vectors and column.view_shape[0] is not None:
        return int(column.views)
    return None if column.shape[-1] is None else len(column.shape) - 1


def _checked_axis(column: Column, axis: int) -> int:
    rank = len(column.shape)
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise InputError(f"axis must be one of the {rank} axes of a row of {column.name}, not {axis!r}.")
    return axis % rank


def _stacks(
    snapshot: Snapshot, record: EncoderRecord, column: Column, rows: Array, repeats: Array
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """A few entries at a time, with their weights. Those of a stack have one shape, so nothing is padded."""
    index = snapshot.index(record)
    # Neither maps nor local copies, since each entry is read once.
    (method,) = choose_methods([(snapshot.storage, [index])], "pread", False)
    stored = StoredColumn(Entries(snapshot, record, index, method, True), column)
    field = index.fields[column.field]
    for first in range(0, len(rows), _CHUNK_ROWS):
        part = slice(first, first + _CHUNK_ROWS)
        slots, weights = _drawn_slots(snapshot, column, rows[part].astype(np.int64), repeats[part])
        shape_ids = field.shape_ids[slots]
        for members in group(np.arange(len(slots)), shape_ids):
            size = math.prod(field.shapes[shape_ids[members[0]]].tolist())
            if not size:  # a reference that these rows lack
                continue
            step = max(1, _CHUNK_VALUES // size)
            for start in range(0, len(members), step):
                chosen = members[start : start + step]
                yield decoded(stored.read(slots[chosen]), column), torch.from_numpy(weights[chosen])


def _drawn_slots(snapshot: Snapshot, column: Column, rows: Array, repeats: Array) -> tuple[Array, Array]:
    """Every slot that a loader may draw for these rows, and how often it does so in an epoch, on average."""
    slots = snapshot.rows.slots
    firsts = slots.slot(column.varies, rows, None, None)
    counts = slots.slot(column.varies, rows + 1, None, None) - firsts
    if snapshot.content.dropout_caption and column.varies in ("caption", "both"):
        counts -= counts // slots.caption_counts(rows)  # the last caption's, which only dropout gives
    drawn = np.repeat(firsts + counts - np.cumsum(counts), counts) + np.arange(counts.sum())
    return drawn, np.repeat(repeats / counts, counts)


def _pieces(values: torch.Tensor, axis: int | None) -> Sequence[torch.Tensor]:
    """As (entries, before, channels, after). A long clip is cut up, since float64 takes up to eight times its bytes."""
    if axis is None:
        values = values.reshape(len(values), 1, 1, -1)
    else:
        values = values.reshape(len(values), math.prod(values.shape[1 : axis + 1]), values.shape[axis + 1], -1)
    return values.chunk(-(-values.numel() // _CHUNK_VALUES), 1 if values.shape[1] > values.shape[3] else 3)
