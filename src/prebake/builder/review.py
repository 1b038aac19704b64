"""What an update makes sure of before it encodes or commits anything."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from prebake.builder.changes import Changes, LastSnapshot
from prebake.builder.plan import Plan
from prebake.builder.rows import SOURCE_NEEDED
from prebake.encoders.kept import ModelNeeded
from prebake.errors import InputError, counted, listed

_log = logging.getLogger("prebake")


class Outdated(InputError):
    """Another writer committed while the update waited for the lock."""


@dataclass(frozen=True)
class Review:
    snapshot: str  # that the update starts from
    found_source: str | None  # the source, if it was read on the cache's word and not the user's
    is_guess: bool  # whether even its options were not recorded
    changes_captions: bool

    def begin(self, last: LastSnapshot | None) -> None:
        if last is not None and last.snapshot.id != self.snapshot:
            raise Outdated("The cache changed as the update began. Run it again.")

    def check(self, plan: Plan, changes: Changes) -> None:
        if self.found_source and changes.last_content:
            self._check_source(changes, changes.last_content.metadata)
        wanting = {}
        for own in plan.encoders:
            is_sourceless = plan.is_sourceless(own.encoder)
            if is_sourceless and own.encoder.models:
                _log.warning("warning: %s: it is not spot-checked, since that needs the pictures.", own.encoder.name)
            if not (own.encoder.kept_for or is_sourceless) or not len(slots := plan.needs_model(own)):
                continue
            why = f"{counted(len(slots), 'entry', 'entries')} to encode"
            if is_sourceless:
                raise InputError(f"{own.encoder.name} has {why}, which the cache has lost. {SOURCE_NEEDED}")
            assert own.encoder.kept_for is not None
            wanting[own.encoder.kept_for] = f"it has {why} ({', '.join(changes.why_missing(own, slots))})"
        if wanting:
            raise ModelNeeded(wanting)

    def _check_source(self, changes: Changes, metadata: Sequence[str]) -> None:
        gone, differing = changes.shares()
        if gone == 1:
            raise InputError(
                f"{self.found_source} holds none of the cache's pictures. If it is the right source, "
                "give it (--source). To work from the cache's own rows, give --source none."
            )
        if not self.is_guess:
            return
        losses = changes.losses()
        signs = [f"lose the {warning.id}s" for warning in losses.warnings if warning.id in ("label", "caption")]
        if lost := [name for name in losses.columns if name in metadata]:
            signs.append(f"lose {listed(lost)}")
        if gone > 0.5:
            signs.append("remove most rows")
        if differing > 0.5 and not self.changes_captions:
            signs.append("change most rows' captions, repeats or splits")
        if signs:
            raise InputError(
                f"This cache does not record how its source was read, and reading {self.found_source} as it is would "
                f"{listed(list(dict.fromkeys(signs)))}. Give --source with the flags of its build, such as "
                "--captions, once. To work from the cache's own rows, give --source none."
            )
