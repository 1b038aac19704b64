"""The arithmetic that a model runs in, and the type that its results are stored in."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from prebake.encoders.base import Environment
from prebake.encoders.models.finding import read_json
from prebake.encoders.models.loading import Model
from prebake.encoders.models.weights import device_of
from prebake.errors import InputError, one_of
from prebake.store.format.codecs import CODECS

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_NAMES = {dtype: name for name, dtype in PRECISIONS.items()}
# Trained in fp16, so within its range. T5 and the language models were trained in bf16, and can leave it.
_FP16_TYPES = ("clip", "clip_text_model", "clip_vision_model", "dinov2", "dinov2_with_registers")
_INHERITED_FP16 = (
    "it runs in fp16, as this cache was built, and this model may overflow there. Choose with precision (--precision)"
)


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


def _has_fast_fp16(device: torch.device) -> bool:
    return device.type == "mps" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7)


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
    prefers_fp32: bool = False,
) -> Placement:
    """For the encoder `name`, whose `precision` is `asked`.

    `models` has each one's description. `auto_fp16` says whether "auto" may come to fp16. With `prefers_fp32`, it
    comes to half precision only for a model that is loaded so, or a cache that was built so.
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
    first = next(iter(models))
    chosen = _settled_precision(name, first, environment)
    if chosen is None:
        chosen = "fp32" if prefers_fp32 else _quickest_precision(models, environment)
    if chosen not in PRECISIONS or (chosen == "fp16" and not auto_fp16):
        chosen = "fp32"
    if chosen == "fp16" and first.loaded_dtype is None and not all(map(_stays_within_fp16, models)):
        return Placement(chosen, environment.device, (_INHERITED_FP16,))
    return Placement(chosen, environment.device)


def _settled_precision(name: str, model: Model, environment: Environment) -> str | None:
    """A loaded model's own, or else what the cache was built with."""
    if model.loaded_dtype is not None:
        return _NAMES.get(model.loaded_dtype, "fp32")
    return environment.precisions.get(name) or None


def _quickest_precision(models: Collection[Model], environment: Environment) -> str:
    """Of those in which the models cannot overflow."""
    if environment.native_bf16() if environment.native_bf16 else has_native_bf16(environment.device):
        return "bf16"
    return "fp16" if _has_fast_fp16(environment.device) and all(map(_stays_within_fp16, models)) else "fp32"


def _stays_within_fp16(model: Model) -> bool:
    """A VAE's config says so itself."""
    config = read_json(model.folder / "config.json") if model.location else {}
    return config.get("model_type") in _FP16_TYPES or config.get("force_upcast") is False
