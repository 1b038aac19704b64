"""Choosing stored entries for a spot check, and decoding their inputs."""

from collections.abc import Iterator

import numpy as np

from prebake.builder.inputs import load
from prebake.builder.jobs import ordered_jobs
from prebake.builder.plan import Plan, Task
from prebake.builder.spot_check import Case
from prebake.errors import CorruptCacheError
from prebake.store.format.documents import digest_of
from prebake.store.format.writer import read_entry
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

EMPTY_CAPTION = "the empty caption"


def stored_slots(task: Task) -> dict[str, Array]:
    """The slots that have an entry, grouped by what their shards say about the encoder that wrote them."""
    slots, shards = np.flatnonzero(task.entries >= 0), task.catalog.shards
    names, groups = np.unique([digest_of(shard.about) for shard in shards], return_inverse=True)
    by_slot = np.repeat(groups, [len(shard.keys) for shard in shards])[task.entries[slots]] if shards else slots
    return {str(names[group]): slots[by_slot == group] for group in np.unique(by_slot).tolist()}


def sample(plan: Plan, task: Task, storage: Storage, count: int) -> Iterator[Case]:
    """About `count` cases from all over the rows, and at least one from each group of `stored_slots`."""
    groups = stored_slots(task).values()
    chosen = [_spread(task, slots, -(-count // len(groups))) for slots in groups]
    if not chosen:
        return
    for slot, case in _loaded(plan, task, np.sort(np.concatenate(chosen))):
        try:
            stored = read_entry(storage, *task.catalog.place(int(task.entries[slot])))
        except (CorruptCacheError, FileNotFoundError):  # damage is no evidence, and a gc may be running
            continue
        yield case._replace(stored=stored)


def inputs(plan: Plan, task: Task, count: int) -> list[Case]:
    """Cases from all over the rows that have nothing to compare with yet."""
    slots = np.unique(np.linspace(0, task.starts[-1] - 1, count).astype(np.int64))
    return [case for _, case in _loaded(plan, task, slots)]


def has_clips(plan: Plan, task: Task) -> bool:
    return task.encoder.framed and any(frame.length > 1 for frame in plan.survey.frames)


def _loaded(plan: Plan, task: Task, slots: Array) -> Iterator[tuple[int, Case]]:
    """Each slot whose input can be read."""
    by_key = dict(zip(task.keys.take(slots).to_pylist(), slots.tolist(), strict=True))
    for job in ordered_jobs(plan, {task: slots}):
        if not load(plan.survey, job).faults:
            id = EMPTY_CAPTION if job.row is None else plan.survey.items[job.row].id
            yield from ((by_key[want.key], Case(id, job.arguments(want), {})) for want in job.wants)


def _spread(task: Task, slots: Array, count: int) -> Array:
    """Distinct entries. The empty caption's comes besides, as the shortest text and the one that every cache has."""
    distinct = np.sort(slots[np.unique(task.entries[slots], return_index=True)[1]])
    of_rows, empty = np.split(distinct, [np.searchsorted(distinct, task.starts[-1])])
    places = np.linspace(0, len(of_rows) - 1, min(count, len(of_rows))).round().astype(np.int64)
    return np.concatenate([of_rows[places], empty])
