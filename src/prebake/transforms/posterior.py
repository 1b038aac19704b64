"""Drawing latents from the VAE's posterior."""

from dataclasses import dataclass

import torch

from prebake.errors import InputError
from prebake.transforms.base import NO_POSTERIOR, Batch, BatchFunction, Names, Roles, Transform
from prebake.transforms.random import Random


@dataclass(frozen=True)
class SamplePosterior(Transform):
    """Replace each latent column by mean + std x noise, in fp32, and remove its `_std`."""

    columns: Names = None

    def _bind(self, roles: Roles) -> BatchFunction:
        names = self._columns(self.columns, roles, "latents")
        if self.columns is None:
            names = [name for name in names if f"{name}_std" in roles] or names
        for name in names:
            if name in roles and f"{name}_std" not in roles:
                raise InputError(
                    f"SamplePosterior needs {name}_std. Add it to columns or, if the cache has only the mean, "
                    "leave this transform out."
                )
        names = [name for name in names if roles.get(f"{name}_std") != NO_POSTERIOR]

        def sample(batch: Batch, random: Random) -> Batch:
            batch = dict(batch)
            for name in self._present(names, batch, roles):
                mean, std = self._take(batch, name), self._take(batch, f"{name}_std")
                batch[name] = torch.addcmul(mean.float(), std.float(), random.normal(mean.shape[1:]))
                del batch[f"{name}_std"]
            return batch

        return sample
