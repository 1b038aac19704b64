"""Telling accelerate where an epoch ends, as a prepared DataLoader does, so that accumulation steps there."""

import sys
from collections.abc import Callable
from typing import Any

from prebake.errors import InputError


def check_accelerator(accelerator: Any) -> None:
    if not hasattr(accelerator, "gradient_state"):
        raise InputError(f"accelerator must be an accelerate.Accelerator, not {type(accelerator).__name__}.")
    if not all(hasattr(accelerator.gradient_state, name) for name in ("_add_dataloader", "_remove_dataloader")):
        raise InputError("This release of accelerate cannot be told where an epoch ends. Upgrade prebake.")


class AcceleratedLoop:
    """One epoch's loop, in accelerate's private list of running DataLoaders. It consults the last in that list."""

    remainder = 0  # gather_for_metrics trims nothing: the short batch need not be the last, and `valid` marks it

    def __init__(self, accelerator: Any) -> None:
        self._state = accelerator.gradient_state
        self.end_of_dataloader = False
        self._state._add_dataloader(self)

    def reach_end(self) -> None:
        self.end_of_dataloader = True
        # To the end of the list, past any iterator that was opened since and is still held.
        self._state._remove_dataloader(self)
        self._state._add_dataloader(self)

    def close(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # While the interpreter ends, the modules' names may be gone.
        if not is_finalizing():
            self._state._remove_dataloader(self)
