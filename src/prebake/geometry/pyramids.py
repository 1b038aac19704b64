"""Gaussian and Laplacian pyramids of images (..., H, W) and of token maps (..., h * w, D). Level 0 is the finest."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch.nn import functional

from prebake.errors import InputError, whole_number
from prebake.geometry.cache import TensorCache
from prebake.geometry.tables import Grid, sides, upsample_factors


def gaussian_pyramid(images: torch.Tensor, levels: int = 4, min_side: int = 1) -> list[torch.Tensor]:
    """`images`, and blurred halvings of it, up to `levels` in all. None of those has a side below `min_side`.

    An odd last row or column is dropped. The blur is centred on even pixels, so level l lies (2^l - 1) / 2 of
    a finest pixel towards the top left of where its own pixel centres would put it.
    """
    if not isinstance(images, torch.Tensor) or not images.is_floating_point() or images.ndim < 2:
        raise InputError("A pyramid takes floating-point images (..., H, W). Divide uint8 pixels by 255.")
    sides(images.shape[-2:])
    found = [images]
    levels = whole_number("levels", levels)
    min_side = whole_number("min_side", min_side)
    while len(found) < levels and min(found[-1].shape[-2:]) // 2 >= min_side:
        found.append(_halved(_halved(found[-1].mT).mT))
    return [level.contiguous() for level in found]


def _halved(values: torch.Tensor) -> torch.Tensor:
    """Along the last axis, with the weights (1, 4, 6, 4, 1) / 16. Not a convolution, which autocast would round."""
    length = values.shape[-1] // 2 * 2
    even, odd = values[..., 0:length:2], values[..., 1:length:2]
    total = (even * 0.375).add_(odd, alpha=0.25)
    total[..., 1:].add_(odd[..., :-1], alpha=0.25).add_(even[..., :-1], alpha=0.0625)
    total[..., :-1].add_(even[..., 1:], alpha=0.0625)
    # The taps beyond an edge repeat the edge's own pixel.
    total[..., 0].add_(even[..., 0], alpha=0.3125)
    total[..., -1].add_(odd[..., -1], alpha=0.0625)
    return total


def laplacian_pyramid(images: torch.Tensor, levels: int = 4, min_side: int = 1) -> list[torch.Tensor]:
    """What each Gaussian level adds to the next, and last the coarsest level itself."""
    return bands_of(gaussian_pyramid(images, levels, min_side))


def bands_of(gaussian: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [*(_resized(coarse, fine).neg_().add_(fine) for fine, coarse in pairwise(gaussian)), gaussian[-1]]


def recompose(bands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The Gaussian levels of a Laplacian pyramid. The first is the image."""
    found = list(bands)
    for level in reversed(range(len(found) - 1)):
        found[level] = found[level] + _resized(found[level + 1], found[level])
    return found


def _resized(coarse: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    flat = coarse.reshape(1, -1, *coarse.shape[-2:])
    return functional.interpolate(flat, like.shape[-2:], mode="bilinear").view(*coarse.shape[:-2], *like.shape[-2:])


def upsample_tokens(
    tokens: torch.Tensor, source: Grid, target: Grid, *, cache: TensorCache | None = None
) -> torch.Tensor:
    """`upsample_weights(source, target) @ tokens`, one axis at a time."""
    rows, columns = upsample_factors(source, target, device=tokens.device, dtype=tokens.dtype, cache=cache)
    _check_map(tokens, source)
    lead = tokens.shape[:-2]
    width = tokens.shape[-1]
    wide = columns @ tokens.reshape(*lead, source[0], source[1], width)
    return (rows @ wide.flatten(-2)).reshape(*lead, target[0] * target[1], width)


def laplacian_tokens(
    maps: Sequence[torch.Tensor], grids: Sequence[Grid], *, cache: TensorCache | None = None
) -> list[torch.Tensor]:
    """What each level's token map adds to the next, and last the coarsest map itself."""
    _check_maps(maps, grids)
    coarser = (upsample_tokens(maps[at + 1], grids[at + 1], grids[at], cache=cache) for at in range(len(maps) - 1))
    return [*(fine - coarse for fine, coarse in zip(maps, coarser, strict=False)), maps[-1]]


def recompose_tokens(
    bands: Sequence[torch.Tensor], grids: Sequence[Grid], *, cache: TensorCache | None = None
) -> list[torch.Tensor]:
    """The inverse of `laplacian_tokens`."""
    _check_maps(bands, grids)
    found = list(bands)
    for at in reversed(range(len(found) - 1)):
        found[at] = found[at] + upsample_tokens(found[at + 1], grids[at + 1], grids[at], cache=cache)
    return found


def _check_maps(maps: Sequence[torch.Tensor], grids: Sequence[Grid]) -> None:
    if not len(maps) == len(grids) > 0:
        raise InputError(f"Each token map needs its grid, but there are {len(maps)} and {len(grids)}.")
    for tokens, grid in zip(maps, grids, strict=True):
        _check_map(tokens, grid)


def _check_map(tokens: torch.Tensor, grid: Grid) -> None:
    h, w = sides(grid)
    if tokens.ndim < 2 or tokens.shape[-2] != h * w or not tokens.is_floating_point():
        raise InputError(f"A {h}x{w} grid needs floating-point tokens (..., {h * w}, D), not {tuple(tokens.shape)}.")
