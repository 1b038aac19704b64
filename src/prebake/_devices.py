"""Naming a torch device, and telling when one is full."""

import os
from collections.abc import Sequence

import torch

from prebake.errors import InputError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY)


def resolve_device(device: str | torch.device) -> torch.device:
    """With its index, since other threads do not share the caller's current device."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {str(device)!r} is not available here. Use 'auto' or 'cpu'.") from error


def resolve_devices(given: str | torch.device | Sequence[str | torch.device]) -> list[torch.device]:
    """Also takes "cuda:0,cuda:1", and "all" for every GPU. Under torchrun, "auto" is this rank's own."""
    gpus, rank = torch.cuda.device_count(), os.environ.get("LOCAL_RANK", "")
    if given == "all":
        given = [f"cuda:{number}" for number in range(gpus)] or "auto"
    elif given == "auto" and gpus and rank.isdecimal():
        given = f"cuda:{int(rank) % gpus}"
    names = given.split(",") if isinstance(given, str) else given if isinstance(given, Sequence) else [given]
    if not names:
        raise InputError("device names no device. Use 'auto' or 'cpu'.")
    return [_named(name.strip() if isinstance(name, str) else name, gpus) for name in names]


def _named(name: str | torch.device, gpus: int) -> torch.device:
    # Making a tensor there would leave a context, of hundreds of megabytes, on each worker's GPU.
    return torch.device(name) if str(name) in (f"cuda:{number}" for number in range(gpus)) else resolve_device(name)
