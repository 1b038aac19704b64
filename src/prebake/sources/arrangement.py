"""What the names of folders and files, and a `label` column, say: splits, classes and repeats.

Each rule must see all the items before it can speak of any. So it takes `Items`, and returns what to do to a batch.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np

from prebake.errors import counted, listed
from prebake.media.text import storable
from prebake.sources.base import NO_LABEL, ItemBatch, Items, Scan
from prebake.sources.fields import column_key
from prebake.sources.walk import match_key, shared_folder
from prebake.store.format.schema import SPLITS

Rule: TypeAlias = Callable[[ItemBatch], ItemBatch]
_SPLIT = re.compile(r"(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)|(?P<test>test|testing))\d*")
_REPEATS = re.compile(r"(?:^|/)0*([1-9]\d{0,8})_([^/]*)/", re.ASCII)
_MOST_NUMBERED = 1_000_000


def _unchanged(batch: ItemBatch) -> ItemBatch:
    return batch


def split_of(name: str) -> str | None:
    found = _SPLIT.fullmatch(name.lower())
    return found and found.lastgroup


def named_splits(names: Iterable[str]) -> dict[str, str]:
    """The names that are splits. `train` among other names alone is as likely the vehicle."""
    splits = {name: split_of(name) for name in names}
    kinds = set(splits.values())
    if "train" not in kinds or kinds == {"train", None}:
        return {}
    return {name: split for name, split in splits.items() if split}


def file_splits(names: Iterable[str], scan: Scan) -> dict[str, str]:
    """The splits of files such as train-00000.tar and validation/0.parquet."""
    words = {name: next(filter(split_of, re.split(r"[\W_]+", name)), "") for name in names}
    splits = named_splits(words.values())
    if len(splits) > 1:
        scan.note(f"splits from the names {listed(sorted(splits))} (see --no-splits)")
    return {name: splits[word] for name, word in words.items() if word in splits}


@dataclass(frozen=True)
class SplitFolders:
    skipped: int = 0  # the length of the folder that all ids start with, if the splits are in or at it
    splits: dict[str, str] = field(default_factory=dict)  # by the folder that follows

    def __call__(self, batch: ItemBatch) -> ItemBatch:
        if not self.splits:
            return batch
        splits = [self.place(id)[0] for id in batch.id_list()]
        return replace(batch, splits=np.array(list(map(SPLITS.index, splits)), np.uint8))

    def place(self, id: str) -> tuple[str, str]:
        """An item's split, and its path below that split's folder."""
        path = id[self.skipped :]
        head, slash, tail = path.partition("/")
        return (self.splits[head], tail) if slash and head in self.splits else ("train", path)


def split_folders(items: Items, scan: Scan, wanted: bool) -> SplitFolders:
    """The ids must be in order."""
    ends = [batch.ids[end].as_py() for batch in items.without_inputs() for end in (0, -1)]
    shared = shared_folder(ends)
    if shared and split_of(shared[:-1].rpartition("/")[2]):
        return SplitFolders(len(shared))
    if not wanted:
        return SplitFolders()
    heads = {folder[len(shared) :].partition("/")[0] for folder in _folders(items) if len(folder) > len(shared)}
    if not (splits := named_splits(heads)):
        return SplitFolders()
    scan.note(f"splits from the folders {listed(sorted(splits))} (see --no-splits)")
    return SplitFolders(len(shared), splits)


def _folders(items: Items) -> Counter[str]:
    """How many items each folder has. Its name ends in a slash, or is empty."""
    counts: Counter[str] = Counter()
    for batch in items.without_inputs():
        counts.update([id[: id.rfind("/") + 1] for id in batch.id_list()])
    return counts


def class_folders(items: Items, splits: SplitFolders, scan: Scan, classes: Any) -> Rule:
    """Label by the first folder below the split's. Items in folders that `classes` leaves out are rejected."""
    names: dict[str, str | None] = {}  # by folder
    inside: Counter[str] = Counter()  # by split: the items that have a class's folder, and those that have none
    outside: Counter[str] = Counter()
    for folder, count in _folders(items).items():
        split, path = splits.place(folder)
        names[folder] = match_key(path.partition("/")[0]) if "/" in path else None
        (inside if names[folder] else outside)[split] += count
    found = sorted(set(filter(None, names.values())))
    if classes is None and len(found) < 2:
        return _unchanged
    # A split with no class folders at all, as a competition's test set, says nothing against the others'.
    if classes is None and sum(outside[split] for split in inside) > inside.total():
        reason = f"most pictures are outside the folders {listed(found)}, so these are not classes (see --classes)"
        scan.warn("label", reason)
        return _unchanged
    scan.classes = found if classes in (None, True) else [match_key(name) for name in classes]
    scan.note(f"{counted(len(scan.classes), 'class', 'classes')} from folders: {listed(scan.classes)} (see --classes)")
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(scan.classes)}

    def label(batch: ItemBatch) -> ItemBatch:
        ids = batch.id_list()
        folders = [names[id[: id.rfind("/") + 1]] for id in ids]
        labels = np.array([numbers.get(folder, NO_LABEL) for folder in folders], np.int64)
        rejected = []
        for row in np.flatnonzero(labels == NO_LABEL).tolist():
            if folders[row] or not found:
                scan.reject(ids[row], "it is in no class's folder")
                rejected.append(row)
            else:
                scan.warn(ids[row], "it is in no class's folder, so its label is -1")
        return replace(batch, labels=labels).without(rejected)

    return label


def repeat_folders(items: Items, root: str, scan: Scan, wanted: bool) -> Rule:
    """`10_name` folders, the root among them: ten draws an epoch, and `name` for a missing caption."""
    if not wanted:
        if found := _REPEATS.search(next(items.without_inputs()).ids[0].as_py()):
            scan.note(f"{found[0].lstrip('/')} is not read as a number of repeats (see --repeats)")
        return _unchanged
    scan.note("repeats and fallback captions from folders such as 10_name")

    def repeat(batch: ItemBatch) -> ItemBatch:
        repeats, captions = batch.repeats.copy(), batch.caption_lists()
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
    """A `label` column of texts or of small whole numbers becomes the label. Numbers keep their values."""
    first_few = islice(_metadata(items), 100)
    key = next((name for metadata in first_few for name in metadata or () if name.lower() == "label"), None)
    if key is None:
        return _unchanged
    distinct = set()
    for metadata in _metadata(items):
        value = (metadata or {}).get(key)
        if isinstance(value, str) or (type(value) is int and -1 <= value < _MOST_NUMBERED):
            distinct.add(value)
        elif value is not None:
            return _unchanged
    texts = {value for value in distinct if isinstance(value, str)}
    numbers: dict[Any, int]
    if texts and texts == distinct:
        numbers = _text_classes(texts, scan)
    elif not texts and max(distinct, default=-1) >= 0:  # type: ignore[operator]
        numbers = {value: int(value) for value in distinct}
        scan.classes = [*names, *map(str, range(len(names), max(numbers.values()) + 1))]
    else:
        return _unchanged

    def label(batch: ItemBatch) -> ItemBatch:
        metadata = batch.metadata()
        values: list[Any] = [own.pop(key, None) if own else None for own in metadata]
        unlabelled = [id for id, value in zip(batch.id_list(), values, strict=True) if value is None]
        scan.warn_all(unlabelled, "it has no label, so -1 is used")
        labels = np.array([numbers.get(value, NO_LABEL) for value in values], np.int64)
        return replace(batch, labels=labels).with_metadata(metadata)

    return label


def with_labels(batches: Iterable[ItemBatch], scan: Scan, names: Sequence[str] = ()) -> Iterator[ItemBatch]:
    """`label_column` for a source that has no other rule. `names` are read once the batches have ended."""
    items = Items(batches, scan.cache)
    yield from map(label_column(items, scan, names), items)


def _metadata(items: Items) -> Iterator[dict[str, Any] | None]:
    return chain.from_iterable(batch.metadata() for batch in items.without_inputs())


def _text_classes(texts: set[str], scan: Scan) -> dict[str, int]:
    names = {text: match_key(storable(text)) for text in texts}
    scan.classes = sorted(set(names.values()))
    spellings: dict[str, str] = {}
    for name in scan.classes:
        if (twin := spellings.setdefault(column_key(name) or name, name)) != name:
            scan.warn("label", f"{twin!r} and {name!r} are two classes. If they are one, spell it one way")
    numbers = {name: number for number, name in enumerate(scan.classes)}
    return {text: numbers[name] for text, name in names.items()}
