"""What the ways of copying byte ranges out of shards have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from prebake.store.tensor import Array

Copier: TypeAlias = Callable[[slice, int], Array]
_Out = TypeVar("_Out")


class Lend(Protocol):
    def __call__(self, shard: int, use: Callable[[str], _Out], /) -> _Out:
        """Call `use` with the path of a local file that is this shard."""


class Reader(ABC):
    """Callers `open` a shard, and check ranges against the size that it returns, before they copy."""

    @abstractmethod
    def open(self, shard: int) -> int: ...

    def copier(self, shards: Array, offsets: Array) -> Copier:
        """A function that copies a span of these ranges, all of one size, into a new (ranges, size) uint8 array."""

        def copy(span: slice, size: int) -> Array:
            count = len(shards[span])
            return self._fill(np.empty((count, size), np.uint8), shards[span], offsets[span], np.full(count, size))

        return copy

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        """A new (ranges, length x unit) uint8 array: `counts` units from each offset, and then zeros."""
        out = np.zeros((len(shards), length * unit), np.uint8)
        return self._fill(out, shards, offsets, counts * unit)

    @abstractmethod
    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array:
        """Copy each range to the start of its row of `out`, and return that."""
