"""Matching the names in a caption file to the pictures that were found, so that a name opens nothing by itself."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from prebake.media.limits import Unusable
from prebake.sources.paths import Outside, Place, inside, tidy
from prebake.sources.walk import match_key

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Names:
    def __init__(self, root: Place, ids: Iterable[str]) -> None:
        self._root = root
        self._ids = dict.fromkeys(ids)
        self._strangers: set[str] = set()
        self._rivals: dict[str, str] = {}

    def compare_origins(self, names: Iterable[str], folder: Place) -> None:
        """Settle which folders of another machine, among those that one file names, became `folder`."""
        claims: dict[str, set[str]] = defaultdict(set)
        for name in filter(_is_foreign, map(tidy, names)):
            ids, origin = self._moved(name, folder)
            if origin:
                for id in ids:
                    claims[id].add(origin)
        origins = set().union(*claims.values())
        here = match_key(folder.resolve().name).casefold()
        namesakes = {origin for origin in origins if origin.rpartition("/")[2] == here}
        self._strangers = origins - namesakes if namesakes else set()
        self._rivals = {}
        for claimants in claims.values():
            if len(rivals := sorted(claimants - self._strangers)) > 1:
                self._rivals |= dict.fromkeys(rivals, rivals[0]) | {rivals[0]: rivals[1]}

    def find(self, name: str, folder: Place) -> list[str]:
        """The ids that `name` stands for, in a file that is in `folder`: one, or all that share its stem.

        Raises Unusable if it could be any of several, or leads outside the root.
        """
        if folder == self._root and name in self._ids:
            return [name]
        name = tidy(name)
        places = [inside(self._root, os.path.join(base, name)) for base in (folder, self._root)]
        for place in filter(None, places):
            if found := self._at(place):
                return found
        if _is_foreign(name):
            found, origin = self._moved(name, folder)
            if origin in self._rivals:
                raise Unusable(
                    f"the pictures here could be those of {origin} or of {self._rivals[origin]}. Give relative paths"
                )
            return [] if origin in self._strangers else found or self._ending(name.partition("/")[2])
        if not any(places) and name:
            raise Outside
        return [] if "/" in name else self._ending(name, places[0])

    def _at(self, place: str) -> list[str]:
        if place in self._ids:
            return [place]
        key = match_key(place)
        return next(filter(None, (table.get(key) or table.get(key.casefold()) for table in self._loose)), [])

    def _moved(self, name: str, folder: Place) -> tuple[list[str], str]:
        """The ids whose whole path, from the root or from `folder`, ends `name`; and what `folder` was called there."""
        parts = name.split("/")
        within = (inside(self._root, os.path.join(folder, "_")) or "_")[:-1]
        for at in range(1, len(parts)):
            for base in dict.fromkeys((within, "")):
                if found := self._at(base + "/".join(parts[at:])):
                    origin = "/".join(parts[: at + within.count("/") - base.count("/")])
                    return found, match_key(origin).casefold() if found[0].startswith(within) else ""
        return [], ""

    def _ending(self, tail: str, place: str | None = None) -> list[str]:
        tail = f"/{match_key(tail)}"
        within = (place or "").rpartition("/")[0]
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


def _is_foreign(name: str) -> bool:
    """Whether it was written on another machine."""
    return bool(_ABSOLUTE.match(name)) and not os.path.lexists(name)


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def natural_key(name: str) -> list[str | int]:
    """As file managers sort: 2.jpg before 10.jpg, and without regard to case."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name.casefold()))]
