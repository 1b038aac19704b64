"""What a build did."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias

from prebake.errors import listed, printable

Problem: TypeAlias = tuple[str, str]  # an id, or what else it is about, and a reason
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Report:
    """What a build did or, after a dry run, would do. `found` is `rows` plus `len(rejected)`.

    `encoded` and `reused` count entries by encoder, and `reasons` says why they were missing. `rejected` and
    `warnings` are lists of (id, reason), and `splits` counts rows. `snapshot` is None unless `committed`.
    `dropped_columns` and `removed_rows` name what the last snapshot has and this one lacks, renames apart.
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


def log_problems(label: str, problems: list[Problem]) -> None:
    """One line for each kind of problem, since there can be a million of one kind."""
    kinds = defaultdict(list)
    for id, reason in problems:
        kinds[re.sub(r"\S*(\d|\w\.\w)\S*", "", reason)].append((id, reason))
    for (id, reason), *others in list(kinds.values())[:20]:
        more = f" Likewise {listed([other for other, _ in others], 4)}." if others else ""
        _log.warning("%s %s: %s.%s", label, printable(id), printable(reason), more)
    if len(kinds) > 20:
        _log.warning("... and more: the report (--json) lists all %s.", f"{len(problems):,}")
