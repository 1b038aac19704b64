"""A loader's saved state: its position, and the settings that show it to be this loader's."""

from collections.abc import Mapping
from typing import Any

from prebake.errors import InputError, whole_number
from prebake.loading.position import Length, Position


def state_of(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {"epoch": position.epoch, "batch": position.batch}
    # Only where they apply, since torch.distributed.checkpoint wants every key of a new loader's state in old files.
    if position.ended:
        state["ended"] = True
    if position.next_epoch is not None:
        state["next_epoch"] = position.next_epoch
    return state | dict(settings)


def position_in(state: Any, settings: Mapping[str, Any], length: Length) -> Position:
    _check_settings(state, settings)
    epoch = whole_number("epoch", state.get("epoch"), 0)
    batch = whole_number("batch", state.get("batch"), 0)
    if batch > length(epoch):
        raise InputError(f"The saved state is at batch {batch}, in an epoch of {length(epoch)}.")
    next_epoch = whole_number("next_epoch", state["next_epoch"], 0) if "next_epoch" in state else None
    return Position(epoch, batch, bool(state.get("ended")), next_epoch)


def _check_settings(state: Any, settings: Mapping[str, Any]) -> None:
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
