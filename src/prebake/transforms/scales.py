"""Pyramids and glimpses of a batch's pixels."""

from dataclasses import KW_ONLY, dataclass

import torch

from prebake.errors import InputError, listed, whole_number
from prebake.geometry import FoveatedSampler, gaussian_pyramid, laplacian_pyramid
from prebake.geometry.foveation import SIGMAS
from prebake.transforms.base import Batch, BatchFunction, Roles, Transform
from prebake.transforms.random import Random
from prebake.transforms.values import unit_floats


class _OneColumn(Transform):
    column: str | None

    def _column(self, roles: Roles) -> str:
        names = self._columns(self.column, roles, "pixels")
        if len(names) > 1:
            raise InputError(f"{type(self).__name__} takes one column. Name one of {listed(names)}.")
        return names[0]


@dataclass(frozen=True)
class Pyramid(_OneColumn):
    """Add `pyramid_0`, the finest level, `pyramid_1` and so on, in float32. uint8 is first scaled to 0 to 1."""

    levels: int = 4
    _: KW_ONLY
    laplacian: bool = False
    column: str | None = None
    name: str = "pyramid"

    def __post_init__(self) -> None:
        whole_number("levels", self.levels)

    def _bind(self, roles: Roles) -> BatchFunction:
        column = self._column(roles)
        make = laplacian_pyramid if self.laplacian else gaussian_pyramid

        def add(batch: Batch, random: Random) -> Batch:
            levels = make(unit_floats(self._take(batch, column)), self.levels)
            return batch | {f"{self.name}_{at}": level for at, level in enumerate(levels)}

        return add


@dataclass(frozen=True)
class Foveate(_OneColumn):
    """Add `glimpses` (B, count, C, patch, patch), and `glimpses_at` (B, count, 3), the x, y and sigma of each.

    Centres are uniform and sigmas log-uniform, unless `at` names a column of (B, count, 3). The other options are
    those of `geometry.FoveatedSampler`. uint8 is first scaled to 0 to 1.
    """

    patch: int
    count: int = 1
    _: KW_ONLY
    sigma: tuple[float, float] = SIGMAS
    at: str | None = None
    levels: int = 4
    mode: str = "warped"
    laplacian: bool = True
    subsamples: int = 1
    radius_scale: float = 1.0
    column: str | None = None
    name: str = "glimpses"

    def __post_init__(self) -> None:
        whole_number("count", self.count)
        if not isinstance(self.sigma, tuple | list) or len(self.sigma) != 2 or not 0 < self.sigma[0] <= self.sigma[1]:
            raise InputError(f"sigma is a range of positive numbers, such as {SIGMAS}, not {self.sigma!r}.")
        self._sampler(torch.zeros(1, 1, 1, 1))  # checks the other options

    def _sampler(self, images: torch.Tensor) -> FoveatedSampler:
        options = {name: getattr(self, name) for name in ("mode", "laplacian", "subsamples", "radius_scale")}
        return FoveatedSampler(images, self.patch, self.levels, **options)

    def _bind(self, roles: Roles) -> BatchFunction:
        column = self._column(roles)
        (low, high) = self.sigma

        def add(batch: Batch, random: Random) -> Batch:
            if self.at is None:
                places = random.uniform((self.count, 3))
                places[..., 2] = low * (high / low) ** places[..., 2]
            else:
                places = self._take(batch, self.at)
            glimpses = self._sampler(unit_floats(self._take(batch, column)))(places[..., :2], places[..., 2:])
            return batch | {self.name: glimpses, f"{self.name}_at": places}

        return add
