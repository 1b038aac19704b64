"""A trainer's dataset config. Each trainer has a reader of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from prebake.errors import counted, listed
from prebake.sources.base import Item, ItemBatch, Scan, Source, batched
from prebake.sources.folder.companions import Everything
from prebake.sources.paths import place_at
from prebake.sources.trainers import diffusion_pipe, musubi, sd_scripts
from prebake.sources.trainers.config import Table, read_config
from prebake.sources.trainers.subsets import Subset, join
from prebake.store.storage.base import PathLike

# The keys that --as-trainer reads.
_AS_TRAINER = {"resolution", "resolutions", "control_resolution", "no_resize_control"}
_AS_TRAINER |= {"shuffle_caption", "keep_tokens", "caption_tag_dropout_rate", "shuffle_tags", "cache_shuffle_num"}
# What else does a key's job here.
_INSTEAD = {
    **dict.fromkeys(("resolution", "resolutions", "size_buckets"), "--size"),
    "caption_dropout_rate": "the Loader's caption_dropout",
    **dict.fromkeys(("enable_bucket", "enable_ar_bucket"), "--buckets"),
    **dict.fromkeys(("target_frames", "frame_buckets"), "--frames"),
    "bucket_no_upscale": "--no-upscale",
    "flip_aug": "--flip",
    "random_crop": "--crops",
    "frame_extraction": "--take",
    "validation_split": "--val",
}


@dataclass(frozen=True)
class DatasetToml(Source):
    """A dataset config of sd-scripts, musubi-tuner or diffusion-pipe, read as that trainer reads it.

    With `as_trainer`, its resolutions, its rules for tags and wildcards, and its control pictures as references count
    too, where the build's own options are silent.
    """

    path: PathLike
    allow_outside: bool = field(default=False, kw_only=True)
    as_trainer: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        return str(self.path)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        config = read_config(place_at("The source", self.path), scan)
        subsets = self._subsets(config, scan)
        if unread := [_with_hint(key, self.as_trainer) for key in dict.fromkeys(config.unread())]:
            scan.warn(config.file.name, f"these keys are not used: {listed(unread, len(unread))}")
        if self.as_trainer:
            if len({bool(subset.treatment.sizes) for subset in subsets}) > 1:
                raise config.error("only some of its data sets have a resolution. Give each one, or --size.")
            scan.treatments = [subset.treatment for subset in subsets]
        items = join(subsets, scan)
        _fill_masks(items)
        return batched(items)

    def _subsets(self, config: Table, scan: Scan) -> list[Subset]:
        subset_at = partial(
            Subset, config.file, outer=scan, allow_outside=self.allow_outside, as_trainer=self.as_trainer
        )
        subsets: list[Subset] = []
        trainers = set()
        for dataset in config.tables("datasets", config.table("general")):
            if sd_scripts.is_theirs(dataset):
                subsets += sd_scripts.read_dataset(dataset, subset_at, scan)
                trainers.add("sd-scripts")
            else:
                subsets.append(musubi.read_dataset(dataset, subset_at))
                trainers.add("musubi-tuner")
        for directory in config.tables("directory", config):
            subsets.append(diffusion_pipe.read_directory(directory, subset_at))
            trainers.add("diffusion-pipe")
        if not trainers:
            raise config.error(f"it has no [[datasets]] and no [[directory]]. {_what_instead(config)}")
        scan.note(f"a dataset config of {' and '.join(sorted(trainers))}, with {counted(len(subsets), 'subset')}")
        return subsets


def _with_hint(key: str, as_trainer: bool) -> str:
    name = key.rpartition(".")[2]
    options = [_INSTEAD[name]] if name in _INSTEAD else []
    if name in _AS_TRAINER and not as_trainer:
        options.append("--as-trainer")
    return f"{key} (see {' or '.join(options)})" if options else key


def _what_instead(config: Table) -> str:
    """A training config is easily taken for the data set's."""
    named = config.peek("dataset") or config.peek("dataset_config")
    if isinstance(named, str):
        return f"Give the dataset config that it names, {listed([named])}."
    return "prebake's own file goes after --config."


def _fill_masks(items: list[Item]) -> None:
    """The trainers learn from all of a picture that has no mask, where a folder's would be all zeros."""
    if any("mask" in item.inputs for item in items):
        for item in items:
            item.inputs.setdefault("mask", Everything(item.inputs["image"]))
