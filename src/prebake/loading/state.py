"""Where a loader stands, and whether a saved state is its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from prebake.errors import InputError


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0  # consumed
    begun: bool = False  # a loop has run from here, so the next loop is the next epoch
    pinned: bool = False  # set_epoch asked for this very epoch

    def begin(self, length: Callable[[int], int]) -> "Position":
        """Where the next loop starts."""
        spent = self.batch and self.batch >= length(self.epoch) and not self.pinned
        if self.begun or spent:
            return Position(self.epoch + 1, begun=True)
        return Position(self.epoch, self.batch, begun=True)

    def moved_to(self, epoch: int) -> "Position":
        resumed = epoch == self.epoch and not self.begun
        return Position(epoch, self.batch if resumed else 0, pinned=True)


def check_settings(state: Any, settings: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or "global_batch_size" not in state:
        raise InputError("This is not a loader's state. Pass what Loader.state_dict returned.")
    differing = [name for name, value in settings.items() if state.get(name) != value]
    if not differing:
        return
    lines = [f"  {name}: saved {state.get(name)!r}, now {settings[name]!r}" for name in differing]
    if "snapshot" in differing and isinstance(state.get("snapshot"), str):
        lines.append(f"To resume on the saved rows, use prebake.open(path, snapshot={state['snapshot'][:12]!r}).")
    if "global_batch_size" in differing:
        lines.append("At another number of ranks, change batch_size so that batch_size x ranks stays the same.")
    raise InputError("\n".join(["The saved state is of a loader with other settings:", *lines]))
