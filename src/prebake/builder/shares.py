"""How independent builders divide a plan. Each works it out alone, whenever it starts, and all agree."""

import os
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from prebake.builder.jobs import WINDOW
from prebake.builder.plan import Plan, Task
from prebake.errors import InputError, rank_within, whole_number
from prebake.store.format.index import positions
from prebake.store.tensor import Array

_TURNS = 8  # runs of rows for each builder, so that new rows in one place are shared out too


@dataclass(frozen=True)
class Seat:
    rank: int
    world_size: int


def find_seat(rank: int | None, world_size: int | None) -> Seat:
    """As given, or else from torch.distributed, torchrun or a Slurm job array."""
    if world_size is None or rank is None:
        found = _launched()
        if world_size is None:
            world_size = found.world_size
        if rank is None and world_size != found.world_size and whole_number("world_size", world_size) > 1:
            raise InputError("world_size needs a rank too.")
        if rank is None:
            rank = found.rank if world_size > 1 else 0
    return Seat(*rank_within(rank, world_size))


def _launched() -> Seat:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Seat(torch.distributed.get_rank(), torch.distributed.get_world_size())
    rank, size = _numbers("RANK", "WORLD_SIZE")
    if rank is not None and size and rank < size:
        return Seat(rank, size)
    task, count, first, last, step = _numbers(*(f"SLURM_ARRAY_TASK_{x}" for x in ("ID", "COUNT", "MIN", "MAX", "STEP")))
    # An array with gaps, such as a rerun of the tasks that failed, has no ranks.
    if task is not None and count and first is not None and last == first + (count - 1) * (step or 1):
        return Seat((task - first) // (step or 1), count)
    return Seat(0, 1)


def _numbers(*names: str) -> list[int | None]:
    return [int(text) if (text := os.environ.get(name, "")).isdecimal() else None for name in names]


class Shares:
    """An entry is the share of the first row that has its key, whatever has since been stored or rejected."""

    def __init__(self, plan: Plan, count: int) -> None:
        run = min(WINDOW, max(1, len(plan.survey.items) // (count * _TURNS)))
        self._plan = plan
        self._owners = {
            task: (task.owners(positions(task.keys, task.keys)) // run % count).astype(np.int32) for task in plan.tasks
        }

    def missing(self, shares: Collection[int], task: Task) -> Array:
        slots = self._plan.missing(task)
        return np.compress(np.isin(self._owners[task][slots], list(shares)), slots)

    def unfinished(self) -> set[int]:
        owners = [self._owners[task][self._plan.missing(task)] for task in self._plan.tasks]
        return set(np.unique(np.concatenate(owners)).tolist())
