"""A trainer's dataset TOML: sd-scripts', and the folders of musubi's and diffusion-pipe's."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prebake.errors import InputError, NotFoundError, counted, gist, listed, whole_number
from prebake.media.limits import Unusable
from prebake.sources.base import ItemBatch, Scan, Source, UniqueIds, all_items, batched
from prebake.sources.captions.files import read_text
from prebake.sources.folder.source import Folder
from prebake.sources.paths import Place, Remote, full_name, inside, place_at, tidy
from prebake.store.storage.base import PathLike

_SPELLINGS = {
    **dict.fromkeys(("image_directory", "video_directory", "path"), "image_dir"),
    **dict.fromkeys(("control_directory", "control_path"), "conditioning_data_dir"),
}
_TYPES = {
    **dict.fromkeys(("image_dir", "metadata_file", "conditioning_data_dir", "mask_path", "class_tokens"), str),
    **dict.fromkeys(("caption_extension", "caption_prefix", "caption_suffix"), str),
    **dict.fromkeys(("is_reg", "enable_wildcard", "alpha_mask"), bool),
    "num_repeats": int,
}


@dataclass(frozen=True)
class DatasetToml(Source):
    """The subsets of an sd-scripts dataset config, with their repeats, class tokens and `is_reg`."""

    path: PathLike
    allow_outside: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        return str(self.path)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        path, ids, items = place_at("The source", self.path), UniqueIds(), []
        subsets = _subsets(path, scan)
        scan.note(f"a dataset config of {counted(len(subsets), 'subset')}")
        if unused := sorted({name for subset in subsets for name in subset} - _TYPES.keys()):
            scan.note(f"left to the build's and the loader's own options: {listed(unused, 20)}")
        folders = [_located(path, subset["image_dir"]) for subset in subsets]
        for number, (subset, folder) in enumerate(zip(subsets, folders, strict=True), 1):
            prefix = inside(path.parent, str(folder)) or folder.absolute().name
            part = Scan(scan.memo, scan.cache, scan.cores)
            for item in all_items(self._folder(path, folder, subset), part):
                home, item.id = (folder / item.id).parent, f"{prefix}/{item.id}"
                if home != folder and "metadata_file" not in subset:  # sd-scripts lists a folder's own files only
                    if home not in folders:
                        scan.warn(item.id, "ignored: in a folder below image_dir")
                    continue
                around = subset.get("caption_prefix"), subset.get("caption_suffix")
                texts = (" ".join(filter(None, (around[0], text, around[1]))) for text in item.captions or [""])
                item.id, item.captions = ids.claim(item.id, f"subset {number}"), tuple(filter(None, texts))
                item.repeats = whole_number("num_repeats", subset.get("num_repeats", 1), 0)
                item.metadata = (item.metadata or {}) | {"is_reg": subset.get("is_reg", False)}
                items.append(item)
            for id, reason, kind in part.rejected:
                scan.reject(ids.claim(f"{prefix}/{id}", f"subset {number}"), reason, kind)
            scan.warnings += [warning._replace(id=f"{prefix}/{warning.id}") for warning in part.warnings]
        return batched(sorted(items, key=lambda item: item.id))

    def _folder(self, path: Place, folder: Place, subset: dict[str, Any]) -> Folder:
        captions, masks, control = (
            _located(path, subset[name]) if name in subset else None
            for name in ("metadata_file", "mask_path", "conditioning_data_dir")
        )
        return Folder(
            folder,
            captions,
            "alpha" if subset.get("alpha_mask") else masks,
            subset.get("class_tokens", ""),
            classes=False,
            control=control,
            lines="alternatives" if subset.get("enable_wildcard") else "first",
            caption_extension=subset.get("caption_extension"),
            splits=False,
            allow_outside=self.allow_outside,
        )


def _located(config: Place, name: str) -> Place:
    """Beside the config or, as the trainers have it, from the working folder."""
    given = place_at(name, tidy(name) or ".")
    for path in [given] if isinstance(given, Remote) else (config.parent / given, given):
        if path.exists():
            return place_at(name, full_name(path))
    raise NotFoundError(f"{config}: {name} does not exist. Check the path.")


def _subsets(path: Place, scan: Scan) -> list[dict[str, Any]]:
    """Each with what it inherits from its dataset and from [general]."""
    try:
        table = tomllib.loads(read_text(path, scan))
        merged = [
            table.get("general", {}) | dataset | subset
            for dataset in table.get("datasets", table.get("directory", []))
            for subset in dataset.get("subsets", [{}])
        ]
    except (tomllib.TOMLDecodeError, Unusable, RecursionError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: not a dataset config ({gist(error)}). A path with backslashes goes in 'single quotes'."
        ) from error
    subsets = [{_SPELLINGS.get(key, key): value for key, value in each.items() if key != "subsets"} for each in merged]
    if not subsets or not all(subset.get("image_dir") for subset in subsets):
        raise InputError(
            f"{path}: each [[datasets.subsets]] needs an image_dir. prebake's own file goes after --config."
        )
    for name, value in (pair for subset in subsets for pair in subset.items()):
        if name in _TYPES and type(value) is not _TYPES[name]:
            raise InputError(f"{path}: {name} must be {_TYPES[name].__name__}, not {value!r}.")
    return subsets
