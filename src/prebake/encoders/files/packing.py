"""Quantised weights: which kinds can be expanded to floats, and doing so. Any other kind is refused by name."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import torch

from prebake.encoders.files.stored import WeightsFile
from prebake.errors import InputError, import_extra

# ComfyUI's tensors about a layer's weight. An input's scale matters only to arithmetic in eight bits.
_BESIDE = re.compile(r"\.(scale_weight|weight_scale|scale_input|input_scale|comfy_quant)$")
_FORMATS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fn_rowwise", "int8_tensorwise")
_HARMLESS_NOTES = ("format", "full_precision_matrix_mult", "orig_dtype", "convrot_groupsize")
_FOREIGN = {
    r"bitsandbytes__nf4$": "bitsandbytes NF4",
    r"bitsandbytes__fp4$": "bitsandbytes FP4",
    r"\.SCB$": "bitsandbytes int8",
    r"\.weight_scale_2$": "nvfp4",
    r"\.weight_scale_inv$": "fp8 in blocks",
    r"\.qweight$": "GPTQ, AWQ or SVDQuant",
    r"\.weight\._data$": "quanto",
}
_TABLES = re.compile("embed|shared|relative_attention_bias")  # which ComfyUI never scales
_BLOCK = 1 << 22  # values that are in fp32 at once


def is_about_packing(name: str) -> bool:
    return bool(_BESIDE.search(name))


class Packing:
    """How the weights of one model in a file are stored."""

    def __init__(self, file: WeightsFile, names: Collection[str]) -> None:
        self._file = file
        self._names = dict.fromkeys(names)

    def check(self) -> None:
        for pattern, method in _FOREIGN.items():
            if name := next(filter(re.compile(pattern).search, self._names), None):
                raise self._refusal(method, name)
        # ComfyUI's older files mark a scaled model with an empty tensor among its own.
        marked = tuple(name.removesuffix("scaled_fp8") for name in self._file.tensors if name.endswith("scaled_fp8"))
        has_scales = any(self._scale_name(name) or name.startswith(marked) for name in self._names)
        for name in self._names:
            if name.endswith("weight") and not is_about_packing(name):
                self._check_weight(name, has_scales)

    def is_packed(self, name: str) -> bool:
        return isinstance(self._file.tensors[name].dtype, str) or self._scale_name(name) is not None

    def stored_as(self, name: str) -> list[torch.Tensor]:
        """All that decides a packed weight's values, as bytes."""
        names = list(filter(None, (name, self._scale_name(name))))
        dtypes = " ".join(str(self._file.tensors[tensor].dtype) for tensor in names)
        return [torch.tensor(list(dtypes.encode()), dtype=torch.uint8), *map(self._file.raw, names)]

    def floats(self, name: str, dtype: torch.dtype | None) -> torch.Tensor:
        """What torch can compute with stays mapped as it is. The rest comes to `dtype`, or with None loses nothing."""
        if not self.is_packed(name):
            tensor = self._file.read(name)
            return tensor.to(dtype or torch.bfloat16) if _is_fp8(tensor.dtype) else tensor
        shape = self._file.tensors[name].shape
        expanded = torch.empty(shape, dtype=dtype or torch.float32)
        rows = expanded.view(shape[0] if len(shape) > 1 else 1, -1)
        step = max(1, _BLOCK // rows.shape[1])
        for start in range(0, len(rows), step):
            rows[start : start + step] = self._expand(name, len(rows), slice(start, start + step))
        return expanded

    def _expand(self, name: str, count: int, rows: slice) -> torch.Tensor:
        """These rows of `count`, in fp32."""
        if scale_name := self._scale_name(name):
            scales = self._file.read(scale_name).float().reshape(-1, 1).expand(count, 1)
            return self._file.read(name).view(count, -1)[rows].float() * scales[rows]
        gguf = import_extra("gguf", "models")
        kind = str(self._file.tensors[name].dtype)
        blocks = self._file.raw(name).view(count, -1)[rows].numpy()
        try:
            return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]))
        except (KeyError, NotImplementedError) as error:
            raise self._refusal(kind, name) from error

    def _scale_name(self, name: str) -> str | None:
        if not name.endswith(".weight"):
            return None
        layer = name.removesuffix(".weight")
        spellings = (f"{layer}.weight_scale", f"{layer}.scale_weight")
        return next((scale for scale in spellings if scale in self._names), None)

    def _check_weight(self, name: str, has_scales: bool) -> None:
        stored, scale_name = self._file.tensors[name], self._scale_name(name)
        stated = self._stated(name.removesuffix(".weight"))
        method = stated.get("format")
        options = [key for key, value in stated.items() if value and key not in _HARMLESS_NOTES]
        if options:
            raise self._refusal(f"{method} with {', '.join(options)}", name)
        if method not in (None, *_FORMATS):
            raise self._refusal(str(method), name)
        is_integer = isinstance(stored.dtype, torch.dtype) and not stored.dtype.is_floating_point
        if is_integer and (method, stored.dtype) != ("int8_tensorwise", torch.int8):
            raise self._refusal(f"{str(stored.dtype).removeprefix('torch.')} of an unstated kind", name)
        if scale_name:
            scale = self._file.tensors[scale_name]
            is_float = isinstance(scale.dtype, torch.dtype) and scale.dtype.is_floating_point
            if not is_float or scale.shape not in ((), (1,), (1, 1), stored.shape[:1], (*stored.shape[:1], 1)):
                raise self._refusal("scales for blocks of weights", scale_name)
            return
        is_linear = len(stored.shape) == 2 and not _TABLES.search(name)
        if is_integer or (_is_fp8(stored.dtype) and is_linear and (method or has_scales)):
            raise InputError(f"{self._file.path}: {name} is quantised but lacks its scale. Use another file.")

    def _stated(self, layer: str) -> Mapping[str, Any]:
        """What ComfyUI notes of a layer, in a tensor beside it or in the header."""
        if f"{layer}.comfy_quant" in self._names:
            return self._parse(self._file.raw(f"{layer}.comfy_quant").numpy().tobytes())
        found = self._layers_in_header.get(layer, {})
        return found if isinstance(found, dict) else {"format": found}

    @cached_property
    def _layers_in_header(self) -> Mapping[str, Any]:
        return dict(self._parse(self._file.metadata.get("_quantization_metadata", "{}")).get("layers", {}))

    def _parse(self, text: str | bytes) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise InputError(f"{self._file.path}: its notes on quantisation are damaged. Download it again.") from error

    def _refusal(self, method: str, name: str) -> InputError:
        return InputError(
            f"{self._file.path} is quantised as {method} (see {name}), which prebake cannot expand. "
            "Use the model's bf16, fp16, fp8, scaled fp8 or Q8_0 GGUF file."
        )


def _is_fp8(dtype: torch.dtype | str) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1
