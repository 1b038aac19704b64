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
_MOST_VECTORS = 384  # sampled from one row


def data_url(image: Image.Image, blocky: bool = False, side: int = SIDE) -> str:
    image = image.copy()
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    lossless = blocky and (max(image.size) <= 40 or image.mode == "RGBA")
    file = io.BytesIO()
    image.save(file, "WEBP", quality=78, lossless=lossless)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def to_image(planes: torch.Tensor) -> Image.Image:
    """From (C, H, W): uint8, or floats from 0 to 1."""
    if planes.dtype != torch.uint8:
        planes = (planes.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    planes = planes[:3] if len(planes) >= 3 else planes[:1].expand(3, -1, -1)
    return Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())


def mask_overlay(mask: torch.Tensor) -> Image.Image:
    """A tint with a firm edge, so that the picture stays visible under it."""
    scale = max(1, SIDE // max(mask.shape))
    cover = mask.float()[None, None].repeat_interleave(scale, 2).repeat_interleave(scale, 3)
    inside = (cover >= 0.5).float()
    edge = inside + torch.nn.functional.max_pool2d(-inside, 3, 1, 1)
    alpha = to_image(torch.maximum(cover * 0.2, edge * 0.95)[0]).getchannel(0)
    overlay = Image.new("RGB", alpha.size, (255, 45, 125))
    overlay.putalpha(alpha)
    return overlay


def spaced(count: int, most: int = _STRIP) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()))


def some_of(vectors: torch.Tensor) -> torch.Tensor:
    order = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
    return vectors[order[:_MOST_VECTORS]].float()


def token_grid(tokens: torch.Tensor, aspect: float) -> torch.Tensor:
    """(N, D) as (D, rows, columns), in the grid nearest to `aspect`, which is width over height."""
    count = len(tokens)
    divisors = [rows for rows in range(1, count + 1) if count % rows == 0]
    rows = min(divisors, key=lambda rows: abs(math.log(count / rows**2 / aspect)))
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
        span = (self._high - self._low).clamp(min=1e-9)
        return to_image(((colours - self._low) / span).permute(2, 0, 1))
