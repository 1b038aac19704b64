"""Working ahead of the training loop: making batches, moving them to the device, and fetching remote shards.

Neither kind of work ahead is `_threads.ahead`. Batches must go on after a fork and in exit handlers, where a pool
hangs or refuses work, and a future for each small batch costs up to a tenth of the speed. Fetches have no results to
take in order: they are started a window of steps at a time, and a batch waits only for the files that it reads.
"""

import atexit
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cache
from itertools import cycle, islice
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch

from prebake.loading.order import Epoch
from prebake.store.read.entries import Fetch
from prebake.store.storage.objects import REQUESTS
from prebake.store.tensor import Array
from prebake.transforms.base import Batch

_Item = TypeVar("_Item")
_FORK_WAIT = 10  # seconds; a transform may itself be waiting for the thread that forks


class _Worker(Generic[_Item]):
    def __init__(self, make: Callable[[int], _Item], steps: range, depth: int) -> None:
        self._make = make
        self._steps = steps
        self.stopped = False
        self.busy = threading.Lock()
        self._ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(depth):
            self._room.put(None)
        self.thread = threading.Thread(target=self._work, name="prebake-prefetch", daemon=True)
        _WORKERS.running.add(self)
        self.thread.start()

    def _work(self) -> None:
        try:
            for step in self._steps:
                self._room.get()
                if self.stopped:
                    return
                with self.busy:
                    self._ready.put((self._make(step), None))
        except BaseException as error:
            self._ready.put((None, error))

    def take(self) -> _Item:
        item, error = self._ready.get()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or its traceback and this frame would keep each other, and the cache's files
        self._room.put(None)
        return cast(_Item, item)

    def close(self) -> None:
        # A loop that outlives the program is closed again when the module's names are gone.
        if self.stopped:
            return
        self.stopped = True
        self._room.put(None)
        # The collector may close an abandoned loop on any thread, this one's own included.
        if self.thread is not threading.current_thread():
            self.thread.join()


class _Workers:
    """All the process's workers, which neither a fork nor the end of the program may catch in mid-batch."""

    def __init__(self) -> None:
        self.running: weakref.WeakSet[_Worker[Any]] = weakref.WeakSet()
        self.exiting = False
        self._forking = threading.local()

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter ends aborts the process."""
        self.exiting = True
        for worker in list(self.running):
            worker.close()

    def pause(self) -> None:
        """A lock that a worker holds at a fork would stay held in the child."""
        self._forking.paused = []
        for worker in list(self.running):
            if worker.stopped or worker.thread is threading.current_thread():
                continue
            if worker.busy.acquire(timeout=_FORK_WAIT):
                self._forking.paused.append(worker)

    def resume(self) -> None:
        while self._forking.paused:
            self._forking.paused.pop().busy.release()

    def forget(self) -> None:
        """A child has none of its parent's threads."""
        self._forking.paused = []
        for worker in list(self.running):
            worker.stopped = True


_WORKERS = _Workers()
atexit.register(_WORKERS.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_WORKERS.pause, after_in_parent=_WORKERS.resume, after_in_child=_WORKERS.forget)


@cache
def _keep_freed_blocks() -> None:
    """glibc keeps free memory up to twice the largest block that it has freed, and faults the rest in anew."""
    np.empty(31 << 20, np.uint8)


def prefetched(make: Callable[[int], _Item], steps: range, depth: int, threads: int) -> Generator[_Item, None, None]:
    """`map`, about `depth` results ahead, with the threads taking steps in turn. Closing it ends them."""
    threads = min(threads, depth)
    taken = 0
    # A fork leaves the child without workers, and it starts its own.
    while threads and taken < len(steps) and not _WORKERS.exiting:
        _keep_freed_blocks()
        left = steps[taken:]
        with ExitStack() as stack:
            workers = [
                stack.enter_context(closing(_Worker(make, left[turn::threads], -(-depth // threads))))
                for turn in range(threads)
            ]
            for worker in islice(cycle(workers), len(left)):
                if worker.stopped:
                    break
                taken += 1
                yield worker.take()
    yield from map(make, steps[taken:])


def takes_threads(device: torch.device | None) -> bool:
    """Whether threads other than the caller's may use it. MPS can abort when two do."""
    return device is None or device.type in ("cpu", "cuda")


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
        return self._on_gpu() if self._cuda else nullcontext()

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        # A new thread's device is 0. Pinning memory there, or leaving a stream for it, makes a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def move(self, batch: Batch) -> None:
        if self._device is not None:
            for name, value in batch.items():
                if isinstance(value, torch.Tensor):
                    batch[name] = self.moved(value)

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device is None or not tensor.is_cpu:
            return tensor
        staged = tensor.pin_memory() if self._cuda else tensor
        return staged.to(self._device, non_blocking=self._cuda)

    def mark(self) -> Any:
        return None if self._stream is None else self._stream.record_event()

    def receive(self, batch: Batch, mark: Any) -> None:
        """Called by the consumer, so that its stream waits for the batch and keeps its memory alive."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(mark)
        for value in batch.values():
            if isinstance(value, torch.Tensor) and value.is_cuda:
                value.record_stream(stream)


class ReadAhead:
    """Fetches what an epoch's next window of steps will read, while the present one is used.

    Every rank asks for all ranks' rows, in the same pieces, so a machine fetches each piece once.
    """

    def __init__(self, expect: Callable[[Array], list[Fetch]], epoch: Epoch, turn: float) -> None:
        """`turn` is how far through each window's fetches this rank starts, to keep out of the others' way."""
        self._expect = expect
        self._epoch = epoch
        self._turn = turn
        self._pool = ThreadPoolExecutor(REQUESTS, "prebake-fetch")
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._begun: set[int] = set()

    def reach(self, step: int) -> None:
        starts = self._epoch.windows
        window = int(np.searchsorted(starts, step, "right")) - 1
        with self._lock:
            for number in range(window, min(window + 2, len(starts) - 1)):
                if number not in self._begun:
                    self._begun.add(number)
                    self._begin(range(starts[number], starts[number + 1]))

    def _begin(self, steps: range) -> None:
        fetches = self._expect(np.concatenate([self._epoch.rows(step) for step in steps]))
        first = int(self._turn * len(fetches))
        if self._process != os.getpid():  # a forked child has none of the pool's threads
            self._pool = ThreadPoolExecutor(REQUESTS, "prebake-fetch")
            self._process = os.getpid()
        # A fetch that fails is tried again, and reported, by the step that needs it.
        with suppress(RuntimeError):  # likewise one that the pool refuses, as it does once the program is ending
            for fetch in fetches[first:] + fetches[:first]:
                self._pool.submit(fetch)

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then the pool's threads have ended, and the modules' names may be gone.
        if not is_finalizing():
            self._pool.shutdown(wait=False, cancel_futures=True)
