"""One worker process a device."""

import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import TypeAlias

import torch

from prebake._processes import ProcessEnded, ProcessPool, report_progress
from prebake._threads import core_count
from prebake.builder.executors.local import InProcess
from prebake.builder.executors.worker import Reply, Worker
from prebake.builder.executors.workers import Request, Workers
from prebake.builder.memory import advice_for_workers
from prebake.builder.plan import Missing, Plan
from prebake.builder.spot_check import Case, Comparison
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.precision import has_native_bf16
from prebake.errors import EncoderError, PrebakeError, gist

_Event: TypeAlias = int | tuple[int, Future[Reply]]  # progress, or a worker's number and its finished request
_log = logging.getLogger("prebake")
_worker: Worker | None = None  # in a worker's process


class Processes(Workers):
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.device, self._devices = devices[0], devices
        self._pools: list[ProcessPool] = []  # of one process each, since each has its own device
        self._threads = ThreadPoolExecutor(len(devices), "prebake-worker")
        self._starts: list[Future[None]] = []

    def native_bf16(self) -> bool:
        return all(map(has_native_bf16, self._devices))

    def _run(self, plan: Plan, missing: Missing, allowed: float) -> None:
        if not any(_has_own_device(own.encoder) for own in missing):
            super()._run(plan, missing, allowed)
            return
        with closing(InProcess(self.device)) as here:
            here.bind(self._recipe, self._storage)
            here._run(plan, missing, allowed)

    def check(self, plan: Plan, encoder: PreparedEncoder, cases: Sequence[Case], batch_size: int) -> Comparison:
        if not _has_own_device(encoder):
            return super().check(plan, encoder, cases, batch_size)
        with closing(InProcess(self.device)) as here:
            return here.check(plan, encoder, cases, batch_size)

    def _start(self, plan: Plan) -> int:
        if not self._pools:
            self.cores.close()  # the workers decode for themselves
            assignment, threads = self._assignment(plan), max(1, core_count() // len(self._devices))
            _log.info("workers on %s", ", ".join(map(str, self._devices)))
            self._pools = [ProcessPool(1) for _ in self._devices]
            for pool, device in zip(self._pools, self._devices, strict=True):
                self._starts.append(self._threads.submit(pool.call, _begin, assignment, str(device), threads))
        return len(self._pools)

    def _hand_out(
        self,
        requests: Iterator[Request],
        encoders: Sequence[PreparedEncoder],
        allowed: float,
        advance: Callable[[int], None],
    ) -> Reply:
        total = Reply()
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()

        def ask(number: int, request: Request) -> Reply:
            self._starts[number].result()
            return self._pools[number].call(_run, request.packed, on_progress=events.put)

        def give_work(number: int) -> bool:
            if len(total.rejected) > allowed or (request := next(requests, None)) is None:
                return False
            self._threads.submit(ask, number, request).add_done_callback(partial(_put, events, number))
            return True

        busy = sum(map(give_work, range(len(self._pools))))
        while busy:
            if isinstance(event := _next(events), int):
                advance(event)
                continue
            number, finished = event
            total.add(self._reply(number, finished, encoders))
            if not give_work(number):
                busy -= 1
        return total

    def _reply(self, number: int, finished: Future[Reply], encoders: Sequence[PreparedEncoder]) -> Reply:
        try:
            return finished.result()
        except PrebakeError:
            raise
        except ProcessEnded as error:
            raise EncoderError(
                f"The worker on {self._devices[number]} ended with status {error.status} (out of memory?). "
                f"Run the build again: finished work is kept. {advice_for_workers(encoders)}"
            ) from error
        except Exception as error:
            raise EncoderError(f"A worker raised {type(error).__name__}: {gist(error)}.") from error

    def close(self) -> None:
        """A worker that is still busy seals what it has. All are told at once, so that none starts another batch."""
        with ThreadPoolExecutor(len(self._devices)) as closers:
            list(closers.map(lambda pool: pool.close(), self._pools))
        self._threads.shutdown(cancel_futures=True)
        super().close()


def _has_own_device(encoder: PreparedEncoder) -> bool:
    """Such an encoder runs in the build's own process, since every worker would put a copy on that one device."""
    return encoder.fitted is not None and encoder.fitted.has_own_device


def _next(events: "queue.SimpleQueue[_Event]") -> _Event:
    while True:
        with suppress(queue.Empty):  # on Windows, Ctrl-C cannot end a wait
            return events.get(timeout=0.25)


def _put(events: "queue.SimpleQueue[_Event]", number: int, finished: Future[Reply]) -> None:
    events.put((number, finished))


def _begin(assignment: bytes, device: str, threads: int) -> None:
    global _worker
    _worker = Worker(assignment, device, threads)


def _run(request: bytes) -> Reply:
    assert _worker is not None
    return _worker.run(request, report_progress)
