"""The source that a path stands for."""

import inspect
import os
import pathlib
import re
from collections.abc import Set
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any

from prebake.errors import InputError, listed, one_of
from prebake.sources import webdataset
from prebake.sources.base import Scan, Source
from prebake.sources.captions import sidecars
from prebake.sources.cifar import Cifar, is_cifar
from prebake.sources.coco import Coco, CocoTree
from prebake.sources.fields import names_a_picture
from prebake.sources.folder.source import Folder
from prebake.sources.parquet import Parquet, picture_rows
from prebake.sources.paths import Place, place_at, read_range
from prebake.sources.patterns import with_slashes
from prebake.sources.sniffing import SURELY_MEDIA
from prebake.sources.tars import member_names
from prebake.sources.trainers.dataset_toml import DatasetToml
from prebake.sources.walk import Tree, match_key
from prebake.store.format.request import DETECTED, Call
from prebake.store.storage.base import PathLike

LAYOUTS: dict[str, Any] = {
    "folder": Folder,
    "coco": Coco,
    "webdataset": webdataset.WebDataset,
    "parquet": Parquet,
    "cifar": Cifar,
    "toml": DatasetToml,
}
_SHARDS = {"webdataset": (*webdataset.ENDINGS, ".tar.xz", ".tar.bz2"), "parquet": (".parquet",)}
_MANY_PICTURES = 1000  # so many loose ones are the data set, whatever lies beside them
_COCO_START = re.compile(rb'"(info|licenses)"\s*:\s*[\[{]|"(images|annotations|categories)"\s*:\s*\[\s*\{')


def as_source(source: Source | PathLike) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        return detect_source(source)
    raise InputError(
        f"source must be a path or one of prebake.sources, not {type(source).__name__}. "
        "A data set goes in sources.Dataset, and tensors in sources.Tensors."
    )


def detect_source(source: PathLike, layout: str | None = None, **options: Any) -> Source:
    found = _detected(source, layout, options)
    found._remember(Call(DETECTED, {"source": source, "layout": layout, **options}))
    return found


def layout_of(source: Source) -> str | None:
    return next((name for name, layout in LAYOUTS.items() if isinstance(source, layout)), None)


def _detected(source: PathLike, layout: str | None, options: dict[str, Any]) -> Source:
    path = place_at("The source", source)
    # Every layout can do without references, whichever option says so.
    without_references = options.get("references") is False or options.get("reference_columns") == []
    if without_references:
        options = {name: value for name, value in options.items() if not name.startswith("reference")}
    found = _coco_files(path) if layout in (None, "coco") else {}
    if layout is None:
        coco = "instances" in options or "categories" in options or (found and options.keys() <= _options("coco"))
        layout = "coco" if coco else _layout(path, options.keys())
    if unknown := options.keys() - _options(one_of("layout", layout, LAYOUTS)):
        by_column = "references" in unknown and "reference_columns" in _options(layout)
        advice = "Name their column (--reference-column)" if by_column else "See --layout"
        if unknown == {"captions"}:
            advice = "To replace its captions from a table, give --caption-fixes"
        raise InputError(f"{source} is read as {layout}, which takes no {listed(sorted(unknown))}. {advice}.")
    if without_references and "reference_columns" in _options(layout):
        options["reference_columns"] = []
    if layout == "coco":
        options = found | options
        if found and (path / "images").is_dir():
            return CocoTree(path / "images", top=path, **options)
    return LAYOUTS[layout](source, **options)  # type: ignore[no-any-return]


def _options(layout: str) -> set[str]:
    return set(inspect.signature(LAYOUTS[layout]).parameters)


def _layout(path: Place, options: Set[str]) -> str:
    if isinstance(path, pathlib.Path) and is_cifar(path):
        return "cifar"
    if path.is_dir():
        return _layout_of_folder(path, options)
    return _shard_layout(path.name) or ("toml" if path.suffix.lower() == ".toml" else "folder")


def _shard_layout(name: str) -> str | None:
    return next((layout for layout, endings in _SHARDS.items() if name.lower().endswith(endings)), None)


def _layout_of_folder(folder: Place, options: Set[str]) -> str:
    """Whichever holds more pictures: the folder itself, or one kind of shard."""
    pictures = []
    texts = set()
    shards: dict[str, list[str]] = {layout: [] for layout in _SHARDS}
    for stem, extension, relative, path, _ in Tree(folder, Scan()).found():
        if extension in SURELY_MEDIA:
            pictures.append(stem)
            if len(pictures) >= _MANY_PICTURES:
                return "folder"
        elif f".{extension}" in sidecars.ENDINGS:
            texts.add(stem)
        elif layout := _shard_layout(relative):
            shards[layout].append(path)
    # A picture with a caption is hardly a stray, and the archive beside it may be an older copy.
    loose = sum(10 if stem in texts else 1 for stem in pictures)
    present = [layout for layout, paths in shards.items() if paths]
    if not pictures and len(present) == 1:
        return present[0]
    for layout in present:
        in_order = sorted(shards[layout], key=with_slashes)
        if options <= _options(layout) and _holds_more(layout, in_order, pictures, loose):
            return layout
    return present[0] if present and not pictures else "folder"


def _holds_more(layout: str, paths: list[str], stems: list[str], count: int) -> bool:
    """Never an archive that the loose pictures, whose `stems` these are, were unpacked from."""
    if layout == "parquet":
        return any(total > count for total in accumulate(map(picture_rows, paths)))
    names = (name.rpartition("/")[2] for path in paths for name in member_names(path))
    pictures = (name for name in names if names_a_picture(name) and not name.startswith("."))
    packed = [match_key(name.rpartition(".")[0]) for name in islice(pictures, 10 * count + 1)]
    return len(packed) > count and {stem.rpartition("/")[2] for stem in stems}.isdisjoint(packed)


def _coco_files(folder: Place) -> dict[str, list[Place]]:
    """COCO's files in a folder or its `annotations`, for the pictures that are there."""
    if not folder.is_dir():
        return {}
    found: dict[str, list[Place]] = {}
    for kind in ("captions", "instances"):
        files: list[Place] = [folder / f"{kind}.json", folder / "annotations" / f"{kind}.json"]
        parts: list[Place] = [*folder.glob(f"annotations/{kind}_*.json")]
        for file in sorted(parts, key=str):
            part = file.stem.partition("_")[2]
            if (folder / part).is_dir() or (folder / "images" / part).is_dir():
                files.append(file)
        if files := list(filter(is_coco, files)):
            found[kind] = files
    return found


def is_coco(path: Place) -> bool:
    with suppress(OSError):
        return bool(_COCO_START.search(read_range(os.fspath(path), 0, 4096).replace(b"\0", b"")))
    return False
