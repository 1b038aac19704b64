"""Naming a torch device, and telling when one is full."""

import os
from collections.abc import Sequence

import torch

from prebake.errors import InputError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed", "invalid buffer size")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY)


def resolve_device(device: str | torch.device) -> torch.device:
    """With its index, since other threads do not share the caller's current device. "cuda" is this rank's own."""
    name = _indexed(device)
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {str(name)!r} is not available here. Use 'auto' or 'cpu'.") from error


def resolve_devices(given: str | torch.device | Sequence[str | torch.device]) -> list[torch.device]:
    """Also takes "cuda:0,cuda:1", and "all" for every GPU."""
    gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    if given == "all":
        given = gpus or "auto"
    listed = given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
    if not listed:
        raise InputError("device names no device. Use 'auto' or 'cpu'.")
    names = [_indexed(name.strip() if isinstance(name, str) else name) for name in listed]
    # Making a tensor on a worker's GPU would leave a context there, of hundreds of megabytes.
    return [torch.device(name) if str(name) in gpus else resolve_device(name) for name in names]


def _indexed(device: str | torch.device) -> str | torch.device:
    if str(device) in ("auto", "cuda") and torch.cuda.is_available():
        return f"cuda:{_own_gpu()}"
    if device == "auto":
        return "mps" if torch.backends.mps.is_available() else "cpu"
    return device


def _own_gpu() -> int:
    """The one that the program has chosen, or else its rank's."""
    # A task that Slurm has bound to a GPU sees only that one, whatever its rank.
    by_rank = _local_rank() % torch.cuda.device_count()
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return by_rank
    if (current := torch.cuda.current_device()) or not by_rank:
        return current
    # GPU 0 is also current when nothing was chosen. Only a context there tells the two apart.
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return 0 if has_context(0) and not has_context(by_rank) else by_rank


def _local_rank() -> int:
    """Among this machine's processes. torchrun's comes first, since one task of srun may start a whole torchrun."""
    rank = os.environ.get("LOCAL_RANK", "")
    if not rank.isdecimal() and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        rank = os.environ.get("SLURM_LOCALID", "")
    return int(rank) if rank.isdecimal() else 0
