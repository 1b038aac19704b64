"""A folder of pictures."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import filterfalse
from typing import Any, Literal

import numpy as np

from prebake.errors import InputError, NotFoundError, one_of
from prebake.media.limits import Unusable
from prebake.sources import arrangement
from prebake.sources.base import ItemBatch, Items, References, Scan, Source
from prebake.sources.captions import sidecars
from prebake.sources.captions.delimited import find_header
from prebake.sources.captions.entries import Entry
from prebake.sources.captions.files import read_entries, read_text
from prebake.sources.captions.lists import CAPTION_LISTS, list_text, name_lists, paired_entries
from prebake.sources.captions.sidecars import Sidecars, endings_for
from prebake.sources.fields import caption_tuple, names_a_picture
from prebake.sources.folder import companions, references
from prebake.sources.folder.listing import Listing
from prebake.sources.paths import Place, Remote, place_at
from prebake.sources.references import checked_columns
from prebake.sources.rules import Rule, applied, metadata_key, unchanged
from prebake.sources.splits import SplitFolders, split_column, split_folders, split_names
from prebake.sources.walk import Tree, existing_folder
from prebake.store.storage.base import PathLike

_DICT = "the captions dict"


@dataclass(frozen=True)
class Folder(Source):
    """Pictures at any depth under `path`. What is left as None is detected.

    Args:
        captions: A folder of caption files; a table, JSON or one-line-a-picture file; a dict from names
            to captions; a function of each id; or False for none.
        masks: A folder of masks with the pictures' relative stems, "alpha", or False for none.
        default_caption: For pictures that have none.
        classes: Whether each first-level folder is a class, or their names in the order of their labels.
        control: A folder of control pictures, or False for none.
        lines: What the lines of one picture's caption file are: "alternatives", "first" or "whole".
        line_order: The order of the pictures for a file of one line each: "natural" or "string".
        caption_column: A table's column of captions.
        caption_extension: Of the caption files, in place of .txt and .caption.
        repeats: Read folders such as `10_name` as repeat counts and fallback captions.
        splits: Read names such as `train`, `validation` and `test`, and a `split` column, as splits.
        allow_outside: Let a caption file name pictures outside `path`.
        references: For edit models: a folder, or several, in which a.png, a_0.png and a_1.png are references of the
            picture a. A single file is every picture's. False for none.
        reference_columns: A table's columns of references, in their order.
    """

    path: PathLike
    captions: PathLike | Mapping[Any, Any] | Callable[[str], Any] | Literal[False] | None = None
    masks: PathLike | Literal[False] | None = None
    default_caption: str = ""
    classes: bool | Sequence[str] | None = None
    _: KW_ONLY
    control: PathLike | Literal[False] | None = None
    lines: str = "alternatives"
    line_order: str = "natural"
    caption_column: str | None = None
    caption_extension: str | None = None
    repeats: bool = False
    splits: bool = True
    allow_outside: bool = False
    references: PathLike | Sequence[PathLike] | Literal[False] | None = None
    reference_columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        one_of("lines", self.lines, sidecars.LINES)
        one_of("line_order", self.line_order, ("natural", "string"))
        if isinstance(self.captions, list | tuple):
            raise InputError("captions cannot be a list, whose order is unsure. Give a dict from names to captions.")
        if checked_columns(self.reference_columns) and self.references is not None:
            raise InputError("References come from folders or from a table's columns. Give only one of the two.")
        names = () if isinstance(self.classes, bool | None) else self.classes
        if isinstance(names, str) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f"classes must be True, False or a list of distinct names, not {self.classes!r}.")

    def __str__(self) -> str:
        return str(self.path)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        root = existing_folder("The source", self.path)
        items = Items(self._captioned(root, scan), scan.cache)
        if not items.count:
            return
        folders = split_folders(items, scan, self.splits, () if isinstance(self.classes, bool | None) else self.classes)
        rules: list[Rule] = [folders]
        if self.splits:
            rules += [split_names(items, folders, scan), split_column(items, scan)]
        rules.append(self._labels(items, folders, scan))
        rules.append(arrangement.repeat_folders(items, root.absolute().name, scan, self.repeats))
        default = caption_tuple(self.default_caption)
        for batch in applied(rules, items):
            yield batch.with_captions([own or default for own in batch.caption_lists()]) if default else batch

    def _labels(self, items: Items, folders: SplitFolders, scan: Scan) -> Rule:
        if self.classes:
            return arrangement.class_folders(items, folders, scan, self.classes)
        if self.classes is not None:
            return unchanged
        if self.repeats or metadata_key(items, "label") or _is_mostly_described(items):
            return arrangement.label_column(items, scan)
        return arrangement.class_folders(items, folders, scan, None)

    def _captioned(self, root: Place, scan: Scan) -> Iterator[ItemBatch]:
        """The pictures, with their captions, masks, control pictures and references."""
        given = self._caption_path()
        apart = given if given is not None and given.is_dir() and given.resolve() != root.resolve() else None
        beside = {
            role: existing_folder(f"The {role} folder", place)
            for role, place in (("mask", self.masks), ("control", self.control))
            if place is not None and place is not False and place != "alpha"
        }
        places = references.reference_places(self.references) if self.references else []
        needs_references = scan.references == References.ALL and self._columns_of_references is None
        if needs_references and "control" in beside:
            places = [beside.pop("control")]
        scan.reference_places = places
        texts = Sidecars(apart or root, scan, self.lines, endings_for(self.caption_extension))
        lines = plain_lines(given, scan) if given and not given.is_dir() else None
        lists = name_lists([given.parent, root]) if given and lines is not None and given.is_file() else []
        listing = Listing(root, scan, self.allow_outside)
        beside_pictures = None if apart or self.captions is False else texts
        elsewhere = [place for place in places if not references.is_root(listing, place)]
        listing.walk([given, *beside.values(), *elsewhere], beside_pictures, [given, *lists] if given else [])
        among = references.take_numbered(listing) if len(elsewhere) < len(places) else {}
        usual = references.take_usual_folder(listing) if needs_references and not places else {}
        if apart:
            strays = [relative for _, _, relative, _, _ in filterfalse(texts.claim, Tree(apart, scan).found())]
            scan.warn_all(strays, "ignored: in the captions folder, but not a caption file (see --caption-extension)")
        for role, asked in (("mask", self.masks), ("control", self.control)):
            companions.detect(listing, role, attach=asked is None)
        self._describe(listing, given, lines, lists, texts)
        for role, folder in beside.items():
            companions.attach_folder(listing, role, folder)
        if places:
            found = [(place, references.found_at(listing, place) if place in elsewhere else among) for place in places]
            references.attach(listing, found)
        elif usual:
            references.attach(listing, [(root, usual)])
        if needs_references:
            references.from_controls(listing)
        elif scan.references and self._columns_of_references is None:
            references.warn_of_usual_folder(listing)
        if self.masks == "alpha":
            for item in listing.items.values():
                item.inputs["mask"] = companions.Alpha(item.inputs["image"])
        batches = listing.batches() if self.captions is False else (batch for batch, _ in listing.captioned(texts))
        yield from map(listing.without_rejected, batches)
        listing.finish()

    @property
    def _columns_of_references(self) -> Sequence[str] | None:
        """None where the user has not said where references are."""
        return self.reference_columns if self.references is None else []

    def _caption_path(self) -> Place | None:
        if (
            self.captions is None
            or self.captions is False
            or isinstance(self.captions, Mapping)
            or callable(self.captions)
        ):
            return None
        path = place_at("captions", self.captions)
        if not path.exists():
            raise NotFoundError(f"The captions, {path}, do not exist. Check the path.")
        return path

    def _describe(
        self, listing: Listing, given: Place | None, lines: str | None, lists: list[Place], texts: Sidecars
    ) -> None:
        """`lines` is the text of `given`, if it has one for each picture, and `lists` name their files."""
        scan = listing.scan
        tables = sorted(listing.tables, key=_order_of)
        if self.captions is not None:
            scan.warn_all((path.name for path in tables), "ignored: other captions were asked for")
            tables = [given] if given and not given.is_dir() else []
        if isinstance(self.captions, Mapping):
            entries = [Entry(str(name), value) for name, value in self.captions.items()]
            bare = listing.describe([(_DICT, listing.root, entries)])
            listing.warn_of_missing_rows(bare, [_DICT])
        elif callable(self.captions):
            listing.caption_by(self.captions)
        elif given and lines is not None and lists:
            bare = listing.describe([(given.name, lists[0].parent, paired_entries(given, lines, lists, scan))])
            listing.warn_of_missing_rows(bare, [lists[0].name])
        elif given and lines is not None:
            listing.caption_by_line(lines, given.name, self.line_order)
        elif tables:
            self._describe_by_tables(listing, tables, texts, are_given=given is not None)
        elif self.reference_columns:
            raise InputError(f"{self.path} has no table with such columns. Name one (--captions).")

    def _describe_by_tables(self, listing: Listing, tables: list[Place], texts: Sidecars, are_given: bool) -> None:
        scan = listing.scan
        ids, stems = listing.columns()
        captioned = [listing.root / id for id in ids.filter(texts.match(ids, stems) >= 0).to_pylist()]
        folders = {folder for parent in {path.parent for path in captioned} for folder in (parent, *parent.parents)}
        labels = []

        def described() -> Iterator[tuple[str, Place, list[Entry]]]:
            for path in tables:
                # Beside real captions, a column of another name is more likely an author, and prompts are samples'.
                guess = not folders if are_given else path.parent not in folders
                if are_given or path.name not in CAPTION_LISTS:
                    entries = read_entries(path, scan, self.caption_column, guess, self._columns_of_references)
                elif guess:
                    entries = paired_entries(path, list_text(path, scan), name_lists([path.parent]), scan)
                else:
                    names = [path.name, *(other.name for other in name_lists([path.parent]))]
                    scan.warn_all(names, "ignored: the pictures have caption files of their own (see --captions)")
                    continue
                labels.append(path.name)
                yield path.name, path.parent, entries

        bare = listing.describe(described())
        if labels:
            listing.warn_of_missing_rows(bare, labels)


def _order_of(table: Place) -> tuple[str, ...]:
    """The same on every system. Windows' own paths compare without regard to case."""
    return (os.fspath(table),) if isinstance(table, Remote) else table.parts


def _is_mostly_described(items: Items) -> bool:
    """Then folders only keep the pictures in order."""
    described = 0
    for batch in items.without_inputs():
        has_something = batch.caption_counts() > 0
        if batch.packed_metadata and not has_something.all():
            has_something |= np.array(list(map(bool, batch.metadata())))
        described += int(has_something.sum())
        if 2 * described > items.count:
            return True
    return False


def plain_lines(path: Place, scan: Scan) -> str | None:
    """The text of a file of one line for each picture, or None if it is a table."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"):
        return None
    try:
        text = read_text(path, scan)
        header = find_header(text.strip().partition("\n")[0][:4096])
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error
    if header and len(header.names) > 1 and (header.skip == 0 or _is_table(text, header.delimiter)):
        return None
    return text


def _is_table(text: str, delimiter: str) -> bool:
    """A list of tags may well start with `image, ...`, but its next line names no file."""
    second = text.strip().split("\n", 2)[1:2]
    return any(map(names_a_picture, "".join(second).split(delimiter)))
