"""A loaded model's weights: casting them for a run and putting them back, and telling when they must not be cast.

A quantised model's weights mean nothing without their scales, so it runs in the types that it has.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias

import torch

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes
_REPACKING_SWITCH = "support_avx512bf16_for_cpu"


class Weight(NamedTuple):
    name: str
    layer: torch.nn.Module
    parameter: torch.nn.Parameter
    dtype: torch.dtype  # that it runs in


MakeStandIn: TypeAlias = Callable[[Weight], torch.Tensor | None]


def weights_of(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[Weight]:
    """For a run in `dtype`. A tied weight comes once."""
    kept_in_fp32: set[str] = set()
    if dtype == torch.float16:
        # As from_pretrained does: T5's output projections overflow in fp16.
        kept_in_fp32.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters():
        target = torch.float32 if kept_in_fp32.intersection(name.split(".")) else dtype
        yield Weight(name, model.get_submodule(name.rpartition(".")[0]), parameter, target)


@contextmanager
def borrowed(
    model: torch.nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    unused: tuple[str, ...] = (),
    stand_in: MakeStandIn | None = None,
    channels_last: bool = True,
) -> Iterator[None]:
    """`model` in eval mode on `device`, in `dtype`, with channels-last weights, and afterwards as it was.

    Parameters whose names start with one of `unused` stay as they are, and `stand_in` may give a tensor to take a
    parameter's place. A quantised model keeps its types and layout.
    """
    modes = [(module, module.training) for module in model.modules()]
    if is_quantised(model):
        # Only its own `to` takes the scales along. One that came as an object is run where it lies, and never moves.
        if device_of(model) != device:
            model.to(device)
        ready = _without_repacking(model)
    else:
        ready = _cast_model(model, device, dtype, unused, stand_in, channels_last)
    try:
        with ready:
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def _cast_model(
    model: torch.nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    unused: tuple[str, ...],
    stand_in: MakeStandIn | None,
    channels_last: bool,
) -> Iterator[None]:
    """The original tensors are set aside and put back, because casting there and back would round them."""
    parameters = [(parameter, parameter.data) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer) for module in model.modules() for name, buffer in module.named_buffers(recurse=False)
    ]
    places = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    stand_ins: dict[torch.Tensor, Any] = {}
    try:
        for weight in weights_of(model, dtype):
            if stand_in and (other := stand_in(weight)) is not None:
                stand_ins[weight.parameter] = other
            elif not weight.name.startswith(unused):
                weight.parameter.data = _cast_tensor(weight.parameter.data, device, weight.dtype, channels_last)
        for module, name, parameter in places:
            module._parameters[name] = stand_ins.get(parameter, parameter)
        for module, name, buffer in buffers:
            # Computed tables, such as rotary frequencies, keep their precision.
            target = buffer.dtype if name in module._non_persistent_buffers_set else dtype
            module._buffers[name] = _cast_tensor(buffer, device, target, channels_last)
        yield
    finally:
        for parameter, data in parameters:
            parameter.data = data
        for module, name, parameter in places:
            module._parameters[name] = parameter
        for module, name, buffer in buffers:
            module._buffers[name] = buffer


def _cast_tensor(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.to(device)
    if not channels_last or device.type == "mps" or tensor.ndim not in _CHANNELS_LAST:
        return tensor.to(device, dtype)
    return tensor.to(device, dtype, memory_format=_CHANNELS_LAST[tensor.ndim])


@contextmanager
def _without_repacking(model: torch.nn.Module) -> Iterator[None]:
    """On some CPUs, a 4-bit layer of bitsandbytes rearranges its weights for good as it first runs."""
    layers = [layer for layer in model.modules() if getattr(layer, _REPACKING_SWITCH, False)]
    try:
        for layer in layers:
            setattr(layer, _REPACKING_SWITCH, False)
        yield
    finally:
        for layer in layers:
            setattr(layer, _REPACKING_SWITCH, True)


def is_quantised(model: torch.nn.Module) -> bool:
    weights = list(model.parameters())
    if weights and all(_is_fp8(weight) for weight in weights):
        return False  # merely cast, which widening undoes exactly
    return any(_is_quantised_layer(layer) for layer in model.modules())


def _is_quantised_layer(layer: torch.nn.Module) -> bool:
    defined_in = type(layer).__module__
    if defined_in.startswith("torch.ao.nn.quantized"):  # its weights are packed out of sight
        return True
    parameters = dict(layer.named_parameters(recurse=False))
    buffers = dict(layer.named_buffers(recurse=False))
    weights = list(parameters.values()) + [buffer for name, buffer in buffers.items() if name.endswith("weight")]
    if any(is_wrapper(weight) or not weight.is_floating_point() for weight in weights):
        return True
    tensors = parameters | buffers
    if not any(_is_fp8(tensor) for tensor in tensors.values()):
        return False
    # One of torch's own layers cannot run in fp8 until it is widened, unless it has been given scales or a hook.
    has_scales = not tensors.keys() <= {"weight", "bias"}
    return not defined_in.startswith("torch.nn.") or has_scales or "forward" in vars(layer)


def _is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it only poses as floats, and holds other tensors, as torchao's weights do."""
    return tensor.is_floating_point() and hasattr(tensor, "__tensor_flatten__")


def activation_dtype(model: torch.nn.Module) -> torch.dtype:
    """A quantised model computes in the dtype of the weights that were left unquantised."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.itemsize > 1:
            return weight.dtype
    return torch.float32


def device_of(model: torch.nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


def model_bytes(model: Any) -> int:
    """Zero for a tokenizer or a processor."""
    if not isinstance(model, torch.nn.Module):
        return 0
    return sum(weight.nbytes for weight in model.parameters())
