"""Metadata as batches and tables give it. In a mix, each name is one column over all the caches' rows."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake.store.format.documents import understanding
from prebake.store.format.schema import Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.values import SPARSE, encoding_of, from_text, python_values, text_column, values_reader
from prebake.store.tensor import Array

_FLOAT32_ERROR = 0.001  # which no value below 32,768 exceeds


def metadata_names(contents: Sequence[Content]) -> list[str]:
    """Those that have columns."""
    return list(dict.fromkeys(name for content in contents for name in content.metadata))


def batch_dtype(column: Any) -> np.dtype[Any] | None:
    """For every batch of a chunked array, or None if they are lists."""
    if column.null_count or not _is_numeric(column.type):
        return None
    if pa.types.is_floating(column.type):
        narrow = all(_fits_float32(chunk.to_numpy()) for chunk in column.chunks)
        return np.dtype(np.float32 if narrow else np.float64)
    return np.dtype(np.bool_ if pa.types.is_boolean(column.type) else np.int64)


def _is_numeric(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _fits_float32(values: Array) -> bool:
    """Scores should meet a model in its own dtype, but a timestamp would lose a minute."""
    with np.errstate(all="ignore"):
        narrow = values.astype(np.float32)
        return not ((np.abs(narrow - values) > _FLOAT32_ERROR) | ((narrow == 0) & (values != 0))).any()


def list_reader(kind: Any, is_json: bool) -> Callable[[Any], list[Any]]:
    """What gives the values of a column's arrays."""
    return _parsed if is_json else values_reader(kind)


def _parsed(texts: Any) -> list[Any]:
    with understanding("The cache's metadata"):
        return list(map(from_text, python_values(texts)))


class _JsonScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return None if self.value is None else from_text(self.value.as_py())


class _JsonType(pa.ExtensionType):  # type: ignore[misc]
    """JSON text, whose `to_pylist` gives the values. It is in no file of a cache, and so is not registered."""

    def __init__(self) -> None:
        super().__init__(pa.large_string(), "prebake.json")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: Any, serialized: bytes) -> "_JsonType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _JsonScalar

    def to_pandas_dtype(self) -> Any:
        return import_module("pandas").ArrowDtype(self)


def for_table(column: Any, is_json: bool) -> Any:
    return _JsonType().wrap_array(column) if is_json else column


class _Piece(NamedTuple):
    array: Any
    is_json: bool


def is_sparse(snapshots: Sequence[Snapshot], name: object) -> bool:
    """Whether some row has a value under this name in its column of sparse names."""
    if not isinstance(name, str):
        return False
    chunks = (chunk for snapshot in snapshots for chunk in _sparse_chunks(snapshot))
    return any(_sparse_values(chunk, name).null_count < len(chunk) for chunk in chunks)


def _sparse_chunks(snapshot: Snapshot) -> list[Any]:
    if not snapshot.content.metadata:
        return []
    table = snapshot.rows.table()
    last = f"meta:{snapshot.content.metadata[-1]}"
    return table[last].chunks if encoding_of(table.schema.field(last)) == SPARSE else []


def _sparse_values(dicts: Any, name: str) -> Any:
    """As JSON text. Only the rows that mention the name are parsed."""
    mentions = pc.match_substring(dicts, json.dumps(name))
    found = text_column(own.get(name) for own in _parsed(dicts.filter(mentions)))
    return pc.replace_with_mask(pa.nulls(len(dicts), pa.large_string()), mentions, found)


def _pieces(snapshot: Snapshot, name: str) -> list[_Piece]:
    """Nulls, if the snapshot lacks the name."""
    if name in snapshot.content.metadata:
        table = snapshot.rows.table()
        is_json = encoding_of(table.schema.field(f"meta:{name}")) is not None
        return [_Piece(chunk, is_json) for chunk in table[f"meta:{name}"].chunks]
    if is_sparse([snapshot], name):
        return [_Piece(_sparse_values(chunk, name), True) for chunk in _sparse_chunks(snapshot)]
    return [_Piece(pa.nulls(len(snapshot.rows)), False)]


def _joined(pieces: Sequence[_Piece], name: str) -> _Piece:
    kinds = {piece.array.type for piece in pieces} - {pa.null()}
    if name == "is_reg" and all(map(_is_numeric, kinds)):
        # It stays a tensor, and a row that was never marked is no regularisation picture.
        kind = _common_type(kinds - {pa.bool_()} or {pa.bool_()})
        return _Piece(_concatenated(pieces, kind).fill_null(pa.scalar(False).cast(kind)), False)
    if not any(piece.is_json for piece in pieces):
        with suppress(pa.ArrowInvalid):  # a whole number that is too large for a float
            if (kind := _common_type(kinds)) is not None:
                return _Piece(_concatenated(pieces, kind), False)
    texts = [array if is_json else text_column(python_values(array)) for array, is_json in pieces]
    return _Piece(pa.concat_arrays(texts), True)


def _common_type(kinds: set[Any]) -> Any:
    """As in one cache, whole numbers join fractions, and no other types are converted."""
    if kinds == {pa.int64(), pa.float64()}:
        return pa.float64()
    return None if len(kinds) > 1 else next(iter(kinds), pa.null())


def _concatenated(pieces: Sequence[_Piece], kind: Any) -> Any:
    arrays = [pa.nulls(len(array), kind) if array.type == pa.null() else array.cast(kind) for array, _ in pieces]
    return pa.concat_arrays(arrays)


class JoinedMetadata:
    """One name over the rows of some snapshots in turn. It gives numbers if every row has one, and otherwise a list."""

    def __init__(self, snapshots: Sequence[Snapshot], name: str) -> None:
        pieces = [piece for snapshot in snapshots for piece in _pieces(snapshot, name)]
        self._array, self._is_json = _joined(pieces, name)
        self._as_list = list_reader(self._array.type, self._is_json)
        dtype = batch_dtype(pa.chunked_array([self._array]))
        self._numbers = None if dtype is None else self._array.to_numpy(zero_copy_only=False).astype(dtype, copy=False)

    def read(self, rows: Array) -> Array | list[Any]:
        if self._numbers is not None:
            numbers: Array = self._numbers.take(rows)
            return numbers
        return self._as_list(self._array.take(rows))

    def column(self, rows: Array) -> Any:
        """For a table."""
        return for_table(self._array.take(rows), self._is_json)
