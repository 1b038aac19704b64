"""Moving batches to the device and results back, without making either wait on CUDA."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from prebake._int8 import unpack
from prebake.encoders.base import InputSpec
from prebake.store.tensor import RawTensor


def release_memory() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Streams and pinned memory otherwise make a context, of about 0.5 GB, on whichever GPU is current."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def torch_tensor(tensor: RawTensor) -> torch.Tensor:
    """It shares the memory, unless that is read-only."""
    flat, dtype = torch.from_numpy(np.require(tensor.data, requirements="W")), getattr(torch, tensor.dtype)
    return (flat.view(dtype) if len(flat) else flat.to(dtype)).reshape(tensor.shape)


class Uploader:
    """Joins inputs into a batch on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def batch(self, spec: InputSpec, pieces: Sequence[Any]) -> torch.Tensor | list[str]:
        """Always a copy, since an encoder may change its input, which others share."""
        if spec.form == "caption":
            return [caption for piece in pieces for caption in piece]
        moved = self._upload(torch_tensor(RawTensor.joined(pieces)))
        if spec.parent and spec.parent.unpacked and moved.dtype == torch.int8:
            return unpack(moved, getattr(torch, spec.parent.unpacked))
        # Decoded pictures are channels-last already, which is the layout that convolutions want.
        return moved.movedim(-1, 1) if spec.form == "picture" else moved

    def _upload(self, host: torch.Tensor) -> torch.Tensor:
        if self._stream is None:
            return host.to(self._device)
        compute = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            moved = host.pin_memory().to(self._device, non_blocking=True)
        compute.wait_stream(self._stream)
        moved.record_stream(compute)
        return moved


class Downloader:
    """Copies one batch's results to the host. They are ready once `finish`'s result has been called."""

    def __init__(self) -> None:
        self._devices: set[torch.device] = set()

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Always a copy, since an encoder may reuse its output's memory."""
        if tensor.is_cuda:
            self._devices.add(tensor.device)
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        return host.copy_(tensor, non_blocking=tensor.is_cuda)

    def finish(self) -> Callable[[], object]:
        events = {device: torch.cuda.current_stream(device).record_event() for device in self._devices}

        def wait() -> None:
            for device, event in events.items():
                with on_device(device):  # the writer's thread starts on GPU 0
                    event.synchronize()

        return wait
