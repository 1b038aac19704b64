"""Seeded multi-view scenes, and the geometry of their cameras."""

from typing import TYPE_CHECKING

from prebake._lazy import resolve as _resolve

if TYPE_CHECKING:
    from prebake.scenes.dataset import Scenes
    from prebake.scenes.projection import plucker, rays, to_opencv, world_points

__all__ = ["Scenes", "plucker", "rays", "to_opencv", "world_points"]

# The rendering processes import this package too, and need no torch.
_HOMES = dict.fromkeys(__all__, "projection") | {"Scenes": "dataset"}


def __getattr__(name: str) -> object:
    return _resolve(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__
