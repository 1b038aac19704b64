"""Encoding what is missing, pass by pass."""

from collections.abc import Callable

from prebake.builder.executors.base import Executor
from prebake.builder.jobs import passes
from prebake.builder.plan import Plan, Task
from prebake.builder.rejections import check_rejections
from prebake.builder.run import terminate_gently
from prebake.store.tensor import Array

# A build that is sure to fail goes on this far, so that one run names most of the bad files.
_PATIENCE = 100


def encode_missing(
    plan: Plan, executor: Executor, max_rejected: float, choose: Callable[[Task], Array] | None = None
) -> None:
    """`choose` gives the slots to encode, in place of all that are missing."""
    for tasks in passes(plan.tasks):
        while missing := {task: slots for task in tasks if len(slots := (choose or plan.missing)(task))}:
            allowed = max(_PATIENCE, max_rejected * (len(plan.scan.rejected) + plan.alive.sum()))
            failures = sum(len(task.failed) for task in tasks)
            with terminate_gently():
                executor.run(plan, missing, allowed)
            plan.drop_rejected(missing)
            for task in missing:
                task.retries = False
            check_rejections(plan.scan, max_rejected, int(plan.alive.sum()))
            # An entry whose file could not be read is made from a duplicate, if there is one.
            if failures == sum(len(task.failed) for task in tasks):
                break
