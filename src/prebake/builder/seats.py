"""Which of how many builders this process is, from its arguments or from whatever launched it."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from prebake.errors import InputError, rank_within, whole_number


@dataclass(frozen=True)
class Seat:
    """The builders of one task start together. Only a Slurm array has several tasks, which may start hours apart."""

    rank: int
    world_size: int
    tasks: int = 1
    inferred: bool = False  # so nobody has said that the other builders write to the same cache
    grouped: bool = False  # by torchrun or torch.distributed

    @property
    def task(self) -> int:
        return self.task_of(self.rank)

    def task_of(self, rank: int) -> int:
        return rank // (self.world_size // self.tasks)


class _Place(NamedTuple):
    """Among the processes of one launcher."""

    rank: int = 0
    size: int = 1

    def within(self, outer: "_Place") -> "_Place":
        return _Place(outer.rank * self.size + self.rank, outer.size * self.size)


def find_seat(rank: int | None, world_size: int | None) -> Seat:
    """As given, or else from torch.distributed, torchrun, srun and a Slurm array, each within the next."""
    group, step, array = _torch_group(), _slurm_step(), _slurm_array()
    whole, tasks = _nest(group, step, array)
    if rank is None and world_size is None:
        return Seat(
            whole.rank, whole.size, tasks, inferred=whole.size > 1, grouped=group.size > 1 or "RANK" in os.environ
        )
    # Half of a seat is completed by the launcher that it fits.
    if world_size is None:
        world_size = group.size if group.size > 1 else array.size
    if rank is None:
        world_size = whole_number("world_size", world_size)
        ranks = [place.rank for place in (group, array, step, whole, _Place()) if place.size == world_size]
        if not ranks:
            raise InputError("world_size needs a rank too.")
        rank = ranks[0]
    return Seat(*rank_within(rank, world_size))


def _nest(group: _Place, step: _Place, array: _Place) -> tuple[_Place, int]:
    """The place among all builders, and the number of tasks."""
    (torchruns,) = _numbers("GROUP_WORLD_SIZE")
    if group.size == 1 or torchruns == 1:
        task = group.within(step)
    elif step.size == (torchruns or group.size):  # the group is made of the step's processes, or of their children
        task = group
    else:  # it may span the array
        return group, 1
    return task.within(array), array.size


def _torch_group() -> _Place:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return _Place(torch.distributed.get_rank(), torch.distributed.get_world_size())
    return _place(*_numbers("RANK", "WORLD_SIZE"))


def _slurm_step() -> _Place:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun sets the size of a step."""
    # `srun --pty bash` gives its terminal to one task. Steps that are started from there inherit only the variable.
    if "SLURM_PTY_PORT" in os.environ and _has_terminal():
        return _Place()
    return _place(*_numbers("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def _slurm_array() -> _Place:
    names = [f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "COUNT", "MIN", "MAX", "STEP")]
    task, count, first, last, step = _numbers(*names)
    # An array with gaps, such as a rerun of the tasks that failed, has no ranks.
    if task is None or not count or first is None or last != first + (count - 1) * (step or 1):
        return _Place()
    return _place((task - first) // (step or 1), count)


def _place(rank: int | None, size: int | None) -> _Place:
    return _Place(rank, size) if rank is not None and size and 0 <= rank < size else _Place()


def _numbers(*names: str) -> list[int | None]:
    return [int(text) if (text := os.environ.get(name, "")).isdecimal() else None for name in names]
