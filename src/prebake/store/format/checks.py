"""What must hold of a snapshot before its numbers are used. A stranger can make the checksums fit."""

import re
from functools import cache
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter, ValidationError

from prebake.errors import listed
from prebake.store.format import codecs
from prebake.store.format.documents import checked_digest, require_known
from prebake.store.format.schema import SPLITS, Column, Content, Part
from prebake.store.format.shard import NAME
from prebake.store.tensor import DTYPES

_LONGEST_PADDING = 1 << 16  # beyond the longest entry
_adapter: Any = cache(TypeAdapter)

_Document = TypeVar("_Document")


def parse_as(kind: type[_Document], value: Any) -> _Document:
    """A JSON value as this dataclass. Raises ValueError."""
    try:
        document: _Document = _adapter(kind).validate_python(value, extra="forbid")
    except ValidationError as error:
        raise ValueError(listed([_describe(fault) for fault in error.errors()])) from error
    return document


def _describe(fault: Any) -> str:
    """One of pydantic's errors, by the path of its key."""
    path = ".".join(map(str, fault["loc"])) or "the file"
    if fault["type"] == "unexpected_keyword_argument":
        return f"unknown field: {path}"
    if fault["type"] == "missing":
        return f"missing field: {path}"
    if fault["type"] == "literal_error":
        return f"unknown value: {fault['input']!s:.40} in {path}"
    return f"{fault['input']!r:.40} in {path} is of the wrong type or size"


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def check_content(content: Content) -> None:
    essentials = content.encoders, content.columns, content.buckets, content.flips, content.parts
    _require(all(essentials), "it describes nothing")
    for part in content.parts:
        checked_digest(part.digest)
        _require(len(part.splits) == len(SPLITS) and sum(part.splits), "a part has impossible splits")
    for record in content.encoders:
        _require(re.fullmatch(NAME, record.name) and record.slots, f"{record.name!r} is no encoder")
        for digest in (record.keys, record.fingerprint, *record.rowless_keys):
            checked_digest(digest)
        _require(len(record.prompt_keys) in (0, len(content.prompts)), f"{record.name} lacks some prompts")
    varies = {record.name: record.varies for record in content.encoders}
    for column in content.columns:
        _require(varies.get(column.encoder) == column.varies, f"column {column.name} has no such encoder")
        _check_column(column)
    sizes = [bucket.size for bucket in content.buckets]
    if any(size is not None for size in sizes):
        for size in sizes:
            _require(size and len(size) == 2 and all(size), "a bucket has an impossible size")


def _check_column(column: Column) -> None:
    require_known("codec", [column.codec], codecs.CODECS)
    require_known("role", [column.role], codecs.ROLES)
    require_known("dtype", [column.dtype], DTYPES)
    if column.codec == "int8":
        fits = "float" in column.dtype and len(column.shape) > bool(column.padding)
        _require(fits, f"column {column.name} cannot have its codec")
    if padding := column.padding:
        fits = padding.axis == 0 and bool(column.shape) and (padding.length <= _LONGEST_PADDING or not padding.exact)
        _require(fits, f"column {column.name} has an impossible padding")
    if rule := column.normalisation:
        lengths = {len(rule.shift), len(rule.scale)}
        known = len(column.view_shape) > 2 and rule.fold and lengths <= {1, column.view_shape[0]}
        _require(known, f"column {column.name} has an impossible normalisation")


def check_rows(batch: Any, part: Part, content: Content) -> None:
    for name, kind in _row_types(content).items():
        nulls = batch[name].null_count
        if hasattr(kind, "value_type"):
            nulls += batch[name].values.null_count
        _require(batch[name].type == kind and not nulls, f"its {name} is of the wrong type")
    _require({f"meta:{name}" for name in content.metadata} <= set(batch.schema.names), "it lacks some metadata")
    splits = np.bincount(batch["split"].to_numpy(), minlength=len(SPLITS)).tolist()
    _require(splits == part.splits, "it has the wrong number of rows")

    buckets = batch["bucket"].to_numpy()
    captions = pc.list_value_length(batch["captions"]).to_numpy()
    _require(0 <= buckets.min() <= buckets.max() < len(content.buckets), "a row is out of range")
    fewest = 2 if content.dropout_caption else 1
    _require(batch["repeats"].to_numpy().min() >= 0 and captions.min() >= fewest, "a row is out of range")
    for record in content.encoders:
        slots = 1
        if record.varies in ("caption", "both"):
            slots = slots * captions
        if record.varies in ("picture", "both"):
            slots = slots * len(content.flips)
        keys = pc.list_value_length(batch[f"keys:{record.name}"]).to_numpy()
        _require((keys == slots).all(), "a row lacks keys")


def _row_types(content: Content) -> dict[str, Any]:
    """The columns that every part must have."""
    types = {
        "id": pa.large_string(),
        "captions": pa.large_list(pa.large_string()),
        "split": pa.uint8(),
        "bucket": pa.int32(),
        "repeats": pa.int32(),
    }
    for record in content.encoders:
        types[f"keys:{record.name}"] = pa.large_list(pa.binary(16))
    if content.classes:
        types["label"] = pa.int64()
    if content.buckets[0].size:
        types["original_size"] = pa.list_(pa.int32(), 2)
        types["resized_size"] = pa.list_(pa.int32(), 2)
        types["crop_top_left"] = pa.list_(pa.int32(), 2 * len(content.flips))
    return types
