"""What the denoiser is trained to predict, by its scheduler, and the loss."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import prebake
from prebake.transforms import Random

Batch = dict[str, Any]


def draw_noise(batch: Batch, random: Random) -> Batch:
    """A loader transform, so that a row gets the same noise on any process and after a resume."""
    return batch | {"level": random.uniform(), "noise": random.normal(batch["latents"].shape[1:])}


class Objective:
    """`span` is the part of the noise levels, from 0 to 1, that a flow model is for."""

    def __init__(self, scheduler: Any, span: tuple[float, float] = (0, 1)) -> None:
        self.scheduler, self.config, self.span = scheduler, scheduler.config, span
        name = type(scheduler).__name__
        self.kind = "flow_prediction" if name.startswith("FlowMatch") else self.config.get("prediction_type")
        is_diffusion = self.kind in ("epsilon", "v_prediction") and hasattr(scheduler, "alphas_cumprod")
        if self.kind != "flow_prediction" and not is_diffusion:
            raise prebake.InputError(f"This trains for noise, v or flow, and not for {name}'s {self.kind}.")

    def noised(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy latents, their timesteps, and the right prediction."""
        clean, noise, steps = batch["latents"].float(), batch["noise"], self.config.num_train_timesteps
        by_row = (-1, *[1] * (clean.ndim - 1))
        if self.kind == "flow_prediction":
            sigmas = self._sigmas(batch["level"], self.shift(batch["target_size"][0]))
            return torch.lerp(clean, noise, sigmas.view(by_row)), sigmas * steps, noise - clean
        timesteps = (batch["level"] * steps).long()
        kept = self.scheduler.alphas_cumprod.to(clean.device)[timesteps].view(by_row)
        signal, spread = kept.sqrt(), (1 - kept).sqrt()
        target = noise if self.kind == "epsilon" else signal * noise - spread * clean
        return signal * clean + spread * noise, timesteps, target

    def mu(self, size: Tensor) -> float:
        """A dynamic shift grows with the picture's tokens, each of which is 16 pixels square."""
        config, tokens = self.config, float(size.prod()) / 16**2
        share = (tokens - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
        return float(config.base_shift + share * (config.max_shift - config.base_shift))

    def shift(self, size: Tensor) -> float:
        if not self.config.get("use_dynamic_shifting"):
            return float(self.config.get("flow_shift") or self.config.shift)
        return self.mu(size) if self.config.get("time_shift_type") == "linear" else math.exp(self.mu(size))

    def _sigmas(self, levels: Tensor, shift: float) -> Tensor:
        """Logit-normal. The scheduler's shift, s -> shift s / (1 + (shift - 1) s), adds its logarithm to a logit."""
        logits: Any = torch.distributions.Normal(math.log(shift), 1.0)
        low, high = logits.cdf(torch.tensor(self.span).float().logit()).tolist()
        return torch.sigmoid(logits.icdf(low + levels * (high - low)))


def row_losses(prediction: Tensor, target: Tensor, batch: Batch, background: float) -> Tensor:
    """Each row's mean squared error. What lies outside its mask counts `background` times as much."""
    errors = (prediction - target).square()
    weights = torch.ones_like(errors)
    if "mask" in batch:
        mask = functional.adaptive_avg_pool2d(batch["mask"].float(), (errors.shape[-2], errors.shape[-1]))
        mask[mask.sum((1, 2)) == 0] = 1  # a picture with no mask counts in full
        while mask.ndim < errors.ndim:  # the same for every channel and frame
            mask = mask.unsqueeze(1)
        weights *= background + (1 - background) * mask
    if gives_first_frame(batch):
        weights[:, :, 0] = 0
    return (errors * weights).flatten(1).sum(1) / weights.flatten(1).sum(1).clamp(min=1e-6)


def gives_first_frame(batch: Batch) -> bool:
    """Wan's 5B model is handed a clip's first frame, and so does not predict it. This takes a row too."""
    return "condition" in batch and batch["condition"].shape[-4] == batch["latents"].shape[-4]
