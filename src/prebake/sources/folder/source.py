"""A folder of pictures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from prebake.errors import InputError, NotFoundError, counted, one_of
from prebake.media.limits import Unusable
from prebake.sources import arrangement
from prebake.sources.base import Item, Scan, Source
from prebake.sources.captions import sidecars
from prebake.sources.captions.delimited import find_header
from prebake.sources.captions.files import Entry, read_entries, read_text
from prebake.sources.captions.sidecars import Sidecars
from prebake.sources.fields import caption_tuple, names_a_picture
from prebake.sources.folder import companions
from prebake.sources.folder.listing import Listing
from prebake.sources.paths import Place, place_at
from prebake.sources.walk import Tree, existing_folder
from prebake.store.storage.base import PathLike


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
        splits: Read `train`, `validation` and `test` folders as splits.
        allow_outside: Let a caption file name pictures outside `path`.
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

    def __post_init__(self) -> None:
        one_of("lines", self.lines, sidecars.LINES)
        one_of("line_order", self.line_order, ("natural", "string"))
        if isinstance(self.captions, list | tuple):
            raise InputError("captions cannot be a list, whose order is unsure. Give a dict from names to captions.")
        names = () if isinstance(self.classes, bool | None) else self.classes
        if isinstance(names, str) or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            raise InputError(f"classes must be True, False or a list of distinct names, not {self.classes!r}.")

    def __str__(self) -> str:
        return str(self.path)

    def _scan(self, scan: Scan) -> None:
        root = existing_folder("The source", self.path)
        given = self._caption_path()
        beside = {
            role: existing_folder(f"The {role} folder", place)
            for role, place in (("mask", self.masks), ("control", self.control))
            if place is not None and place is not False and place != "alpha"
        }
        texts = Sidecars(scan, self.lines, self.caption_extension)
        listing = Listing(root, scan, self.allow_outside)
        apart = given is not None and given.is_dir() and given.resolve() != root.resolve()
        listing.walk([given, *beside.values()], None if apart else texts, self._named_files())
        for stem, extension, relative, file in Tree(given, scan) if given and apart else ():
            if extension in texts.extensions:
                texts.add(stem, relative, file)
        for role, asked in (("mask", self.masks), ("control", self.control)):
            companions.detect(listing, role, attach=asked is None)
        self._describe(listing, given, texts)
        for role, folder in beside.items():
            companions.attach_folder(listing, role, folder)
        for item in listing.items.values() if self.masks == "alpha" else ():
            item.inputs["mask"] = companions.Alpha(item.inputs["image"])
        if self.captions is not False:
            _read_sidecars(listing, texts)
        if items := listing.finish():
            scan.items += self._arrange(items, root, scan)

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

    def _named_files(self) -> list[Place]:
        return [path] if (path := self._caption_path()) else []

    def _describe(self, listing: Listing, given: Place | None, texts: Sidecars) -> None:
        scan, tables = listing.scan, sorted(listing.tables)
        if self.captions is not None:
            scan.warnings += [(path.name, "ignored: other captions were asked for") for path in tables]
            tables = [given] if given and not given.is_dir() else []
        if isinstance(self.captions, Mapping):
            entries = [Entry(str(name), value) for name, value in self.captions.items()]
            listing.describe([("the captions dict", listing.root, entries)])
        elif callable(self.captions):
            listing.caption_by(self.captions)
        elif given and tables and (text := _plain_lines(given, scan)) is not None:
            listing.caption_by_line(text, given.name, self.line_order)
        elif tables:
            captioned = (
                [listing.root / id for id, stem in listing.stems.items() if texts.has(stem, id)] if texts else []
            )
            folders = {folder for parent in {path.parent for path in captioned} for folder in (parent, *parent.parents)}
            # Beside real captions, a column of another name is more likely an author or a licence.
            guess = {path: not folders if given else path.parent not in folders for path in tables}
            listing.describe(
                (path.name, path.parent, read_entries(path, scan, self.caption_column, guess[path])) for path in tables
            )

    def _arrange(self, items: list[Item], root: Place, scan: Scan) -> list[Item]:
        paths = arrangement.assign_splits(items, scan, self.splits)
        described = self.repeats or any(item.captions or item.metadata for item in items)
        if self.classes or (self.classes is None and not described):
            items = arrangement.assign_classes(items, paths, scan, self.classes)
        elif self.classes is None:
            arrangement.labels_from_metadata(items, scan)
        if items:
            arrangement.assign_repeats(items, root.absolute().name, scan, self.repeats)
        default = caption_tuple(self.default_caption)
        for item in items if default else ():
            item.captions = item.captions or default
        return items


def _plain_lines(path: Place, scan: Scan) -> str | None:
    """The text of a file of one line for each picture, or None if it is a table."""
    if path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"):
        return None
    try:
        text = read_text(path, scan)
        header = find_header(text.strip().partition("\n")[0][:4096])
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error
    return None if header and len(header[2]) > 1 and (header[1] == 0 or _is_table(text, header[0])) else text


def _is_table(text: str, delimiter: str) -> bool:
    """A list of tags may well start with `image, ...`, but its next line names no file."""
    second = text.strip().split("\n", 2)[1:2]
    return any(map(names_a_picture, "".join(second).split(delimiter)))


def _read_sidecars(listing: Listing, texts: Sidecars) -> None:
    count = 0
    texts.fetch()
    for id in sorted(listing.items) if texts else ():
        item = listing.items[id]
        try:
            found = texts.read(listing.stems[id], id)
        except Unusable as error:
            listing.reject(id, str(error))
            continue
        if not item.captions:
            item.captions, count = found, count + bool(found)
        elif found and found != item.captions:
            listing.scan.warnings.append((id, "its own caption file differs, and is not used"))
    if count:
        listing.scan.note(f"{counted(count, 'caption file')} with a picture's stem")
    texts.finish()
