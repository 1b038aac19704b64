"""A pass cut into runs of rows, each of which a worker can encode knowing nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from prebake.builder.jobs import WINDOW, pass_number
from prebake.builder.plan import Plan, Task
from prebake.builder.spot_check import Case, Comparison
from prebake.builder.survey import Survey
from prebake.errors import InputError, gist
from prebake.store.format.index import key_bytes
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_LARGEST = 128 << 20  # bytes, for rows that carry their content
_FEWEST = 32  # rows, since each chunk ends a shard


@dataclass(frozen=True)
class Chunk:
    survey: Survey
    wanted: dict[str, bytes]  # keys, by encoder
    settled: dict[str, dict[str, Any]]  # by encoder: its behaviour, and what its shards say about it
    pass_number: int
    allowed: float


@dataclass(frozen=True)
class Check:
    encoder: str
    pass_number: int
    cases: Sequence[Case]
    batch_size: int


@dataclass
class Outcome:
    """What the driver cannot learn from the shards."""

    failed: dict[str, dict[str, str]] = field(default_factory=dict)
    rejected: set[str] = field(default_factory=set)
    comparison: Comparison | None = None

    def add(self, other: "Outcome") -> None:
        for name, failed in other.failed.items():
            self.failed.setdefault(name, {}).update(failed)
        self.rejected |= other.rejected
        self.comparison = other.comparison

    def apply(self, plan: Plan, missing: Mapping[Task, Array], storage: Storage) -> None:
        plan.reread(storage)
        for task, slots in missing.items():
            task.failed |= self.failed.get(task.encoder.name, {})
            task.encoded += int((task.entries[slots] >= 0).sum())


def packed(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:  # a user's object may raise anything
        raise InputError(
            f"Something in the encoders or the source cannot be sent to the workers ({gist(error)}). "
            "Give models by name, and let a Function open its own files and connections."
        ) from error


def chunks(plan: Plan, missing: Mapping[Task, Array], workers: int, allowed: float) -> Iterator[tuple[bytes, int]]:
    """Each packed, with its number of entries. They shrink towards the end, so that the workers finish together."""
    last = len(plan.survey.items) - 1
    owners = {task: np.minimum(task.owners(slots), last) for task, slots in missing.items()}
    rows, encoders = np.unique(np.concatenate(list(owners.values()))), [task.encoder for task in missing]
    settled = {encoder.name: {"behaviour": encoder.behaviour, "about": encoder.about} for encoder in encoders}
    number = pass_number(plan, encoders[0].name)
    inputs = {read.input for task in missing for read in task.encoder.reads}
    most = min(WINDOW, max(1, _LARGEST // len(packed(plan.survey.part(rows[:1].tolist(), inputs)))))
    fewest = min(_FEWEST, -(-len(rows) // workers))
    while len(rows):
        count = min(most, max(fewest, len(rows) // (2 * workers)))
        taken, rows, wanted = rows[:count], rows[count:], {}
        for task, slots in missing.items():
            first, end = np.searchsorted(owners[task], [taken[0], taken[-1] + 1])
            wanted[task.encoder.name] = key_bytes(task.keys.take(slots[first:end]))
        chunk = Chunk(plan.survey.part(taken.tolist(), inputs), wanted, settled, number, allowed)
        yield packed(chunk), sum(map(len, wanted.values())) // 16
