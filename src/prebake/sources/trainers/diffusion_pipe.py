"""diffusion-pipe's [[directory]], as its utils/dataset.py reads it at commit 8f83dbf."""

import math
from collections.abc import Callable, Sequence

from prebake.media.caption_rules import CaptionRules, Marks
from prebake.media.limits import Unusable
from prebake.media.sizing import Buckets, Size, side_of
from prebake.sources.base import Item, Treatment
from prebake.sources.captions.sidecars import Sidecars
from prebake.sources.fields import caption_tuple, names_a_picture
from prebake.sources.paths import Place
from prebake.sources.tars import Packed, read_tars
from prebake.sources.trainers.config import Table
from prebake.sources.trainers.sizes import as_size
from prebake.sources.trainers.subsets import Subset, is_video
from prebake.sources.walk import file_at
from prebake.sources.webdataset import is_text

_CAPTIONS = "captions.json"
_STEP = 32  # to which it rounds a square's side


def read_directory(directory: Table, subset_at: Callable[[Place], Subset]) -> Subset:
    keys = ("path", "mask_path", "control_path", "default_mask_file")
    folder, masks, control, default_mask = (directory.place(directory.own(key, "")) for key in keys)
    if folder is None:
        raise directory.error("each [[directory]] needs a path.")
    subset = subset_at(folder)
    # With this table, no caption file is read.
    table = folder / _CAPTIONS if (folder / _CAPTIONS).is_file() else None
    sidecars = None if table else Sidecars(folder, subset.scan, "whole", (".txt",))
    others = subset.walk(sidecars, [table, masks, control, default_mask])
    subset.pass_over_all(found for found in others if found[1] != "tar")
    subset.attach("mask", masks)
    subset.expect_references(control is not None and not any(map(is_video, subset.listing.items.values())))
    subset.attach_controls(control)
    members = _members(subset, sorted(relative for _, extension, relative, _, _ in others if extension == "tar"))
    packed = {item.id for _, item in members}
    bare = _describe(subset, table, members) if table else (subset.gather(sidecars) | packed)
    subset.items += (item for _, item in members if not subset.listing.is_rejected(item.id))
    if directory.get("skip_empty_caption", True):
        subset.drop(bare, "it has no caption, so diffusion-pipe leaves it out (see its skip_empty_caption)")
    prefix = directory.get("caption_prefix", "")
    if subset.as_trainer:
        with directory.naming_errors():
            rules, marks = _caption_rules(directory, prefix)
        subset.treatment = Treatment(_sizes(directory) if subset.reads_sizes else (), rules, marks, "target")
        prefix = "" if rules else prefix  # it is not shuffled with the tags
    for item, repeats in zip(subset.items, _repeats(directory, len(subset.items)), strict=True):
        item.captions = caption_tuple([prefix + caption for caption in item.captions or ("",)])
        item.repeats = repeats
        if default_mask is not None:
            item.inputs.setdefault("mask", file_at(default_mask))
    return subset


def _sizes(directory: Table) -> tuple[Size | Buckets, ...]:
    if "resolutions" not in directory:
        return ()
    given = directory.any("resolutions")
    if not isinstance(given, list) or not given:
        raise directory.error(f"resolutions must be a list, such as [512, 768], not {given!r}.")
    sides = [side_of(as_size(directory, "each of resolutions", value)) for value in given]
    if directory.get("enable_ar_bucket", False):
        return tuple(map(Buckets, sides))
    rounded = [max(round(side / _STEP), 1) * _STEP for side in sides]
    return tuple((side, side) for side in rounded)


def _caption_rules(directory: Table, prefix: str) -> tuple[CaptionRules | None, Marks]:
    count = directory.get("cache_shuffle_num", 0)
    shuffles = directory.get("shuffle_tags", False)
    if not (count or shuffles):
        return None, Marks()
    delimiter = directory.get("cache_shuffle_delimiter", ", ") or ", "
    gap = prefix[len(prefix.rstrip()) :] if prefix else " "
    rules = CaptionRules(prefix, variants=count or 1, shuffle=True)
    return rules, Marks(separator=delimiter, joiner=delimiter, gap=gap)


def _members(subset: Subset, names: Sequence[str]) -> list[tuple[str, Item]]:
    """The pictures in the folder's tars, each with its name there."""
    found = {}
    tars = read_tars([subset.folder / name for name in names], subset.scan, is_text)
    for name, tar in zip(names, tars, strict=True):
        if tar.fault:
            subset.scan.reject(name, tar.fault)
        for member in tar.members:
            id = f"{name}/{member.name}"
            if not names_a_picture(member.name):
                subset.pass_over(id, f"not a picture. The captions of a tar's pictures are those of {_CAPTIONS}")
            elif member.fault:
                subset.scan.reject(id, member.fault)
            else:
                found[id] = member.name, Item(id, {"image": Packed.of(tar, member)})
    return list(found.values())


def _describe(subset: Subset, table: Place, members: list[tuple[str, Item]]) -> set[str]:
    """Returns the ids that have no entry."""
    entries = {entry.name: entry for entry in subset.entries(table)}
    packed = {name for name, _ in members}
    bare = set()
    for name, item in members:
        try:
            item.captions = caption_tuple(entries[name].captions)
        except KeyError:
            bare.add(item.id)
        except Unusable as error:
            subset.listing.reject(item.id, f"in {table.name}, {error}")
    loose = [entry for name, entry in entries.items() if name in subset.listing.items or name not in packed]
    bare.update(subset.listing.describe([(table.name, subset.folder, loose)]))
    subset.gather(None)
    return bare


def _repeats(directory: Table, count: int) -> list[int]:
    """A fraction is spread over the items, so that an epoch has as many draws as the trainer's."""
    repeats = directory.get("num_repeats", 1.0)
    if not 0 < repeats < math.inf:
        raise directory.error(f"num_repeats must be above 0, not {repeats:g}.")
    return [int((number + 1) * repeats) - int(number * repeats) for number in range(count)]
