"""Sample pictures from cached text, with no text encoder."""

import copy
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import prebake
from prebake.denoisers import predict

from .data import Data
from .objective import Batch, Objective, gives_first_frame

_HELD_OUT_ROWS = 4
_MILLISECONDS_A_FRAME = 62


def subjects(data: Data) -> list[tuple[Batch, Batch]]:
    """Each sample as a batch of one row, and the same with its negative prompt."""
    if {"reference_0_latents", "condition"} & set(data.cache.columns) and len(data.held_out):
        # A prompt comes with no picture to start from, and these rows do.
        rows = data.held_out.select(slice(_HELD_OUT_ROWS)).repeat(1)
        loaders = [prebake.Loader(rows, 1, shuffle=False, caption_dropout=p, rank=0, world_size=1) for p in (0, 1)]
        return list(zip(*loaders, strict=True))
    if "condition" in data.cache.columns:
        return []
    try:
        texts, negatives = data.cache.prompts(), data.cache.prompts(unconditional=True)
    except prebake.InputError:
        return []
    buckets = data.subject.table["bucket"].to_pylist()
    row = data.subject[buckets.index(statistics.mode(buckets))]
    size = row["target_size"][None]
    blank = {"latents": row["latents"][None], "original_size": size, "target_size": size, "crop_top_left": 0 * size}
    numbers = range(len(texts["text"]))
    return [(blank | _row(texts, number), blank | _row(negatives, number)) for number in numbers]


def _row(batch: Batch, number: int) -> Batch:
    return {name: values[number : number + 1] for name, values in batch.items()}


@torch.no_grad()
def generate(
    denoiser: Any, objective: Objective, row: Batch, negative: Batch, noise: Tensor, steps: int, guidance: float
) -> Tensor:
    scheduler = copy.deepcopy(objective.scheduler)
    options: dict[str, Any] = {}
    if type(scheduler).__name__ == "FlowMatchEulerDiscreteScheduler":
        options["sigmas"] = np.linspace(1, 1 / steps, steps)
    if type(denoiser).__name__ == "Flux2Transformer2DModel":  # whose pipelines' shift follows the steps too
        from diffusers.pipelines.flux2.pipeline_flux2 import compute_empirical_mu

        options["mu"] = compute_empirical_mu(noise[0, 0].numel(), steps)
    elif scheduler.config.get("use_dynamic_shifting"):
        options["mu"] = objective.mu(row["target_size"][0])
    scheduler.set_timesteps(steps, device=noise.device, **options)
    is_distilled = denoiser.config.get("guidance_embeds") or denoiser.config.get("time_cond_proj_dim")

    latents: Tensor = noise * getattr(scheduler, "init_noise_sigma", 1)
    for timestep in scheduler.timesteps:
        noisy = scheduler.scale_model_input(latents, timestep) if hasattr(scheduler, "scale_model_input") else latents
        prediction = predict(denoiser, row, noisy, timestep, guidance=guidance)
        if guidance != 1 and not is_distilled:
            prediction = torch.lerp(predict(denoiser, negative, noisy, timestep), prediction, guidance)
        latents = scheduler.step(prediction, timestep, latents).prev_sample
    if gives_first_frame(row):
        latents[:, :, :1] = row["condition"]
    return latents


@torch.no_grad()
def save_picture(vae: Any, raw: Tensor, path: Path) -> None:
    """A clip becomes an animated PNG. The VAE is on the device only while it decodes."""
    if raw.ndim == 5:
        vae.enable_tiling()
    elif "z_dim" in vae.config:  # Qwen-Image's is a video VAE
        raw = raw[:, :, None]
    decoded = vae.to(raw.device).decode(raw).sample[0].cpu()
    vae.cpu()
    pixels = ((decoded + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).reshape(3, -1, *decoded.shape[-2:])
    first, *others = (Image.fromarray(frame.numpy()) for frame in pixels.permute(1, 2, 3, 0))
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=others, duration=_MILLISECONDS_A_FRAME)
