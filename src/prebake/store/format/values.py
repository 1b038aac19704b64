"""Metadata values as JSON text, with tags for the types that JSON lacks, and out of Arrow. See docs/format.md."""

import json
import os
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from importlib import import_module
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa

# A column's `encoding`, in its Arrow field's metadata. Release 1 passes over it, and gives the text.
ENCODING = b"encoding"
JSON = "json"
SPARSE = "sparse"  # JSON too: an object of the row's values under the names that have no column

_AS_THEY_ARE = frozenset({str, float, bool, type(None)})
_LISTS = (list, tuple)
_SETS = (set, frozenset)
_CONTAINERS = (*_LISTS, dict, Mapping, *_SETS)
_DECIMAL_BITS = 2000  # Python may be set to refuse a number of more than 640 decimal digits
_NANOSECONDS = re.compile(r"\.\d{6}(\d{3})")


def encoding_of(field: Any) -> str | None:
    return (field.metadata or {}).get(ENCODING, b"").decode() or None


def text_column(values: Iterable[Any]) -> Any:
    return pa.array([None if value is None else json.dumps(tagged(value)) for value in values], pa.large_string())


def tagged(value: Any, levels: int = -1, unknown: Callable[[Any], str] = str) -> Any:
    """What `json.dumps` can write. Raises RecursionError past `levels` of nesting, unless that is negative."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, int):
        return value if value.bit_length() <= _DECIMAL_BITS else {"$int": hex(value)}
    if not isinstance(value, _CONTAINERS):
        if hasattr(value, "tolist") and not isinstance(value, np.generic):
            return tagged(value.tolist(), levels, unknown)
        return _tagged_scalar(value, unknown)
    if not levels:
        raise RecursionError
    if isinstance(value, _SETS):
        # Sorted, since a set's order differs from one process to the next.
        return {"$set": sorted((tagged(member, levels - 1, unknown) for member in value), key=json.dumps)}
    if isinstance(value, _LISTS):
        if _AS_THEY_ARE.issuperset(map(type, value)):
            return value
        return [tagged(member, levels - 1, unknown) for member in value]
    if all(isinstance(key, str) for key in value) and not _is_tag(value):
        return {key: tagged(member, levels - 1, unknown) for key, member in value.items()}
    return {"$dict": [[tagged(half, levels - 1, unknown) for half in pair] for pair in value.items()]}


def _is_tag(value: Mapping[str, Any]) -> bool:
    return len(value) == 1 and next(iter(value)).startswith("$")


def _tagged_scalar(value: Any, unknown: Callable[[Any], str]) -> Any:
    if isinstance(value, str | float):
        return value
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas' gaps. The first passes for a datetime
        return None
    if isinstance(value, bytes | bytearray):
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, datetime):
        zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)  # zoneinfo's, or pytz's
        return {"$datetime": f"{value.isoformat()}[{zone}]" if zone else value.isoformat()}
    if isinstance(value, date):
        return {"$date": value.isoformat()}
    if isinstance(value, time):
        return {"$time": value.isoformat()}
    if isinstance(value, timedelta):
        microseconds = (value.days * 86400 + value.seconds) * 10**6 + value.microseconds
        return {"$duration": microseconds * 1000 + getattr(value, "nanoseconds", 0)}
    if isinstance(value, Decimal):
        return {"$decimal": str(value)}
    if isinstance(value, UUID):
        return {"$uuid": str(value)}
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.generic):
        return _tagged_numpy(value, unknown)
    return unknown(value)


def _tagged_numpy(value: Any, unknown: Callable[[Any], str]) -> Any:
    item = value.item()
    if isinstance(item, np.generic):  # a long double
        return unknown(value)
    if value.dtype.kind not in "Mm" or not isinstance(item, int):
        return tagged(item, unknown=unknown)
    # Python's types cannot hold this unit, so `item` is a bare count.
    if value.dtype == "datetime64[ns]":
        return {"$datetime": str(value)}
    return {"$duration": item} if value.dtype == "timedelta64[ns]" else unknown(value)


def from_text(text: str | None) -> Any:
    """Raises ValueError."""
    if text is None:
        return None
    return (_TAGGED if '{"$' in text else _PLAIN).decode(text)


def _untagged(value: dict[str, Any]) -> Any:
    if not _is_tag(value):
        return value
    ((tag, content),) = value.items()
    if tag not in _READERS:
        raise ValueError(f"unknown tag: {tag}")
    return _READERS[tag](content)


def _hashable(value: Any) -> Any:
    """A list among keys was a tuple."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return frozenset(value) if isinstance(value, set) else value


def _read_datetime(text: str) -> Any:
    moment, _, zone = text.removesuffix("]").partition("[")
    value = datetime.fromisoformat(moment)  # which drops any digits past the sixth
    if zone:
        with suppress(ZoneInfoNotFoundError):  # the offset still gives the instant
            value = value.astimezone(ZoneInfo(zone))
    found = _NANOSECONDS.search(moment)
    return _with_nanoseconds(value, int(found[1]) if found else 0)


def _read_duration(nanoseconds: int) -> Any:
    return _with_nanoseconds(timedelta(microseconds=nanoseconds // 1000), nanoseconds % 1000)


def _with_nanoseconds(value: datetime | timedelta, nanoseconds: int) -> Any:
    """Python's own types end at microseconds. As in pyarrow, pandas' take over; without pandas, numpy's, in UTC."""
    if not nanoseconds:
        return value
    rest = np.timedelta64(nanoseconds, "ns")
    if pandas := _pandas():
        return (pandas.Timestamp if isinstance(value, datetime) else pandas.Timedelta)(value) + rest
    if isinstance(value, timedelta):
        return np.timedelta64(value) + rest
    return np.datetime64(value.replace(tzinfo=None) - (value.utcoffset() or timedelta())) + rest


@cache
def _pandas() -> Any:
    try:
        return import_module("pandas")
    except ImportError:
        return None


_READERS: dict[str, Callable[[Any], Any]] = {
    "$dict": lambda pairs: {_hashable(key): member for key, member in pairs},
    "$set": lambda members: set(map(_hashable, members)),
    "$int": lambda digits: int(digits, 16),
    "$bytes": b64decode,
    "$datetime": _read_datetime,
    "$date": date.fromisoformat,
    "$time": time.fromisoformat,
    "$duration": _read_duration,
    "$decimal": Decimal,
    "$uuid": UUID,
}
_PLAIN = json.JSONDecoder()
_TAGGED = json.JSONDecoder(object_hook=_untagged)


def python_values(array: Any) -> list[Any]:
    """`to_pylist`, but a map is a dict, and nanoseconds are kept whether or not pandas is installed."""
    return values_reader(array.type)(array)


def values_reader(kind: Any) -> Callable[[Any], list[Any]]:
    """`python_values` for many arrays of one type, since looking into a type takes as long as reading a batch."""
    if pa.types.is_large_string(kind):  # pyarrow 17's `to_pylist` takes twenty times as long
        return lambda array: array.to_numpy(zero_copy_only=False).tolist()
    if _needs_care(kind):
        return lambda array: [_python_value(scalar) for scalar in array]
    return lambda array: array.to_pylist()


def python_records(table: Any) -> list[dict[str, Any]]:
    """A table's `to_pylist`, with `python_values`."""
    columns = [python_values(column) for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*columns, strict=True)]


def _needs_care(kind: Any) -> bool:
    if pa.types.is_map(kind) or getattr(kind, "unit", None) == "ns":
        return True
    return any(_needs_care(kind.field(number).type) for number in range(kind.num_fields))


def _python_value(scalar: Any) -> Any:
    kind = scalar.type
    if not scalar.is_valid or not _needs_care(kind):
        return scalar.as_py()
    if pa.types.is_struct(kind):
        return {name: _python_value(scalar[name]) for name in scalar}
    if pa.types.is_map(kind):
        keys, members = map(python_values, scalar.values.flatten())
        pairs = [list(pair) for pair in zip(keys, members, strict=True)]
        with suppress(TypeError):  # Arrow allows keys that are structs, and keys that repeat
            if len(mapping := {_hashable(key): member for key, member in pairs}) == len(pairs):
                return mapping
        return pairs
    if kind.num_fields:
        return python_values(scalar.values)
    microseconds, nanoseconds = divmod(scalar.value, 1000)
    if pa.types.is_timestamp(kind):
        return _with_nanoseconds(pa.scalar(microseconds, pa.timestamp("us", kind.tz)).as_py(), nanoseconds)
    if pa.types.is_time(kind) and not nanoseconds:
        return scalar.as_py()
    return _read_duration(scalar.value)  # no type has a time of day with nanoseconds, so that counts from midnight
