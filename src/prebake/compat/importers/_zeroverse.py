"""A folder of bevy_zeroverse's chunks."""

from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from prebake.compat._chunk_layouts import split_chunk
from prebake.compat._chunks import Sample, chunk_paths
from prebake.compat.importers._base import Original
from prebake.compat.importers._zeroverse_rows import (
    PICTURES,
    annotations,
    blank,
    is_of_the_scene,
    scene_row,
    time_steps,
)
from prebake.errors import InputError, listed
from prebake.media.limits import Unusable
from prebake.sources.base import Item, Scan

_EIGHT_BIT_MEANINGS = {
    "depth": "sRGB of 1 / z, and not a distance",
    "normal": "sRGB of n / 2 + 0.5, and not a unit vector",
}
_MEANINGS_SINCE_TIME = {
    "depth": "by default a share of far, and not a distance",
    "normal": "n / 2 + 0.5, and not a unit vector",
    "position": "from 0 to 1 within aabb, and not in world units",
    "optical_flow": "a colour wheel, and not vectors",
}
_CLASS_NUMBERS = (
    "each number is a place in its row's object_obb_class_names, which differ between chunks. "
    "That tool's Python writer keeps only the names of a chunk's first sample, which may not fit the others"
)
_CHUNK_NAMES = "000000.safetensors, with or without .lz4 or .zst"
_OWN_INDEX = "chunk_sizes_cache.json"


class _Place(NamedTuple):
    chunk: Path
    sample: int
    metadata: dict[str, Any]


class Chunks(Original):
    tool = "bevy_zeroverse"
    roles: ClassVar[dict[str, str]] = {"color": "pixels"}

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._split = lru_cache(maxsize=2)(split_chunk)
        self._places: list[_Place] = []
        self._unreadable: list[tuple[str, str]] = []
        self._unused: list[tuple[str, str]] = []
        self._blanks: Sample = {}
        self._has_raw_colour = False
        self._chunks = chunk_paths(path)
        for chunk in self._chunks:
            try:
                self._add(chunk)
            except Unusable as error:
                self._unreadable.append((chunk.name, str(error)))
        self.ids = [f"{place.chunk.name.partition('.')[0]}/{place.sample}" for place in self._places]
        if len(set(self.ids)) < len(self.ids):
            raise InputError(f"{path} has a chunk both plain and compressed. Remove one of the two.")

    def _add(self, path: Path) -> None:
        chunk = self._split(path)
        self._unused += [(path.name, f"its {key} is left out: {why}") for key, why in chunk.unused.items()]
        for at, sample in enumerate(chunk.samples):
            steps = time_steps(sample)
            self._places.append(_Place(path, at, sample.lists | ({"time_steps": steps} if steps else {})))
        first = chunk.samples[0]
        self._blanks = {name: blank(name, values) for name, values in annotations(first).items()} | self._blanks
        if time_steps(first) and "color" in first.tensors:
            self._has_raw_colour |= first.tensors["color"].is_floating_point()

    def _row(self, index: int) -> dict[str, Any]:
        place = self._places[index]
        sample = self._split(place.chunk).samples[place.sample]
        row = scene_row(sample)
        if self._has_raw_colour and "color" in sample.jpegs:
            row["color"] = row["color"] / 255  # a column has one dtype
        return row | {name: values for name, values in self._blanks.items() if name not in row}

    def _form(self, name: str, values: torch.Tensor) -> str:
        """Padding would make up cameras."""
        if name in ("color", "world_from_view"):
            return f"{len(values)} views of {values.dtype}"
        return super()._form(name, values)

    def finish(self, items: list[Item], scan: Scan) -> None:
        for id, reason in self._unreadable:
            scan.reject(id, reason)
        for id, reason in self._unused:
            scan.warn(id, reason)
        self._name_other_files(scan)
        if not items:
            return
        indexes = {id: index for index, id in enumerate(self.ids)}
        for item in items:
            item.metadata = self._places[indexes[item.id]].metadata or item.metadata
        first = indexes[items[0].id]
        row = self[first]
        steps = self._places[first].metadata.get("time_steps")
        _mark_views(row, scan)
        _explain(row, steps, scan)

    def _name_other_files(self, scan: Scan) -> None:
        known = {chunk.name for chunk in self._chunks}
        for path in sorted(self.path.iterdir()):
            is_the_cache = scan.cache is not None and path.resolve() == scan.cache.resolve()
            if path.name in known or path.name.startswith(".") or is_the_cache:
                continue
            if path.name == _OWN_INDEX:
                scan.note(f"{_OWN_INDEX} is not needed")
            elif ".safetensors" in path.name:
                scan.warn(path.name, f"ignored: its name is unsupported. Chunks are named as {_CHUNK_NAMES}")
            else:
                scan.warn(path.name, "ignored: not a chunk")


def _mark_views(row: Sample, scan: Scan) -> None:
    picture = next((row[name] for name in PICTURES if name in row), None)
    if picture is not None:
        scan.views = (len(picture), 3, *picture.shape[-2:])
        scan.viewless = {name for name in row if row[name].shape[:1] != scan.views[:1] or is_of_the_scene(name)}


def _explain(row: Sample, steps: int | None, scan: Scan) -> None:
    """Where a column's name would lead a reader of prebake's scenes astray."""
    if steps and steps > 1:
        scan.note(f"the views of {steps} time steps lie on one axis, step by step")
    for name, meaning in (_MEANINGS_SINCE_TIME if steps else _EIGHT_BIT_MEANINGS).items():
        if name in scan.stored and (steps or row[name].dtype == torch.uint8):
            scan.warn(name, f"it is kept as that tool's picture: {meaning}")
    if "object_obb_class_idx" in scan.stored:
        scan.warn("object_obb_class_idx", _CLASS_NUMBERS)


def refuse_other_layouts(folder: Path) -> None:
    """For a folder with no chunks, which that tool may have written all the same."""
    if meta := next(folder.glob("*/meta.safetensors"), None):
        raise InputError(
            f"{folder} has a folder for each scene, such as {meta.parent.name}. That layout of bevy_zeroverse is "
            "unsupported. Have it write chunks."
        )
    if names := sorted(path.name for path in folder.glob("*.safetensors*")):
        raise InputError(
            f"{folder} holds neither finetrainers' files nor chunks: the name of {listed(names)} is unsupported. "
            f"bevy_zeroverse's chunks are named as {_CHUNK_NAMES}."
        )
