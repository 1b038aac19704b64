"""A scene's views, as a grid of tiles."""

from collections.abc import Callable, Mapping, Sequence

import torch
from PIL import Image

from prebake.maintenance.report.markup import Html, tag
from prebake.maintenance.report.pictures import data_url, to_image
from prebake.store.format.schema import Column

_MOST_VIEWS, _SIDE = 8, 144
_DEPTH_RAMP = torch.tensor([[253, 231, 160], [240, 130, 60], [170, 45, 110], [70, 20, 110], [15, 10, 50]]) / 255

Tile = tuple[str, Image.Image, bool]  # a label, the picture, and whether its cells should stay square


def depth_pictures(depth: torch.Tensor) -> list[Image.Image]:
    """Light is near. One scale serves all views, and black is where nothing was hit."""
    depth = depth.float().nan_to_num(0, 0, 0)
    seen = depth[depth > 0] if (depth > 0).any() else depth
    steps = ((depth - seen.min()) / (seen.max() - seen.min()).clamp(min=1e-9)).clamp(0, 1) * (len(_DEPTH_RAMP) - 1)
    low = steps.long().clamp(max=len(_DEPTH_RAMP) - 2)
    colours = torch.lerp(_DEPTH_RAMP[low], _DEPTH_RAMP[low + 1], (steps - low)[..., None]) * (depth > 0)[..., None]
    return [to_image(view) for view in colours.movedim(-1, 1)]


def scene_stage(
    columns: Sequence[Column], tensors: Mapping[str, torch.Tensor], encoded: Callable[[Column, torch.Tensor], Tile]
) -> Html | None:
    """A line for each column, and in it a tile for each view."""
    lines: list[list[Tile]] = []
    for column in sorted(columns, key=lambda each: each.role in ("latents", "features")):
        name, views = column.name, tensors[column.name][:_MOST_VIEWS]
        if column.role in ("latents", "features"):
            lines.append([encoded(column, view) for view in views])
        elif views.ndim == 3:
            lines.append([(name, picture, False) for picture in depth_pictures(views)])
        elif name == "normal" and views.is_floating_point():
            lines.append([(name, to_image((view + 1) / 2 * view.any(0)), False) for view in views])
        else:
            lines.append([(name, to_image(view), False) for view in views])
    if not lines:
        return None
    figures = (
        tag(
            "figure",
            tag("img.blocky" if blocky else "img", src=data_url(image, blocky, _SIDE), alt=f"{label}, view {at}"),
            None if at else tag("figcaption", label),
            style=f"--shape:{image.width / image.height:.4f}",
        )
        for line in lines
        for at, (label, image, blocky) in enumerate(line)
    )
    return tag("div.stage.views", figures, style=f"--views:{len(lines[0])}")
