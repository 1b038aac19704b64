"""The arithmetic that a model runs in, and the type that its results are stored in."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from prebake.encoders.base import Environment
from prebake.encoders.models.loading import Model
from prebake.encoders.models.weights import device_of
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


class Compute(NamedTuple):
    """How and where an encoder's models run."""

    precision: str
    device: torch.device
    warnings: tuple[str, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]


def settle_compute(
    asked: str, name: str, models: Mapping[Model, Mapping[str, Any]], setup: Environment, fp16: bool = True
) -> Compute:
    """`models` has each one's facts. `fp16` says whether auto may choose it."""
    for model, facts in models.items():
        if facts["quantised"]:
            own = _NAMES.get(getattr(torch, facts["quantised"]), "fp32")
            device = setup.device if model.location else device_of(model.take())
            if asked in ("auto", own):
                return Compute(own, device)
            return Compute(own, device, (f"its model is quantised, so it runs in its own {own} and not in {asked}",))
    if asked != "auto":
        return Compute(asked, setup.device)
    if (loaded := next(iter(models)).loaded_dtype) is not None:
        chosen = _NAMES.get(loaded, "fp32")
    else:
        native = setup.native_bf16 or partial(has_native_bf16, setup.device)
        chosen = setup.precisions.get(name) or ("bf16" if native() else "fp32")
    return Compute(chosen if chosen in PRECISIONS and (fp16 or chosen != "fp16") else "fp32", setup.device)
