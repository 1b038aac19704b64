"""Work done ahead on threads, in order and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(
    work: Callable[[_In], _Out],
    inputs: Iterable[_In],
    depth: int,
    threads: int | None = None,
    release: Callable[[], None] = lambda: None,
) -> Generator[_Out, None, None]:
    """`map`, with up to `depth` results prepared beyond one for each thread.

    `release` is called before the threads are waited for, and must wake any work that is blocked.
    """
    threads = threads or min(core_count(), 32)
    pending: deque[Future[_Out]] = deque()
    pool = ThreadPoolExecutor(threads, "prebake-decode")
    try:
        for given in inputs:
            pending.append(pool.submit(work, given))
            if len(pending) > depth + threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        release()
        pool.shutdown(cancel_futures=True)


def ahead_within(
    work: Callable[[_In], _Out],
    inputs: Iterable[_In],
    depth: int,
    budget: int,
    weigh: Callable[[_Out], int],
    threads: int | None = None,
) -> Generator[_Out, None, None]:
    """`ahead`, for results whose size shows only once they are made. Beyond the next two, they weigh up to `budget`."""
    room = _Room(budget)

    def make(numbered: tuple[int, _In]) -> tuple[_Out, int]:
        promised = room.enter(numbered[0])
        result = work(numbered[1])
        room.settle(promised, weight := weigh(result))
        return result, weight

    with closing(ahead(make, enumerate(inputs), depth, threads, release=room.close)) as results:
        for result, weight in results:
            room.leave(weight)
            yield result


class _Room:
    """Work is let in on the promise that it weighs what the heaviest so far did."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._changed = threading.Condition()
        self._held = self._taken = 0
        self._heaviest: int | None = None
        self._closed = False

    def enter(self, number: int) -> int:
        def fits() -> bool:
            return self._heaviest is not None and self._held + self._heaviest <= self._budget

        with self._changed:
            self._changed.wait_for(lambda: self._closed or number < self._taken + 2 or fits())
            if self._closed:
                raise CancelledError
            promised = self._heaviest or 0
            self._held += promised
            return promised

    def settle(self, promised: int, weight: int) -> None:
        with self._changed:
            self._held += weight - promised
            self._heaviest = max(self._heaviest or 0, weight)
            self._changed.notify_all()

    def leave(self, weight: int) -> None:
        with self._changed:
            self._held -= weight
            self._taken += 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
