"""The int8 codec's arithmetic, on whichever device the tensor is. docs/format.md has the layout."""

import torch
from torch.nn import functional

from prebake.store.format.codecs import BLOCK, unpacked_width

_STEPS = 127
# Values decoded at a time: few enough to stay in a processor's cache, or to take little of a GPU's memory.
_HOST_CHUNK = 1 << 20
_DEVICE_CHUNK = 1 << 24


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
    vectors = packed.reshape(-1, packed.shape[-1])
    codes = vectors[:, :width]
    scales = vectors[:, width:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
    values = packed.new_empty((*packed.shape[:-1], width), dtype=dtype)
    targets = values.view(-1, width)

    # A product is exact in float32. Arithmetic in 16 bits is slower on a CPU, and float16 cannot hold every scale.
    step = max(1, (_HOST_CHUNK if packed.is_cpu else _DEVICE_CHUNK) // width)
    scratch = scales.new_empty((min(step, len(vectors)), scales.shape[1], BLOCK))
    if width % BLOCK:
        scratch[:, -1].zero_()  # what was left in memory may be subnormal, and slow to multiply
    for start in range(0, len(vectors), step):
        span = slice(start, start + step)
        blocks = scratch[: len(vectors) - start]
        products = blocks.flatten(1)[:, :width]
        products.copy_(codes[span])
        blocks.mul_(scales[span, :, None])
        targets[span] = products
    return values
