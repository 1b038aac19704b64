"""Encoding in the caller's own process."""

from collections.abc import Mapping, Sequence
from contextlib import closing

import torch

from prebake.builder.executors.base import Executor
from prebake.builder.executors.loaded import Loaded
from prebake.builder.jobs import pass_number
from prebake.builder.plan import Plan, Task
from prebake.builder.run import pass_progress, run_pass
from prebake.builder.spot_check import Case, Comparison, fresh_cases, spot_check
from prebake.encoders.base import Encode, PreparedEncoder
from prebake.store.tensor import Array


class InProcess(Executor):
    def __init__(self, device: torch.device) -> None:
        self.device, self._loaded = device, Loaded()

    def run(self, plan: Plan, missing: Mapping[Task, Array], allowed: float) -> None:
        with closing(self._loaded):
            self._run(plan, missing, allowed)

    def _run(self, plan: Plan, missing: Mapping[Task, Array], allowed: float) -> None:
        """Apart, so that nothing here still holds the models when their memory is released."""
        encodes = {task: self._encode(plan, task.encoder) for task in missing}
        with pass_progress(missing) as progress:
            recipe = self._blueprint.recipe
            run_pass(plan, missing, encodes, self._storage, recipe, self.device, allowed, progress.advance)

    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        return spot_check(encoder, self._encode(plan, encoder), cases, batch_size)

    def fresh_cases(self, plan: Plan, encoder: PreparedEncoder, inputs: Sequence[Case]) -> list[Case]:
        return fresh_cases(encoder, self._encode(plan, encoder), inputs)

    def _encode(self, plan: Plan, encoder: PreparedEncoder) -> Encode:
        return self._loaded.encode(encoder, pass_number(plan, encoder.name))

    def close(self) -> None:
        self._loaded.close()
