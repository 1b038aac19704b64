"""Random choices from a key, through PCG64's raw output, which numpy keeps stable between releases."""

import math

import numpy as np
import xxhash

from prebake.store.tensor import Array


class Chance:
    def __init__(self, *key: object) -> None:
        self._bits = np.random.PCG64(xxhash.xxh3_128_intdigest(" ".join(map(str, key)).encode()))

    def number(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * (int(self._bits.random_raw()) >> 11) * 2.0**-53

    def numbers(self, shape: int | tuple[int, ...], low: float = 0.0, high: float = 1.0) -> Array:
        values: Array = low + (high - low) * ((self._bits.random_raw(shape) >> np.uint64(11)) * 2.0**-53)
        return values

    def whole(self, low: int, high: int) -> int:
        """Both ends included."""
        return low + int(self.number() * (high - low + 1))

    def direction(self) -> Array:
        height, turn = self.number(-1, 1), self.number(0, math.tau)
        radius = math.sqrt(1 - height * height)
        return np.array([radius * math.cos(turn), height, radius * math.sin(turn)])

    def rotation(self) -> Array:
        """Uniform: a random axis, and a second at a random turn about it."""
        first = self.direction()
        second = unit(np.cross(first, self.direction()))
        return np.column_stack([first, second, np.cross(first, second)])


def unit(vectors: Array, axis: int = -1) -> Array:
    scaled: Array = vectors / np.maximum(np.sqrt((vectors * vectors).sum(axis, keepdims=True)), 1e-20)
    return scaled


def apply(matrix: Array, planes: Array) -> Array:
    """`matrix @ planes` for (3, N), without BLAS, whose last bits and threads depend on the process."""
    matrix = matrix.astype(planes.dtype)
    product: Array = matrix[:, :1] * planes[0] + matrix[:, 1:2] * planes[1] + matrix[:, 2:3] * planes[2]
    return product
