"""Encoding in the caller's own process."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch

from prebake.builder.executors.base import Executor
from prebake.builder.plan import Plan, Task
from prebake.builder.run import open_encoder, pass_progress, run_pass
from prebake.builder.transfers import release_memory
from prebake.store.tensor import Array


class InProcess(Executor):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run(self, plan: Plan, missing: Mapping[Task, Array], allowed: float) -> None:
        with ExitStack() as stack:
            encodes = {task: open_encoder(task.encoder, stack, self.device) for task in missing}
            advance = stack.enter_context(pass_progress(missing)).advance
            run_pass(plan, missing, encodes, self._storage, self._blueprint.recipe, self.device, allowed, advance)
        del encodes
        release_memory()
