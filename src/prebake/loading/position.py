"""Where a loader stands, however many loops are open on it, and its saved form. docs/loading.md gives the rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from prebake.errors import InputError, whole_number

Length = Callable[[int], int]  # an epoch's batches
# Settings that older states lack, with the values at which a state leaves them out.
_LATER_SETTINGS = {"label_dropout": 0.0}


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    batch: int = 0  # consumed
    ended: bool = False  # the loop was left here, so the rest of its epoch is never given
    next_epoch: int | None = None  # what set_epoch asked for in mid-loop

    def following(self) -> "Position":
        return Position(self.epoch + 1 if self.next_epoch is None else self.next_epoch)


@dataclass(eq=False, slots=True)
class Loop:
    """One iterator's own place."""

    epoch: int
    batch: int = 0
    next_epoch: int | None = None
    endless: bool = False
    displaced: bool = False  # a state was loaded under it

    def position(self) -> Position:
        return Position(self.epoch, self.batch, next_epoch=self.next_epoch)

    def go_to(self, position: Position) -> None:
        self.epoch, self.batch, self.next_epoch = position.epoch, position.batch, position.next_epoch


class Cursor:
    """The position follows one loop, the lead. Between loops it rests where the last lead left it."""

    def __init__(self) -> None:
        self._lead: Loop | None = None
        self._left: Loop | None = None  # the last lead, if it was left before its end
        self._resting = Position()
        self._loaded = False  # the resting position is from a saved state, and no loop has run from it
        self._pinned = False  # set_epoch asked for the resting epoch, even if nothing is left of it
        self._rejoin_at = Position()
        self._given_beside = 0  # by other loops, since the lead's last batch
        self.rival: Loop | None = None  # an open loop that the user may take for the running one
        self._overtaken: Loop | None = None  # a lead that is still open
        self._newest_epoch = 0
        self.choices = 0  # how often a state was loaded or an epoch set

    @property
    def position(self) -> Position:
        if self._lead is not None:
            return self._lead.position()
        if self._left is not None:
            return replace(self._left.position(), ended=not self._left.endless)
        return self._resting

    def upcoming(self, length: Length) -> Position:
        """The running loop's place or, where there is none or set_epoch has spoken since, the next loop's."""
        position = self.position
        if self._lead is not None:
            return position if position.next_epoch is None else position.following()
        spent = position.batch > 0 and position.batch >= length(position.epoch) and not self._pinned
        return position.following() if position.ended or spent else position

    def load(self, position: Position) -> None:
        if self._lead is not None:
            self._lead.displaced = True
        self._rest(position)
        self._loaded = True
        self._rejoin_at = position
        self.choices += 1

    def set_epoch(self, epoch: int) -> None:
        self.choices += 1
        if self._lead is not None:
            self._lead.next_epoch = epoch
            return
        loaded = self._loaded
        kept = loaded and epoch == self._resting.epoch
        self._rest(Position(epoch, self._resting.batch if kept else 0))
        self._loaded = loaded
        self._pinned = True
        if loaded:
            self._rejoin_at = self._resting

    def begin(self, length: Length, endless: bool) -> Loop:
        lead = self._lead
        if lead is not None and lead.next_epoch is None:
            # An epoch of its own, so that a forgotten iterator cannot make later loops repeat one.
            self._newest_epoch = max(self._newest_epoch, lead.epoch) + 1
            return Loop(self._newest_epoch, endless=endless)
        loop = Loop(0, endless=endless)
        loop.go_to(self.upcoming(length))
        if lead is not None:
            lead.next_epoch = None
        self._follow(loop)
        self._newest_epoch = loop.epoch
        return loop

    def count(self, loop: Loop) -> None:
        """`loop` gives a batch."""
        loop.batch += 1
        self.rival = None
        if loop is self._lead:
            self._given_beside = 0
        elif self._lead is not None:
            self._given_beside += 1
            self.rival = loop
            if self._given_beside > self._lead.batch:
                loop.next_epoch, self._lead.next_epoch = self._lead.next_epoch, None
                self._overtaken = self._lead
                self._follow(loop)
        elif self._is_free():
            self._follow(loop)

    def rejoin(self, loop: Loop) -> None:
        """A loop under which a state was loaded goes on from that state."""
        loop.displaced = False
        loop.go_to(self._rejoin_at.following() if self._rejoin_at.ended else self._rejoin_at)
        if self._lead is None:
            self._follow(loop)

    def finish(self, loop: Loop) -> None:
        """`loop` has come to the end of its epoch."""
        if loop is not self._lead and self._is_free():
            self._follow(loop)
        following = loop.position().following()
        if loop.endless:
            loop.go_to(following)
        elif loop is self._lead:
            self._rest(following)

    def leave(self, loop: Loop) -> None:
        # This may run while the interpreter is ending, when the module's names are gone.
        if loop is self._overtaken:
            self._overtaken = None
        if loop is self.rival:
            self.rival = None
        if loop is self._lead:
            self._lead = None
            self._left = loop
            self.rival = self._overtaken

    def _is_free(self) -> bool:
        return self._lead is None and not self._loaded and not self._pinned

    def _follow(self, loop: Loop) -> None:
        self._lead = loop
        self._left = None
        self.rival = None
        self._given_beside = 0
        self._loaded = self._pinned = False

    def _rest(self, position: Position) -> None:
        self._lead = None
        self._left = None
        self.rival = None
        self._resting = position
        self._loaded = self._pinned = False


def state_of(position: Position, settings: Mapping[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = {"epoch": position.epoch, "batch": position.batch}
    # Only where they apply, since torch.distributed.checkpoint wants every key of a new loader's state in old files.
    if position.ended:
        state["ended"] = True
    if position.next_epoch is not None:
        state["next_epoch"] = position.next_epoch
    return state | {name: value for name, value in settings.items() if (name, value) not in _LATER_SETTINGS.items()}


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
    state = {**_LATER_SETTINGS, **state}
    differing = [name for name, value in settings.items() if state.get(name) != value]
    if not differing:
        return
    lines = [f"  {name}: saved {state.get(name)!r:.400}, now {settings[name]!r:.400}" for name in differing]
    if "snapshot" in differing and isinstance(state.get("snapshot"), str):
        lines.append(f"To resume on the saved rows, use prebake.open(path, snapshot={state['snapshot'][:12]!r}).")
    if "global_batch_size" in differing:
        lines.append("At another number of ranks, change batch_size so that batch_size x ranks stays the same.")
    raise InputError("\n".join(["The saved state is of a loader with other settings:", *lines]))
