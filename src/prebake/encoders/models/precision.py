"""The arithmetic that a model runs in, and the type that its results are stored in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from prebake.encoders.base import Environment
from prebake.encoders.models.loading import Model
from prebake.encoders.models.weights import device_of
from prebake.errors import InputError, one_of
from prebake.store.format.codecs import CODECS

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}


def check_precision(precision: str, dtype: Any, codec: str = "raw") -> None:
    one_of("codec", codec, CODECS)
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
    if device.type != "cpu":
        return False
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, check)() for check in checks if hasattr(torch.cpu, check))


class Placement(NamedTuple):
    """The precision and the device that an encoder's models run in."""

    precision: str
    device: torch.device
    warnings: tuple[str, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]


def choose_placement(
    asked: str,
    name: str,
    models: Mapping[Model, Mapping[str, Any]],
    environment: Environment,
    *,
    auto_fp16: bool = True,
) -> Placement:
    """For the encoder `name`, whose `precision` is `asked`.

    `models` has each one's description. `auto_fp16` says whether "auto" may come to fp16.
    """
    for model, description in models.items():
        if description["quantised"]:
            own = _NAMES.get(getattr(torch, description["quantised"]), "fp32")
            device = environment.device if model.location else device_of(model.take())
            if asked in ("auto", own):
                return Placement(own, device)
            return Placement(own, device, (f"its model is quantised, so it runs in its own {own} and not in {asked}",))
    if asked != "auto":
        return Placement(asked, environment.device)
    chosen = _automatic_precision(name, next(iter(models)), environment)
    if chosen not in PRECISIONS or (chosen == "fp16" and not auto_fp16):
        chosen = "fp32"
    return Placement(chosen, environment.device)


def _automatic_precision(name: str, model: Model, environment: Environment) -> str:
    """A loaded model's own, or else what the cache was built with, or else the best for the device."""
    if model.loaded_dtype is not None:
        return _NAMES.get(model.loaded_dtype, "fp32")
    if earlier := environment.precisions.get(name):
        return earlier
    native = environment.native_bf16() if environment.native_bf16 else has_native_bf16(environment.device)
    return "bf16" if native else "fp32"
