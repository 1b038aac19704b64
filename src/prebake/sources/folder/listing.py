"""A folder's pictures as items, and what caption files say of them."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from prebake.errors import InputError, listed
from prebake.media import images, video
from prebake.media.limits import Unusable
from prebake.sources import fields
from prebake.sources.base import File, Input, Item, Scan
from prebake.sources.captions.files import DETECTED, Entry, one_line_each
from prebake.sources.captions.sidecars import Sidecars
from prebake.sources.folder.names import OUTSIDE, Names, natural_key, tidy
from prebake.sources.paths import Place, full_name, read_range
from prebake.sources.walk import Tree, as_input, file_at, match_key

_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|....ftyp(avif|heic)|II\*\0|MM\0\*", re.DOTALL)
_HINTS = dict.fromkeys(("tar", "tgz", "parquet"), ". To read it, give it as the source")
_HINTS |= dict.fromkeys(("csv", "tsv", "json", "jsonl"), ". If it holds captions, name it (--captions)")


class Listing:
    def __init__(self, root: Place, scan: Scan, allow_outside: bool) -> None:
        self.root, self.scan, self._allow_outside = root, scan, allow_outside
        scan.root = root
        self.items: dict[str, Item] = {}
        self.stems: dict[str, str] = {}  # by id
        self.tables: list[Place] = []
        self._faults: dict[str, str] = {}

    def walk(self, skip: Iterable[Place | None], sidecars: Sidecars | None, named: Iterable[Place]) -> None:
        """`named` are files that the user gave, which are therefore not strays."""
        known, items, stems = {full_name(path) for path in named}, self.items, self.stems
        for stem, extension, relative, file in Tree(self.root, self.scan, skip):
            if extension in images.EXTENSIONS or (not extension and _is_picture(file)):
                items[relative], stems[relative] = Item(relative, {"image": file}), stem
            elif extension in video.EXTENSIONS:
                items[relative], stems[relative] = Item(relative, {"image": as_input(file, extension)}), stem
            elif known and file.path in known:
                continue
            elif sidecars is not None and extension in sidecars.extensions:
                sidecars.add(stem, relative, file)
            elif relative.rpartition("/")[2].lower() in DETECTED:
                self.tables.append(self.root / relative)
            else:
                hint = _HINTS.get(extension, "")
                self.scan.warnings.append((relative, f"ignored: not a picture or its caption{hint}"))

    def take(self, id: str) -> Input:
        """Make a picture no longer a sample of its own."""
        del self.stems[id]
        return self.items.pop(id).inputs["image"]

    def reject(self, id: str, reason: str) -> None:
        self._faults.setdefault(id, reason)

    def describe(self, files: Iterable[tuple[str, Place, list[Entry]]]) -> None:
        """Apply the entries of some files, each given with its label and its folder."""
        names, described, helpers, labels = Names(self.root, self.items), set(), set(), []
        for label, folder, entries in files:
            names.compare_origins((entry.name for entry in entries), folder)
            for entry in entries:
                ids = self._find(names, entry, folder, label)
                for item in (self.items[id] for id in ids):
                    self._apply(item, entry, label)
                    helpers |= self._attach(item, entry, names, folder)
                described.update(ids)
            if entries and self.items and not described and not self._faults:
                raise InputError(
                    f"{label} names no picture in {self.root}: it has {listed([each.name for each in entries], 2)}, "
                    f"and the folder has {listed(list(self.items), 2)}."
                )
            labels.append(label)
        for id in helpers - described:
            self.take(id)
        reason = f"it has no row in {listed(list(dict.fromkeys(labels)), 2)}"
        self.scan.warnings += [(id, reason) for id in self.items if id not in described]

    def _find(self, names: Names, entry: Entry, folder: Place, label: str) -> list[str]:
        try:
            ids = names.find(entry.name, folder)
        except Unusable as error:
            id = tidy(entry.name)
            if str(error) != OUTSIDE or not self._allow_outside:
                self._faults[id] = f"in {label}, {error}"
                return []
            self.items.setdefault(id, Item(id, {"image": file_at(folder / id)}))
            self.stems[id] = match_key(os.path.splitext(id)[0])
            return [id]
        if not ids:
            self.scan.warnings.append((entry.name or label, f"a row of {label} has no such picture"))
        self.scan.warnings += [(id, f"shares its row of {label} with {ids[0]}") for id in ids[1:]]
        return ids

    def _apply(self, item: Item, entry: Entry, label: str) -> None:
        try:
            if entry.fault:
                raise Unusable(entry.fault)
            item.captions += fields.caption_tuple(entry.captions)
        except Unusable as error:
            self.reject(item.id, f"in {label}, {error}")
        item.metadata = entry.metadata | (item.metadata or {}) or None

    def _attach(self, item: Item, entry: Entry, names: Names, folder: Place) -> set[str]:
        used = set()
        for role, given in entry.companions.items():
            if not isinstance(given, str):
                item.inputs[role] = given
                continue
            try:
                found = names.find(given, folder)
            except Unusable as error:
                if str(error) != OUTSIDE or not self._allow_outside:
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
        lines, plain = one_line_each(text, label, len(self.items)), sorted(self.items)
        natural = sorted(plain, key=natural_key)
        ids, other = (natural, "string") if order == "natural" else (plain, "natural")
        if natural != plain:
            at = next(at for at, pair in enumerate(zip(natural, plain, strict=True)) if pair[0] != pair[1])
            stated = f"its lines follow the pictures in {order} order, so line {at + 1} is {ids[at]}'s"
            self.scan.warnings.append((label, f"{stated}. If that is wrong, use --line-order {other}"))
        self.scan.note(f"{label}: one line for each picture, in {order} order")
        for id, line in zip(ids, lines, strict=True):
            self._apply(self.items[id], Entry(id, line), label)

    def caption_by(self, function: Callable[[str], Any]) -> None:
        for id, item in self.items.items():
            try:
                self._apply(item, Entry(id, function(id)), "the captions function")
            except Exception as error:
                raise InputError(f"The captions function failed on {id} ({error!r}).") from error

    def finish(self) -> list[Item]:
        """The items in id order, without the rejected."""
        self.scan.rejected += self._faults.items()
        return [self.items[id] for id in sorted(self.items) if id not in self._faults]


def _is_picture(file: File) -> bool:
    with suppress(OSError):
        return bool(_SIGNATURE.match(read_range(file.path, 0, 16)))
    return False
