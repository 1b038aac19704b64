"""Tensors as raw bytes with a type name, so that the store needs no torch."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import xxhash

Array: TypeAlias = npt.NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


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

    def digest(self) -> bytes:
        hasher = xxhash.xxh3_128(f"{self.dtype}{self.shape}".encode())
        hasher.update(self.data.data)
        return hasher.digest()

    def rows(self) -> list["RawTensor"]:
        """Views of each element of the first axis."""
        count = self.shape[0]
        data = self.data.reshape(count, len(self.data) // max(count, 1))
        return [RawTensor(self.dtype, self.shape[1:], row) for row in data]
