"""Rays and points from poses and intrinsics. Any leading axes, such as batch and view, are kept."""

import torch

from prebake.errors import InputError, whole_number


def to_opencv(world_from_view: torch.Tensor) -> torch.Tensor:
    """Camera-to-world poses with OpenCV's camera axes (x right, y down, z forward), as `intrinsics` has them."""
    x, y, z, position = _checked("world_from_view", world_from_view, 4).unbind(-1)
    return torch.stack([x, -y, -z, position], -1)


def rays(
    world_from_view: torch.Tensor, intrinsics: torch.Tensor, size: tuple[int, int], stride: int = 1
) -> tuple[torch.Tensor, torch.Tensor]:
    """World origins and unit directions, each (..., 3, H / stride, W / stride), for pictures of `size` (H, W).

    A ray passes through the centre of its pixel, or of its `stride` x `stride` cell.
    """
    origins, directions = _rays(world_from_view, intrinsics, size, whole_number("stride", stride))
    return origins.expand_as(directions), torch.nn.functional.normalize(directions, dim=-3)


def plucker(
    world_from_view: torch.Tensor, intrinsics: torch.Tensor, size: tuple[int, int], stride: int = 1
) -> torch.Tensor:
    """(..., 6, H / stride, W / stride): each ray's unit direction d, and then its moment, origin x d."""
    origins, directions = rays(world_from_view, intrinsics, size, stride)
    return torch.cat([directions, torch.linalg.cross(origins, directions, dim=-3)], -3)


def world_points(depth: torch.Tensor, world_from_view: torch.Tensor, intrinsics: torch.Tensor) -> torch.Tensor:
    """(..., 3, H, W) from planar depth (..., H, W). Where that is 0, the point is the camera's position."""
    if depth.shape[:-2] != world_from_view.shape[:-2] or depth.ndim < 2:
        raise InputError(f"depth {tuple(depth.shape)} needs one (H, W) for each pose {tuple(world_from_view.shape)}.")
    origins, directions = _rays(world_from_view, intrinsics, (depth.shape[-2], depth.shape[-1]), 1)
    return origins + directions * depth.unsqueeze(-3)


def _rays(
    poses: torch.Tensor, intrinsics: torch.Tensor, size: tuple[int, int], stride: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Directions have a depth of 1. No matmul, which autocast and TF32 would round."""
    right, down, forward, origins = to_opencv(poses)[..., :3, :, None, None].unbind(-3)
    lens = _checked("intrinsics", intrinsics, 3)[..., None, None, None, :, :]
    rows, columns = ((torch.arange(side // stride, device=poses.device) + 0.5) * stride for side in size)
    x = (columns - lens[..., 0, 2]) / lens[..., 0, 0]
    y = (rows[:, None] - lens[..., 1, 2]) / lens[..., 1, 1]
    return origins, right * x + (down * y + forward)


def _checked(name: str, matrices: torch.Tensor, side: int) -> torch.Tensor:
    if matrices.shape[-2:] != (side, side):
        raise InputError(f"{name} must end in {side} x {side}, not {tuple(matrices.shape)}.")
    return matrices
