"""Comparing and pairing the values of Arrow arrays, without Python for each row."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake.store.format.values import encoding_of, from_text, python_values, tagged
from prebake.store.keys import search
from prebake.store.tensor import Array


def unequal(old: Any, new: Any) -> Array:
    """A mask over two arrays of one type and length. A null equals a null, and NaN equals NaN."""
    if old.equals(new):
        return np.zeros(len(old), bool)
    if pa.types.is_list(old.type) or pa.types.is_large_list(old.type) or pa.types.is_fixed_size_list(old.type):
        differs = _unequal_lists(old, new)
    elif pa.types.is_struct(old.type):
        differs = np.zeros(len(old), bool)
        for old_field, new_field in zip(old.flatten(), new.flatten(), strict=True):
            differs |= unequal(old_field, new_field)
    else:
        differs = _unequal_scalars(old, new)
    differs[_mask(old.is_null()) != _mask(new.is_null())] = True
    return differs


def _unequal_lists(old: Any, new: Any) -> Array:
    lengths, new_lengths = (pc.list_value_length(lists).fill_null(0).to_numpy() for lists in (old, new))
    differs: Array = lengths != new_lengths
    as_long = np.flatnonzero(~differs)
    if len(as_long) < len(old):
        old, new = old.take(as_long), new.take(as_long)
    owners = np.repeat(as_long, lengths[as_long])
    differs[owners[unequal(old.flatten(), new.flatten())]] = True
    return differs


def _unequal_scalars(old: Any, new: Any) -> Array:
    try:
        differs = _mask(pc.not_equal(old, new))
    except pa.ArrowNotImplementedError:
        return _unequal_values(python_values(old), python_values(new))
    if pa.types.is_floating(old.type):
        differs = differs & ~(_mask(pc.is_nan(old)) & _mask(pc.is_nan(new)))
    return differs


def _mask(flags: Any) -> Array:
    return np.array(flags.fill_null(False), bool)


def unequal_metadata(old: Any, old_field: Any, new: Any, new_field: Any) -> Array:
    """By the values that a reader gets, since one new row can change how its whole column is stored."""
    stored_alike = old.type == new.type and encoding_of(old_field) == encoding_of(new_field)
    differs = unequal(old, new) if stored_alike else np.ones(len(old), bool)
    if not stored_alike or encoding_of(old_field):  # JSON text also differs with the order of its keys
        rows = np.flatnonzero(differs)
        differs[rows] = _unequal_values(_decoded(old.take(rows), old_field), _decoded(new.take(rows), new_field))
    return differs


def _decoded(cells: Any, field: Any) -> list[Any]:
    values = python_values(cells)
    return [from_text(text) for text in values] if encoding_of(field) else values


def _unequal_values(old: list[Any], new: list[Any]) -> Array:
    # The text is for values that hold a NaN.
    return np.array([one != other and _text(one) != _text(other) for one, other in zip(old, new, strict=True)], bool)


def _text(value: Any) -> str:
    return json.dumps(tagged(value), sort_keys=True)


def pair_equals(old: Array, new: Array) -> Array:
    """For each of some small whole numbers in `new`, the place of an equal one in `old`, or -1. None serves twice."""
    most = max(len(old), len(new))
    old, new = (codes.astype(np.int64) * most + _occurrences(codes) for codes in (old, new))
    order = np.argsort(old)
    places = search(old[order], new)
    found = places >= 0
    places[found] = order[places[found]]
    return places


def _occurrences(codes: Array) -> Array:
    """How many equal codes come before each."""
    order = np.argsort(codes, kind="stable")
    ascending = codes[order]
    counts = np.empty(len(codes), np.int64)
    counts[order] = np.arange(len(codes)) - np.searchsorted(ascending, ascending)
    return counts
