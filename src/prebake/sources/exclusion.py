"""Leaving items out by their ids."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import translate
from pathlib import Path
from typing import Any

from prebake.errors import InputError
from prebake.sources.base import ItemBatch, Items, Scan
from prebake.sources.paths import Place, inside
from prebake.sources.walk import match_key

_ESCAPED = re.compile(r"\[([^!])\]")


def parse_patterns(given: Any) -> tuple[str, ...]:
    patterns = [given] if isinstance(given, str | os.PathLike) else given
    if isinstance(patterns, set | frozenset):
        patterns = sorted(patterns, key=str)
    if not isinstance(patterns, list | tuple) or not all(isinstance(own, str | os.PathLike) for own in patterns):
        raise InputError(f"exclude must be a list of ids or patterns, such as ['drafts/*'], not {given!r:.60}.")
    return tuple(dict.fromkeys(map(os.fspath, patterns)))


class Exclusion:
    """A pattern is an id, a folder of ids, or else a glob, whose * also matches a slash."""

    def __init__(self, patterns: Sequence[str], root: Place | None, ids: Callable[[], Iterable[str]]) -> None:
        """`root` is the folder that the ids are relative to."""
        self.patterns = list(dict.fromkeys(_within(pattern, root) for pattern in patterns))
        self._unmatched = dict.fromkeys(self.patterns)
        self._names: dict[str, list[str]] = {}  # the patterns that spell each
        self._globs: dict[str, re.Pattern[str]] = {}
        # A pattern that is an id stands for that alone, or else `photo [2].jpg` would also be `photo 2.jpg`.
        spellings = {pattern: {match_key(pattern), _as_id(pattern)} for pattern in self.patterns}
        bracketed = {name for names in spellings.values() for name in names if "[" in name}
        literal = bracketed.intersection(map(match_key, ids())) if bracketed else set()
        for pattern, names in spellings.items():
            if names.isdisjoint(literal):
                spelled = _as_id(pattern)
                if re.search(r"[*?[]", _ESCAPED.sub("", spelled)):
                    self._globs[pattern] = re.compile(f"{translate(spelled)}|{translate(spelled + '/*')}")
                else:
                    names |= {_ESCAPED.sub(r"\1", name) for name in names}
            for name in names:
                self._names.setdefault(name, []).append(pattern)

    def matches(self, id: str) -> bool:
        id = match_key(id)
        found = [pattern for pattern, glob in self._globs.items() if glob.match(id)]
        while id:
            found += self._names.get(id, ())
            id = id.rpartition("/")[0]
        for pattern in found:
            self._unmatched.pop(pattern, None)
        return bool(found)

    def finish(self, scan: Scan, known: Sequence[str] = ()) -> None:
        """`known` patterns have left their items out already."""
        scan.rejected[:] = [problem for problem in scan.rejected if not self._counted(problem.id, scan)]
        scan.warnings[:] = [problem for problem in scan.warnings if not self.matches(problem.id)]
        idle = self._unmatched.keys() - set(known)
        scan.warn_all(
            idle,
            "this pattern of exclude matches nothing. It must match a folder or a whole id, without @SIZE or #CLIP",
        )
        scan.exclude = self.patterns

    def _counted(self, id: str, scan: Scan) -> bool:
        is_excluded = self.matches(id)
        scan.excluded += is_excluded
        return is_excluded


def _as_id(pattern: str) -> str:
    return match_key(pattern.replace("\\", "/")).removeprefix("./").rstrip("/")


def _within(pattern: str, root: Place | None) -> str:
    """A path that leads into the source, as a shell completes it, becomes an id."""
    first = Path(pattern).parts[:1]
    if not isinstance(root, Path) or not first or "\0" in pattern:
        return pattern
    starts_outside = os.path.isabs(pattern) or not os.path.lexists(root / first[0])
    is_here = not os.path.isabs(pattern) and first[0] != ".." and inside(root, "_") is not None
    if is_here or not starts_outside:
        return pattern
    return inside(root, pattern) or pattern


def excluding(items: Items, patterns: Sequence[str], scan: Scan) -> Items:
    exclusion = Exclusion(patterns, scan.root, items.ids)

    def remaining() -> Iterator[ItemBatch]:
        for batch in items:
            rows = [row for row, id in enumerate(batch.id_list()) if exclusion.matches(id)]
            scan.excluded += len(rows)
            yield batch.without(rows)

    kept = Items(remaining(), scan.cache)
    exclusion.finish(scan)
    return kept
