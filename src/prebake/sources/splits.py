"""Which items are held out, as the names of folders and files or a `split` column say."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from prebake.errors import listed
from prebake.sources.base import ItemBatch, Items, Scan
from prebake.sources.patterns import Shards
from prebake.sources.rules import Rule, folder_counts, metadata_key, unchanged
from prebake.sources.walk import shared_folder
from prebake.store.format.schema import SPLITS

# All of Hugging Face's names, and two more.
_WORDS = {
    "train": "train|training",
    "val": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation|holdout|heldout",
}
_ANY_WORD = "|".join(_WORDS.values())
_SPLIT = re.compile("(?:" + "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items()) + r")(?:set)?\d*")
_MENTION = re.compile(_ANY_WORD, re.IGNORECASE)
_IN_FILE_NAME = rf"(?i)(?:^|[/_. 0-9-])(?P<word>{_ANY_WORD})[_. 0-9-][^/]*$"
_FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "videos", "shard", "part"}
_HUB_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")
_FEW_FOLDERS = 10  # among more, a name such as test_tube is surely a class


def split_of(word: str) -> str | None:
    found = _SPLIT.fullmatch(word.lower())
    return found and found.lastgroup


class _Name(NamedTuple):
    split: str | None
    rest: tuple[str, ...]  # the words that say something else


def _parse(name: str) -> _Name:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    rest = [word for word in words if not split_of(word) and word not in _FILLERS]
    if re.match(r"\d+_", name):  # 10_test is ten repeats of a concept
        rest.append("repeats")
    kinds = set(filter(None, map(split_of, words)))
    if not kinds or ("train" in kinds and len(kinds) > 1):
        return _Name(None, tuple(rest))
    return _Name(max(kinds, key=SPLITS.index), tuple(rest))


def _splits_among(siblings: Collection[str]) -> dict[str, str]:
    """A name with more in it than a split's word counts if a sibling has the same rest, or most have such a word."""
    if not any(map(_MENTION.search, siblings)):
        return {}
    names = {name: _parse(name) for name in siblings}
    kinds_by_rest = defaultdict(set)
    for split, rest in names.values():
        kinds_by_rest[rest].add(split)
    worded = [split for split, _ in names.values() if split]
    are_most = 2 * len(worded) >= len(names) and len(set(worded)) > 1
    splits = {
        name: split
        for name, (split, rest) in names.items()
        if split and (not rest or are_most or len(kinds_by_rest[rest]) > 1) and f"in{name}" not in names  # invalid
    }
    if set(splits.values()) == {"train"} and len(splits) < len(names):
        return {}  # it is as likely the vehicle
    return splits


class _Found(NamedTuple):
    splits: dict[str, str]  # by folder
    doubtful: list[str]  # folders that have a held-out split's word, and do not count


def _find(folders: Iterable[str], classes: Collection[str] = ()) -> _Found:
    """At any depth. Within a split, folders are classes unless all of them are splits."""
    children: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        parent = ""
        for name in folder.split("/")[:-1]:
            children[parent].add(name)
            parent += f"{name}/"
    found, pending = _Found({}, []), [""]
    while pending:
        parent = pending.pop()
        siblings, outer = children[parent], found.splits.get(parent)
        named = {} if siblings.issubset(classes) else _splits_among(siblings)
        if outer and siblings == {_last_part(parent)}:  # as an archive leaves when it is unpacked under its own name
            named = dict.fromkeys(siblings, outer)
        if outer and len(named) < len(siblings):
            continue
        for name in siblings:
            folder = f"{parent}{name}/"
            if name in named:
                found.splits[folder] = named[name] if outer in (None, "train") else outer
            elif len(siblings) <= _FEW_FOLDERS and name not in classes and _parse(name).split in ("val", "test"):
                found.doubtful.append(folder)
            if folder in children:
                pending.append(folder)
    return found


def _last_part(folder: str) -> str:
    return folder[:-1].rpartition("/")[2]


def _place(folder: str, splits: dict[str, str]) -> tuple[str, str]:
    """A folder's split, and its path without the names of splits."""
    split, walked, rest = "train", "", ""
    for name in folder.split("/")[:-1]:
        walked += f"{name}/"
        if walked in splits:
            split = splits[walked]
        else:
            rest += f"{name}/"
    return split, rest


def _tell(splits: dict[str, str], doubtful: Iterable[str], scan: Scan) -> None:
    """Both are by the names that the user knows."""
    advice = "To hold it out, put it in a folder called val or test"
    scan.warn_all(doubtful, f"its name has a split's word among others, and it is used for training. {advice}")
    held_out = {name: split for name, split in splits.items() if split != "train"}
    if held_out:
        scan.note(f"splits from the names {listed(sorted(splits))} (see --no-splits)")
    if len(held_out) == len(splits):
        for name, split in held_out.items():
            scan.warn(name, f"it is held out as {split}, and nothing is called train. To train on it, use --no-splits")


@dataclass(frozen=True)
class SplitFolders:
    splits: dict[str, str]  # by folder
    above: str = ""  # the folder that all the splits are in

    def __call__(self, batch: ItemBatch) -> ItemBatch:
        if set(self.splits.values()) <= {"train"}:
            return batch
        folders = [id[: id.rfind("/") + 1] for id in batch.id_list()]
        numbers = {folder: SPLITS.index(self.place(folder)[0]) for folder in set(folders)}
        return replace(batch, splits=np.array([numbers[folder] for folder in folders], np.uint8))

    def place(self, folder: str) -> tuple[str, str]:
        """A folder's split, and the path in which its class is first."""
        if not self.splits:
            return "train", folder
        split, rest = _place(folder, self.splits)
        return split, rest.removeprefix(self.above)


def split_folders(items: Items, scan: Scan, wanted: bool, classes: Collection[str] = ()) -> SplitFolders:
    """`classes` are names that the user gave as those of classes."""
    folders = folder_counts(items)
    splits, doubtful = _find(folders, classes) if any(map(_MENTION.search, folders)) else _Found({}, [])
    if wanted:
        _tell(splits, doubtful, scan)
    else:  # a split's folder that holds everything is still no class
        everything = _holding(folders)
        splits = {folder: "train" for folder in splits if everything.startswith(folder)}
    return SplitFolders(splits, _holding(_place(folder, splits)[1] for folder in splits))


def _holding(folders: Iterable[str]) -> str:
    """The deepest folder that is, or holds, each of these."""
    return shared_folder([f"{folder}file" for folder in folders])


def split_names(items: Items, folders: SplitFolders, scan: Scan) -> Rule:
    """Loose files such as train_1.jpg and test_1.jpg, if most are named so and no folder is held out."""
    words: Counter[str] = Counter()
    if set(folders.splits.values()) <= {"train"}:
        for batch in items.without_inputs():
            named = batch.ids.filter(pc.match_substring_regex(batch.ids, _IN_FILE_NAME))
            words.update(pc.extract_regex(named, _IN_FILE_NAME).field("word").to_pylist())
    if 2 * words.total() < items.count or len(set(map(split_of, words))) < 2:
        return unchanged
    scan.note(f"splits from {listed(sorted(words))} in the files' names (see --no-splits)")
    return lambda batch: _with_splits(batch, pc.extract_regex(batch.ids, _IN_FILE_NAME).field("word").to_pylist())


def split_column(items: Items, scan: Scan) -> Rule:
    """A `split` column overrules the names of folders and files. It stays in the metadata."""
    key = metadata_key(items, "split")
    if key is None:
        return unchanged

    def values(batch: ItemBatch) -> list[str]:
        return [value if isinstance(value := (own or {}).get(key), str) else "" for own in batch.metadata()]

    distinct = {value for batch in items.without_inputs() for value in values(batch)} - {""}
    unknown = sorted(value for value in distinct if not _parse(value).split)
    if len(unknown) == len(distinct):
        return unchanged
    scan.note(f"splits from the column {key} (see --no-splits)")
    if unknown:
        scan.warn(key, f"these name no split, so their rows are not held out by it: {listed(unknown)}")
    return lambda batch: _with_splits(batch, values(batch))


def _with_splits(batch: ItemBatch, names: list[str]) -> ItemBatch:
    """An item whose name is no split's keeps its own."""
    named, splits = {name: _parse(name).split for name in set(names)}, batch.splits.copy()
    for row, name in enumerate(names):
        if split := named[name]:
            splits[row] = SPLITS.index(split)
    return replace(batch, splits=splits)


def shard_splits(shards: Shards, scan: Scan) -> dict[str, str]:
    """The split of each file, such as train-00000.tar or validation/0.parquet. Its name counts as a folder's does."""
    folders = {name: f"{shards.within or ''}{_without_numbering(name)}/" for name in shards.files}
    found = _find(folders.values())
    splits = {name: _place(folder, found.splits)[0] for name, folder in folders.items()}
    named = {name: splits[name] for name, folder in folders.items() if _place(folder, found.splits)[1] != folder}
    if shards.within is None and len(set(splits.values())) == 1:
        reason = "it is used for training in spite of its name, since no other split was given"
        scan.warn_all((name for name, split in splits.items() if split != "train"), reason)
        return dict.fromkeys(splits, "train")
    # On the hub, whatever stands before a shard's number is the name of a split.
    hub = {name: _parse(_last_part(folders[name])).split for name in splits if _HUB_SHARD.search(name)}
    homes = {name.rpartition("/")[0] for name, split in hub.items() if split == "train"}
    for name, split in hub.items():
        if split != "train" and splits[name] == "train" and name.rpartition("/")[0] in homes:
            splits[name] = split or "test"
            scan.warn(name, f"its split is not train, so it is held out as {splits[name]} (see --no-splits)")
    doubtful = tuple(found.doubtful)
    _tell(named, [name for name in splits if splits[name] == "train" and folders[name].startswith(doubtful)], scan)
    return splits


def _without_numbering(name: str) -> str:
    return re.sub(r"(?i)[\W_]*\d*\.(tar(\.\w+)?|tgz|parquet)$", "", _HUB_SHARD.sub("", name))
