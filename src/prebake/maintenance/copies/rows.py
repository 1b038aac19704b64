"""A copy's rows as its snapshot stores them, and the buckets that they fall in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.maintenance.copies.metadata import merged_metadata
from prebake.maintenance.copies.slots import EncoderCopy, absent_shape
from prebake.maintenance.copies.views import View
from prebake.store.format.index import key_array
from prebake.store.format.schema import Bucket, reference_number
from prebake.store.tensor import Array

_ROWS_AT_ONCE = 1 << 14


class RowTable:
    def __init__(self, views: Sequence[View], encoders: Sequence[EncoderCopy]) -> None:
        self._views = views
        self._encoders = {f"keys:{encoder.record.name}": encoder for encoder in encoders}
        self._metadata = {column.field.name: column for column in merged_metadata(views)}
        self.metadata_names = [name.removeprefix("meta:") for name in self._metadata]
        self.buckets, self._bucket_ids = _merged_buckets(views, encoders)
        self._schema = self._merged_schema()

    def _merged_schema(self) -> Any:
        """In the original's order, so that a copy of all its rows has the same parts."""
        inputs = {name for encoder in self._encoders.values() for name in encoder.record.inputs}
        fields: dict[str, Any] = {}
        for view in self._views:
            for field in view.schema:
                kind, _, name = field.name.partition(":")
                if kind == "meta":
                    is_kept = field.name in self._metadata
                elif kind == "keys":
                    is_kept = field.name in self._encoders
                else:
                    is_kept = reference_number(name) is None or name in inputs
                if is_kept:
                    fields.setdefault(field.name, field)
        fields |= {name: column.field for name, column in self._metadata.items()}
        return pa.schema(fields.values())

    def batches(self) -> Iterator[Any]:
        for number, view in enumerate(self._views):
            starts = {
                name: np.concatenate([[0], np.cumsum(encoder.counts[number])])
                for name, encoder in self._encoders.items()
            }
            for first in range(0, len(view.rows), _ROWS_AT_ONCE):
                span = slice(first, first + _ROWS_AT_ONCE)
                columns = {
                    "id": view.ids[span],
                    "repeats": pa.array(view.repeats[span], pa.int32()),
                    "bucket": pa.array(self._bucket_ids[number][span], pa.int32()),
                }
                for name, encoder in self._encoders.items():
                    offsets = starts[name][first : span.stop + 1]
                    keys = key_array(encoder.runs[number].keys[offsets[0] : offsets[-1]].tobytes())
                    columns[name] = pa.LargeListArray.from_arrays(offsets - offsets[0], keys)
                for name, column in self._metadata.items():
                    columns[name] = column.read(number, view.rows[span])
                arrays = [
                    columns[field.name] if field.name in columns else _stored(view, field, view.rows[span])
                    for field in self._schema
                ]
                yield pa.record_batch(arrays, schema=self._schema)


def _stored(view: View, field: Any, rows: Array) -> Any:
    """Zeros stand for the digest and the placement of an input that a cache lacks."""
    if field.name in view.schema.names:
        return view.snapshot.rows.select(field.name, rows)
    if pa.types.is_fixed_size_list(field.type):
        width = field.type.list_size
        return pa.FixedSizeListArray.from_arrays(np.zeros(len(rows) * width, np.int32), width)
    return key_array(bytes(16 * len(rows)))


def _merged_buckets(views: Sequence[View], encoders: Sequence[EncoderCopy]) -> tuple[list[Bucket], list[Array]]:
    """Those that still have rows, and for each view its rows' numbers among them."""
    stacking = [column for encoder in encoders for column in encoder.columns if not column.padding]
    numbers: dict[str, int] = {}
    buckets: list[Bucket] = []
    by_view = []
    for view in views:
        old = view.snapshot.rows.numbers("bucket")[view.rows].astype(np.int64)
        counts = np.bincount(old, minlength=len(view.content.buckets))
        renumbered = np.zeros(len(counts), np.int32)
        for used in np.flatnonzero(counts).tolist():
            bucket = view.content.buckets[used]
            shapes = {
                column.name: bucket.shapes[column.name] if column.name in bucket.shapes else absent_shape(column)
                for column in stacking
            }
            bucket = replace(bucket, shapes=shapes, rows=0)
            renumbered[used] = number = numbers.setdefault(repr(bucket), len(buckets))
            if number == len(buckets):
                buckets.append(bucket)
            buckets[number] = replace(bucket, rows=buckets[number].rows + int(counts[used]))
        by_view.append(renumbered[old])
    return buckets, by_view
