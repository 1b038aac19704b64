"""Tensors as raw bytes with a type name, so that the store needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
_SMALL_ROW = 1 << 10  # bytes, below which a copy costs less than an object


class DType(NamedTuple):
    code: str  # in a safetensors header
    size: int


DTYPES = {
    "bool": DType("BOOL", 1),
    "uint8": DType("U8", 1),
    "int8": DType("I8", 1),
    "uint16": DType("U16", 2),
    "int16": DType("I16", 2),
    "float16": DType("F16", 2),
    "bfloat16": DType("BF16", 2),
    "uint32": DType("U32", 4),
    "int32": DType("I32", 4),
    "float32": DType("F32", 4),
    "uint64": DType("U64", 8),
    "int64": DType("I64", 8),
    "float64": DType("F64", 8),
}


@dataclass(frozen=True, slots=True)
class RawTensor:
    """`data` is a flat, contiguous uint8 array."""

    dtype: str
    shape: Shape
    data: Array

    @classmethod
    def of(cls, array: Array) -> "RawTensor":
        little = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        return cls(array.dtype.name, array.shape, little.reshape(-1).view(np.uint8))

    def array(self) -> Array:
        return self.data.view(self.dtype).reshape(self.shape)

    @classmethod
    def joined(cls, tensors: Sequence["RawTensor"]) -> "RawTensor":
        """Along the first axis, and always a copy."""
        first = tensors[0]
        count = sum(tensor.shape[0] for tensor in tensors)
        return cls(first.dtype, (count, *first.shape[1:]), np.concatenate([tensor.data for tensor in tensors]))

    def digest(self) -> bytes:
        hasher = xxhash.xxh3_128(f"{self.dtype}{self.shape}".encode())
        hasher.update(self.data.data)
        return hasher.digest()

    def row_digests(self) -> bytes:
        """The `digest` of each of `rows`, joined."""
        rows = self.by_row()
        if rows.shape[1] > _SMALL_ROW:
            return b"".join(row.digest() for row in self.rows())
        head = np.frombuffer(f"{self.dtype}{self.shape[1:]}".encode(), np.uint8)
        headed = np.empty((len(rows), len(head) + rows.shape[1]), np.uint8)
        headed[:, : len(head)], headed[:, len(head) :] = head, rows
        return b"".join(map(xxhash.xxh3_128_digest, headed.view(f"V{headed.shape[1]}").ravel().tolist()))

    def by_row(self) -> Array:
        """The bytes, with the first axis kept."""
        count = self.shape[0]
        return self.data.reshape(count, len(self.data) // max(count, 1))

    def rows(self) -> list["RawTensor"]:
        """Views of each element of the first axis."""
        return [RawTensor(self.dtype, self.shape[1:], row) for row in self.by_row()]

    def take(self, rows: Array | slice) -> "RawTensor":
        """A slice gives a view."""
        taken = self.by_row()[rows]
        return RawTensor(self.dtype, (len(taken), *self.shape[1:]), taken.reshape(-1))

    def as_batch(self) -> "RawTensor":
        return RawTensor(self.dtype, (1, *self.shape), self.data)
