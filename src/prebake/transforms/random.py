"""Random numbers that follow from a key and a position alone."""

import math
import operator
import threading
from collections.abc import Sequence

import numpy as np
import torch
import xxhash

from prebake.store.tensor import Array

_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F  # PCG's default stream
_local = threading.local()


def words(key: tuple[object, ...], skip: int, count: int) -> Array:
    """`count` uint64 values, from `skip` values into the stream that `key` names."""
    if not hasattr(_local, "generator"):
        _local.generator = np.random.PCG64(0)  # setting its state is far quicker than making one
    state = {"state": xxhash.xxh3_128_intdigest(" ".join(map(str, key)).encode()), "inc": _INCREMENT}
    _local.generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
    values: Array = (_local.generator.advance(skip) if skip else _local.generator).random_raw(count)
    return values


class Random:
    """A transform's source of noise. A row gets the same draws whichever rank holds it."""

    def __init__(self, key: tuple[object, ...], first: int, rows: int, device: torch.device | None = None) -> None:
        self._key = key
        self._first = first
        self._rows = rows
        self._device = device
        self._calls = 0

    def uniform(self, shape: int | Sequence[int] = ()) -> torch.Tensor:
        """float32 (rows, *shape) in [0, 1), on the batch's device."""
        return self._bits(shape).mul_(2.0**-24)

    def normal(self, shape: int | Sequence[int] = ()) -> torch.Tensor:
        """Standard normal float32 (rows, *shape), on the batch's device."""
        # The inverse distribution function takes one draw a value, which keeps rows at fixed positions.
        return self._bits(shape).sub_(2**23 - 0.5).mul_(2.0**-23).erfinv_().mul_(math.sqrt(2))

    def _bits(self, shape: int | Sequence[int]) -> torch.Tensor:
        """Whole numbers below 2**24, which float32 holds exactly."""
        sides = tuple(shape) if isinstance(shape, Sequence) else (operator.index(shape),)
        halves = self._integers(math.prod(sides), np.uint32)
        halves >>= 8
        return self._floats(halves.view(np.int32), sides)

    def _sixteen_bits(self, shape: Sequence[int]) -> torch.Tensor:
        """Whole numbers below 2**16, for half the cost."""
        return self._floats(self._integers(math.prod(shape), np.uint16), shape)

    def _integers(self, count: int, dtype: type[np.unsignedinteger]) -> Array:
        per_word = 8 // np.dtype(dtype).itemsize
        width = -(-count // per_word)
        self._calls += 1
        drawn = words((*self._key, self._calls), self._first * width, self._rows * width)
        return drawn.view(dtype).reshape(self._rows, width * per_word)[:, :count]

    def _floats(self, integers: Array, sides: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(integers.astype(np.float32)).view((self._rows, *sides)).to(self._device)
