"""bevy_zeroverse's chunks, with their poses as prebake's scenes have them."""

from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import torch

from prebake.compat._chunks import chunk_paths, chunk_samples
from prebake.compat.importers._base import Original
from prebake.errors import InputError
from prebake.media.limits import Unusable
from prebake.sources.base import Item, Scan

_PICTURES = ("color", "depth", "normal")
_POSES = ("view_from_world", "world_from_view")  # either name holds camera-to-world, transposed
_MEANINGS = {"depth": "sRGB of 1 / z, and not a distance", "normal": "sRGB of n / 2 + 0.5, and not a unit vector"}


class Chunks(Original):
    tool = "bevy_zeroverse"
    roles: ClassVar[dict[str, str]] = {"color": "pixels"}

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._samples = lru_cache(maxsize=2)(chunk_samples)
        self._places: list[tuple[Path, int]] = []
        self._unreadable = []
        for chunk in chunk_paths(path):
            try:
                self._places += [(chunk, at) for at in range(len(self._samples(chunk)))]
            except InputError as error:
                self._unreadable.append((chunk.name, str(error).removeprefix(f"{chunk}: ").rstrip(".")))
        self.ids = [f"{chunk.name.partition('.')[0]}/{at}" for chunk, at in self._places]
        if len(set(self.ids)) < len(self.ids):
            raise InputError(f"{path} has a chunk both plain and compressed. Remove one of the two.")

    def _row(self, index: int) -> dict[str, Any]:
        chunk, at = self._places[index]
        row = {name: values.clone() for name, values in self._samples(chunk)[at].items()}
        if "color" not in row or row["color"].ndim != 4 or row["color"].shape[-1] not in (3, 4):
            raise Unusable("it has no color of the shape (V, H, W, 4)")
        for name in filter(row.__contains__, _PICTURES):
            if row[name].ndim == 4:
                row[name] = row[name][..., 0] if row[name].shape[-1] == 1 else row[name][..., :3].movedim(-1, 1)
        if poses := [row.pop(name) for name in _POSES if name in row]:
            row |= _poses(poses[0].float().mT)
        if "fovy" in row:
            row["fovy"] = row["fovy"].float().reshape(len(row["color"]))
            row["intrinsics"] = _intrinsics(row["fovy"], *row["color"].shape[-2:])
        return row

    def _form(self, name: str, values: torch.Tensor) -> str:
        """Padding would make up cameras."""
        return f"{len(values)} views of {values.dtype}" if name == "color" else super()._form(name, values)

    def finish(self, items: list[Item], scan: Scan) -> None:
        for id, reason in self._unreadable:
            scan.reject(id, reason)
        if items:
            row = self[self.ids.index(items[0].id)]
            scan.views = tuple(row["color"].shape)
            scan.viewless = {name for name, values in row.items() if values.shape[:1] != scan.views[:1]} | {"aabb"}
            pictures = (name for name in _MEANINGS if name in row and row[name].dtype == torch.uint8)
            for name in pictures:
                scan.warn(name, f"it is kept as that tool's picture: {_MEANINGS[name]}")


def _poses(world_from_view: torch.Tensor) -> dict[str, torch.Tensor]:
    last = torch.tensor([0.0, 0, 0, 1])
    if world_from_view.shape[1:] != (4, 4) or not torch.allclose(world_from_view[:, 3], last, atol=1e-4):
        raise Unusable("its poses are not that tool's, which have the position in m[3, :3]")
    inverse = torch.linalg.inv(world_from_view.double()).float()
    return {"world_from_view": world_from_view, "view_from_world": inverse}


def _intrinsics(fovy: torch.Tensor, height: int, width: int) -> torch.Tensor:
    matrices = torch.tensor([[0, 0, width / 2], [0, 0, height / 2], [0, 0, 1]]).repeat(len(fovy), 1, 1)
    matrices[:, 0, 0] = matrices[:, 1, 1] = (height / 2 / (fovy.double() / 2).tan()).float()
    return matrices
