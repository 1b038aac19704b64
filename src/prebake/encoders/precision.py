"""The arithmetic that a model runs in, and the type that its results are stored in."""

from functools import partial
from typing import Any

import torch

from prebake.encoders.base import Setup
from prebake.errors import InputError, one_of

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


def check_precision(precision: str, dtype: Any) -> None:
    one_of("precision", precision, [*PRECISIONS, "auto"])
    storage_dtype(dtype)


def storage_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is None:
        return None
    for name, known in PRECISIONS.items():
        if str(dtype) in (name, str(known), str(known).removeprefix("torch.")):
            return known
    raise InputError(f"dtype must be float16, bfloat16 or float32, not {dtype!r}.")


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return device.type == "cpu" and any(getattr(torch.cpu, check, bool)() for check in checks)


def settle_precision(asked: str, name: str, loaded: torch.dtype | None, setup: Setup, fp16: bool = True) -> str:
    """`loaded` is the dtype of a model that came as an object. `fp16` says whether auto may choose it."""
    if asked != "auto":
        return asked
    if loaded is not None:
        chosen = _NAMES.get(loaded, "fp32")
    else:
        native = setup.native_bf16 or partial(has_native_bf16, setup.device)
        chosen = setup.precisions.get(name) or ("bf16" if native() else "fp32")
    return chosen if chosen in PRECISIONS and (fp16 or chosen != "fp16") else "fp32"
