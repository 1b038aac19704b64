"""Captions from a table, in place of those that items came with."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from prebake.errors import InputError, counted, listed
from prebake.media.limits import Unusable
from prebake.sources.base import ItemBatch, Items, Scan, Source
from prebake.sources.captions.entries import Pairings
from prebake.sources.captions.files import read_entries
from prebake.sources.fields import caption_tuple
from prebake.sources.folder.names import Names
from prebake.sources.paths import Place, place_at
from prebake.store.storage.base import PathLike


@dataclass(frozen=True)
class CaptionTable:
    path: PathLike
    column: str | None = None

    def by_id(self, ids: Iterable[str], root: Place | None, scan: Scan) -> dict[str, tuple[str, ...]]:
        """For those of `ids` that it has a row for. `root` is what they are, or were, relative to."""
        path, known = place_at("captions", self.path), dict.fromkeys(ids)
        if path.is_dir():
            raise InputError(f"{path} is a folder, and these captions must come from a table of names and captions.")
        # The notes would promise that its other columns become metadata.
        entries = read_entries(path, replace(scan, notes=[]), self.column)
        names, pairings, found = (
            Names(root or Path(path.name).absolute(), known),
            Pairings(),
            dict[str, tuple[str, ...]](),
        )
        names.compare_origins((entry.name for entry in entries), path.parent)
        for entry in entries:
            try:
                if entry.fault:
                    raise Unusable(entry.fault)
                captions = caption_tuple(entry.captions)
                owners = [entry.name] if entry.name in known else names.find(entry.name, path.parent)
            except Unusable as error:
                scan.warn(entry.name or path.name, f"its row of {path.name} is not used: {error}")
                continue
            if not owners:
                scan.warn(entry.name or path.name, f"a row of {path.name} has no such picture")
            for id in (pairings.id_for(owner, entry) for owner in owners):
                found[id] = (*found.get(id, ()), *captions)
        if not found:
            theirs, ours = listed([entry.name for entry in entries], 2), listed(list(known), 2)
            raise InputError(f"{path.name} names none of the pictures: it has {theirs}, and they are {ours}.")
        if not any(found.values()):
            raise InputError(f"{path.name} has no captions. Name their column (--caption-column).")
        if others := list(entries[0].metadata):
            scan.warn(path.name, f"only its captions are taken, and not {listed(others)}")
        rest = f", and the other {len(known) - len(found):,} keep theirs" if len(found) < len(known) else ""
        scan.note(f"{path.name}: the captions of {counted(len(found), 'picture')}{rest}")
        return found


@dataclass(frozen=True)
class Recaptioned(Source):
    """For the layouts that have captions of their own, and no argument for others."""

    source: Source
    table: CaptionTable

    def __str__(self) -> str:
        return str(self.source)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        items = Items(self.source._scan(scan), scan.cache)
        ids = (id for batch in items.without_inputs() for id in batch.id_list())
        found = self.table.by_id(ids, scan.root, scan) if items.count else {}
        for batch in items:
            pairs = zip(batch.id_list(), batch.caption_lists(), strict=True)
            yield batch.with_captions([found.get(id, own) for id, own in pairs])
