"""Following Lightning's count of epochs, since it does not load a loader's state from an end-of-epoch checkpoint."""

import inspect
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
        if fit_loop is not None and self._cursor.choices != self._choices:
            # A loaded state or the user's own set_epoch outranks Lightning's count, which runs ahead of the
            # loader's after a run that max_steps stopped in mid-epoch.
            self._shift = self._settle(fit_loop) - epoch
        self._cursor.set_epoch(max(epoch + self._shift, 0))
        self._choices = self._cursor.choices

    def _settle(self, fit_loop: Any) -> int:
        """The loader's epoch for the one that Lightning is about to run."""
        position, epoch_loop = self._cursor.position, fit_loop.epoch_loop
        if position.next_epoch is not None:
            return position.next_epoch
        if not position.batch or epoch_loop.batch_progress.current.processed < fit_loop.max_batches:
            return position.epoch
        length = self._length()
        if length and epoch_loop.restarting and not epoch_loop.restarted_on_train_batch_end:
            # Lightning goes once more into the epoch that it had finished, and trains on a batch if it gets one.
            self._cursor.load(Position(position.epoch, length(position.epoch)))
            return position.epoch
        return position.epoch + 1


def _calling_fit_loop() -> Any:
    """Only the trainer knows whether a state at batch 3 is in mid-epoch or at the end of `limit_train_batches=3`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "on_advance_start":
            caller = frame.f_locals.get("self")
            return caller if hasattr(caller, "epoch_loop") else None
        frame = frame.f_back
    return None
