"""Opening a safetensors, GGUF or torch file, whichever its first bytes say that it is."""

import json
import math
import os
import pickle
import re
import struct
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from prebake.encoders.files.gguf_header import read_gguf
from prebake.encoders.files.stored import Stored, WeightsFile
from prebake.errors import InputError, NotFoundError, PrebakeError, gist

_ENDINGS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")
_LARGEST_HEADER = 100_000_000  # bytes, as the format has it
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def named_like_weights(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def file_named(given: Any) -> Path | None:
    """None for a folder, a hub name or an object."""
    if not isinstance(given, str | os.PathLike):
        return None
    name = os.fspath(given)
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if re.match(r"https?://", name) and named_like_weights(name.partition("?")[0]):
        raise NotFoundError(f"{name} is an address. Download the file, and give its path.")
    if named_like_weights(name) and not path.is_dir():
        raise NotFoundError(f"The file {name} does not exist. Check the path.")
    return None


def open_weights(path: Path) -> WeightsFile:
    """Reads the names and shapes alone."""
    try:
        with open(path, "rb") as file:
            head = file.read(256)
        if head.startswith(b"GGUF"):
            opened = read_gguf(path)
        elif head.startswith(b"PK\3\4"):
            opened = _read_torch(path)
        elif head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= _LARGEST_HEADER:
            opened = _read_safetensors(path)
        else:
            raise InputError(f"{path}: {_what_else(head)}.")
        end = max((stored.start + stored.size for stored in opened.tensors.values()), default=0)
        if opened.mapped is None and end > path.stat().st_size:
            raise EOFError
    except PrebakeError:
        raise
    except FileNotFoundError as error:
        raise NotFoundError(f"The file {path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except (EOFError, struct.error) as error:
        raise InputError(f"{path}: the file ends early (half a download?). Download it again.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{path}: its list of tensors is damaged ({gist(error)}). Download it again.") from error
    return opened


def _what_else(head: bytes) -> str:
    if not head:
        return "the file is empty. Download it again"
    if head.startswith(b"version https://git-lfs"):
        return "this is a git-lfs pointer, not the weights. Run `git lfs pull`, or download the file itself"
    if head.lstrip().startswith(b"<"):
        return "this is a web page, not the weights. Download the file itself, signed in if the model is gated"
    if head.startswith(b"\x80"):
        return "this is a pickle, or in the format of torch before 1.6. Save its weights as safetensors"
    return "this is not a safetensors, GGUF or torch file. Give a file of weights, or a model's folder"


def _read_safetensors(path: Path) -> WeightsFile:
    """The library's reader maps the whole file, denoiser and all."""
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text = file.read(length)
    if len(text) < length:
        raise EOFError
    header = json.loads(text)
    metadata = dict(header.pop("__metadata__", None) or {})
    tensors = {}
    for name, entry in header.items():
        start, end = map(int, entry["data_offsets"])
        shape = tuple(map(int, entry["shape"]))
        dtype = _DTYPES.get(entry["dtype"])
        if min(start, *shape, end - start) < 0 or (dtype and math.prod(shape) * dtype.itemsize != end - start):
            raise ValueError(f"the size of {name} does not fit its shape")
        tensors[name] = Stored(shape, dtype or str(entry["dtype"]), 8 + length + start, end - start)
    return WeightsFile(path, tensors, metadata)


class _Inert:
    """Stands in for whatever a checkpoint holds beside its tensors, such as Lightning's callbacks."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _read_torch(path: Path) -> WeightsFile:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loaded = _load_torch(path)
    except Exception as error:  # torch raises errors of every kind
        if isinstance(error, OSError) or not zipfile.is_zipfile(path):  # a zip's list of files is at its end
            raise EOFError from error
        raise InputError(
            f"{path}: it is damaged, or cannot be read without running code in it, which is never done. "
            "Use the model's safetensors file."
        ) from error
    if isinstance(loaded, dict) and isinstance(loaded.get("state_dict"), dict):
        loaded = loaded["state_dict"]
    if not isinstance(loaded, dict):
        raise InputError(f"{path}: it holds no named tensors. Give a file with a model's state dict.")
    mapped = {str(name): value.detach() for name, value in loaded.items() if isinstance(value, torch.Tensor)}
    tensors = {name: Stored(tuple(value.shape), value.dtype, size=value.nbytes) for name, value in mapped.items()}
    return WeightsFile(path, tensors, mapped=mapped)


def _load_torch(path: Path) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
        return torch.load(path, "cpu", weights_only=True, mmap=True)
