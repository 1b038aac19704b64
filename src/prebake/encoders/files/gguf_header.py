"""The header of a GGUF file.

The gguf package's reader makes several arrays of each token of the vocabulary, which every rebuild would wait for.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import torch

from prebake.encoders.files.stored import Stored, WeightsFile
from prebake.errors import InputError, import_extra

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_STRING = 1 << 28  # bytes; a whole tokenizer.json may be one
_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_gguf(path: Path) -> WeightsFile:
    gguf = import_extra("gguf", "models")
    with open(path, "rb") as file:
        _, version, tensor_count, field_count = _unpack(file, "4sIQQ")
        if version not in (2, 3):
            raise InputError(f"{path}: only versions 2 and 3 of GGUF are read, little-endian. Use another file.")
        metadata = {_string(file): _value(file, *_unpack(file, "I")) for _ in range(field_count)}
        listed = [_tensor(file) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment") or 32
        data = math.ceil(file.tell() / alignment) * alignment
    if metadata.get("split.count", 1) > 1:
        raise InputError(f"{path} is one piece of a split GGUF file. Join the pieces with `llama-gguf-split --merge`.")
    tensors = {}
    for name, shape, number, offset in listed:
        if number not in gguf.GGML_QUANT_SIZES:
            raise InputError(f"{path}: {name} is of GGUF's type {number}, which is unknown. Upgrade the gguf package.")
        kind = gguf.GGMLQuantizationType(number)
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        # ComfyUI-GGUF folds the convolutions of some denoisers into rows of whole blocks.
        shape = tuple(metadata.get(f"comfy.gguf.orig_shape.{name}", shape))
        dtype = _PLAIN.get(kind.name, kind.name)
        tensors[name] = Stored(shape, dtype, start=data + offset, size=math.prod(shape) // block_values * block_bytes)
    return WeightsFile(path, tensors, metadata)


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _count(file: BinaryIO, layout: str = "Q") -> int:
    (count,) = _unpack(file, layout)
    if count > _LONGEST_STRING:
        raise ValueError(f"it has a length of {count:,}")
    return int(count)


def _string(file: BinaryIO) -> str:
    return file.read(_count(file)).decode(errors="replace")


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return _string(file)
    if kind != _ARRAY:
        return _unpack(file, _NUMBERS[kind])[0]
    (kind,) = _unpack(file, "I")
    count = _count(file)
    if kind in _NUMBERS:
        return _unpack(file, f"{count}{_NUMBERS[kind]}")
    return [_value(file, kind) for _ in range(count)]


def _tensor(file: BinaryIO) -> tuple[str, tuple[int, ...], int, int]:
    """Its name, shape, type and offset."""
    name = _string(file)
    sides = _unpack(file, f"{_count(file, 'I')}Q")
    number, offset = _unpack(file, "IQ")
    return name, sides[::-1], number, offset
