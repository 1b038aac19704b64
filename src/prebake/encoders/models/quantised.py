"""Telling a quantised model, whose weights mean nothing without their scales and so must not be cast or moved."""

from collections.abc import Iterator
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
