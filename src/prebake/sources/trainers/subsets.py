"""What the trainers' readers share: listing one folder or one list of files, and joining the results."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unicodedata import normalize

from prebake._problems import Kind, Problem
from prebake.media.limits import Unusable
from prebake.media.sizing import nominal_area, size_label
from prebake.sources import fields
from prebake.sources.base import Item, References, Scan, Treatment, UniqueIds
from prebake.sources.captions.entries import Entry, Pairings, unstored
from prebake.sources.captions.files import read_entries
from prebake.sources.captions.sidecars import Sidecars
from prebake.sources.folder import companions, references
from prebake.sources.folder.listing import Listing
from prebake.sources.inputs import Input, VideoFile
from prebake.sources.paths import Outside, Place, Remote, full_name, inside, place_at, tidy
from prebake.sources.patterns import with_slashes
from prebake.sources.walk import Found, Tree, existing_folder, file_at


class Subset:
    """One folder or list of a config. Ids are relative to `folder` until the subsets are joined."""

    def __init__(self, config: Place, folder: Place, outer: Scan, allow_outside: bool, as_trainer: bool) -> None:
        self.as_trainer = as_trainer
        self.reads_sizes = as_trainer and not outer.has_size
        self.treatment = Treatment()
        self.model_takes = outer.references
        self._config, self._allow_outside = config, allow_outside
        self.folder = existing_folder(f"A folder of {config.name}", folder)
        self.prefix = self._name_of(self.folder)
        self.is_reg = False
        # Its notes are not shown, since they tell of options that a config does not take.
        self.scan = Scan(outer.memo, outer.cache, outer.cores)
        self.listing = Listing(folder, self.scan, allow_outside)
        self.items: list[Item] = []
        self.files: list[str] = []  # the full names of those that it read
        self.passed: dict[str, tuple[str, str]] = {}  # an id and a reason, by the full name of a file that it left
        self._elsewhere: list[Problem] = []

    def walk(self, sidecars: Sidecars | None, named: Iterable[Place | None] = (), below: bool = False) -> list[Found]:
        """Lists the folder's own pictures or, with `below`, all. Returns the files that nothing took."""
        given = [place for place in named if place is not None]
        files = Tree(self.folder, self.scan, given).found()
        claim = partial(self._is_caption, sidecars)
        rest = self.listing.take_pictures(files if below else self._own_files(files), [self._config, *given], claim)
        for role in ("mask", "control"):
            companions.detect(self.listing, role, attach=False)
        return rest

    def _own_files(self, files: Iterator[Found]) -> Iterator[Found]:
        for found in files:
            _, _, relative, _, _ = found
            if "/" in relative:
                self.pass_over(relative, "the trainer reads no folder below the one that is named")
            else:
                yield found

    def _is_caption(self, sidecars: Sidecars | None, found: Found) -> bool:
        if sidecars is None or not sidecars.claim(found):
            return False
        _, _, _, path, _ = found
        self.files.append(path)
        return True

    def pass_over(self, name: str, reason: str) -> None:
        """It gets a warning unless another subset uses it."""
        self.passed[full_name(self.folder / name)] = name, f"ignored: {reason}"

    def pass_over_all(self, others: Iterable[Found]) -> None:
        for _, _, relative, _, _ in others:
            self.pass_over(relative, "the trainer reads it as neither a picture nor a caption")

    def attach(self, role: str, folder: Place | None, numbered: bool = False) -> None:
        if folder is not None:
            with self._warnings_under(folder):
                companions.attach_folder(self.listing, role, existing_folder(f"The {role} folder", folder), numbered)

    def expect_references(self, as_its_trainer_does: bool) -> None:
        """Makes its control pictures references, if the model needs some or its trainer would take them so."""
        if self.model_takes == References.ALL or (self.as_trainer and as_its_trainer_does):
            self.scan.references = References.ALL

    def attach_controls(self, folder: Place | None, numbered: bool = False) -> None:
        if folder is None or not self.scan.references:
            self.attach("control", folder, numbered)
            return
        with self._warnings_under(folder):
            matches = references.found_at(self.listing, existing_folder("The control folder", folder))
        references.attach(self.listing, [(folder, matches)])

    @contextmanager
    def _warnings_under(self, folder: Place) -> Iterator[None]:
        start = len(self.scan.warnings)
        yield
        self._elsewhere += _under(self._name_of(folder), self.scan.warnings[start:])
        del self.scan.warnings[start:]

    def entries(self, table: Place) -> list[Entry]:
        self.files.append(full_name(table))
        with self._warnings_under(table.parent):
            return read_entries(table, self.scan, None, guess=False)

    def gather(self, sidecars: Sidecars | None) -> set[str]:
        """Makes `items` of the listing. Returns the ids that have no caption file."""
        bare: set[str] = set()
        batches = self.listing.captioned(sidecars) if sidecars else ((batch, None) for batch in self.listing.batches())
        for batch, has_file in batches:
            self.items += self.listing.without_rejected(batch).items()
            bare.update(batch.id_list() if has_file is None else batch.ids.filter(~has_file).to_pylist())
        self.listing.finish()
        return bare

    def drop(self, ids: set[str], reason: str) -> None:
        for item in self.items:
            if item.id in ids:
                self.pass_over(item.id, reason)
        self.items = [item for item in self.items if item.id not in ids]

    def gather_named(self, entries: Sequence[Entry], label: str) -> None:
        """Makes `items` of exactly the files that a list names. No folder is walked."""
        items: dict[str, Item] = {}
        pairings = Pairings()
        for entry in entries:
            id = tidy(entry.name) or label
            try:
                path = self._named(entry.name)
                id = pairings.id_for(self._id_of(path), entry)
                if entry.fault:
                    raise Unusable(entry.fault)
                captions = fields.caption_tuple(entry.captions)
                inputs = {role: self._companion(role, given) for role, given in entry.companions.items()}
            except Unusable as error:
                self.scan.reject(id, f"in {label}, {error}", Kind.BADLY_DESCRIBED)
                continue
            item = items.setdefault(id, Item(id, {"image": file_at(path), **inputs}, metadata=entry.metadata or None))
            item.captions += captions
            for column, names in (entry.mentions or {}).items():
                if fields.column_key(column) not in fields.FILE_COLUMNS:
                    self._elsewhere += (Problem(tidy(name), unstored(label, column)) for name in names)
        self.items += items.values()

    def _companion(self, role: str, given: str | Input) -> Input:
        try:
            return file_at(self._named(given)) if isinstance(given, str) else given
        except Unusable as error:
            raise Unusable(f"its {role}, {given}: {error}") from error

    def _named(self, name: str) -> Place:
        """From the working folder, as the trainers have it, or else from the list's or the config's."""
        homes: list[Place] = [self.folder, self._config.parent]
        if not isinstance(self.folder, Remote):
            homes.insert(0, Path())
        name = tidy(name)
        # macOS spells an accent as two characters, and most other tools as one.
        spellings = dict.fromkeys([name, normalize("NFC", name), normalize("NFD", name)])
        places = [home / spelling for spelling in spellings for home in homes]
        allowed = (path for path in dict.fromkeys(places) if self._may_open(path, name))
        path = next((path for path in allowed if path.exists()), None)
        if path is None:
            if not any(self._may_open(path, name) for path in places) or any(path.exists() for path in places):
                raise Outside
            raise Unusable("there is no such file. Check the path")
        if path.is_dir():
            raise Unusable("it is a folder, and frames in separate files are not supported. Make a video of them")
        return place_at(name, full_name(path))

    def _may_open(self, path: Place, name: str) -> bool:
        """A list may be a stranger's, so it opens nothing beyond its own folder and the config's."""
        if self._allow_outside:
            return True
        if isinstance(path, Remote):
            return ".." not in name.split("/")
        return any(inside(home, str(path)) for home in (self.folder, self._config.parent))

    def _id_of(self, path: Place) -> str:
        if isinstance(path, Remote):
            return str(path).removeprefix(f"{self.folder}/")
        try:
            return inside(self.folder, str(path)) or with_slashes(os.path.relpath(path, self.folder))
        except ValueError:  # it is on another drive
            return with_slashes(path)

    def _name_of(self, folder: Place) -> str:
        return inside(self._config.parent, str(folder)) or folder.absolute().name

    def warnings(self) -> list[Problem]:
        return _under(self.prefix, self.scan.warnings) + self._elsewhere


def is_video(item: Item) -> bool:
    return isinstance(item.inputs["image"], VideoFile)


def _under(prefix: str, problems: Iterable[Problem]) -> list[Problem]:
    return [problem._replace(id=posixpath.join(prefix, problem.id)) for problem in problems]


def join(subsets: Sequence[Subset], scan: Scan) -> list[Item]:
    """All the items, under ids that start with their folders' names. Their problems go to `scan`."""
    ids = UniqueIds()
    items = []
    used = set()
    sized: dict[str, list[Item]] = defaultdict(list)  # the items of one file at different sizes, which share an id
    for number, subset in enumerate(subsets, 1):
        used.update(subset.files)
        for item in subset.items:
            used.add(file := full_name(subset.folder / item.id))
            item.treatment = number - 1 if subset.as_trainer else 0
            others = sized[file] if subset.treatment.sizes else []
            is_other_size = all(_labels(subset).isdisjoint(_labels(subsets[other.treatment])) for other in others)
            if others and is_other_size:
                item.id = others[0].id
            else:
                item.id = ids.claim(f"{subset.prefix}/{item.id}", f"subset {number}")
            if is_other_size:
                others.append(item)
            item.metadata = (item.metadata or {}) | {"is_reg": subset.is_reg}
            items.append(item)
        for id, reason, kind in subset.scan.rejected:
            used.add(full_name(subset.folder / id))
            scan.reject(ids.claim(posixpath.join(subset.prefix, id), f"subset {number}"), reason, kind)
    for sizes in sized.values():
        if any(item.split == "val" for item in sizes):
            for item in sizes:
                item.split = "val"
    warnings = [warning for subset in subsets for warning in subset.warnings()]
    for subset in subsets:
        passed = (Problem(*why) for file, why in subset.passed.items() if file not in used)
        warnings += _under(subset.prefix, passed)
    scan.warnings += dict.fromkeys(warnings)
    areas = [min(map(nominal_area, subset.treatment.sizes), default=0) for subset in subsets]
    return sorted(items, key=lambda item: (item.id, areas[item.treatment]))


def _labels(subset: Subset) -> set[str]:
    return set(map(size_label, subset.treatment.sizes))
