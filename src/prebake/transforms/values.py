"""From uint8 pixels to the numbers that a model wants."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from prebake.errors import InputError
from prebake.transforms.base import Batch, BatchFunction, Names, Roles, Transform
from prebake.transforms.random import Random


class _PixelTransform(Transform):
    columns: Names

    @abstractmethod
    def _apply(self, pixels: torch.Tensor, random: Random) -> torch.Tensor: ...

    def _bind(self, roles: Roles) -> BatchFunction:
        names = self._columns(self.columns, roles, "pixels")

        def apply(batch: Batch, random: Random) -> Batch:
            batch = dict(batch)
            for name in self._present(names, batch, roles):
                pixels = self._take(batch, name)
                if name in roles.views and pixels.ndim == 5:
                    # Views go behind the channels for the while, as a clip's frames are.
                    batch[name] = self._apply(pixels.transpose(1, 2), random).transpose(1, 2).contiguous()
                else:
                    batch[name] = self._apply(pixels, random)
            return batch

        return apply


def unit_floats(pixels: torch.Tensor) -> torch.Tensor:
    """A new float32 tensor from 0 to 1."""
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.to(torch.float32, copy=True)


@dataclass(frozen=True)
class Dequantize(_PixelTransform):
    """uint8 k becomes float32 (k + u) / 256 with uniform u: always in k's own bin, and so below 1."""

    columns: Names = None

    def _apply(self, pixels: torch.Tensor, random: Random) -> torch.Tensor:
        if pixels.dtype != torch.uint8:
            raise InputError(f"Dequantize takes uint8 pixels, not {pixels.dtype}. Put it before the other transforms.")
        # u has 16 bits, since with k's 8 that is all that float32 holds without rounding up.
        return random._sixteen_bits(pixels.shape[1:]).add_(pixels, alpha=1 << 16).mul_(2.0**-24)


@dataclass(frozen=True)
class ToRange(_PixelTransform):
    """Pixels, as uint8 or from 0 to 1, become float32 from `low` to `high`."""

    low: float = 0.0
    high: float = 1.0
    columns: Names = None

    def __post_init__(self) -> None:
        if not all(isinstance(bound, int | float) for bound in (self.low, self.high)) or self.low >= self.high:
            raise InputError(
                f"ToRange takes two rising numbers, such as ToRange(-1, 1), not {self.low!r}, {self.high!r}."
            )

    def _apply(self, pixels: torch.Tensor, random: Random) -> torch.Tensor:
        unit = unit_floats(pixels)
        return unit if (self.low, self.high) == (0, 1) else unit.mul_(self.high - self.low).add_(self.low)


@dataclass(frozen=True)
class Normalize(_PixelTransform):
    """(x - mean) / std, with one value or one for each channel. uint8 is first scaled to 0 to 1."""

    mean: float | Sequence[float]
    std: float | Sequence[float]
    columns: Names = None

    def __post_init__(self) -> None:
        if not torch.as_tensor(self.std).ne(0).all():
            raise InputError("The std of Normalize must not be 0.")

    def _apply(self, pixels: torch.Tensor, random: Random) -> torch.Tensor:
        mean, std = (
            torch.as_tensor(given, dtype=torch.float32, device=pixels.device).view(-1, *[1] * (pixels.ndim - 2))
            for given in (self.mean, self.std)
        )
        if {len(mean), len(std)} - {1, pixels.shape[1]}:
            raise InputError(f"Normalize has {max(len(mean), len(std))} values for {pixels.shape[1]} channels.")
        return unit_floats(pixels).sub_(mean).div_(std)
