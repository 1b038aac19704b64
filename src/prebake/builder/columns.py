"""Columns and buckets, worked out from the shapes of the entries that the rows have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prebake.encoders.base import ColumnSpec, PreparedEncoder
from prebake.errors import EncoderError
from prebake.store.format.codecs import unpacked_width
from prebake.store.format.index import FieldIndex, distinct_rows
from prebake.store.format.schema import Bucket, Column, Padding
from prebake.store.format.shard import MAIN
from prebake.store.tensor import Array


@dataclass(frozen=True)
class Shapes:
    """The shapes of one field of one encoder's entries."""

    encoder: PreparedEncoder
    field: str
    dtype: str
    distinct: Array
    ids: Array  # into `distinct`, by slot
    starts: Array  # each row's first slot
    codec: str = "raw"

    @classmethod
    def of(cls, encoder: PreparedEncoder, field: str, stored: FieldIndex, starts: Array) -> "Shapes":
        """As a reader will give them."""
        if not encoder.is_packed(stored.dtype):
            return cls(encoder, field, stored.dtype, stored.shapes, stored.shape_ids, starts)
        shapes = np.column_stack([stored.shapes[:, :-1], unpacked_width(stored.shapes[:, -1])])
        return cls(encoder, field, encoder.unpacked_dtype, shapes, stored.shape_ids, starts, encoder.codec)

    @property
    def has_empty(self) -> bool:
        return bool(len(self.ids) > self.starts[-1])


class Sizes(NamedTuple):
    """Of the rows' pictures."""

    distinct: Array  # (height, width, frames), in order
    ids: Array  # by row


def describe_column(shapes: Shapes, sizes: Sizes | None, has_dropout_captions: bool) -> Column:
    encoder = shapes.encoder
    name = shapes.encoder.column(shapes.field)
    spec = encoder.columns.get(shapes.field) or encoder.columns[MAIN]
    padding = _padding(shapes, spec, sizes)
    shape = [int(sides[0]) if (sides == sides[0]).all() else None for sides in shapes.distinct.T]
    if padding:
        if None in shape[1:]:
            raise EncoderError(f"{name}: entries may differ in their first axis only.")
        if len(shape) == 1 and shapes.codec != "raw":
            raise EncoderError(f"{name}: its only axis differs in length, so it cannot have a codec. Leave that out.")
        shape[0] = None
    has_empty = shapes.has_empty or (has_dropout_captions and encoder.varies == "both")
    return Column(
        name=name,
        encoder=encoder.name,
        field=shapes.field,
        dtype=shapes.dtype,
        shape=shape,
        role=spec.role,
        varies=encoder.varies,
        padding=padding,
        normalisation=spec.normalisation,
        unconditional=spec.unconditional if has_empty or spec.unconditional == "zeros" else None,
        codec=shapes.codec,
        views=spec.views,
        optional=bool(encoder.references) and encoder.varies == "picture" and not shapes.distinct.all(),
    )


def _padding(shapes: Shapes, spec: ColumnSpec, sizes: Sizes | None) -> Padding | None:
    distinct = shapes.distinct
    mask = f"{shapes.encoder.column(shapes.field)}_mask"
    if spec.trimmed:
        length = spec.pad_to or int(distinct[:, 0].max())
        return Padding(length, spec.pad_to is not None, mask if spec.masked else None)
    if len(distinct) == 1 or not (distinct[:, 1:] == distinct[0, 1:]).all():
        return None
    if sizes is not None and shapes.encoder.varies in ("picture", "both"):
        # A length that follows from the picture's size, as with patch tokens, is a matter for buckets.
        by_slot = np.repeat(sizes.ids, np.diff(shapes.starts))
        if len(distinct_rows(np.column_stack([by_slot, shapes.ids]))[0]) == len(sizes.distinct):
            return None
    return Padding(int(distinct[:, 0].max()), False, mask)


def assign_buckets(
    stacking: Mapping[str, Shapes], sizes: Sizes | None, rows: int, clips: bool
) -> tuple[list[Bucket], Array]:
    """Rows share a bucket when these columns of theirs all stack. Returns the buckets, and each row's."""
    by_row = {}
    for name, shapes in stacking.items():
        by_row[name] = shapes.ids[shapes.starts[:-1]]
        expected = np.repeat(by_row[name], np.diff(shapes.starts))
        if (shapes.ids[: len(expected)] != expected).any() or (shapes.has_empty and len(shapes.distinct) > 1):
            raise EncoderError(f"{name}: a row's variants may differ in their first axis only.")
    size_ids = np.zeros(rows, np.int32) if sizes is None else sizes.ids
    firsts, numbers = distinct_rows(np.column_stack([size_ids, *by_row.values()]))
    buckets = []
    for first, count in zip(firsts.tolist(), np.bincount(numbers).tolist(), strict=True):
        size = None if sizes is None else sizes.distinct[size_ids[first]].tolist()
        buckets.append(
            Bucket(
                size=size and size[:2],
                frames=size[2] if size and clips else None,
                shapes={name: stacking[name].distinct[ids[first]].tolist() for name, ids in by_row.items()},
                rows=count,
            )
        )
    return buckets, numbers.astype(np.int32)
