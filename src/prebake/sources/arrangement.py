"""What the names of folders, and a `label` column, say: classes and repeats."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from prebake.errors import counted, listed
from prebake.media.text import storable
from prebake.sources.base import NO_LABEL, ItemBatch, Items, Scan
from prebake.sources.fields import column_key
from prebake.sources.rules import Rule, all_metadata, applied, folder_counts, metadata_key, unchanged
from prebake.sources.splits import SplitFolders, split_column
from prebake.sources.walk import match_key

_REPEATS = re.compile(r"(?:^|/)0*([1-9]\d{0,8})_([^/]*)/", re.ASCII)
_MOST_NUMBERED = 1_000_000  # a larger number is an id
_ALWAYS_KEPT = 1000  # so that a few of ImageNet's pictures keep their labels
_MOST_GAPS = 20  # numbers for each one that is used


def class_folders(items: Items, splits: SplitFolders, scan: Scan, classes: Any) -> Rule:
    """Label by the first folder below the split's. Items in folders that `classes` leaves out are rejected."""
    names: dict[str, str | None] = {}  # by folder
    inside: Counter[str] = Counter()  # by split: the items that have a class's folder, and those that have none
    outside: Counter[str] = Counter()
    for folder, count in folder_counts(items).items():
        split, path = splits.place(folder)
        names[folder] = match_key(path.partition("/")[0]) if "/" in path else None
        (inside if names[folder] else outside)[split] += count
    found = sorted(set(filter(None, names.values())))
    if classes is None and len(found) < 2:
        return unchanged
    # A split with no class folders at all, as a competition's test set, says nothing against the others'.
    if classes is None and sum(outside[split] for split in inside) > inside.total():
        reason = f"most pictures are outside the folders {listed(found)}, so these are not classes (see --classes)"
        scan.warn("label", reason)
        return unchanged
    scan.classes = found if classes in (None, True) else [match_key(name) for name in classes]
    scan.note(f"{counted(len(scan.classes), 'class', 'classes')} from folders: {listed(scan.classes)} (see --classes)")
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(scan.classes)}

    def label(batch: ItemBatch) -> ItemBatch:
        folders = [names[folder] for folder in batch.folders()]
        labels = np.array([numbers.get(folder, NO_LABEL) for folder in folders], np.int64)
        rejected = []
        for row in np.flatnonzero(labels == NO_LABEL).tolist():
            id = batch.ids[row].as_py()
            if folders[row] or not found:
                scan.reject(id, "it is in no class's folder")
                rejected.append(row)
            else:
                scan.warn(id, "it is in no class's folder, so its label is -1")
        return replace(batch, labels=labels).without(rejected)

    return label


def repeat_folders(items: Items, root: str, scan: Scan, wanted: bool) -> Rule:
    """`10_name` folders, the root among them: ten draws an epoch, and `name` for a missing caption."""
    if not wanted:
        if found := _REPEATS.search(next(items.without_inputs()).ids[0].as_py()):
            scan.note(f"{found[0].lstrip('/')} is not read as a number of repeats (see --repeats)")
        return unchanged
    scan.note("repeats and fallback captions from folders such as 10_name")

    def repeat(batch: ItemBatch) -> ItemBatch:
        repeats = batch.repeats.copy()
        captions = batch.caption_lists()
        for row, id in enumerate(batch.id_list()):
            if found := _REPEATS.search(id) or _REPEATS.search(f"{storable(root)}/"):
                repeats[row] = int(found[1])
                if not captions[row] and (name := found[2].strip()):
                    captions[row] = (name,)
            else:
                scan.warn(id, "it is in no folder such as 10_name, so it is drawn once an epoch")
        return replace(batch, repeats=repeats).with_captions(captions)

    return repeat


def label_column(items: Items, scan: Scan, names: Sequence[str] = ()) -> Rule:
    """A `label` column of texts or of whole numbers becomes the label."""
    key = metadata_key(items, "label")
    if key is None:
        return unchanged
    distinct = set()
    for metadata in all_metadata(items):
        value = (metadata or {}).get(key)
        if isinstance(value, str) or (type(value) is int and -1 <= value < _MOST_NUMBERED):
            distinct.add(value)
        elif value is not None:
            return unchanged
    texts = {value for value in distinct if isinstance(value, str)}
    numbers: dict[Any, int]
    if texts and texts == distinct:
        numbers = _text_classes(texts, scan)
    elif not texts and max(distinct, default=-1) >= 0:  # type: ignore[operator]
        numbers = _numbered_classes({int(value) for value in distinct} - {NO_LABEL}, names, scan)
    else:
        return unchanged

    def label(batch: ItemBatch) -> ItemBatch:
        metadata = batch.metadata()
        values: list[Any] = [own.pop(key, None) if own else None for own in metadata]
        unlabelled = [id for id, value in zip(batch.id_list(), values, strict=True) if value is None]
        scan.warn_all(unlabelled, "it has no label, so -1 is used")
        labels = np.array([numbers.get(value, NO_LABEL) for value in values], np.int64)
        return replace(batch, labels=labels).with_metadata(metadata)

    return label


def with_labels(batches: Iterable[ItemBatch], scan: Scan, names: Sequence[str], splits: bool) -> Iterator[ItemBatch]:
    """The rules of columns, for a source that has no folders. `names` are read once the batches have ended."""
    items = Items(batches, scan.cache)
    yield from applied([label_column(items, scan, names), split_column(items, scan) if splits else unchanged], items)


def _numbered_classes(used: set[int], names: Sequence[str], scan: Scan) -> dict[int, int]:
    """Numbers keep their values, unless nearly all the classes would then be empty."""
    last = max(used)
    if last < len(names) or last <= max(_ALWAYS_KEPT, _MOST_GAPS * len(used)):
        scan.classes = [*names, *map(str, range(len(names), last + 1))]
        return {number: number for number in used}
    scan.classes = [names[number] if number < len(names) else str(number) for number in sorted(used)]
    reason = f"its numbers reach {last:,} with only {len(used):,} in use, so they name classes that are numbered from 0"
    scan.warn("label", reason)
    return {number: label for label, number in enumerate(sorted(used))}


def _text_classes(texts: set[str], scan: Scan) -> dict[str, int]:
    names = {text: match_key(storable(text)) for text in texts}
    scan.classes = sorted(set(names.values()))
    spellings: dict[str, str] = {}
    for name in scan.classes:
        if (twin := spellings.setdefault(column_key(name) or name, name)) != name:
            scan.warn("label", f"{twin!r} and {name!r} are two classes. If they are one, spell it one way")
    numbers = {name: number for number, name in enumerate(scan.classes)}
    return {text: numbers[name] for text, name in names.items()}
