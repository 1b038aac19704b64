"""Following Lightning's count of epochs, since it does not load a loader's state from an end-of-epoch checkpoint."""

import inspect
import math
import weakref
from typing import Any

from prebake.loading.position import Cursor, Length, Position


class EpochFollower:
    """Stands where Lightning looks for a sampler: it calls `loader.batch_sampler.sampler.set_epoch` before each epoch.

    A `loader.sampler` would make Lightning take the loader for a DataLoader in other places.
    """

    def __init__(self, cursor: Cursor, length: Length) -> None:
        self._cursor = cursor
        self._length = weakref.WeakMethod(length)  # so that a dropped loader frees what it preloaded at once
        self._choices = 0  # the cursor's, after the last call here
        self._shift = 0  # the loader's epoch less Lightning's

    @property
    def sampler(self) -> "EpochFollower":
        return self

    def set_epoch(self, epoch: int) -> None:
        fit_loop = _calling_fit_loop()
        length = self._length()
        if fit_loop is None or length is None:
            chosen = epoch
        else:
            first = epoch * _loops_an_epoch(fit_loop, length)
            chosen = first + self._shift
            if self._cursor.choices != self._choices:
                # A loaded state or the user's own set_epoch outranks Lightning's count, which runs ahead of the
                # loader's after a run that max_steps stopped in mid-epoch.
                chosen, loops_done = self._settle(fit_loop, length)
                self._shift = chosen - loops_done - first
        self._cursor.set_epoch(max(chosen, 0))
        self._choices = self._cursor.choices

    def _settle(self, fit_loop: Any, length: Length) -> tuple[int, int]:
        """The loader's epoch to go on with, and how many loops came before it within Lightning's epoch."""
        position = self._cursor.position
        epoch_loop = fit_loop.epoch_loop
        if position.next_epoch is not None:
            return position.next_epoch, 0
        if not position.batch:
            return position.epoch, 0
        batches_done = epoch_loop.batch_progress.current.processed
        if batches_done >= fit_loop.max_batches:
            if not epoch_loop.restarting or epoch_loop.restarted_on_train_batch_end:
                return position.epoch + 1, 0
            # Lightning goes once more into the epoch that it had finished, and trains on a batch if it gets one.
            self._cursor.load(Position(position.epoch, length(position.epoch)))
        return position.epoch, max(batches_done - position.batch, 0) // length(position.epoch)


def _loops_an_epoch(fit_loop: Any, length: Length) -> int:
    """Lightning goes round the shorter of several loaders more than once, and each round is an epoch of its own."""
    combined = fit_loop._combined_loader
    if len(combined.flattened) == 1 or combined._mode != "max_size_cycle" or not 0 < fit_loop.max_batches < math.inf:
        return 1
    return math.ceil(int(fit_loop.max_batches) / max(length(0), 1))


def _calling_fit_loop() -> Any:
    """Only the trainer knows whether a state at batch 3 is in mid-epoch or at the end of `limit_train_batches=3`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "on_advance_start":
            caller = frame.f_locals.get("self")
            return caller if hasattr(caller, "epoch_loop") else None
        frame = frame.f_back
    return None
