"""Transforms of multi-view scenes."""

import math
from dataclasses import dataclass

import torch

from prebake.errors import InputError, listed, whole_number
from prebake.store.format.schema import RESERVED
from prebake.transforms.base import Batch, BatchFunction, Names, Roles, Transform, as_list
from prebake.transforms.random import Random


@dataclass(frozen=True)
class RandomWorldRotation(Transform):
    """Turn each row's world about its origin: about +Y, or by any rotation unless `yaw_only`.

    The poses change, and so do `vectors`: further columns with world x, y and z on their last axis. Depth and
    normals belong to the camera, and stay. Put this before any transform that makes rays.
    """

    yaw_only: bool = True
    vectors: Names = None

    def _bind(self, roles: Roles) -> BatchFunction:
        if not {"world_from_view", "view_from_world"} & roles.keys():
            raise InputError(
                f"RandomWorldRotation needs world_from_view, but there are only {listed(list(roles), 20)}."
            )

        def rotate(batch: Batch, random: Random) -> Batch:
            batch = dict(batch)
            turns = _yaws(random) if self.yaw_only else _rotations(random)
            for name in as_list(self.vectors):
                if (values := self._take(batch, name)).shape[-1] != 3:
                    raise InputError(f"RandomWorldRotation needs x, y and z on the last axis of {name}.")
                batch[name] = _turned(turns, values)
            if (poses := batch.get("world_from_view")) is not None:
                batch["world_from_view"] = _turned_rows(turns, poses.mT).mT.contiguous()
            if (inverses := batch.get("view_from_world")) is not None:
                batch["view_from_world"] = _turned_rows(turns, inverses)
            return batch

        return rotate


def _turned(turns: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Without matmul, which autocast and TF32 would round."""
    return (turns.view(-1, *[1] * (vectors.ndim - 2), 3, 3) * vectors[..., None, :]).sum(-1)


def _turned_rows(turns: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return torch.cat([_turned(turns, matrices[..., :3]), matrices[..., 3:]], -1)


def _yaws(random: Random) -> torch.Tensor:
    angle = random.uniform() * math.tau
    cos = angle.cos()
    sin = angle.sin()
    zero = torch.zeros_like(angle)
    return torch.stack([cos, zero, sin, zero, zero + 1, zero, -sin, zero, cos], 1).view(-1, 3, 3)


def _rotations(random: Random) -> torch.Tensor:
    """Uniform, from a random unit quaternion."""
    w, x, y, z = torch.nn.functional.normalize(random.normal(4), dim=1).unbind(1)
    halves = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return 2 * torch.stack([torch.stack(row, 1) for row in halves], 1)


@dataclass(frozen=True)
class SampleViews(Transform):
    """Keep `count` of each row's views, in random order, in every column that has a view axis.

    Those are the scenes' own, what picture encoders made of them, what earlier transforms added with the views
    as its second axis, and any in `also`.
    """

    count: int
    also: Names = None

    def __post_init__(self) -> None:
        whole_number("count", self.count)

    def _bind(self, roles: Roles) -> BatchFunction:
        known = [*roles.views, *as_list(self.also)]
        if not known:
            raise InputError(
                f"SampleViews found no views among {listed(list(roles), 20)}. Name their columns in also=."
            )
        # A padded column's mask is as long as its longest entry, which may be the number of views by chance.
        masks = {f"{name}_mask" for name in roles if name not in known}
        not_added = {*roles, *masks, *RESERVED}

        def sample(batch: Batch, random: Random) -> Batch:
            shapes = {name: value.shape[:2] for name, value in batch.items() if isinstance(value, torch.Tensor)}
            for name in as_list(self.also):
                self._take(batch, name)
            rows, views = wanted = next((shapes[name] for name in known if name in shapes), (0, 0))
            if self.count > views:
                raise InputError(f"SampleViews cannot take {self.count} of {views} views.")
            added = [name for name, shape in shapes.items() if shape == wanted and name not in not_added]
            chosen = random.uniform(views).argsort(dim=1, stable=True)[:, : self.count]
            owners = torch.arange(rows, device=chosen.device)[:, None]
            return batch | {name: batch[name][owners, chosen] for name in known + added if name in shapes}

        return sample
