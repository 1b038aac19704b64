"""Making batches ahead on threads, and moving them to the device."""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import cache
from itertools import cycle, islice
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch

from prebake.transforms.base import Batch

_Item = TypeVar("_Item")


class _Worker(Generic[_Item]):
    def __init__(self, make: Callable[[int], _Item], steps: range, depth: int) -> None:
        self._make, self._steps, self._stopped = make, steps, False
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(depth):
            self._room.put(None)
        self._thread = threading.Thread(target=self._work, name="prebake-prefetch", daemon=True)
        self._thread.start()
        _WORKERS.add(self)

    def _work(self) -> None:
        try:
            for step in self._steps:
                self._room.get()
                if self._stopped:
                    return
                self._ready.put((self._make(step), None))
        except BaseException as error:
            self._ready.put((None, error))

    def take(self) -> _Item:
        item, error = self._ready.get()
        if error is not None:
            raise error
        self._room.put(None)
        return cast(_Item, item)

    def close(self) -> None:
        self._stopped = True
        self._room.put(None)
        # The collector may close an abandoned loop on any thread, this one's own included.
        if self._thread is not threading.current_thread():
            self._thread.join()


_WORKERS: weakref.WeakSet[_Worker[Any]] = weakref.WeakSet()


@atexit.register
def _stop_workers() -> None:
    """A thread that is inside torch when the interpreter ends aborts the process."""
    for worker in list(_WORKERS):
        worker.close()


@cache
def _keep_freed_blocks() -> None:
    """glibc keeps free memory up to twice the largest block that it has freed, and faults the rest in anew."""
    np.empty(31 << 20, np.uint8)


def prefetched(make: Callable[[int], _Item], steps: range, depth: int, threads: int) -> Generator[_Item, None, None]:
    """`map`, about `depth` results ahead, with the threads taking steps in turn. Closing it ends them."""
    threads = min(threads, depth)
    if not threads:
        yield from map(make, steps)
        return
    _keep_freed_blocks()
    with ExitStack() as stack:
        workers = [
            stack.enter_context(closing(_Worker(make, steps[turn::threads], -(-depth // threads))))
            for turn in range(threads)
        ]
        for worker in islice(cycle(workers), len(steps)):
            yield worker.take()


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
