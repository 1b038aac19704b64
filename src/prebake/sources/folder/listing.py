"""A folder's pictures as items, and what caption files say of them."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prebake._problems import Kind
from prebake.errors import InputError, listed
from prebake.media import video
from prebake.media.limits import Unusable
from prebake.media.text import storable
from prebake.sources import fields
from prebake.sources.base import Item, ItemBatch, Scan, batch_ranges, batched
from prebake.sources.captions.entries import Entry, Pairings, unstored
from prebake.sources.captions.files import DETECTED, one_line_each
from prebake.sources.captions.lists import CAPTION_LISTS, NAME_LISTS, go_together, name_lists
from prebake.sources.captions.sidecars import Sidecars
from prebake.sources.folder.names import Names, natural_key
from prebake.sources.inputs import Input
from prebake.sources.paths import Outside, Place, full_name, tidy
from prebake.sources.sniffing import SURELY_MEDIA, VIDEOS, sniff
from prebake.sources.walk import FileList, Found, Tree, file_at, match_key, stem_keys, video_stamp
from prebake.store.tensor import Array

_HINTS = dict.fromkeys(("tar", "tgz", "parquet"), ". To read it, give it as the source")
_HINTS |= dict.fromkeys(("csv", "tsv", "json", "jsonl"), ". If it holds captions, name it (--captions)")
_HINTS |= dict.fromkeys(("mjpeg", "mjpg"), ". If it is a bare Motion JPEG stream, put it in an AVI file")
_LISTS = {*CAPTION_LISTS, *NAME_LISTS}


class Listing:
    """The pictures stay in columns unless something names them one by one, as a table or a folder of masks does."""

    def __init__(self, root: Place, scan: Scan, allow_outside: bool) -> None:
        self.root, self.scan, self._allow_outside = root, scan, allow_outside
        scan.root = root
        self.tables: list[Place] = []  # and files of one caption a line that have a list of names beside them
        self._faults: dict[str, str] = {}
        self._items: dict[str, Item] | None = None

    def walk(self, skip: Iterable[Place | None], sidecars: Sidecars | None, named: Iterable[Place]) -> None:
        """`named` are files that the user gave, which are therefore not strays."""
        lists: dict[Place, Found] = {}

        def claim(found: Found) -> bool:
            _, _, relative, _, _ = found
            name = relative.rpartition("/")[2].lower()
            if name in _LISTS:
                lists[self.root / relative] = found
            elif sidecars is None or not sidecars.claim(found):
                if name not in DETECTED:
                    return False
                self.tables.append(self.root / relative)
            return True

        others = self.take_pictures(Tree(self.root, self.scan, skip).found(), named, claim)
        others += [found for found in self._unpaired(lists) if sidecars is None or not sidecars.claim(found)]
        for _, extension, relative, _, _ in others:
            self.scan.warn(relative, f"ignored: not a picture or its caption{_HINTS.get(extension, '')}")

    def take_pictures(
        self, files: Iterable[Found], named: Iterable[Place], claim: Callable[[Found], bool]
    ) -> list[Found]:
        """Other files are offered to `claim`. Returns those that it leaves, and that are no pictures after all."""
        known = {full_name(path) for path in named}
        pictures = FileList(self.root)
        others = []
        for found in files:
            stem, extension, relative, path, stamp = found
            if extension in SURELY_MEDIA:
                is_video = extension in VIDEOS
            elif path in known or claim(found):
                continue
            elif (format := sniff(path, stem, extension)) and format.is_read:
                is_video = format.kind == "video"
                if extension and extension not in video.EXTENSIONS:
                    self.scan.note(f"*.{extension} files are read for their content, which is {format.name}")
            elif format and format.kind == "unread picture":
                self.scan.warn(relative, f"ignored: {format.refusal}")
                continue
            else:
                others.append(found)
                continue
            pictures.add((stem, extension, relative, path, video_stamp(path, stamp)) if is_video else found, is_video)
        self._files, self._stem_keys = pictures.finish()
        self._order = pc.sort_indices(self._files.names).to_numpy()
        return others

    def _unpaired(self, lists: dict[Place, Found]) -> list[Found]:
        """prompts.txt beside videos.txt is a table. Gives the files of such names that are not."""
        rest = dict(lists)
        folders = set()
        for name in CAPTION_LISTS:
            for path in [path for path in rest if path.name == name and path.parent not in folders]:
                if (paired := name_lists([path.parent])) and go_together(path, paired[0]):
                    self.tables.append(path)
                    folders.add(path.parent)
                    for used in (path, *paired):
                        rest.pop(used, None)
        return list(rest.values())

    def mentions(self, pattern: str) -> bool:
        """Whether any picture's path matches, without regard to case."""
        return bool(pc.any(pc.match_substring_regex(self._files.names, pattern, ignore_case=True)).as_py())

    @property
    def items(self) -> dict[str, Item]:
        """By id. Once they have been asked for, these are the listing, in place of the columns."""
        if self._items is None:
            files = self._files.take(self._order)
            pairs = zip(files.names.to_pylist(), files.inputs(), strict=True)
            self._items = {id: Item(id, {"image": file}) for id, file in pairs}
        return self._items

    @cached_property
    def stems(self) -> dict[str, str]:
        """By id."""
        return {id: _stem(id) for id in self.items}

    def columns(self) -> tuple[Any, Array]:
        """The ids in order, and the keys of their stems. The rejected are among them."""
        if self._items is None:
            return self._files.names.take(self._order), self._stem_keys[self._order]
        ids = [storable(id) for id in sorted(self.items)]
        return pa.array(ids, pa.large_string()), stem_keys(map(_stem, ids))

    def batches(self) -> Iterator[ItemBatch]:
        """In the order of `columns`."""
        if self._items is not None:
            yield from batched(self.items[id] for id in sorted(self.items))
            return
        for rows in batch_ranges(len(self._order)):
            files = self._files.take(self._order[rows])
            yield ItemBatch.plain(files.names, {"image": files})

    def captioned(self, sidecars: Sidecars) -> Iterator[tuple[ItemBatch, Array]]:
        """The batches with their caption files' captions, and which of the items have such a file."""
        ids, stems = self.columns()
        numbers = sidecars.match(ids, stems)
        start = 0
        for batch in self.batches():
            own = numbers[start : start + len(batch)]
            batch, faults = sidecars.caption(batch, own)
            for row, reason in faults.items():
                self.reject(batch.ids[row].as_py(), reason)
            start += len(batch)
            yield batch, own >= 0
        sidecars.finish(ids, numbers)

    def without_rejected(self, batch: ItemBatch) -> ItemBatch:
        if not self._faults:
            return batch
        return batch.without([row for row, id in enumerate(batch.id_list()) if id in self._faults])

    def finish(self) -> None:
        for id, reason in self._faults.items():
            self.scan.reject(id, reason, Kind.BADLY_DESCRIBED)

    def take(self, id: str) -> Input:
        """Make a picture no longer a sample of its own."""
        del self.stems[id]
        return self.items.pop(id).inputs["image"]

    def is_rejected(self, id: str) -> bool:
        return id in self._faults

    def reject(self, id: str, reason: str) -> None:
        self._faults.setdefault(id, reason)

    def describe(self, files: Iterable[tuple[str, Place, list[Entry]]]) -> list[str]:
        """Apply the entries of some files, each given with its label and its folder. Returns the ids that have none."""
        names = Names(self.root, self.items)
        described: set[str] = set()
        helpers = set()
        mentions = []
        pairings = Pairings()
        for label, folder, entries in files:
            names.compare_origins((entry.name for entry in entries), folder)
            for entry in entries:
                ids = [self._row_for(id, entry, pairings) for id in self._find(names, entry, folder, label)]
                for item in (self.items[id] for id in ids):
                    self._apply(item, entry, label)
                    helpers |= self._attach(item, entry, names, folder)
                described.update(ids)
                if entry.mentions:
                    mentions.append((label, folder, entry.mentions))
            if entries and self.items and not described and not self._faults:
                raise InputError(
                    f"{label} names no picture in {self.root}: it has {listed([entry.name for entry in entries], 2)}, "
                    f"and the folder has {listed(list(self.items), 2)}."
                )
        for id in helpers - described:
            self.take(id)
        if len(described) < len(self.items):
            for label, folder, columns in mentions:
                self._take_inputs(names, folder, label, columns, described)
        return [id for id in self.items if id not in described]

    def warn_of_missing_rows(self, ids: Iterable[str], labels: Iterable[str]) -> None:
        self.scan.warn_all(ids, f"it has no row in {listed(list(dict.fromkeys(labels)), 2)}")

    def _row_for(self, id: str, entry: Entry, pairings: Pairings) -> str:
        own = pairings.id_for(id, entry)
        if own not in self.items:
            self.items[own] = Item(own, {"image": self.items[id].inputs["image"]})
            self.stems[own] = self.stems[id]
        return own

    def _take_inputs(
        self, names: Names, folder: Place, label: str, columns: dict[str, list[str]], described: set[str]
    ) -> None:
        """A file that a row names, and that has no row of its own, is that row's input and no target."""
        for column, files in columns.items():
            for name in files:
                with suppress(Unusable):
                    for id in names.find(name, folder):
                        if id in self.items and id not in described:
                            self.take(id)
                            self.scan.warn(id, unstored(label, column))

    def _find(self, names: Names, entry: Entry, folder: Place, label: str) -> list[str]:
        try:
            ids = names.find(entry.name, folder)
        except Unusable as error:
            id = tidy(entry.name)
            if not (isinstance(error, Outside) and self._allow_outside):
                self._faults[id] = f"in {label}, {error}"
                return []
            self.items.setdefault(id, Item(id, {"image": file_at(folder / id)}))
            self.stems[id] = _stem(id)
            return [id]
        if not ids:
            self.scan.warn(entry.name or label, f"a row of {label} has no such picture")
        for id in ids[1:]:
            self.scan.warn(id, f"shares its row of {label} with {ids[0]}", Kind.SHARED_CAPTION)
        return ids

    def _apply(self, item: Item, entry: Entry, label: str) -> None:
        try:
            if entry.fault:
                raise Unusable(entry.fault)
            item.captions += fields.caption_tuple(entry.captions)
        except Unusable as error:
            self.reject(item.id, f"in {label}, {error}")
        item.metadata = (entry.metadata | (item.metadata or {})) or None

    def _attach(self, item: Item, entry: Entry, names: Names, folder: Place) -> set[str]:
        used = set()
        for role, given in entry.companions.items():
            if not isinstance(given, str):
                item.inputs[role] = given
                continue
            try:
                found = names.find(given, folder)
            except Unusable as error:
                if not (isinstance(error, Outside) and self._allow_outside):
                    self.reject(item.id, f"its {role}, {given}: {error}")
                    continue
                found = []
            if found == [item.id] and tidy(given) != tidy(entry.name) and not os.path.lexists(folder / tidy(given)):
                found = []  # /gone/masks/a.png ends like the picture a.png, but is not it
            # One that was not found is rejected by name, if an encoder tries to read it.
            item.inputs[role] = self.items[found[0]].inputs["image"] if found else file_at(folder / tidy(given))
            used.update(found)
        return used

    def caption_by_line(self, text: str, label: str, order: str) -> None:
        lines = one_line_each(text, label, len(self.items))
        plain = sorted(self.items)
        natural = sorted(plain, key=natural_key)
        ids, other = (natural, "string") if order == "natural" else (plain, "natural")
        if natural != plain:
            at = next(at for at, pair in enumerate(zip(natural, plain, strict=True)) if pair[0] != pair[1])
            stated = f"its lines follow the pictures in {order} order, so line {at + 1} is {ids[at]}'s"
            self.scan.warn(label, f"{stated}. If that is wrong, use --line-order {other}")
        self.scan.note(f"{label}: one line for each picture, in {order} order")
        for id, line in zip(ids, lines, strict=True):
            self._apply(self.items[id], Entry(id, line), label)

    def caption_by(self, function: Callable[[str], Any]) -> None:
        for id, item in self.items.items():
            try:
                self._apply(item, Entry(id, function(id)), "the captions function")
            except Exception as error:
                raise InputError(f"The captions function failed on {id} ({error!r}).") from error


def _stem(id: str) -> str:
    return match_key(os.path.splitext(id)[0])
