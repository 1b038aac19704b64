"""Which items are held out, as the names of folders and files or a `split` column say."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from prebake.errors import listed
from prebake.sources.base import ItemBatch, Items, Scan
from prebake.sources.patterns import Shards
from prebake.sources.rules import Rule, folder_counts, metadata_key, unchanged
from prebake.sources.split_words import (
    ANY_WORD,
    MENTION,
    FoundSplits,
    find_splits,
    last_part,
    parse_name,
    place_in,
    split_of,
)
from prebake.sources.walk import shared_folder
from prebake.store.format.schema import SPLITS

_IN_FILE_NAME = rf"(?i)(?:^|[/_. 0-9-])(?P<word>{ANY_WORD})(?:[_. -]*\d[^/]*|\.\w+)$"
_HUB_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")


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
    has_train: bool = False  # whether a folder right below that is called so

    def __call__(self, batch: ItemBatch) -> ItemBatch:
        if set(self.splits.values()) <= {"train"}:
            return batch
        folders = batch.folders()
        numbers = {folder: SPLITS.index(self.place(folder)[0]) for folder in set(folders)}
        return replace(batch, splits=np.array([numbers[folder] for folder in folders], np.uint8))

    def place(self, folder: str) -> tuple[str, str]:
        """A folder's split, and the path in which its class is first."""
        if not self.splits:
            return "train", folder
        split, rest = place_in(folder, self.splits)
        if self.has_train and rest == folder and folder.startswith(self.above):  # such as unlabeled/
            return split, ""
        return split, rest.removeprefix(self.above)


def split_folders(items: Items, scan: Scan, wanted: bool, classes: Collection[str] = ()) -> SplitFolders:
    """`classes` are names that the user gave as those of classes."""
    folders = folder_counts(items)
    splits, doubtful = find_splits(folders, classes) if any(map(MENTION.search, folders)) else FoundSplits({}, [])
    parents = {folder: place_in(folder, splits)[1] for folder in splits}
    above = _holding(parents.values())
    has_train = any(split == "train" and parents[folder] == above for folder, split in splits.items())
    if wanted:
        _tell(splits, doubtful, scan)
    elif any(place_in(folder, splits)[1].count("/") and folder.startswith(tuple(splits)) for folder in folders):
        splits = dict.fromkeys(splits, "train")  # they are still no classes
    else:
        splits = {}
    return SplitFolders(splits, above, has_train)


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
    kinds = set(map(split_of, words))
    if "train" not in kinds:  # then dev is more likely a model's name
        kinds = {split_of(word) for word in words if word.lower() != "dev"}
    if 2 * words.total() < items.count or len(kinds) < 2:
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
    unknown = sorted(value for value in distinct if not parse_name(value).split)
    if len(unknown) == len(distinct):
        return unchanged
    scan.note(f"splits from the column {key} (see --no-splits)")
    if unknown:
        scan.warn(key, f"these name no split, so their rows are not held out by it: {listed(unknown)}")
    return lambda batch: _with_splits(batch, values(batch))


def _with_splits(batch: ItemBatch, names: list[str]) -> ItemBatch:
    """An item whose name is no split's keeps its own."""
    named = {name: parse_name(name).split for name in set(names)}
    splits = batch.splits.copy()
    for row, name in enumerate(names):
        if split := named[name]:
            splits[row] = SPLITS.index(split)
    return replace(batch, splits=splits)


def shard_splits(shards: Shards, scan: Scan) -> dict[str, str]:
    """The split of each file, such as train-00000.tar or validation/0.parquet. Its name counts as a folder's does."""
    folders = {name: f"{shards.within or ''}{_without_numbering(name)}/" for name in shards.files}
    found = find_splits(folders.values(), are_shards=True)
    splits = {name: place_in(folder, found.splits)[0] for name, folder in folders.items()}
    named = {name: splits[name] for name, folder in folders.items() if place_in(folder, found.splits)[1] != folder}
    if shards.within is None and len(set(splits.values())) == 1:
        reason = "it is used for training in spite of its name, since no other split was given"
        scan.warn_all((name for name, split in splits.items() if split != "train"), reason)
        return dict.fromkeys(splits, "train")
    # On the hub, whatever stands before a shard's number is the name of a split.
    hub = {name: parse_name(last_part(folders[name])).split for name in splits if _HUB_SHARD.search(name)}
    homes = {name.rpartition("/")[0] for name, split in hub.items() if split == "train"}
    for name, split in hub.items():
        if split != "train" and splits[name] == "train" and name.rpartition("/")[0] in homes:
            splits[name] = split or "test"
            scan.warn(name, f"its split is not train, so it is held out as {splits[name]} (see --no-splits)")
    if "train" in named.values():
        unnamed = (name for name, split in splits.items() if split == "train" and name not in named)
        scan.warn_all(unnamed, "it is not named as a split, as others are, and is used for training")
    doubtful = tuple(found.doubtful)
    _tell(named, [name for name in splits if splits[name] == "train" and folders[name].startswith(doubtful)], scan)
    return splits


def _without_numbering(name: str) -> str:
    return re.sub(r"(?i)[\W_]*\d*\.(tar(\.\w+)?|tgz|parquet)$", "", _HUB_SHARD.sub("", name))
