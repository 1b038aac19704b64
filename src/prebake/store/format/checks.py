"""What must hold of a snapshot before its numbers are used. A stranger can make the checksums fit."""

import dataclasses
import re
import types
import typing
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake.store.format import codecs
from prebake.store.format.documents import checked_digest, require_known
from prebake.store.format.schema import SPLITS, Column, Content, Part
from prebake.store.format.shard import NAME
from prebake.store.tensor import DTYPES

_LONGEST_PADDING = 1 << 16  # beyond the longest entry
_hints: Any = cache(typing.get_type_hints)


def parse_as(kind: Any, value: Any) -> Any:
    """A JSON value as the annotated type. Raises ValueError or TypeError."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        require_known("field", value.keys(), _hints(kind))
        return kind(**{name: parse_as(_hints(kind)[name], each) for name, each in value.items()})  # type: ignore[operator]
    if origin in (types.UnionType, typing.Union):
        return None if value is None else parse_as(arguments[0], value)
    if origin is list and isinstance(value, list):
        return [parse_as(arguments[0], each) for each in value]
    if origin is dict and isinstance(value, dict):
        return {name: parse_as(arguments[1], each) for name, each in value.items()}
    if origin is typing.Literal:
        require_known("value", [value], arguments)
        return value
    if kind is Any or (kind is float and type(value) is int):
        return value
    if type(value) is not kind or (kind is int and not 0 <= value < 1 << 48):
        raise ValueError(f"{value!r:.40} is of the wrong type or size")
    return value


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
        for digest in filter(None, (record.keys, record.fingerprint, record.empty_key)):
            checked_digest(digest)
    varies = {record.name: record.varies for record in content.encoders}
    for column in content.columns:
        _require(varies.get(column.encoder) == column.varies, f"column {column.name} has no such encoder")
        _check_column(column)
    sizes = {bucket.size and (len(bucket.size), all(bucket.size)) for bucket in content.buckets}
    _require(sizes in ({None}, {(2, True)}), "a bucket has an impossible size")


def _check_column(column: Column) -> None:
    require_known("codec", [column.codec], codecs.CODECS)
    require_known("role", [column.role], codecs.ROLES)
    require_known("dtype", [column.dtype], DTYPES)
    if padding := column.padding:
        fits = padding.axis == 0 and column.shape and (padding.length <= _LONGEST_PADDING or not padding.exact)
        _require(fits, f"column {column.name} has an impossible padding")
    if rule := column.normalisation:
        lengths = {len(rule.shift), len(rule.scale)}
        known = len(column.view_shape) > 2 and rule.fold and lengths <= {1, column.view_shape[0]}
        _require(known, f"column {column.name} has an impossible normalisation")


def check_rows(batch: Any, part: Part, content: Content) -> None:
    wanted = {"id": pa.large_string(), "captions": pa.large_list(pa.large_string())}
    wanted |= {"split": pa.uint8(), "bucket": pa.int32(), "repeats": pa.int32()}
    wanted |= {f"keys:{record.name}": pa.large_list(pa.binary(16)) for record in content.encoders}
    if content.classes:
        wanted["label"] = pa.int64()
    if content.buckets[0].size:
        wanted |= dict.fromkeys(("original_size", "resized_size"), pa.list_(pa.int32(), 2))
        wanted["crop_top_left"] = pa.list_(pa.int32(), 2 * len(content.flips))
    for name, kind in wanted.items():
        nulls = batch[name].null_count + (batch[name].values.null_count if hasattr(kind, "value_type") else 0)
        _require(batch[name].type == kind and not nulls, f"its {name} is of the wrong type")
    _require({f"meta:{name}" for name in content.metadata} <= set(batch.schema.names), "it lacks some metadata")
    splits = np.bincount(batch["split"].to_numpy(), minlength=len(SPLITS)).tolist()
    _require(splits == part.splits, "it has the wrong number of rows")
    buckets, captions = batch["bucket"].to_numpy(), pc.list_value_length(batch["captions"]).to_numpy()
    in_range = 0 <= buckets.min() <= buckets.max() < len(content.buckets) and batch["repeats"].to_numpy().min() >= 0
    _require(in_range and captions.min() > 0, "a row is out of range")
    for record in content.encoders:
        count = captions if record.varies in ("caption", "both") else 1
        count = count * (len(content.flips) if record.varies in ("picture", "both") else 1)
        _require((pc.list_value_length(batch[f"keys:{record.name}"]).to_numpy() == count).all(), "a row lacks keys")
