"""Weights in 8 or 4 bits, each block of 64 with a scale of its own.

Only weights are quantised, and they are expanded again for each product, so a caption's values do not depend on the
others in its batch. Each step is one correctly rounded operation, so that every device arrives at the same codes.
A change to any of this changes stored values, and needs a new name for the method.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional

BITS = {"int8": 8, "nf4": 4}  # by method
_BLOCK = 64
_BLOCKS_AT_ONCE = 1 << 14  # which keeps the fp32 intermediates to 4 MB each
# QLoRA's NormalFloat: quantiles of a normal distribution, scaled to end at -1 and 1.
_NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


@dataclass(frozen=True)
class Quantised:
    method: str
    shape: torch.Size
    codes: torch.Tensor  # a row of bytes for each block
    scales: torch.Tensor  # a column of each block's largest magnitude

    def expanded(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        codes, scales = self.codes.to(device), self.scales.to(device)
        blocks = torch.empty(len(codes), _BLOCK, device=device, dtype=dtype)
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            some = slice(start, start + _BLOCKS_AT_ONCE)
            blocks[some] = _decoded(codes[some], self.method).mul_(scales[some])
        return blocks.flatten()[: self.shape.numel()].view(self.shape)


def quantise(weight: torch.Tensor, method: str, device: torch.device, home: torch.device) -> Quantised:
    """Computed on `device` a piece at a time, and kept on `home`."""
    count = math.ceil(weight.numel() / _BLOCK)
    codes = torch.empty(count, _BLOCK * BITS[method] // 8, device=home, dtype=torch.uint8)
    scales = torch.empty(count, 1, device=home, dtype=torch.float32)
    values = weight.detach().flatten()
    for start in range(0, count, _BLOCKS_AT_ONCE):
        some = slice(start, start + _BLOCKS_AT_ONCE)
        piece = values[some.start * _BLOCK : some.stop * _BLOCK].to(device, torch.float32)
        blocks = functional.pad(piece, (0, -len(piece) % _BLOCK)).view(-1, _BLOCK)
        largest = blocks.abs().amax(1, keepdim=True)
        scales[some] = largest
        codes[some] = _encoded(blocks * largest.clamp(min=torch.finfo(torch.float32).tiny).reciprocal(), method)
    return Quantised(method, weight.shape, codes, scales)


def quantised_bytes(weight: torch.Tensor, method: str) -> int:
    return math.ceil(weight.numel() / _BLOCK) * (_BLOCK * BITS[method] // 8 + torch.float32.itemsize)


def _encoded(blocks: torch.Tensor, method: str) -> torch.Tensor:
    """`blocks` run from -1 to 1."""
    if method == "int8":
        return (blocks * 127).round_().to(torch.int8).view(torch.uint8)
    levels = _levels(blocks.device)
    nearest = torch.bucketize(blocks, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
    return nearest[:, ::2] * 16 + nearest[:, 1::2]


def _decoded(codes: torch.Tensor, method: str) -> torch.Tensor:
    if method == "int8":
        return codes.view(torch.int8).float().mul_(1 / 127)
    levels = _levels(codes.device)
    pairs = torch.cartesian_prod(levels, levels)  # what each byte stands for
    return functional.embedding(codes.int(), pairs).flatten(1)


@cache
def _levels(device: torch.device) -> torch.Tensor:
    """Kept, since a copy to a GPU waits for all its work."""
    return torch.tensor(_NF4_LEVELS, device=device, dtype=torch.float32)
