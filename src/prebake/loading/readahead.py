"""Fetching what an epoch's next window of steps will read, while the present one is used."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from prebake.loading.combine import Combiner
from prebake.loading.order import Epoch
from prebake.store.storage.objects import REQUESTS


class ReadAhead:
    """Every rank asks for all ranks' rows, in the same pieces, so a machine fetches each piece once."""

    def __init__(self, combiner: Combiner, epoch: Epoch, dropout: bool, turn: float) -> None:
        """`turn` is how far through each window's fetches this rank starts, to keep out of the others' way."""
        self._combiner, self._epoch, self._dropout, self._turn = combiner, epoch, dropout, turn
        self._pool, self._lock = ThreadPoolExecutor(REQUESTS, "prebake-fetch"), threading.Lock()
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
        fetches = self._combiner.expect(np.concatenate([self._epoch.rows(step) for step in steps]), self._dropout)
        first = int(self._turn * len(fetches))
        if self._process != os.getpid():  # a forked child has none of the pool's threads
            self._pool, self._process = ThreadPoolExecutor(REQUESTS, "prebake-fetch"), os.getpid()
        # A fetch that fails is tried again, and reported, by the step that needs it.
        with suppress(RuntimeError):  # likewise one that the pool refuses, as it does once the program is ending
            for fetch in fetches[first:] + fetches[:first]:
                self._pool.submit(fetch)

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then the pool's threads have ended, and the modules' names may be gone.
        if not is_finalizing():
            self._pool.shutdown(wait=False, cancel_futures=True)
