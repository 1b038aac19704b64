"""A copy's columns of metadata. Where its caches store a name differently, they are joined as a mix joins them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from prebake.loading.metadata import JoinedMetadata
from prebake.loading.order import row_offsets
from prebake.maintenance.copies.views import View
from prebake.store.format.values import ENCODING, JSON, SPARSE, encoding_of
from prebake.store.tensor import Array


class MetadataColumn(NamedTuple):
    field: Any
    read: Callable[[int, Array], Any]  # takes a view's number, and rows of its snapshot


def merged_metadata(views: Sequence[View]) -> list[MetadataColumn]:
    """The column of sparse names, if there is one, is last."""
    sparse = [_sparse_name(view) for view in views]
    names: dict[str, None] = {}
    for view, sparse_name in zip(views, sparse, strict=True):
        for name in view.content.metadata:
            if name != sparse_name and not _is_left_behind(view, name):
                names[name] = None
    columns = [_column(views, name) for name in names]
    if any(sparse):
        name = next(filter(None, sparse))
        while name in names:
            name = f"meta_{name}"
        columns.append(_sparse_column(views, sparse, name))
    return columns


def _sparse_name(view: View) -> str | None:
    names = view.content.metadata
    return names[-1] if names and encoding_of(view.schema.field(f"meta:{names[-1]}")) == SPARSE else None


def _is_left_behind(view: View, name: str) -> bool:
    """Whether only rows that are left out have a value. Its name would then tell of them."""
    column = view.snapshot.rows.table()[f"meta:{name}"]
    return column.null_count < len(column) and not column.is_valid().to_numpy()[view.rows].any()


def _column(views: Sequence[View], name: str) -> MetadataColumn:
    stored = f"meta:{name}"
    fields = [view.schema.field(stored) for view in views if name in view.content.metadata]
    if len(fields) == len(views) and all(field.equals(fields[0], check_metadata=True) for field in fields):
        return MetadataColumn(fields[0], lambda number, rows: views[number].snapshot.rows.select(stored, rows))
    snapshots = [view.snapshot for view in views]
    joined, offsets = JoinedMetadata(snapshots, name), row_offsets(snapshots)
    kind = joined.column(views[0].rows[:0]).type
    is_json = isinstance(kind, pa.ExtensionType)

    def read(number: int, rows: Array) -> Any:
        values = joined.column(rows + offsets[number])
        return values.storage if is_json else values

    field = pa.field(stored, pa.large_string(), metadata={ENCODING: JSON}) if is_json else pa.field(stored, kind)
    return MetadataColumn(field, read)


def _sparse_column(views: Sequence[View], sparse: Sequence[str | None], name: str) -> MetadataColumn:
    def read(number: int, rows: Array) -> Any:
        if sparse[number] is None:
            return pa.repeat(pa.scalar("{}", pa.large_string()), len(rows))
        return views[number].snapshot.rows.select(f"meta:{sparse[number]}", rows)

    return MetadataColumn(pa.field(f"meta:{name}", pa.large_string(), metadata={ENCODING: SPARSE}), read)
