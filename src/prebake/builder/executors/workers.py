"""What worker processes and Ray actors have in common, as the driver sees them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from prebake.builder.executors.base import Executor
from prebake.builder.executors.chunks import Check, Outcome, chunks, packed
from prebake.builder.jobs import pass_number
from prebake.builder.plan import Plan, Task
from prebake.builder.run import pass_progress
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import Prepared
from prebake.store.tensor import Array


class Workers(Executor):
    def run(self, plan: Plan, missing: Mapping[Task, Array], allowed: float) -> None:
        work = chunks(plan, missing, self._start(plan), allowed)
        with pass_progress(missing) as progress:
            outcome = self._hand_out(work, allowed, progress.advance)
        outcome.apply(plan, missing, self._storage)

    def check(self, plan: Plan, encoder: Prepared, cases: Sequence[Case], batch_size: int) -> Comparison:
        self._start(plan)
        request = packed(Check(encoder.name, pass_number(plan, encoder.name), cases, batch_size))
        comparison = self._hand_out(iter([(request, 0)]), math.inf, lambda _: None).comparison
        assert comparison is not None
        return comparison

    @abstractmethod
    def _start(self, plan: Plan) -> int:
        """Start the workers unless they are running. Returns how many there are."""

    @abstractmethod
    def _hand_out(self, work: Iterator[tuple[bytes, int]], allowed: float, advance: Callable[[int], None]) -> Outcome:
        """Have each piece of work done, or stop once over `allowed` rows are rejected."""
