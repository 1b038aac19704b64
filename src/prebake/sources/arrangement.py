"""What folders' names say: splits, classes and repeats."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from prebake.errors import counted, listed
from prebake.media.text import storable
from prebake.sources.base import Item, Scan
from prebake.sources.fields import column_key
from prebake.sources.walk import match_key, shared_folder

_SPLIT = re.compile(r"(?:(?P<train>train|training)|(?P<val>val|valid|validation|dev)|(?P<test>test|testing))\d*")
_REPEATS = re.compile(r"(?:^|/)0*([1-9]\d{0,8})_([^/]*)/", re.ASCII)
_MOST_NUMBERED = 1_000_000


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


def assign_splits(items: Sequence[Item], scan: Scan, wanted: bool) -> list[str]:
    """Returns each item's path below its split's folder."""
    shared = len(shared_folder([items[0].id, items[-1].id]))
    if shared and split_of(items[0].id[: shared - 1].rpartition("/")[2]):
        return [item.id[shared:] for item in items]
    paths = [item.id[shared:].partition("/") for item in items]
    splits = named_splits({head for head, slash, _ in paths if slash}) if wanted else {}
    if not splits:
        return [item.id for item in items]
    scan.note(f"splits from the folders {listed(sorted(splits))} (see --no-splits)")
    for item, (head, slash, _) in zip(items, paths, strict=True):
        item.split = splits.get(head, "train") if slash else "train"
    return [tail if slash and head in splits else head + slash + tail for head, slash, tail in paths]


def assign_classes(items: list[Item], paths: list[str], scan: Scan, classes: Any) -> list[Item]:
    """Label by the first folder of each path. Returns the items less those of folders that `classes` leaves out."""
    folders = [match_key(path.partition("/")[0]) if "/" in path else None for path in paths]
    found = sorted(set(filter(None, folders)))
    if classes is None and len(found) < 2:
        return items
    # A split with no class folders at all, as a competition's test set, says nothing against the others'.
    labelled = {item.split for item, folder in zip(items, folders, strict=True) if folder}
    loose = sum(not folder and item.split in labelled for item, folder in zip(items, folders, strict=True))
    if classes is None and loose > len(folders) - folders.count(None):
        reason = f"most pictures are outside the folders {listed(found)}, so these are not classes (see --classes)"
        scan.warnings.append(("label", reason))
        return items
    scan.classes = found if classes in (None, True) else [match_key(name) for name in classes]
    scan.note(f"{counted(len(scan.classes), 'class', 'classes')} from folders: {listed(scan.classes)} (see --classes)")
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(scan.classes)}
    kept = []
    for item, folder in zip(items, folders, strict=True):
        item.label = numbers.get(folder)
        if item.label is None and (folder or not found):
            scan.rejected.append((item.id, "it is in no class's folder"))
            continue
        if item.label is None:
            scan.warnings.append((item.id, "it is in no class's folder, so its label is -1"))
        kept.append(item)
    return kept


def assign_repeats(items: Sequence[Item], root: str, scan: Scan, wanted: bool) -> None:
    """`10_name` folders, the root among them: ten draws an epoch, and `name` for a missing caption."""
    if not wanted:
        if found := _REPEATS.search(items[0].id):
            scan.note(f"{found[0].lstrip('/')} is not read as a number of repeats (see --repeats)")
        return
    scan.note("repeats and fallback captions from folders such as 10_name")
    for item in items:
        if found := _REPEATS.search(item.id) or _REPEATS.search(f"{root}/"):
            item.repeats = int(found[1])
            item.captions = item.captions or tuple(filter(None, [found[2].strip()]))
        else:
            scan.warnings.append((item.id, "it is in no folder such as 10_name, so it is drawn once an epoch"))


def labels_from_metadata(items: Sequence[Item], scan: Scan, names: Sequence[str] = ()) -> None:
    """A `label` column of texts or of small whole numbers becomes the label. Numbers keep their values."""
    key = next((name for item in items[:100] for name in item.metadata or () if name.lower() == "label"), "")
    values = [(item.metadata or {}).get(key) for item in items] if key else []
    filled = [value for value in values if value is not None]
    if filled and all(isinstance(value, str) for value in filled):
        scan.classes = sorted({match_key(storable(value)) for value in filled})
        numbers = {name: number for number, name in enumerate(scan.classes)}
        values = [None if value is None else numbers[match_key(storable(value))] for value in values]
        spellings: dict[str, str] = {}
        for name in scan.classes:
            if (twin := spellings.setdefault(column_key(name) or name, name)) != name:
                scan.warnings.append(
                    ("label", f"{twin!r} and {name!r} are two classes. If they are one, spell it one way")
                )
    elif filled and all(type(value) is int and -1 <= value < _MOST_NUMBERED for value in filled) and max(filled) >= 0:
        scan.classes = [*names, *map(str, range(len(names), max(filled) + 1))]
    else:
        return
    for item, value in zip(items, values, strict=True):
        item.label = value
        item.metadata = {name: each for name, each in (item.metadata or {}).items() if name != key}
        if value is None:
            scan.warnings.append((item.id, "it has no label, so -1 is used"))
