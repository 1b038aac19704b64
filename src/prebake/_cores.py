"""Choosing between threads, which cost nothing to start, and processes, which leave the caller's GIL alone."""

from collections.abc import Callable
from typing import Any, TypeVar

from prebake._processes import ProcessEnded, ProcessPool
from prebake._threads import core_count
from prebake.errors import EncoderError

_WORTH_A_PROCESS = 1.0  # seconds of work; starting one takes about a third of that
_MOST_THREADS = 32
# The processes are the parallel work already.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
_Result = TypeVar("_Result")


class Cores:
    """The cores that a build reads and decodes on. No process starts until some step has enough work for two."""

    is_local = True  # whether its processes are on this machine

    def __init__(self, count: int | None = None) -> None:
        self.count = count or core_count()
        self._pool: ProcessPool | None = None
        self._earned = 0

    def processes_for(self, seconds: float) -> int:
        """How many calls to make at once, with about this much work ahead. 0 means that threads will do."""
        self._earned = min(self.count, max(self._earned, int(seconds / _WORTH_A_PROCESS)))
        if self._earned < 2:
            return 0
        if self._pool is None:
            self._pool = ProcessPool(self.count, env=_ONE_THREAD)
        return self._earned

    def threads_for(self, processes: int, waits: bool) -> int:
        """One for each process, unless they also wait for downloads."""
        return max(processes, min(self.count, _MOST_THREADS)) if waits or not processes else processes

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        """In one of the processes. For use from many threads, once `processes_for` has promised some."""
        assert self._pool is not None
        try:
            result: _Result = self._pool.call(function, *arguments)
        except ProcessEnded as error:
            raise EncoderError(
                f"A process that reads and decodes files ended with status {error.status} (out of memory?). "
                "Run the build again: finished work is kept."
            ) from error
        return result

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None
        self._earned = 0
