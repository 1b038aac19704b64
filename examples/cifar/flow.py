"""Affine couplings on 2x2 blocks of pixels, as in Real NVP."""

import math

import torch
from torch import Tensor, nn

_MARGIN = 0.05  # keeps the logit finite at 0


class Coupling(nn.Module):
    """Scales and shifts half the channels by a function of the others. It starts as the identity."""

    order: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        last = nn.Conv2d(width, channels, 3, padding=1)
        for values in last.parameters():
            nn.init.zeros_(values)
        first, middle = nn.Conv2d(channels // 2, width, 3, padding=1), nn.Conv2d(width, width, 1)
        self.net = nn.Sequential(first, nn.GELU(), middle, nn.GELU(), last)
        self.register_buffer("order", torch.randperm(channels))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept, changed = x[:, self.order].chunk(2, 1)
        shift, raw = self.net(kept).chunk(2, 1)
        log_scale = 2 * raw.tanh()
        return torch.cat([kept, (changed + shift) * log_scale.exp()], 1), log_scale.sum((1, 2, 3))


class Flow(nn.Module):
    def __init__(self, couplings: int = 12, width: int = 64) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(Coupling(12, width) for _ in range(couplings))

    def transform(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From (B, 3, H, W) between 0 and 1 to a standard normal, with the log of each Jacobian's determinant."""
        inner = _MARGIN + (1 - 2 * _MARGIN) * pixels
        x = torch.pixel_unshuffle(inner.logit(), 2)
        log_det = ((1 - 2 * _MARGIN) / (inner * (1 - inner))).log().sum((1, 2, 3))
        for coupling in self.couplings:
            x, change = coupling(x)
            log_det = log_det + change
        return x, log_det

    def forward(self, pixels: Tensor) -> Tensor:
        """Each row's bits per dimension: a bound on the cost of its 8-bit values, where 8 is knowing nothing."""
        z, log_det = self.transform(pixels)
        nats = (z.square() + math.log(math.tau)).sum((1, 2, 3)) / 2 - log_det
        return nats / (pixels[0].numel() * math.log(2)) + 8
