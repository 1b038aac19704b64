"""Latents as a transformer's tokens, and where each token lies."""

from collections.abc import Sequence

import torch
from torch import Tensor


def packed(pictures: Sequence[Tensor], patch: int) -> Tensor:
    """(batch, tokens, width): each picture's patches row by row, one picture after another."""
    return torch.cat([torch.pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2) for latents in pictures], dim=1)


def unpacked(tokens: Tensor, like: Tensor, patch: int) -> Tensor:
    """The first picture of `packed`. Any tokens after it are those of references."""
    height, width = grid_of(like, patch)
    grid = tokens[:, : height * width].transpose(1, 2).reshape(len(tokens), -1, height, width)
    return torch.pixel_shuffle(grid, patch)


def grid_of(latents: Tensor, patch: int) -> tuple[int, int]:
    return latents.shape[-2] // patch, latents.shape[-1] // patch


def positions(pictures: Sequence[Tensor], patch: int, spacing: int = 1) -> Tensor:
    """(tokens, 3): each token's picture, numbered in steps of `spacing`, and its row and column."""
    device, found = pictures[0].device, []
    for number, latents in enumerate(pictures):
        rows, columns = (torch.arange(side, device=device) for side in grid_of(latents, patch))
        found.append(torch.cartesian_prod(rows.new_full((1,), number * spacing), rows, columns))
    return torch.cat(found).float()
