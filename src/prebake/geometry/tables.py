"""Tables that follow from a shape. They are worked out in float64, and kept in `cache` or else in a shared one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from prebake.errors import InputError, whole_number
from prebake.geometry.cache import Device, TensorCache

Grid: TypeAlias = Sequence[int]  # (height, width)

_SHARED = TensorCache(256, 512 << 20)


class Jitter(NamedTuple):
    batched: torch.Tensor
    sequential: tuple[torch.Tensor, ...]


def level_coords(
    h: int, w: int, *, device: Device = None, dtype: torch.dtype | None = None, cache: TensorCache | None = None
) -> torch.Tensor:
    """(h * w, 2): the centre of each cell of a grid."""
    return _table(_coords, sides((h, w)), device, dtype, cache)


def upsample_weights(
    source: Grid,
    target: Grid,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    cache: TensorCache | None = None,
) -> torch.Tensor:
    """(target cells, source cells): bilinear upsampling as one dense matrix. `upsample_factors` is far smaller."""
    return _table(_dense, _growth(source, target), device, dtype, cache)


def upsample_factors(
    source: Grid,
    target: Grid,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    cache: TensorCache | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The matrices (h2, h) and (w2, w) whose Kronecker product is `upsample_weights`."""
    h, w, h2, w2 = _growth(source, target)
    return _table(_axis, (h, h2), device, dtype, cache), _table(_axis, (w, w2), device, dtype, cache)


def fovea_grid(
    patch: int, *, device: Device = None, dtype: torch.dtype | None = None, cache: TensorCache | None = None
) -> torch.Tensor:
    """(1, patch, patch, 2): a glimpse's pixel centres, from -1 to 1."""
    return _table(_grid, (whole_number("patch", patch),), device, dtype, cache)


def fovea_jitter(
    patch: int,
    subsamples: int,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    cache: TensorCache | None = None,
) -> Jitter:
    """The offsets of a regular n x n grid within one pixel of `fovea_grid`: (n * n, 1, 1, 1, 2), and its rows."""
    shape = whole_number("patch", patch), whole_number("subsamples", subsamples)
    batched = _table(_jitter, shape, device, dtype, cache)
    return Jitter(batched, batched.unbind())


def sides(grid: Grid) -> tuple[int, int]:
    if not isinstance(grid, Sequence) or len(grid) != 2:
        raise InputError(f"A grid is (height, width), not {grid!r}.")
    return whole_number("A grid's height", grid[0]), whole_number("A grid's width", grid[1])


def _growth(source: Grid, target: Grid) -> tuple[int, int, int, int]:
    (h, w), (h2, w2) = sides(source), sides(target)
    if h2 < h or w2 < w:
        raise InputError(f"{h}x{w} to {h2}x{w2} is not upsampling, and would alias. Use gaussian_pyramid to go down.")
    return h, w, h2, w2


def _table(
    make: Callable[..., torch.Tensor],
    shape: tuple[int, ...],
    device: Device,
    dtype: torch.dtype | None,
    cache: TensorCache | None,
) -> torch.Tensor:
    return (_SHARED if cache is None else cache).get_or_build(
        (make, shape),
        lambda: make(*shape),
        device=torch.empty(0).device if device is None else device,
        dtype=dtype or torch.get_default_dtype(),
    )


def _centres(count: int) -> torch.Tensor:
    return (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count


def _coords(h: int, w: int) -> torch.Tensor:
    return torch.stack(torch.meshgrid(_centres(w), _centres(h), indexing="xy"), -1).view(-1, 2)


def _axis(before: int, after: int) -> torch.Tensor:
    positions = (_centres(after) * before - 0.5).clamp(0, before - 1)
    return (1 - (positions[:, None] - torch.arange(before, device="cpu")).abs()).clamp(min=0)


def _dense(h: int, w: int, h2: int, w2: int) -> torch.Tensor:
    return torch.kron(_axis(h, h2), _axis(w, w2))


def _grid(patch: int) -> torch.Tensor:
    return (2 * _coords(patch, patch) - 1).view(1, patch, patch, 2)


def _jitter(patch: int, count: int) -> torch.Tensor:
    return (_grid(count) / patch).view(-1, 1, 1, 1, 2)
