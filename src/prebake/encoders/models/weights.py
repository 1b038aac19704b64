"""A loaded model's weights: telling whether they are quantised, and casting them for a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch


def is_quantised(model: torch.nn.Module) -> bool:
    weights = list(model.parameters())
    if weights and all(_is_fp8(weight) for weight in weights):
        return False  # merely cast, which widening undoes exactly
    return any(map(_is_quantised_layer, model.modules()))


def _is_quantised_layer(layer: torch.nn.Module) -> bool:
    home = type(layer).__module__
    if home.startswith("torch.ao.nn.quantized"):  # its weights are packed out of sight
        return True
    parameters, buffers = dict(layer.named_parameters(recurse=False)), dict(layer.named_buffers(recurse=False))
    weights = [*parameters.values(), *(buffer for name, buffer in buffers.items() if name.endswith("weight"))]
    if any(is_wrapper(weight) or not weight.is_floating_point() for weight in weights):
        return True
    tensors = parameters | buffers
    # One of torch's own layers cannot run in fp8 until it is widened, unless it has been given scales or a hook.
    plain = home.startswith("torch.nn.") and tensors.keys() <= {"weight", "bias"} and "forward" not in vars(layer)
    return not plain and any(map(_is_fp8, tensors.values()))


def _is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize == 1


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it only poses as floats, and holds other tensors, as torchao's weights do."""
    return tensor.is_floating_point() and hasattr(tensor, "__tensor_flatten__")


def compute_dtype(model: torch.nn.Module) -> torch.dtype:
    """That of the parts which were left unquantised, and so of the activations."""
    wide = (weight for weight in model.parameters() if weight.is_floating_point() and weight.itemsize > 1)
    return next((weight.dtype for weight in wide), torch.float32)


def device_of(model: torch.nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))


@contextmanager
def packing_kept(model: torch.nn.Module) -> Iterator[None]:
    """On some CPUs, a 4-bit layer of bitsandbytes rearranges its weights for good as it first runs."""
    switch = "support_avx512bf16_for_cpu"
    layers = [layer for layer in model.modules() if getattr(layer, switch, False)]
    try:
        for layer in layers:
            setattr(layer, switch, False)
        yield
    finally:
        for layer in layers:
            setattr(layer, switch, True)


_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


@contextmanager
def borrowed(
    model: torch.nn.Module, device: torch.device, dtype: torch.dtype, unused: tuple[str, ...] = ()
) -> Iterator[None]:
    """`model` in eval mode on `device`, in `dtype`, with channels-last weights, apart from its `unused` parts.

    A quantised model keeps its types and layout.
    """
    modes = [(module, module.training) for module in model.modules()]
    if quantised := is_quantised(model):
        _move_whole(model, device)
    try:
        with packing_kept(model) if quantised else _recast(model, device, dtype, unused):
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training


def _move_whole(model: torch.nn.Module, device: torch.device) -> None:
    """Only its own `to` takes the scales along. One that came as an object is run where it lies, and never moves."""
    if device_of(model) != device:
        model.to(device)


@contextmanager
def _recast(
    model: torch.nn.Module, device: torch.device, dtype: torch.dtype, unused: tuple[str, ...]
) -> Iterator[None]:
    """The original tensors are set aside and put back, because casting there and back would round them."""
    parameters = [(parameter, parameter.data) for parameter in model.parameters()]
    buffers = [
        (module, name, buffer) for module in model.modules() for name, buffer in module.named_buffers(recurse=False)
    ]
    # As from_pretrained does: T5's output projections overflow in fp16.
    wide = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype == torch.float16 else set()
    try:
        for name, parameter in model.named_parameters():
            target = torch.float32 if wide.intersection(name.split(".")) else dtype
            if not name.startswith(unused):
                parameter.data = _moved(parameter.data, device, target)
        for module, name, buffer in buffers:
            # Computed tables, such as rotary frequencies, keep their precision.
            computed = name in module._non_persistent_buffers_set
            module._buffers[name] = _moved(buffer, device, buffer.dtype if computed else dtype)
        yield
    finally:
        for parameter, data in parameters:
            parameter.data = data
        for module, name, buffer in buffers:
            module._buffers[name] = buffer


def framewise(
    encode: Callable[[torch.Tensor], Mapping[str, torch.Tensor]], clips: torch.Tensor, axis: int
) -> dict[str, torch.Tensor]:
    """A picture model on each frame of (B, C, F, H, W), with the frames along `axis` of its results."""
    results = [encode(frame) for frame in clips.unbind(2)]
    return {name: torch.stack([each[name] for each in results], axis) for name in results[0]}


def _moved(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.to(device)
    layout = torch.preserve_format if device.type == "mps" else _LAYOUTS.get(tensor.ndim, torch.preserve_format)
    return tensor.to(device, dtype, memory_format=layout)
