"""All that decides a build's encoders, in a form that another process can prepare for its own device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from prebake.builder.recipe import Recipe
from prebake.encoders.base import Encoder, Environment, PreparedEncoder
from prebake.store.memo import Memo
from prebake.store.tensor import Shape


@dataclass(frozen=True)
class Blueprint:
    encoders: Sequence[Encoder]
    supplied: Sequence[PreparedEncoder]  # of the source's own tensors
    views: Shape | None
    recipe: Recipe
    precisions: Mapping[str, str]
    memo: Memo

    def prepare(self, device: torch.device, native_bf16: Callable[[], bool] | None = None) -> list[PreparedEncoder]:
        setup = Environment(device, self.memo, self.precisions, native_bf16)
        prepared = [*(encoder._prepare(setup) for encoder in self.encoders), *self.supplied]
        return self.recipe.for_views(prepared, self.views) if self.views else prepared
