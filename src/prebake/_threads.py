"""Work done ahead on threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ahead(
    work: Callable[[_In], _Out], inputs: Iterable[_In], depth: int, most: int = 1 << 30, threads: int | None = None
) -> Generator[_Out, None, None]:
    """`map`, with up to `depth` results prepared beyond one for each thread, but never above `most` in all."""
    threads = threads or min(core_count(), 32)
    pending: deque[Future[_Out]] = deque()
    pool = ThreadPoolExecutor(threads, "prebake-decode")
    try:
        for each in inputs:
            pending.append(pool.submit(work, each))
            if len(pending) > min(depth + threads, most - 1):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
