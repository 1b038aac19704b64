"""What a build did, and how its problems are told."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from prebake._problems import Kind, Problem
from prebake.errors import InputError, counted, listed, printable

_SHOWN_REJECTIONS = 10
# How many different reasons are logged, of the kinds in which one cannot stand for the rest.
_REASONS_SHOWN = {
    Kind.REJECTED: 20,
    Kind.OTHER: 20,
    Kind.LOSS: 20,
    Kind.UNPLACEABLE: 3,
    Kind.BADLY_DESCRIBED: 3,
    Kind.TEXT_ENCODING: 3,
}
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Report:
    """What a build did or, after a dry run, would do. `found` is `rows` plus `len(rejected)`.

    `encoded` and `reused` count entries by encoder, and `reasons` says why they were missing. `rejected` and
    `warnings` are lists of (id, reason), and `splits` counts rows. `snapshot` is None unless `committed`.
    `dropped_columns` and `removed_rows` name what the last snapshot has and this one lacks, renames apart.
    `converted` counts the entries that only changed their codec, and `excluded` the items that `exclude` left out.
    """

    rows: int
    encoded: dict[str, int]  # entries, by encoder
    reused: dict[str, int]
    rejected: list[tuple[str, str]]  # (id, reason)
    warnings: list[tuple[str, str]]
    found: int
    splits: dict[str, int]
    reasons: dict[str, dict[str, int]]  # by encoder: why entries had to be encoded, and how many
    estimated_bytes: int  # of those entries; a Function's are not known beforehand
    snapshot: str | None
    committed: bool
    dropped_columns: list[str] = field(default_factory=list)
    removed_rows: list[str] = field(default_factory=list)
    converted: dict[str, int] = field(default_factory=dict)
    excluded: int = 0


def log_problems(label: str, problems: Sequence[Problem]) -> None:
    """A few lines for each kind of problem, since there can be a million of one kind."""
    kinds: dict[Kind, dict[str, list[Problem]]] = defaultdict(lambda: defaultdict(list))
    for problem in problems:
        kinds[problem.kind][problem.reason if problem.kind in _REASONS_SHOWN else ""].append(problem)
    for kind, by_reason in kinds.items():
        groups, shown = list(by_reason.values()), _REASONS_SHOWN.get(kind, 1)
        for first, *others in groups[:shown]:
            # Several captions of one row may each have a warning.
            ids = list(dict.fromkeys(other.id for other in others if other.id != first.id))
            more = f" Likewise {listed(ids, 4)}." if ids else ""
            _log.warning("%s %s: %s.%s", label, printable(first.id), printable(first.reason), more)
        if rest := [problem.id for group in groups[shown:] for problem in group]:
            _log.warning("%s %s, for reasons that the report (--json) gives.", label, listed(rest, 4))


def check_rejections(rejected: Sequence[Problem], max_rejected: float, rows: int) -> None:
    """Raise if too much was rejected for a build to count."""
    found = len(rejected) + rows
    if rows and len(rejected) <= max_rejected * found:
        return
    lines = [f"  {printable(id)}: {printable(reason)}." for id, reason, _ in sorted(rejected)[:_SHOWN_REJECTIONS]]
    if len(rejected) > _SHOWN_REJECTIONS:
        lines.append(f"  ... and {len(rejected) - _SHOWN_REJECTIONS:,} more.")
    cause = "Every item was rejected"
    if rows:
        limit = "none may be" if max_rejected == 0 else f"at most {max_rejected:.0%} may be (max_rejected)"
        cause = f"{len(rejected):,} of {counted(found, 'item')} rejected, and {limit}"
    raise InputError("\n".join([f"{cause}. Nothing was committed.", *lines]))
