"""What the eyes may look at, and what the model is scored on."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from prebake import geometry

from .config import Config
from .layers import from_patches, grid_of, to_patches


@dataclass(frozen=True)
class Views:
    """Each list has one tensor a level."""

    seen: list[Tensor]  # (B, eyes or 1, C, h, w)
    targets: list[Tensor]  # (B, C, h, w)
    scored: list[Tensor]  # (B, tokens), 0 or 1
    grids: list[tuple[int, int]]
    boxes: Tensor | None = None  # (B, eyes, 4): x, y, width, height

    def repeated(self, count: int) -> "Views":
        """A A B B, so that a group is one picture under one crop and mask."""

        def each(tensors: list[Tensor]) -> list[Tensor]:
            return [tensor.repeat_interleave(count, 0) for tensor in tensors]

        boxes = None if self.boxes is None else self.boxes.repeat_interleave(count, 0)
        return Views(each(self.seen), each(self.targets), each(self.scored), self.grids, boxes)


def random_boxes(*shape: int, smallest: float = 0.6) -> Tensor:
    """(..., 4). Boxes with sides above a half always overlap."""
    side = smallest + (1 - smallest) * torch.rand(*shape, 1)
    return torch.cat([(1 - side) * torch.rand(*shape, 2), side, side], -1)


def cropped(images: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    places = _placed(geometry.level_coords(*size, device=images.device), boxes).view(-1, *size, 2)
    return functional.grid_sample(images, 2 * places - 1, padding_mode="border", align_corners=False)


def _placed(points: Tensor, boxes: Tensor) -> Tensor:
    return boxes[:, None, :2] + points * boxes[:, None, 2:]


def make_views(images: Tensor, config: Config) -> Views:
    """With `cross_view` each eye has its own crop, and the first must fill in patches that only the others saw."""
    rows, patch, boxes = len(images), config.patch, None
    if config.cross_view:
        boxes = random_boxes(rows, config.eyes).to(images)
        size = images.shape[-2], images.shape[-1]
        images = cropped(images.repeat_interleave(config.eyes, 0), boxes.flatten(0, 1), size)
    levels = [
        torch.unflatten(level, 0, (rows, -1)) for level in geometry.gaussian_pyramid(images, config.levels, patch)
    ]
    targets, grids = [level[:, 0] for level in levels], [grid_of(level, patch) for level in levels]
    if boxes is None:
        return Views(levels, targets, [images.new_ones(rows, h * w) for h, w in grids], grids)
    seen, scored = [], []
    for level, grid in zip(levels, grids, strict=True):
        centres = _placed(geometry.level_coords(*grid, device=images.device), boxes[:, 0])[:, :, None]
        corners, sides = boxes[:, None, 1:, :2], boxes[:, None, 1:, 2:]
        shared = ((centres >= corners) & (centres <= corners + sides)).all(-1).any(-1)
        hidden = shared & (torch.rand(shared.shape).to(images) < config.mask_ratio)
        first = from_patches(to_patches(level[:, 0], patch) * ~hidden[..., None], patch, level)
        seen.append(torch.cat([first[:, None], level[:, 1:]], 1))
        scored.append(hidden.to(images))
    return Views(seen, targets, scored, grids, boxes)
