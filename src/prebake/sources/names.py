"""Matching the names in a caption file to the pictures that were found, so that a name opens nothing by itself."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from prebake.media.limits import Unusable
from prebake.sources.walk import match_key

OUTSIDE = "its path leads outside the data set's folder. To allow that, pass allow_outside (--allow-outside)"
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def tidy(name: str) -> str:
    return name.strip().replace("\\", "/").replace("\0", "\ufffd")


def inside(root: Path, path: str) -> str | None:
    """`path` relative to `root`, by its spelling alone, or None if it leads outside."""
    path = os.path.abspath(path)
    for base in (os.path.abspath(root), os.path.realpath(root)):
        if path.startswith(prefix := os.path.join(base, "")):
            return path[len(prefix) :].replace(os.sep, "/")
    return None


class Names:
    def __init__(self, root: Path, ids: Iterable[str]) -> None:
        self._root, self._ids = root, dict.fromkeys(ids)

    def find(self, name: str, folder: Path) -> list[str]:
        """The ids that `name` stands for, in a file that is in `folder`: one, or all that share its stem.

        Raises Unusable if it could be any of several, or leads outside the root.
        """
        if folder == self._root and name in self._ids:
            return [name]
        name = tidy(name)
        places = [inside(self._root, os.path.join(base, name)) for base in (folder, self._root)]
        for place in filter(None, places):
            if place in self._ids:
                return [place]
            for table in self._loose:
                if found := table.get(match_key(place)) or table.get(match_key(place).casefold()):
                    return found
        if _ABSOLUTE.match(name) and not os.path.lexists(name):  # written on another machine
            parts = name.split("/")
            return next(filter(None, (self._ending("/".join(parts[at:])) for at in range(1, len(parts)))), [])
        if not any(places) and name:
            raise Unusable(OUTSIDE)
        return [] if "/" in name else self._ending(name, places[0])

    def _ending(self, tail: str, place: str | None = None) -> list[str]:
        tail, within = f"/{match_key(tail)}", (place or "").rpartition("/")[0]
        found = [
            id
            for id in self._by_last_part.get(tail.rpartition("/")[2], ())
            if tail in (f"/{match_key(id)}"[-len(tail) :], f"/{_stem(match_key(id))}"[-len(tail) :])
            and id.startswith(within and f"{within}/")
        ]
        if len(found) > 1:
            raise Unusable(f"it could be {found[0]} or {found[1]}. Give its folder too")
        return found

    @cached_property
    def _loose(self) -> list[dict[str, list[str]]]:
        """By composed accents, then without the extension, then without case."""
        tables: list[dict[str, list[str]]] = [defaultdict(list) for _ in range(3)]
        for id in self._ids:
            key = match_key(id)
            for table, spelling in zip(tables, (key, _stem(key), key.casefold()), strict=True):
                table[spelling].append(id)
        return tables

    @cached_property
    def _by_last_part(self) -> dict[str, list[str]]:
        table = defaultdict(list)
        for id in self._ids:
            last = match_key(id).rpartition("/")[2]
            for spelling in {last, _stem(last)}:
                table[spelling].append(id)
        return table


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def natural_key(name: str) -> list[str | int]:
    """As file managers sort: 2.jpg before 10.jpg, and without regard to case."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.casefold()))]
