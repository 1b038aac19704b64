"""COCO's captions and instances."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import xxhash

from prebake.errors import InputError, listed
from prebake.media.limits import Unusable
from prebake.media.segments import draw_segments
from prebake.sources.base import ItemBatch, Items, Scan, Source, as_list
from prebake.sources.captions.entries import Entry
from prebake.sources.captions.files import coco_captions, fitting_memory, is_coco, read_text
from prebake.sources.captions.json_text import parse_json
from prebake.sources.folder.listing import Listing
from prebake.sources.folder.references import attach, found_at, reference_places
from prebake.sources.inputs import Home, Input
from prebake.sources.paths import Place, full_name, place_at
from prebake.sources.splits import split_folders
from prebake.sources.walk import Tree, existing_folder
from prebake.store.storage.base import PathLike
from prebake.store.tensor import RawTensor

Files: TypeAlias = PathLike | Sequence[PathLike] | None


@dataclass(slots=True)
class _Segments(Input):
    described: str  # as JSON text, which takes a tenth of the memory of its numbers

    @property
    def home(self) -> Home:
        return Home.DISK

    def stamped(self) -> bytes:
        return xxhash.xxh3_128_digest(f"segments {self.described}".encode())

    def load(self) -> RawTensor:
        return RawTensor.of(draw_segments(*json.loads(self.described)))


@dataclass(frozen=True)
class Coco(Source):
    """The pictures under `images`, with COCO's captions and a mask that is the union of their instances.

    `captions` and `instances` are each a JSON file or a list of them. `categories` keeps only the instances
    of these names or ids, and `crowds=False` leaves out those marked `iscrowd`. `references` is as a `Folder`'s.
    """

    images: PathLike
    captions: Files = None
    instances: Files = None
    categories: Sequence[str | int] | None = field(default=None, kw_only=True)
    crowds: bool = field(default=True, kw_only=True)
    splits: bool = field(default=True, kw_only=True)
    allow_outside: bool = field(default=False, kw_only=True)
    references: Files | Literal[False] = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.categories is not None and not self.instances:
            raise InputError("categories choose among instances. Give the instances file too (--instances).")

    def __str__(self) -> str:
        return str(self.images)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        root = existing_folder("The source", self.images)
        captions, instances = _paths(self.captions), _paths(self.instances)
        listing = Listing(root, scan, self.allow_outside)
        places = scan.reference_places = reference_places(self.references) if self.references else []
        listing.walk([root / "annotations", *places], None, captions + instances)
        self._name_others(root, captions + instances, scan)
        for kind, paths, read in (("captions", captions, coco_captions), ("instances", instances, self._masks)):
            if paths:
                scan.note(f"COCO {kind} from {listed([path.name for path in paths])}")
                bare = listing.describe((path.name, root, _entries(path, scan, read)) for path in paths)
                listing.warn_of_missing_rows(bare, (path.name for path in paths))
        if places:
            attach(listing, [(place, found_at(listing, place)) for place in places])
        items = Items(map(listing.without_rejected, listing.batches()), scan.cache)
        listing.finish()
        yield from map(split_folders(items, scan, self.splits), items)

    def _name_others(self, root: Place, used: list[Place], scan: Scan) -> None:
        if (root / "annotations").is_dir():
            _name_unused(root / "annotations", "annotations/", used, scan)

    def _masks(self, parsed: dict[str, Any]) -> list[Entry]:
        try:
            wanted = self._category_ids(parsed)
            found: dict[str, list[Any]] = {str(image["id"]): [] for image in parsed["images"]}
            for note in parsed["annotations"]:
                if (wanted is None or note["category_id"] in wanted) and (self.crowds or not note.get("iscrowd")):
                    found.setdefault(str(note["image_id"]), []).append(note.get("segmentation") or _box(note["bbox"]))
            entries = []
            for image in parsed["images"]:
                drawing = [found.pop(str(image["id"]), []), int(image["height"]), int(image["width"])]
                entries.append(Entry(image["file_name"], companions={"mask": _Segments(json.dumps(drawing))}))
        except InputError:  # which is a ValueError too
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise Unusable(f"it is not a COCO instances file ({type(error).__name__}: {error})") from error
        return entries + [Entry(f"image_id {id}") for id in found]

    def _category_ids(self, parsed: dict[str, Any]) -> set[Any] | None:
        if self.categories is None:
            return None
        known = {str(category[key]): category["id"] for category in parsed["categories"] for key in ("id", "name")}
        asked = [self.categories] if isinstance(self.categories, str) else list(map(str, self.categories))
        if unknown := [name for name in asked if name not in known]:
            names = [category["name"] for category in parsed["categories"]]
            raise InputError(f"There is no category {listed(unknown)}. There are {listed(names, 100)}.")
        return {known[name] for name in asked}


@dataclass(frozen=True)
class CocoTree(Coco):
    """As it is detected in `top`, which holds the pictures' folder."""

    top: Place = field(kw_only=True)

    def _name_others(self, root: Place, used: list[Place], scan: Scan) -> None:
        super()._name_others(root, used, scan)
        _name_unused(self.top, "../", [root, *used], scan)


def _name_unused(folder: Place, prefix: str, used: list[Place], scan: Scan) -> None:
    known = set(map(full_name, used))
    names = (prefix + relative for _, _, relative, path, _ in Tree(folder, scan, used).found() if path not in known)
    scan.warn_all(names, "ignored: not among COCO's pictures, captions or instances")


def _box(box: list[float]) -> list[list[float]]:
    """An instance that has only a box covers that box."""
    left, top, width, height = box
    return [[left, top, left + width, top, left + width, top + height, left, top + height]]


def _paths(files: Files) -> list[Place]:
    return [] if files is None else [place_at("A COCO file", file) for file in as_list(files)]


def _entries(path: Place, scan: Scan, read: Any) -> list[Entry]:
    try:
        with fitting_memory(path):
            parsed = parse_json(read_text(path, scan))
        if not is_coco(parsed):
            raise Unusable("it is not a COCO file, which lists images and annotations")
        return list(read(parsed))
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error
