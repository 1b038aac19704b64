"""The int8 codec's arithmetic, on whichever device the tensor is. docs/format.md has the layout."""

import torch
from torch.nn import functional

from prebake.store.format.codecs import BLOCK, unpacked_width

_STEPS = 127


def pack(values: torch.Tensor) -> torch.Tensor:
    """Each vector along the last axis as int8 codes, followed by the bytes of a bfloat16 scale for each block."""
    width = values.shape[-1]
    if not width:
        return values.to(torch.int8)
    blocks = torch.unflatten(functional.pad(values.float(), (0, -width % BLOCK)), -1, (-1, BLOCK))
    # The ceiling keeps a scale that was rounded up from decoding to infinity.
    ceiling = torch.finfo(values.dtype).max / (_STEPS + 1)
    scales = (blocks.abs().amax(-1) / _STEPS).clamp(max=ceiling).bfloat16()
    codes = (blocks / scales.float()[..., None]).nan_to_num(0).round().clamp(-_STEPS, _STEPS).to(torch.int8)
    return torch.cat([codes.flatten(-2)[..., :width], scales.contiguous().view(torch.int8)], -1)


def unpack(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each product of a code and its scale, rounded once to `dtype`. Zero bytes give zeros."""
    width = unpacked_width(packed.shape[-1])
    if not packed.numel():
        return packed.new_zeros((*packed.shape[:-1], width), dtype=dtype)
    scales = packed[..., width:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    codes = torch.unflatten(functional.pad(packed[..., :width], (0, -width % BLOCK)), -1, (-1, BLOCK))
    return (codes.float() * scales.float()[..., None]).flatten(-2)[..., :width].to(dtype).contiguous()
