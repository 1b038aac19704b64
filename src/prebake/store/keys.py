"""Arrays of 16-byte keys, digests or stamps, and joins on them in a few bytes a key."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from prebake.store.tensor import Array

KEY = np.dtype("V16")
NO_KEY = bytes(16)
_AT_ONCE = 1 << 16


def keys_of(keys: Iterable[bytes | None]) -> Array:
    """None becomes zeros."""
    return np.frombuffer(b"".join([key or NO_KEY for key in keys]), KEY)


def digests_of(contents: Iterable[Any]) -> Array:
    return np.frombuffer(b"".join(map(xxh3_128_digest, contents)), KEY)


def halves(keys: Array) -> Array:
    """(keys, 2) uint64, which numpy sorts and compares far faster."""
    return np.ascontiguousarray(keys).view("<u8").reshape(-1, 2)


def is_set(keys: Array) -> Array:
    pairs = halves(keys)
    found: Array = (pairs[:, 0] | pairs[:, 1]) != 0
    return found


def narrowest_index(count: int) -> type[np.signedinteger[Any]]:
    return np.int32 if count < 1 << 31 else np.int64


class KeyTable:
    """Sorted by the keys' first halves. A hash table would take five times the memory."""

    def __init__(self, keys: Array) -> None:
        self._keys = halves(keys)
        self._order = np.argsort(self._keys[:, 0], kind="stable").astype(narrowest_index(len(keys)))
        self._sorted = self._keys[self._order, 0]

    def find(self, keys: Array) -> Array:
        """Where each key first stands in the table, or -1."""
        found = np.full(len(keys), -1, self._order.dtype)
        if len(self._order):
            for start in range(0, len(keys), _AT_ONCE):
                found[start : start + _AT_ONCE] = self._find(halves(keys[start : start + _AT_ONCE]))
        return found

    def _find(self, wanted: Array) -> Array:
        places = search(self._sorted, wanted[:, 0])
        found = np.where(places < 0, -1, self._order[places])
        for query in np.flatnonzero((places >= 0) & (self._keys[found, 1] != wanted[:, 1])).tolist():
            # Another key has the same first half.
            alike = self._order[places[query] : np.searchsorted(self._sorted, wanted[query, 0], "right")]
            found[query] = next(iter(alike[self._keys[alike, 1] == wanted[query, 1]]), -1)
        return found


def search(ascending: Array, wanted: Array) -> Array:
    """Where each number first stands among some that are sorted, or -1."""
    if not len(ascending):
        return np.full(len(wanted), -1)
    order = np.argsort(wanted)  # neighbouring searches then share the processor's cache
    places = np.empty(len(wanted), np.int64)
    places[order] = np.searchsorted(ascending[:-1], wanted[order])
    return np.where(ascending[places] == wanted, places, -1)


def first_places(keys: Array) -> Array:
    """For each key, where its first equal stands."""
    return KeyTable(keys).find(keys)
