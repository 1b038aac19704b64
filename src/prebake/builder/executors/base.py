"""The contract between a build and whatever runs its encoders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from prebake._cores import Cores
from prebake._progress import Progress
from prebake.builder.conversion import convert
from prebake.builder.plan import EncoderPlan, Missing, Plan
from prebake.builder.recipe import Recipe
from prebake.builder.report import check_rejections
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.precision import has_native_bf16
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

# A build that is sure to fail goes on this far, so that one run names most of the bad files.
_PATIENCE = 100


class Executor(ABC):
    """It starts nothing until there is work."""

    device: torch.device  # that the plan is made for
    decodes_here = False

    @cached_property
    def cores(self) -> Cores:
        """Of this machine."""
        return Cores()

    def hashing_cores(self) -> Cores:
        return self.cores

    def native_bf16(self) -> bool:
        return has_native_bf16(self.device)

    def bind(self, recipe: Recipe, storage: Storage) -> None:
        self._recipe, self._storage = recipe, storage

    def encode(self, plan: Plan, choose: Callable[[EncoderPlan], Array] | None = None) -> None:
        """Make what is missing, pass by pass. `choose` gives the slots to encode, in place of all."""
        options, choose = self._recipe.options, choose or plan.missing
        max_rejected = options.max_rejected
        for together in plan.passes():
            for own in together:
                if own.plain and len(slots := (wanted := choose(own))[own.convertible(wanted)]):
                    convert(plan, own, slots, self._storage, options.shard_bytes)
            while missing := {own: slots for own in together if len(slots := plan.ready(own, choose(own)))}:
                allowed = max(_PATIENCE, max_rejected * (len(plan.rejected) + plan.living))
                failures = sum(len(own.failed) for own in together)
                self._run(plan, missing, allowed)
                plan.drop_rejected(missing)
                for own in missing:
                    own.retries = False
                check_rejections(plan.rejected, max_rejected, plan.living)
                # An entry whose file could not be read is made from a duplicate, if there is one.
                if failures == sum(len(own.failed) for own in together):
                    break

    @abstractmethod
    def _run(self, plan: Plan, missing: Missing, allowed: float) -> None:
        """Store or reject these slots, and tell the plan. It may stop once over `allowed` rows are rejected."""

    @abstractmethod
    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        """A spot check, where the encoder would run. Its model stays loaded for the pass that may follow."""

    def close(self) -> None:
        self.cores.close()


def count_entries(missing: Missing) -> int:
    return sum(map(len, missing.values()))


def pass_progress(missing: Missing) -> Progress:
    return Progress(", ".join(own.encoder.name for own in missing), count_entries(missing))
