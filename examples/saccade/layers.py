"""Patches, embeddings and heads."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

SIGMA_MIN, SIGMA_MAX = 0.03, 0.5
EPS = 1e-6


def projection(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(before), nn.Linear(before, after))


def head(before: int, hidden: int, after: int, dropout: float = 0.0) -> nn.Sequential:
    if not hidden:
        return projection(before, after)
    return nn.Sequential(*projection(before, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, after))


def grid_of(images: Tensor, patch: int) -> tuple[int, int]:
    return math.ceil(images.shape[-2] / patch), math.ceil(images.shape[-1] / patch)


def to_patches(images: Tensor, patch: int) -> Tensor:
    """(B, C, H, W) to (B, tokens, C * P * P), with zeros beyond the right and bottom edges."""
    padded = functional.pad(images, (0, -images.shape[-1] % patch, 0, -images.shape[-2] % patch))
    return functional.pixel_unshuffle(padded, patch).flatten(2).mT


def from_patches(patches: Tensor, patch: int, like: Tensor) -> Tensor:
    padded = functional.pixel_shuffle(torch.unflatten(patches.mT, 2, grid_of(like, patch)), patch)
    return padded[..., : like.shape[-2], : like.shape[-1]]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        spatial = nn.Conv2d(width, width, 3, padding=1, groups=width)
        wide, narrow = nn.Conv2d(width, 4 * width, 1), nn.Conv2d(4 * width, width, 1)
        self.body = nn.Sequential(spatial, nn.GELU(), wide, nn.GELU(), narrow)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.body(x))


def convolutional_embedding(patch: int, width: int) -> nn.Sequential:
    """Flat patches (N, 3 * P * P) to (N, width), in strides of 4, then 2, then what remains."""
    layers: list[nn.Module] = [nn.Unflatten(1, (3, patch, patch))]
    before, hidden = 3, max(width // 2, 1)
    while patch > 1:
        stride = next(each for each in (4, 2, patch) if patch % each == 0)
        layers += [nn.Conv2d(before, hidden, stride, stride), Block(hidden)]
        before, patch = hidden, patch // stride
    return nn.Sequential(*layers, nn.Conv2d(before, width, 1), nn.Flatten())


class PolarEmbedding(nn.Module):
    """A fixation's angle, distance from the centre and size, as 24 sines and cosines."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, fixation: Tensor) -> Tensor:
        x, y, sigma = (fixation - fixation.new_tensor([0.5, 0.5, SIGMA_MIN])).unbind(-1)
        # The angle has no gradient at the centre, which is where an untrained eye looks.
        x = torch.where(torch.hypot(x, y) < 1e-4, 1e-4, x)
        size = (sigma / (SIGMA_MAX - SIGMA_MIN)).clamp(0, 1)
        parts = []
        for value, count in (torch.atan2(y, x) / math.tau, 6), (torch.hypot(x, y) * math.sqrt(2), 3), (size, 3):
            phases = math.tau * value[..., None] * 10000 ** (-torch.arange(count).to(value) / count)
            parts += [phases.sin(), phases.cos()]
        return functional.pad(torch.cat(parts, -1), (0, self.width - 24))
