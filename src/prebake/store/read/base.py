"""What the ways of copying byte ranges out of shards have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from prebake.store.tensor import Array

_Out = TypeVar("_Out")


class Reader(Protocol):
    """Callers `open` a shard, and check ranges against the size that it returns, before they copy."""

    def open(self, shard: int) -> int: ...

    def gather(self, shards: Array, offsets: Array, size: int) -> Array:
        """A new (ranges, size) uint8 array."""

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        """A new (ranges, length x unit) array: `counts` units from each offset, and then zeros."""


class Lend(Protocol):
    def __call__(self, shard: int, use: Callable[[str], _Out], /) -> _Out:
        """Call `use` with the path of a local file that is this shard."""


class CopyingReader(ABC):
    def gather(self, shards: Array, offsets: Array, size: int) -> Array:
        out = np.empty((len(shards), size), np.uint8)
        return self._fill(out, shards, offsets, np.full(len(shards), size))

    def padded(self, shards: Array, offsets: Array, counts: Array, unit: int, length: int) -> Array:
        return self._fill(np.zeros((len(shards), length * unit), np.uint8), shards, offsets, counts * unit)

    @abstractmethod
    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array: ...
