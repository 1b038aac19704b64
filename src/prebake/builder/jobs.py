"""The order in which missing entries are made."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from prebake.builder.keys import NO_CAPTION
from prebake.builder.plan import Plan, Task
from prebake.encoders.base import InputSpec
from prebake.encoders.models.loading import LARGE_MODEL
from prebake.store.tensor import Array, RawTensor

# Rows are reordered only within windows that all encoders share, so a run of rows touches few shards.
WINDOW = 4096


class Want(NamedTuple):
    task: Task
    key: bytes
    caption: str
    variant: int


@dataclass
class Job:
    """One row's missing entries, which share one decode. The empty caption's job has no row."""

    row: int | None
    wants: list[Want]
    # By form and variant, once loaded.
    values: dict[InputSpec, Mapping[int, Any]] = field(default_factory=dict)
    # Why a form could not be had, and whether that is for good.
    faults: dict[InputSpec, tuple[str, bool]] = field(default_factory=dict)
    notes: dict[InputSpec, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(input_bytes(variants.values()) for variants in self.values.values())

    def arguments(self, want: Want) -> tuple[Any, ...]:
        return tuple(
            want.caption if read.form == "caption" else self.values[read][want.variant if read.framed else 0]
            for read in want.task.encoder.reads
        )


def input_bytes(values: Iterable[Any]) -> int:
    """Of decoded pictures, masks and tensors. Captions are too small to count."""
    arrays = (value.data if isinstance(value, RawTensor) else value for value in values)
    return sum(getattr(array, "nbytes", 0) for array in arrays)


def passes(tasks: Sequence[Task]) -> list[list[Task]]:
    """Picture encoders share a pass, and so a decode, but a pass never holds two large models.

    A source's own tensors join them, since loading one may make all. Captions go last, so that a broken
    picture's is not encoded.
    """
    groups: list[list[Task]] = []
    loading = [task for task in tasks if not task.encoder.encodes_empty]
    for task in sorted(loading, key=lambda task: -task.encoder.model_bytes):
        if task.encoder.model_bytes >= LARGE_MODEL or not groups:
            groups.append([])
        groups[-1].append(task)
    return groups + [[task] for task in tasks if task not in loading]


def pass_number(plan: Plan, encoder: str) -> int:
    names = ({task.encoder.name for task in tasks} for tasks in passes(plan.tasks))
    return next(number for number, together in enumerate(names) if encoder in together)


def ordered_jobs(plan: Plan, missing: Mapping[Task, Array]) -> Iterator[Job]:
    items = plan.survey.items
    for start in range(0, len(items), WINDOW):
        wants: dict[int, list[Want]] = defaultdict(list)
        for task, slots in missing.items():
            bounds = np.searchsorted(slots, task.starts[[start, min(start + WINDOW, len(items))]])
            window = slots[bounds[0] : bounds[1]]
            places = (each.tolist() for each in plan.slots.locate(task.encoder.varies, window))
            for key, row, caption, variant in zip(task.keys.take(window).to_pylist(), *places, strict=True):
                wants[row].append(Want(task, key, (items[row].captions or NO_CAPTION)[caption], variant))
        if not all(task.encoder.encodes_empty for task in missing):
            # In row order, which archives read best. The lanes sort them into buckets.
            yield from (Job(row, wants[row]) for row in sorted(wants))
        else:
            singles = [Job(row, [want]) for row, several in wants.items() for want in several]
            yield from sorted(singles, key=lambda job: len(job.wants[0].caption))
    for task, slots in missing.items():
        if slots[-1] == task.starts[-1]:
            yield Job(None, [Want(task, task.keys[-1].as_py(), "", 0)])
