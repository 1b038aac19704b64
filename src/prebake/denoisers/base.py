"""What there is to say about a class of denoiser, and what its call is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from prebake.denoisers.fitting import Needs
from prebake.errors import InputError

# Takes the keywords of the denoiser's `forward`, and gives its first result.
Run: TypeAlias = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """Tensors are on one device, and those of floats in the denoiser's dtype."""

    config: Any  # the denoiser's
    noisy: Tensor
    timesteps: Tensor  # the scheduler's, one for each row, in float32
    columns: Mapping[str, Tensor]
    references: list[Tensor]
    guidance: float | None

    @property
    def text(self) -> Tensor:
        return self.columns["text"]

    @property
    def pictures(self) -> list[Tensor]:
        return [self.noisy, *self.references]

    @property
    def sigmas(self) -> Tensor:
        """Timesteps from 0 to 1, rounded as the pipelines round them."""
        return self.timesteps.to(self.noisy.dtype) / 1000

    def guidances(self, usual: float | None) -> Tensor:
        """For a denoiser that has guidance distilled into it. `usual` is its pipeline's default."""
        scale = usual if self.guidance is None else self.guidance
        if scale is None:
            raise InputError("This denoiser takes a guidance scale, and has no usual one. Pass guidance=.")
        return torch.full_like(self.timesteps, scale)


@dataclass(frozen=True)
class DenoiserRule:
    pipelines: tuple[str, ...]  # whose text it takes, as `Content.pipeline_class` names them
    needs: Callable[[Any], Needs]  # given its config
    call: Callable[[Run, Inputs], Tensor]
