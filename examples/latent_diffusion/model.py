"""The denoiser and its losses."""

import math
from collections.abc import Collection
from typing import Any

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor, nn
from torch.nn import functional

from prebake import InputError
from prebake.transforms import Random

Batch = dict[str, Any]


def with_latents(batch: Batch, random: Random | None = None) -> Batch:
    """A loader transform. Where a cache has no VAE's latents, each square of four pixels stands in for one."""
    if not has_only_pixels(batch):
        return batch
    height, width = batch["pixels"].shape[-2:]
    if height % 2 or width % 2:
        raise InputError(f"This example takes pixels of even sides, not {width}x{height}. Give another --size.")
    return batch | {"latents": torch.pixel_unshuffle(batch["pixels"] / 127.5 - 1, 2)}


def has_only_pixels(columns: Collection[str]) -> bool:
    return "pixels" in columns and "latents" not in columns


def add_noise(batch: Batch, random: Random) -> Batch:
    """A loader transform, so that the noise follows from a row's place in the epoch and resumes with it."""
    return batch | {"s": random.normal().sigmoid(), "noise": random.normal(batch["latents"].shape[1:])}


def low_pass_loss(error: Tensor, mask: Tensor) -> Tensor:
    """For each row: the squared 7x7 box mean of (B, C, H, W) errors, averaged within the (B, H, W) mask."""
    if mask.shape[-2:] != error.shape[-2:]:
        mask = functional.adaptive_avg_pool2d(mask, (error.shape[-2], error.shape[-1]))
    blurred = functional.avg_pool2d(functional.pad(error, (3, 3, 3, 3)), 7, stride=1)
    return (blurred.square().mean(1) * mask).sum((1, 2)) / mask.sum((1, 2)).clamp(min=1)


def token_grid(tokens: int, like: Tensor) -> tuple[int, int]:
    """The grid of that many patches that has the latents' shape. If none has, the model took a square."""
    grids = [(rows, tokens // rows) for rows in range(1, tokens + 1) if tokens % rows == 0]
    gaps = {grid: abs(math.log(grid[0] / grid[1] * like.shape[-1] / like.shape[-2])) for grid in grids}
    best, side = min(gaps, key=lambda grid: gaps[grid]), math.isqrt(tokens)
    return (side, side) if gaps[best] > 0.15 and side * side == tokens else best


class Denoiser(nn.Module):
    """With `feature_width`, its middle is also taught to predict the clean picture's features, as in REPA."""

    def __init__(self, channels: int, text_width: int, width: int, feature_width: int = 0) -> None:
        super().__init__()
        self.unet = UNet2DConditionModel(
            in_channels=channels,
            out_channels=channels,
            block_out_channels=(width, 2 * width),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=8,
            attention_head_dim=4,
            cross_attention_dim=text_width,
        )
        self.projector = None
        if feature_width:
            wide = 4 * width
            self.projector = nn.Sequential(nn.Linear(2 * width, wide), nn.SiLU(), nn.Linear(wide, feature_width))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Each loss, for each row."""
        clean, noise, s = batch["latents"].float(), batch["noise"], batch["s"].view(-1, 1, 1, 1)
        noisy, middles = torch.lerp(clean, noise, s), []
        with self.unet.mid_block.register_forward_hook(lambda _, __, output: middles.append(output)):
            text, mask = batch["text"].float(), batch.get("text_mask")
            prediction = self.unet(noisy, 1000 * batch["s"], text, encoder_attention_mask=mask).sample.float()
        losses = {"flow": (prediction - (noise - clean)).square().mean((1, 2, 3))}
        if "mask" in batch:
            losses["low_pass"] = low_pass_loss(noisy - s * prediction - clean, batch["mask"].float())
        if self.projector is not None:
            features = batch["features"].float()
            middle = functional.interpolate(middles[0], token_grid(features.shape[1], clean), mode="bilinear")
            losses["align"] = 1 - torch.cosine_similarity(self.projector(middle.flatten(2).mT), features, 2).mean(1)
        return losses
