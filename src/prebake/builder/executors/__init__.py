"""Where missing entries are encoded: in this process, in one process a device, or on Ray."""

from collections.abc import Sequence

import torch

from prebake._devices import resolve_devices
from prebake.builder.executors.base import Executor
from prebake.builder.executors.local import InProcess
from prebake.builder.executors.processes import Processes
from prebake.builder.executors.ray import OnRay
from prebake.errors import InputError, one_of, whole_number

EXECUTORS = ("local", "ray")


def make_executor(
    name: str, device: str | torch.device | Sequence[str | torch.device], workers: int | None
) -> Executor:
    workers = None if workers is None else whole_number("workers", workers)
    if one_of("executor", name, EXECUTORS) == "ray":
        return OnRay(device, workers)
    devices = resolve_devices(device)
    if workers is not None and workers < len(devices):
        raise InputError(f"workers is {workers}, but {len(devices)} devices need one each.")
    devices = [devices[number % len(devices)] for number in range(workers or len(devices))]
    return Processes(devices) if len(devices) > 1 else InProcess(devices[0])
