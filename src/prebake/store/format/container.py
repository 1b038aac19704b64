"""The safetensors header.

The safetensors package writes only from memory and hides byte offsets. Shards are streamed, and
read by offset, so the header is made and parsed here.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from prebake.store.tensor import DTYPES, Array, Shape

_NAMES = {dtype.code: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 64
_LARGEST_HEADER = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class Span:
    """One tensor's place, in bytes from the start of the file."""

    dtype: str
    shape: Shape
    start: int
    stop: int

    def view(self, content: bytes | memoryview) -> Array:
        return np.frombuffer(content, self.dtype, math.prod(self.shape), self.start).reshape(self.shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, str]
    spans: dict[str, Span]
    size: int  # of the whole file


def make_header(tensors: Mapping[str, tuple[str, Shape]], metadata: Mapping[str, str]) -> bytes:
    """The bytes that precede these tensors, given as (dtype, shape) in the order of their data."""
    described: dict[str, object] = {"__metadata__": dict(metadata)}
    start = 0
    for name, (dtype, shape) in tensors.items():
        stop = start + math.prod(shape) * DTYPES[dtype].size
        described[name] = {"dtype": DTYPES[dtype].code, "shape": shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def header_length(content: bytes | memoryview) -> int:
    length = int.from_bytes(content[:8], "little")
    if len(content) < 8 or length > _LARGEST_HEADER:
        raise ValueError("no safetensors header")
    return 8 + length


def parse_header(content: bytes | memoryview) -> Header:
    """Raises ValueError unless the tensors follow one another with no gap or overlap."""
    base = position = header_length(content)
    described = json.loads(bytes(content[8:base]))
    metadata = described.pop("__metadata__")
    spans = {}
    for name, tensor in described.items():
        if tensor["dtype"] not in _NAMES:
            raise ValueError(f"unknown dtype: {tensor['dtype']}")
        dtype, shape = _NAMES[tensor["dtype"]], tuple(tensor["shape"])
        if not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError(f"tensor {name} has an impossible shape")
        span = Span(dtype, shape, position, position + math.prod(shape) * DTYPES[dtype].size)
        if tensor["data_offsets"] != [span.start - base, span.stop - base]:
            raise ValueError(f"tensor {name} has impossible offsets")
        spans[name] = span
        position = span.stop
    return Header(metadata, spans, position)


def entry_bytes(shapes: Array, dtype: str) -> Array:
    """The size of each of these (count, rank) shapes."""
    if (shapes < 0).any() or (shapes.prod(axis=1, dtype=np.float64) > 2.0**48).any():
        raise ValueError("an entry has an impossible shape")
    sizes: Array = shapes.prod(axis=1, dtype=np.int64) * DTYPES[dtype].size
    return sizes
