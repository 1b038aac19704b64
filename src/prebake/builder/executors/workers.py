"""What worker processes and Ray actors have in common, as the driver sees them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress

from prebake.builder.executors.base import Executor
from prebake.builder.executors.chunks import Check, Outcome, chunks, packed
from prebake.builder.executors.local import InProcess
from prebake.builder.jobs import pass_number
from prebake.builder.plan import Plan, Task
from prebake.builder.run import pass_progress
from prebake.builder.samples import has_clips, inputs
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import PreparedEncoder
from prebake.errors import EncoderError, InputError
from prebake.store.tensor import Array


class Workers(Executor):
    def run(self, plan: Plan, missing: Mapping[Task, Array], allowed: float) -> None:
        work = chunks(plan, missing, self._start(plan), allowed)
        for task in missing:
            # A clip is too much for a driver that may have no GPU.
            if task.encoder.models and not task.encoder.named and not has_clips(plan, task):
                self._check_copy(plan, task)
        with pass_progress(missing) as progress:
            outcome = self._hand_out(work, allowed, progress.advance)
        outcome.apply(plan, missing, self._storage)

    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        self._start(plan)
        request = packed(Check(encoder.name, pass_number(plan, encoder.name), cases, batch_size))
        comparison = self._hand_out(iter([(request, 0)]), math.inf, lambda _: None).comparison
        assert comparison is not None
        return comparison

    def _check_copy(self, plan: Plan, task: Task) -> None:
        """A loaded model is pickled for the workers, which leaves patches to its class, and global hooks, behind."""
        cases = []
        with suppress(EncoderError), closing(InProcess(self.device)) as here:  # it may run only where they are
            cases = here.fresh_cases(plan, task.encoder, inputs(plan, task, 1))
        if cases and not (comparison := self.check(plan, task.encoder, cases, 1)).agrees:
            raise InputError(
                f"{task.encoder.name}: the workers' copy of the model gives other values than yours ({comparison}). "
                "A patch to a class or a global hook does not reach them. Patch the object, or build on one device."
            )

    @abstractmethod
    def _start(self, plan: Plan) -> int:
        """Start the workers unless they are running. Returns how many there are."""

    @abstractmethod
    def _hand_out(self, work: Iterator[tuple[bytes, int]], allowed: float, advance: Callable[[int], None]) -> Outcome:
        """Have each piece of work done, or stop once over `allowed` rows are rejected."""
