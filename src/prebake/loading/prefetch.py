"""Making batches ahead on a thread, and moving them to the device."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from prebake.transforms.base import Batch

_Item = TypeVar("_Item")


def prefetched(make: Callable[[int], _Item], steps: Iterable[int], depth: int) -> Generator[_Item, None, None]:
    """`map`, at most `depth` results ahead. Closing it ends the thread."""
    if not depth:
        yield from map(make, steps)
        return
    ready: queue.SimpleQueue[tuple[Any, BaseException | None] | None] = queue.SimpleQueue()
    room: queue.SimpleQueue[bool] = queue.SimpleQueue()
    stopped = threading.Event()

    def work() -> None:
        try:
            for step in steps:
                room.get()
                if stopped.is_set():
                    return
                ready.put((make(step), None))
            ready.put(None)
        except BaseException as error:
            ready.put((None, error))

    for _ in range(depth):
        room.put(True)
    thread = threading.Thread(target=work, name="prebake-prefetch", daemon=True)
    thread.start()
    try:
        while (result := ready.get()) is not None:
            if result[1] is not None:
                raise result[1]
            room.put(True)
            yield result[0]
    finally:
        stopped.set()
        room.put(True)
        # The collector may close an abandoned loop on any thread, this one's own included.
        if thread is not threading.current_thread():
            thread.join()


class Mover:
    """On CUDA, batches are made on a side stream, from pinned memory, while the model uses the main one."""

    def __init__(self, device: torch.device | None, side_stream: bool) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self._cuda = device is not None and device.type == "cuda"
        self._stream: Any = None
        if self._cuda and side_stream:
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def making(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def move(self, batch: Batch) -> None:
        if self._device is not None:
            for name, value in batch.items():
                if isinstance(value, torch.Tensor) and value.is_cpu:
                    staged = value.pin_memory() if self._cuda else value
                    batch[name] = staged.to(self._device, non_blocking=self._cuda)

    def mark(self) -> Any:
        return None if self._stream is None else self._stream.record_event()

    def receive(self, batch: Batch, mark: Any) -> None:
        """Called by the consumer, so that its stream waits for the batch and keeps its memory alive."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(mark)
        for value in batch.values():
            if isinstance(value, torch.Tensor) and value.is_cuda:
                value.record_stream(stream)
