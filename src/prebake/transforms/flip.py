"""Mirroring pixels at load."""

from dataclasses import dataclass

import numpy as np
import torch

from prebake.errors import InputError, fraction, listed
from prebake.transforms.base import Batch, BatchFunction, Names, Roles, Transform
from prebake.transforms.random import Random

_ENCODED = ("latents", "latents_std", "features", "features_pooled", "condition", "pyramid")


@dataclass(frozen=True)
class RandomFlip(Transform):
    """Mirror each row's pixels and masks left to right with probability `p`."""

    p: float = 0.5
    columns: Names = None

    def __post_init__(self) -> None:
        fraction("p", self.p)

    def _bind(self, roles: Roles) -> BatchFunction:
        if roles.views:
            raise InputError(
                "RandomFlip would part a scene's pictures from their cameras. Use RandomWorldRotation and SampleViews."
            )
        if encoded := [name for name, role in roles.items() if role in _ENCODED]:
            raise InputError(
                f"RandomFlip cannot mirror {listed(encoded)}: a mirrored encoding is not the mirrored picture's. "
                "Build the cache with flip=True (--flip) instead."
            )
        names = self._columns(self.columns, roles, "pixels")
        names += [name for name, role in roles.items() if role == "mask" and name not in names]

        def flip(batch: Batch, random: Random) -> Batch:
            batch = dict(batch)
            chosen = random.uniform() < self.p
            for name in self._present(names, batch, roles):
                batch[name] = _mirrored(self._take(batch, name), chosen)
            if "flipped" in batch:
                batch["flipped"] = batch["flipped"] ^ chosen
            if "crop_top_left" in batch:
                batch["crop_top_left"] = self._corners(batch, chosen)
            return batch

        return flip

    def _corners(self, batch: Batch, chosen: torch.Tensor) -> torch.Tensor:
        top, left = batch["crop_top_left"].unbind(1)
        slack = self._take(batch, "resized_size")[:, 1] - self._take(batch, "target_size")[:, 1]
        return torch.stack([top, torch.where(chosen, slack - left, left)], dim=1)


def _mirrored(values: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    if not values.is_cpu:  # indexing by a mask would wait for the device
        return torch.where(chosen.view(-1, *[1] * (values.ndim - 1)), values.flip(-1), values)
    if values.dtype == torch.uint8 and values.shape[-1] % 8 == 0 and values.is_contiguous():
        # Swapping bytes mirrors eight pixels at once, three times as fast as torch's flip.
        octets = values.numpy().view(np.uint64).copy()
        which = chosen.numpy()
        octets[which] = octets[which].byteswap(inplace=True)[..., ::-1]
        return torch.from_numpy(octets.view(np.uint8))
    rows = chosen.nonzero()[:, 0]
    return values.index_copy(0, rows, values.index_select(0, rows).flip(-1))
