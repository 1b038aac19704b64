"""Tensors as small pictures."""

import base64
import io
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

SIDE = 320
_STRIP = 4  # frames shown of a clip


def data_url(image: Image.Image, blocky: bool = False, side: int = SIDE) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    image.save(file, "WEBP", quality=78, lossless=blocky and (max(image.size) <= 40 or image.mode == "RGBA"))
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def to_image(planes: torch.Tensor) -> Image.Image:
    """From (C, H, W): uint8, or floats from 0 to 1."""
    if planes.dtype != torch.uint8:
        planes = (planes.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    planes = planes[:3] if len(planes) >= 3 else planes[:1].expand(3, -1, -1)
    return Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())


def mask_overlay(mask: torch.Tensor) -> Image.Image:
    """A tint with a firm edge, so that the picture stays visible under it."""
    cover = mask.float()[None, None].repeat_interleave(scale := max(1, SIDE // max(mask.shape)), 2)
    cover = cover.repeat_interleave(scale, 3)
    inside = (cover >= 0.5).float()
    edge = inside + torch.nn.functional.max_pool2d(-inside, 3, 1, 1)
    alpha = to_image(torch.maximum(cover * 0.2, edge * 0.95)[0]).getchannel(0)
    overlay = Image.new("RGB", alpha.size, (255, 45, 125))
    overlay.putalpha(alpha)
    return overlay


def spaced(count: int, most: int = _STRIP) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()))


def some_of(vectors: torch.Tensor) -> torch.Tensor:
    return vectors[torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))[:384]].float()


def token_grid(tokens: torch.Tensor, aspect: float) -> torch.Tensor:
    """(N, D) as (D, rows, columns), in the grid nearest to `aspect`, which is width over height."""
    count = len(tokens)
    rows = min(
        (each for each in range(1, count + 1) if count % each == 0),
        key=lambda each: abs(math.log(count / each**2 / aspect)),
    )
    return tokens.T.reshape(-1, rows, count // rows)


class Palette:
    """Three principal components of `samples` as colours."""

    def __init__(self, samples: Sequence[torch.Tensor]) -> None:
        vectors = torch.cat(list(samples)).float().nan_to_num()
        self._mean = vectors.mean(0)
        centred = vectors - self._mean
        axes = torch.linalg.svd(centred, full_matrices=False).Vh.T
        self._axes = axes[:, [min(at, axes.shape[1] - 1) for at in range(3)]]
        self._low, self._high = (centred @ self._axes).quantile(torch.tensor([0.02, 0.98]), dim=0)

    def paint(self, planes: torch.Tensor) -> Image.Image:
        colours = (planes.float().permute(1, 2, 0) - self._mean) @ self._axes
        return to_image(((colours - self._low) / (self._high - self._low).clamp(min=1e-9)).permute(2, 0, 1))
