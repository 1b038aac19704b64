"""A scene's views, as a grid of tiles."""

from collections.abc import Callable, Mapping, Sequence

import torch
from PIL import Image

from prebake.maintenance.report.pictures import data_url, to_image
from prebake.maintenance.report.stage import Figure, Stage, Tile
from prebake.store.format.schema import Column

_MOST_VIEWS = 8
_SIDE = 144
_ENCODED = ("latents", "features")
_DEPTH_RAMP = torch.tensor([[253, 231, 160], [240, 130, 60], [170, 45, 110], [70, 20, 110], [15, 10, 50]]) / 255


def depth_pictures(depth: torch.Tensor) -> list[Image.Image]:
    """Light is near. One scale serves all views, and black is where nothing was hit."""
    depth = depth.float().nan_to_num(0, 0, 0)
    hit = depth > 0
    seen = depth[hit] if hit.any() else depth
    span = (seen.max() - seen.min()).clamp(min=1e-9)
    steps = ((depth - seen.min()) / span).clamp(0, 1) * (len(_DEPTH_RAMP) - 1)
    low = steps.long().clamp(max=len(_DEPTH_RAMP) - 2)
    colours = torch.lerp(_DEPTH_RAMP[low], _DEPTH_RAMP[low + 1], (steps - low)[..., None]) * hit[..., None]
    return [to_image(view) for view in colours.movedim(-1, 1)]


def scene_stage(
    columns: Sequence[Column], tensors: Mapping[str, torch.Tensor], encoded: Callable[[Column, torch.Tensor], Tile]
) -> Stage:
    """A line for each column, and in it a tile for each view."""
    lines = []
    for column in sorted(columns, key=lambda column: column.role in _ENCODED):
        views = tensors[column.name][:_MOST_VIEWS]
        if column.role in _ENCODED:
            lines.append([encoded(column, view) for view in views])
        else:
            lines.append([Tile(column.name, picture) for picture in _pictures(column.name, views)])
    figures = [_figure(tile, view) for line in lines for view, tile in enumerate(line)]
    return Stage(figures, views=len(lines[0]))


def _pictures(name: str, views: torch.Tensor) -> list[Image.Image]:
    if views.ndim == 3:
        return depth_pictures(views)
    if name == "normal" and _are_vectors(views):
        return [to_image((view + 1) / 2 * view.any(0)) for view in views]  # black where nothing was hit
    return [to_image(view) for view in views]


def _are_vectors(normals: torch.Tensor) -> bool:
    """Imported normals may be colours already, n / 2 + 0.5, which are neither negative nor of unit length."""
    if not normals.is_floating_point():
        return False
    lengths = normals.float().norm(dim=1)
    return bool((normals < 0).any() or ((lengths == 0) | ((lengths - 1).abs() < 0.01)).all())


def _figure(tile: Tile, view: int) -> Figure:
    return Figure(
        url=data_url(tile.image, tile.blocky, _SIDE),
        alt=f"{tile.label}, view {view}",
        caption=tile.label if view == 0 else None,
        blocky=tile.blocky,
        aspect=tile.image.width / tile.image.height,
    )
