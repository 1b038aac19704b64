"""Tables of captions that take the place of those that some items came with."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from prebake.errors import InputError, NotFoundError, counted, listed
from prebake.media.limits import Unusable
from prebake.sources.base import ItemBatch, Items, Scan, as_list
from prebake.sources.captions.entries import Entry, Pairings
from prebake.sources.captions.files import read_entries
from prebake.sources.fields import caption_tuple
from prebake.sources.folder.names import Names
from prebake.sources.paths import Place, place_at
from prebake.store.storage.objects import is_remote

Captions = dict[str, tuple[str, ...]]  # by id


@dataclass(frozen=True)
class CaptionFix:
    path: Path | str  # absolute, or a URL
    column: str | None = None
    is_remembered: bool = field(default=False, compare=False)  # then all its pictures may have gone since

    @classmethod
    def at(cls, path: Any, column: str | None = None) -> "CaptionFix":
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"caption_fixes must be the path of a table, or a list of them, not {path!r:.60}.")
        place = place_at("caption_fixes", path)
        return cls(os.fspath(path) if is_remote(path) else Path(os.path.abspath(place)), column)

    @property
    def place(self) -> Place:
        return place_at("caption_fixes", self.path)

    def entries(self, scan: Scan) -> list[Entry]:
        path = self.place
        if not path.exists():
            advice = "Check the path"
            if self.is_remembered:
                advice = "Put it back, or give --reset caption-fixes and any tables that still count (--caption-fixes)"
            raise NotFoundError(f"The table of captions, {path}, does not exist. {advice}.")
        if path.is_dir():
            raise InputError(f"{path} is a folder, and these captions must come from a table of names and captions.")
        # The notes would promise that its other columns become metadata.
        return read_entries(path, replace(scan, notes=[]), self.column)

    def by_id(self, entries: Sequence[Entry], ids: Collection[str], root: Place | None, scan: Scan) -> Captions:
        """For those of `ids` that its `entries` name. `root` is what they are, or were, relative to."""
        path = self.place
        names = Names(root or Path(path.name).absolute(), ids)
        names.compare_origins((entry.name for entry in entries), path.parent)
        pairings = Pairings()
        found: Captions = {}
        for entry in entries:
            try:
                if entry.fault:
                    raise Unusable(entry.fault)
                captions = caption_tuple(entry.captions)
                owners = [entry.name] if entry.name in ids else names.find(entry.name, path.parent)
            except Unusable as error:
                scan.warn(entry.name or path.name, f"its row of {path.name} is not used: {error}")
                continue
            if not owners:
                scan.warn(entry.name or path.name, f"a row of {path.name} has no such picture")
            for id in (pairings.id_for(owner, entry) for owner in owners):
                found[id] = (*found.get(id, ()), *captions)
        if not found and not self.is_remembered:
            theirs = listed([entry.name for entry in entries if entry.name], 2) or "no names"
            ours = listed(list(ids), 2)
            raise InputError(f"{path.name} names none of the pictures: it has {theirs}, and they are {ours}.")
        if found and not any(found.values()):
            raise InputError(f"{path.name} has no captions. Call their column caption.")
        if others := list(entries[0].metadata):
            scan.warn(path.name, f"only its captions are taken, and not {listed(others)}")
        rest = f", and the other {len(ids) - len(found):,} keep theirs" if len(found) < len(ids) else ""
        scan.note(f"{path.name}: the captions of {counted(len(found), 'picture')}{rest}")
        return found


def parse_fixes(given: Any) -> tuple[CaptionFix, ...]:
    """A table that is given twice counts where it comes last."""
    by_path: dict[Path | str, CaptionFix] = {}
    for table in as_list(given):
        fix = table if isinstance(table, CaptionFix) else CaptionFix.at(table)
        by_path.pop(fix.path, None)
        by_path[fix.path] = fix
    return tuple(by_path.values())


def fixed_captions(fixes: Sequence[CaptionFix], ids: Collection[str], root: Place | None, scan: Scan) -> Captions:
    """A later table goes over an earlier one."""
    found: Captions = {}
    for fix in fixes:
        found |= fix.by_id(fix.entries(scan), ids, root, scan)
    return found


def with_fixes(items: Items, fixes: Sequence[CaptionFix], scan: Scan) -> Items:
    found = fixed_captions(fixes, dict.fromkeys(items.ids()), scan.root, scan)

    def fixed() -> Iterator[ItemBatch]:
        for batch in items:
            pairs = zip(batch.id_list(), batch.caption_lists(), strict=True)
            yield batch.with_captions([found.get(id, captions) for id, captions in pairs])

    return Items(fixed(), scan.cache)
