"""Columns and buckets, worked out from the shapes of the entries that the rows have."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prebake.encoders.base import ColumnSpec, PreparedEncoder
from prebake.errors import EncoderError
from prebake.store.format.index import FieldIndex, Index, distinct_rows
from prebake.store.format.schema import Bucket, Column, Padding
from prebake.store.format.shard import MAIN
from prebake.store.tensor import Array


@dataclass(frozen=True)
class Indexed:
    encoder: PreparedEncoder
    index: Index
    starts: Array  # each row's first slot

    @property
    def has_empty(self) -> bool:
        return bool(len(self.index.shard_ids) > self.starts[-1])


def describe_columns(encoders: Sequence[Indexed], sizes: Array | None) -> list[Column]:
    """`sizes` is each row's (height, width, frames), if there are pictures."""
    return [_column(each, name, field, sizes) for each in encoders for name, field in each.index.fields.items()]


def _column(indexed: Indexed, name: str, field: FieldIndex, sizes: Array | None) -> Column:
    encoder, shapes = indexed.encoder, field.shapes
    traits = encoder.traits.get(name) or encoder.traits[MAIN]
    padding = _padding(indexed, name, traits, sizes)
    shape = [int(sides[0]) if (sides == sides[0]).all() else None for sides in shapes.T]
    if padding:
        if None in shape[1:]:
            raise EncoderError(f"{encoder.column(name)}: entries may differ in their first axis only.")
        shape[0] = None
    unconditional = traits.unconditional if indexed.has_empty or traits.unconditional == "zeros" else None
    return Column(
        name=encoder.column(name),
        encoder=encoder.name,
        field=name,
        dtype=field.dtype,
        shape=shape,
        role=traits.role,
        varies=encoder.varies,
        padding=padding,
        normalisation=traits.normalisation,
        unconditional=unconditional,
        views=traits.views,
    )


def _padding(indexed: Indexed, name: str, traits: ColumnSpec, sizes: Array | None) -> Padding | None:
    field, mask = indexed.index.fields[name], f"{indexed.encoder.column(name)}_mask"
    shapes = field.shapes
    if traits.trimmed:
        length = traits.pad_to or int(shapes[:, 0].max())
        return Padding(length, traits.pad_to is not None, mask if traits.masked else None)
    if len(shapes) == 1 or not (shapes[:, 1:] == shapes[0, 1:]).all():
        return None
    if sizes is not None and indexed.encoder.framed:
        # A length that follows from the picture's size, as with patch tokens, is a matter for buckets.
        by_slot = np.repeat(sizes, np.diff(indexed.starts), axis=0)
        if len(distinct_rows(np.column_stack([by_slot, field.shape_ids]))[0]) == len(distinct_rows(sizes)[0]):
            return None
    return Padding(int(shapes[:, 0].max()), False, mask)


def assign_buckets(
    encoders: Sequence[Indexed], columns: Sequence[Column], sizes: Array | None, clips: bool
) -> tuple[list[Bucket], Array]:
    """Rows share a bucket when all their tensors stack. Returns the buckets, and each row's."""
    by_name = {each.encoder.name: each for each in encoders}
    fields, shape_ids = {}, {}
    for column in columns:
        if column.padding is None:
            indexed = by_name[column.encoder]
            field = fields[column.name] = indexed.index.fields[column.field]
            shape_ids[column.name] = field.shape_ids[indexed.starts[:-1]]
            expected = np.repeat(shape_ids[column.name], np.diff(indexed.starts))
            varied = (field.shape_ids[: len(expected)] != expected).any()
            if varied or (indexed.has_empty and len(field.shapes) > 1):
                raise EncoderError(f"{column.name}: a row's variants may differ in their first axis only.")
    rows = len(encoders[0].starts) - 1
    matrix = np.column_stack([np.zeros(rows, np.int64) if sizes is None else sizes, *shape_ids.values()])
    firsts, numbers = distinct_rows(matrix)
    buckets = [
        Bucket(
            size=None if sizes is None else sizes[first, :2].tolist(),
            frames=int(sizes[first, 2]) if clips and sizes is not None else None,
            shapes={name: fields[name].shapes[ids[first]].tolist() for name, ids in shape_ids.items()},
            rows=count,
        )
        for first, count in zip(firsts.tolist(), np.bincount(numbers).tolist(), strict=True)
    ]
    return buckets, numbers.astype(np.int32)
