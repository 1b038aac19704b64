"""A mix's metadata: each name is one column over all its caches' rows, with one type."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.store.format.schema import Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array


def metadata_names(contents: Sequence[Content]) -> list[str]:
    return list(dict.fromkeys(name for content in contents for name in content.metadata))


def is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def batch_numbers(values: Array) -> Array:
    """A copy in the type that a batch has. float64 becomes float32, as it does in torch.tensor."""
    return values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))


def joined_column(snapshots: Sequence[Snapshot], name: str) -> Any:
    """An Arrow array, which is null for the rows of a cache that lacks it."""
    pieces = []
    for snapshot in snapshots:
        if name in snapshot.content.metadata:
            pieces += snapshot.rows.table()[f"meta:{name}"].chunks
        else:
            pieces.append(pa.nulls(len(snapshot.rows)))
    try:
        kind = _common_type([piece.type for piece in pieces])
        column = pa.concat_arrays([piece.cast(kind) for piece in pieces])
    except pa.ArrowException:
        # As a build keeps rows that disagree on a type.
        values = (value for piece in pieces for value in piece.to_pylist())
        texts = [None if value is None else json.dumps(value, default=str) for value in values]
        column = pa.array(texts, pa.large_string())
    if name == "is_reg" and is_numeric(column.type):
        # A row that was never marked is no regularisation picture.
        column = column.fill_null(pa.scalar(False).cast(column.type))
    return column


def _common_type(kinds: Sequence[Any]) -> Any:
    known = [kind for kind in kinds if not pa.types.is_null(kind)]
    if all(map(is_numeric, known)):
        # Arrow does not promote a bool to a number.
        known = [kind for kind in known if not pa.types.is_boolean(kind)] or known
    schemas = [pa.schema([("value", kind)]) for kind in known or kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").field("value").type


class MixedMetadata:
    """Numbers if every row of the caches has one, and otherwise a list."""

    def __init__(self, snapshots: Sequence[Snapshot], name: str) -> None:
        self._column = joined_column(snapshots, name)
        numeric = is_numeric(self._column.type) and not self._column.null_count
        self._numbers = self._column.to_numpy(zero_copy_only=False) if numeric else None

    def read(self, rows: Array) -> Array | list[Any]:
        if self._numbers is not None:
            return batch_numbers(self._numbers.take(rows))
        return list(self._column.take(rows).to_pylist())
