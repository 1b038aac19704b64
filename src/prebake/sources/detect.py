"""The source that a path stands for."""

import inspect
import os
import pathlib
import re
from contextlib import suppress
from typing import Any

from prebake.errors import InputError, listed, one_of
from prebake.sources import webdataset
from prebake.sources.base import Scan, Source
from prebake.sources.cifar import Cifar, is_cifar
from prebake.sources.coco import Coco
from prebake.sources.fields import MEDIA
from prebake.sources.folder.source import Folder
from prebake.sources.parquet import Parquet
from prebake.sources.paths import Place, place_at, read_range
from prebake.sources.trainers.dataset_toml import DatasetToml
from prebake.sources.walk import Tree
from prebake.store.storage.base import PathLike

LAYOUTS: dict[str, Any] = {
    "folder": Folder,
    "coco": Coco,
    "webdataset": webdataset.WebDataset,
    "parquet": Parquet,
    "cifar": Cifar,
    "toml": DatasetToml,
}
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
    path = place_at("The source", source)
    found = _coco_files(path) if layout in (None, "coco") else {}
    if layout is None:
        coco = "instances" in options or "categories" in options or (found and options.keys() <= _options("coco"))
        layout = "coco" if coco else _layout(path)
    if unknown := options.keys() - _options(one_of("layout", layout, LAYOUTS)):
        raise InputError(f"{source} is read as {layout}, which takes no {listed(sorted(unknown))}. See --layout.")
    if layout == "coco":
        source, options = path / "images" if found and (path / "images").is_dir() else path, found | options
    return LAYOUTS[layout](source, **options)  # type: ignore[no-any-return]


def _options(layout: str) -> set[str]:
    return set(inspect.signature(LAYOUTS[layout]).parameters)


def _layout(path: Place) -> str:
    if isinstance(path, pathlib.Path) and is_cifar(path):
        return "cifar"
    names = [path.name.lower()]
    if path.is_dir():
        names = []
        for _, extension, relative, _ in Tree(path, Scan()):
            if extension in MEDIA:
                return "folder"
            names.append(relative.lower())
    for layout, endings in (("webdataset", (*webdataset.ENDINGS, ".tar.xz", ".tar.bz2")), ("parquet", (".parquet",))):
        if any(name.endswith(endings) for name in names):
            return layout
    return "toml" if path.suffix.lower() == ".toml" and not path.is_dir() else "folder"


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
        if files := list(filter(_is_coco, files)):
            found[kind] = files
    return found


def _is_coco(path: Place) -> bool:
    with suppress(OSError):
        return bool(_COCO_START.search(read_range(os.fspath(path), 0, 4096).replace(b"\0", b"")))
    return False
