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


def data_url(image: Image.Image, blocky: bool = False) -> str:
    image, file = image.copy(), io.BytesIO()
    image.thumbnail((SIDE, SIDE), Image.Resampling.LANCZOS)
    image.save(file, "WEBP", quality=78, lossless=blocky and max(image.size) <= 40)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"


def to_image(planes: torch.Tensor) -> Image.Image:
    """From (C, H, W): uint8, or floats from 0 to 1."""
    if planes.dtype != torch.uint8:
        planes = (planes.float().nan_to_num().clamp(0, 1) * 255).round().byte()
    planes = planes[:3] if len(planes) >= 3 else planes[:1].expand(3, -1, -1)
    return Image.fromarray(planes.permute(1, 2, 0).contiguous().numpy())


def mask_overlay(mask: torch.Tensor) -> Image.Image:
    alpha = to_image(mask.float()[None] * 0.55).getchannel(0)
    overlay = Image.new("RGB", alpha.size, (255, 45, 125))
    overlay.putalpha(alpha)
    return overlay


def spaced(count: int, most: int = _STRIP) -> list[int]:
    return sorted(set(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()))


def token_grid(tokens: torch.Tensor, aspect: float) -> torch.Tensor:
    """(N, D) as (D, rows, columns), in the grid nearest to `aspect`, which is width over height."""
    count = len(tokens)
    rows = min(
        (each for each in range(1, count + 1) if count % each == 0),
        key=lambda each: abs(math.log(count / each**2 / aspect)),
    )
    return tokens.T.reshape(-1, rows, count // rows)


class Palette:
    """Three principal components as colours, the same for every row."""

    def __init__(self, samples: Sequence[torch.Tensor]) -> None:
        vectors = torch.cat(list(samples)).float().nan_to_num()
        self._mean = vectors.mean(0)
        centred = vectors - self._mean
        axes = torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)
        self._axes = axes[:, [min(at, axes.shape[1] - 1) for at in range(3)]]
        self._low, self._high = (centred @ self._axes).quantile(torch.tensor([0.02, 0.98]), dim=0)

    def paint(self, planes: torch.Tensor) -> Image.Image:
        colours = (planes.float().permute(1, 2, 0) - self._mean) @ self._axes
        return to_image(((colours - self._low) / (self._high - self._low).clamp(min=1e-9)).permute(2, 0, 1))
