"""Which names, among those of a tree of folders, are the names of splits."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from prebake.store.format.schema import SPLITS

# All of Hugging Face's names, and two more.
_WORDS = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|dev",
    "test": "test|testing|eval|evaluation|holdout|heldout",
}
ANY_WORD = "|".join(_WORDS.values())
_SPLIT = re.compile("(?:" + "|".join(f"(?P<{split}>{words})" for split, words in _WORDS.items()) + r")(?:set)?\d*")
MENTION = re.compile(ANY_WORD, re.IGNORECASE)
_FILLERS = {"set", "split", "data", "dataset", "image", "images", "img", "imgs", "videos", "shard", "part"}
_FEW_FOLDERS = 10  # among more, a name such as test_tube is surely a class


def split_of(word: str) -> str | None:
    found = _SPLIT.fullmatch(word.lower())
    return found and found.lastgroup


class _Name(NamedTuple):
    split: str | None
    rest: tuple[str, ...]  # the words that say something else


def parse_name(name: str) -> _Name:
    name = re.sub(r"(?i)(held|hold)[\W_]out", r"\1out", name)
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    rest = [word for word in words if not split_of(word) and word not in _FILLERS]
    if re.match(r"\d+_", name):  # 10_test is ten repeats of a concept
        rest.append("repeats")
    kinds = set(filter(None, map(split_of, words)))
    if not kinds or {"train", "test"} <= kinds:
        return _Name(None, tuple(rest))
    return _Name("train" if "train" in kinds else max(kinds, key=SPLITS.index), tuple(rest))


def _splits_among(siblings: Collection[str], are_shards: bool) -> dict[str, str]:
    """A name with more in it than a split's word counts only if its siblings bear that out."""
    if not any(map(MENTION.search, siblings)):
        return {}
    names = {name: parse_name(name) for name in siblings}
    kinds_by_rest = defaultdict(set)
    for split, rest in names.values():
        kinds_by_rest[rest].add(split)
    worded = [split for split, _ in names.values() if split]
    # Shards are never classes, so there any word is believed beside a train.
    leads = "train" in worded if are_shards else "train" in kinds_by_rest[()] and 2 * len(worded) > len(names)
    splits = {}
    for name, (split, rest) in names.items():
        # flux-dev beside flux is a model, and valid beside invalid a class.
        twins = kinds_by_rest[rest] - {split} - ({None} if "dev" in name.lower() else set())
        if split and (not rest or leads or twins) and f"in{name}" not in names:
            splits[name] = split
    if set(splits.values()) == {"train"} and len(splits) < len(names):
        return {}  # it is as likely the vehicle
    return splits


class FoundSplits(NamedTuple):
    splits: dict[str, str]  # by folder
    doubtful: list[str]  # folders that have a held-out split's word, and do not count


def find_splits(folders: Iterable[str], classes: Collection[str] = (), are_shards: bool = False) -> FoundSplits:
    """At any depth. Within a split, folders are classes unless all are splits, or one holds the others' names again."""
    children: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        parent = ""
        for name in folder.split("/")[:-1]:
            children[parent].add(name)
            parent += f"{name}/"
    found = FoundSplits({}, [])
    pending = [""]
    while pending:
        parent = pending.pop()
        siblings = children[parent]
        outer = found.splits.get(parent)
        named = {} if siblings.issubset(classes) else _splits_among(siblings, are_shards)
        if not named and not outer and [name for name in siblings if children.get(f"{parent}{name}/")] == ["train"]:
            named = {"train": "train"}  # no vehicle, since it alone has folders
        if outer and siblings == {last_part(parent)}:  # as an archive leaves when it is unpacked under its own name
            named = dict.fromkeys(siblings, outer)
        if outer and len(named) < len(siblings):
            if outer != "train":
                continue
            named = {name: split for name, split in named.items() if children[f"{parent}{name}/"] & siblings}
        for name in siblings:
            folder = f"{parent}{name}/"
            if name in named:
                found.splits[folder] = named[name] if outer in (None, "train") else outer
            elif len(siblings) <= _FEW_FOLDERS and name not in classes and parse_name(name).split in ("val", "test"):
                found.doubtful.append(folder)
            if children.get(folder) and (name in named or not outer):
                pending.append(folder)
    return found


def last_part(folder: str) -> str:
    return folder[:-1].rpartition("/")[2]


def place_in(folder: str, splits: dict[str, str]) -> tuple[str, str]:
    """A folder's split, and its path without the names of splits."""
    split, walked, rest = "train", "", ""
    for name in folder.split("/")[:-1]:
        walked += f"{name}/"
        if walked in splits:
            split = splits[walked]
        else:
            rest += f"{name}/"
    return split, rest
