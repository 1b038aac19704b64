"""The contract between a build and whatever runs its encoders."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch

from prebake.builder.blueprint import Blueprint
from prebake.builder.plan import Plan, Task
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.precision import has_native_bf16
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array


class Executor(ABC):
    """It starts nothing until there is work."""

    device: torch.device  # that the plan is made for

    def native_bf16(self) -> bool:
        return has_native_bf16(self.device)

    def bind(self, blueprint: Blueprint, storage: Storage) -> None:
        self._blueprint, self._storage = blueprint, storage

    @abstractmethod
    def run(self, plan: Plan, missing: Mapping[Task, Array], allowed: float) -> None:
        """Store or reject these slots, and tell their tasks. It may stop once over `allowed` rows are rejected."""

    @abstractmethod
    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        """A spot check, where the encoder would run. Its model stays loaded for the pass that may follow."""

    def close(self) -> None:  # noqa: B027
        pass
