"""Glimpses that are sharp at a fixation and coarse around it, and the weights of tokens near one."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from prebake.errors import InputError, one_of, positive, whole_number
from prebake.geometry.cache import TensorCache
from prebake.geometry.pyramids import bands_of, gaussian_pyramid
from prebake.geometry.tables import Grid, fovea_grid, fovea_jitter, level_coords

MODES = ("warped", "patched")
SIGMAS = 0.03, 0.5  # over which the blend of levels widens
_EPS = 1e-6
_ALIASING = 1.25  # source pixels to an output pixel
_WINDOW = 3  # levels


class FoveatedSampler:
    """Builds a batch's pyramid once, and then gives `patch` x `patch` glimpses of it at any fixations.

    Args:
        images: Floating-point (B, C, H, W), or the list that `gaussian_pyramid` makes of them.
        levels: The most levels to build.
        mode: "warped" spaces samples as a normal's quantiles. "patched" cuts even windows from two levels.
        laplacian: Sum the Laplacian bands at each sample. Otherwise, read the stacked Gaussian levels.
        subsamples: n, for n x n samples in each pixel of a warped glimpse that would alias.
        radius_scale: A glimpse reaches this many sigmas from its centre.
    """

    def __init__(
        self,
        images: torch.Tensor | Sequence[torch.Tensor],
        patch: int,
        levels: int = 4,
        *,
        mode: str = "warped",
        laplacian: bool = True,
        subsamples: int = 1,
        radius_scale: float = 1.0,
        cache: TensorCache | None = None,
    ) -> None:
        self._patch = whole_number("patch", patch)
        self._warped = one_of("mode", mode, MODES) == "warped"
        self._laplacian = laplacian
        self._radius_scale = positive("radius_scale", radius_scale)
        given = [images] if isinstance(images, torch.Tensor) else list(images)
        if not given or not all(
            torch.is_tensor(level) and level.is_floating_point() and level.ndim == 4 for level in given
        ):
            raise InputError("A FoveatedSampler takes floating-point images (B, C, H, W). Divide uint8 pixels by 255.")
        # 16 bits cannot address a picture's pixels.
        self._dtype = given[0].dtype
        dtype = torch.promote_types(given[0].dtype, torch.float32)
        given = [level.to(dtype) for level in given]
        gaussian = gaussian_pyramid(given[0], levels) if isinstance(images, torch.Tensor) else given
        self._levels = bands_of(gaussian) if laplacian else gaussian
        device = given[0].device
        self._points = fovea_grid(patch, device=device, dtype=dtype, cache=cache)
        if whole_number("subsamples", subsamples) > 1 and self._warped:
            jitter = fovea_jitter(patch, subsamples, device=device, dtype=dtype, cache=cache).batched
            self._points = torch.cat([self._points, self._points + jitter[:, 0]])

    def __call__(self, mu: torch.Tensor, sigma: torch.Tensor, radius: torch.Tensor | None = None) -> torch.Tensor:
        """(B, C, P, P) from `mu` (B, 2) and `sigma` (B, 1), or (B, K, C, P, P) from (B, K, 2) and (B, K, 1).

        `sigma` and `radius` are shares of the shorter side. It is differentiable in them, in `mu` and in the images.
        """
        rows, channels = self._levels[0].shape[:2]
        if mu.ndim not in (2, 3) or len(mu) != rows:
            raise InputError(f"mu must be ({rows}, 2) or ({rows}, K, 2), not {tuple(mu.shape)}.")
        # From here the axes are: row, fixation, subsample, y, x, and (x, y) or the level.
        centre = _centre(mu).to(self._points).clamp(_EPS, 1 - _EPS).reshape(rows, -1, 1, 1, 1, 2)
        spread = _scalar("sigma", sigma, mu).to(centre).reshape(rows, -1, 1, 1, 1, 1)
        reach = spread * self._radius_scale if radius is None else _scalar("radius", radius, mu).to(centre)
        reach = reach.reshape(spread.shape).clamp(_EPS, 1 - _EPS)
        spread = torch.where(spread > reach, reach, spread.clamp(min=_EPS))
        values = self._warp(centre, spread, reach) if self._warped else self._windows(centre, reach)
        return values.movedim(1, 2).reshape(*mu.shape[:-1], channels, self._patch, self._patch).to(self._dtype)

    def _warp(self, centre: torch.Tensor, sigma: torch.Tensor, radius: torch.Tensor) -> torch.Tensor:
        height, width = self._levels[0].shape[-2:]
        pixels = sigma * min(height, width)
        top = len(self._levels) - 1
        offsets, slopes = warp(self._points, radius / sigma)
        scale = slopes.amax(-1, keepdim=True) * pixels / max(self._patch / 2, 1)
        squares = torch.maximum(offsets.square().sum(-1, keepdim=True), (scale / _ALIASING).square())
        gaps = (squares.clamp(min=1).log2() / 2).clamp(max=top) - torch.arange(top + 1, device=centre.device)
        weights = _blend(gaps, sigma).exp() * (gaps.abs() <= _WINDOW)
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=_EPS)
        if self._laplacian:
            weights = weights.cumsum(-1)  # a band is part of its own level and of every finer one
        places = centre + _shares(offsets * pixels, self._levels[0])
        weighted = [_read(level, places) * weights[:, None, ..., number] for number, level in enumerate(self._levels)]
        values = torch.stack(weighted).sum(0)
        if len(self._points) == 1:
            return values[:, :, :, 0]
        return torch.where(scale[:, None, :, 0, ..., 0] > _ALIASING, values[:, :, :, 1:].mean(3), values[:, :, :, 0])

    def _windows(self, centre: torch.Tensor, radius: torch.Tensor) -> torch.Tensor:
        position = radius[:, None, ..., 0] * (len(self._levels) - 1)
        parts = []
        for at, level in enumerate(self._levels):
            places = centre + _shares(self._points * (self._patch / 2), level)
            bands = self._levels[at : None if self._laplacian else at + 1]
            parts += [_read(band, places) * (1 - (position - at).abs()).clamp(min=0) for band in bands]
        return torch.stack(parts).sum(0)[:, :, :, 0]


def warp(points: torch.Tensor, reach: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The quantiles of a unit normal cut off at `reach`, for points from -1 to 1, and their derivative."""
    mass = (reach / math.sqrt(2)).erf().clamp(max=0.999)
    z = (mass * points.clamp(-1, 1)).erfinv()
    return math.sqrt(2) * z, math.sqrt(math.pi / 2) * mass * z.square().exp()


def blend_width(sigma: torch.Tensor) -> torch.Tensor:
    """In levels."""
    return torch.exp2(3 * ((sigma - SIGMAS[0]) / (SIGMAS[1] - SIGMAS[0])).clamp(0, 1) - 2)


def _blend(gaps: torch.Tensor, sigma: torch.Tensor) -> torch.Tensor:
    return (gaps / blend_width(sigma)).square() * -0.5


def _shares(offsets: torch.Tensor, level: torch.Tensor) -> torch.Tensor:
    return torch.stack([offsets[..., 0] / level.shape[-1], offsets[..., 1] / level.shape[-2]], -1)


def _read(level: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    values = functional.grid_sample(level, 2 * places.flatten(1, 3) - 1, padding_mode="border", align_corners=False)
    return values.view(*level.shape[:2], *places.shape[1:-1])


def _centre(mu: torch.Tensor) -> torch.Tensor:
    if mu.shape[-1:] != (2,):
        raise InputError(f"mu must have (x, y) as its last axis, not the shape {tuple(mu.shape)}.")
    return mu


def _scalar(name: str, values: torch.Tensor, mu: torch.Tensor) -> torch.Tensor:
    if values.shape not in (mu.shape[:-1], (*mu.shape[:-1], 1)):
        raise InputError(f"{name} must be {(*mu.shape[:-1], 1)}, one for each mu, not {tuple(values.shape)}.")
    return values.reshape(*mu.shape[:-1], 1)


def token_weights(
    grids: Sequence[Grid],
    mu: torch.Tensor,
    sigma: torch.Tensor,
    *,
    mode: str = "warped",
    radius_scale: float = 1.0,
    cache: TensorCache | None = None,
) -> list[torch.Tensor]:
    """How much a fixation reads from, and writes to, each token of a pyramid: (..., h * w) for each grid.

    `mu` is (..., 2) and `sigma` (..., 1). The weights of all levels together sum to 1, however small the fovea.
    """
    warped = one_of("mode", mode, MODES) == "warped"
    dtype = torch.promote_types(_centre(mu).dtype, torch.float32)
    if not grids:
        raise InputError("token_weights needs at least one grid.")
    tables = [level_coords(*grid, device=mu.device, dtype=dtype, cache=cache) for grid in grids]
    levels = torch.cat([torch.full_like(table[:, 0], at) for at, table in enumerate(tables)])
    spread = (_scalar("sigma", sigma, mu).to(dtype) * positive("radius_scale", radius_scale)).clamp(min=_EPS)
    squares = (torch.cat(tables) - mu[..., None, :]).square().sum(-1)
    detail = (((squares + _EPS) / spread.square()).clamp(min=1).log2() / 2).clamp(max=len(grids) - 1)
    logits = squares / (-2 * (spread.square() + _EPS))
    if warped:
        logits = logits + _blend(detail - levels, spread)
        barred = (detail - levels).abs() > _WINDOW
    else:
        barred = (detail + 0.5).floor() != levels
    weights = logits.masked_fill(barred & ~barred.all(-1, keepdim=True), -math.inf).softmax(-1)
    return list(weights.to(mu.dtype).split_with_sizes([len(table) for table in tables], -1))
