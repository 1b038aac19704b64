"""Saving the seeded models and photographs that the checks share."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from diffusers import DDPMScheduler, StableDiffusionXLPipeline
from PIL import Image
from support.models import clip_tokenizer, save, word_tokenizer

from gpu import models
from gpu.bench import Bench, caption
from gpu.runner import Finding
from gpu.sizes import Sizes


def make(bench: Bench) -> Iterator[Finding]:
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    bench.photos.mkdir()
    with ThreadPoolExecutor() as pool:
        photographs = pool.map(partial(_photograph, bench), range(bench.sizes.photos))
        _save_models(bench)
        list(photographs)
    weights = sum(path.stat().st_size for path in bench.work.rglob("*.safetensors"))
    yield Finding(f"{weights / 1e9:.2f} GB of weights, and {bench.sizes.photos} photographs")


def _save_models(bench: Bench) -> None:
    save(bench.t5, _drawn(bench, models.t5, bench.sizes.stored), word_tokenizer(512))
    save(bench.dino, _drawn(bench, models.dino, torch.float32))
    pipeline = StableDiffusionXLPipeline(
        vae=_drawn(bench, models.vae, torch.float32),
        text_encoder=_drawn(bench, models.clip_l, bench.sizes.stored),
        text_encoder_2=_drawn(bench, models.clip_g, bench.sizes.stored),
        tokenizer=clip_tokenizer(77),
        tokenizer_2=clip_tokenizer(77),
        unet=_drawn(bench, models.unet, bench.sizes.stored),
        scheduler=DDPMScheduler(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear"),
        add_watermarker=False,
    )
    save(bench.sdxl, pipeline)


def _drawn(bench: Bench, make_model: Callable[[Sizes], Any], dtype: torch.dtype) -> Any:
    """On the device, since a CPU takes minutes to draw billions of weights."""
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(bench.device):
            model = make_model(bench.sizes)
    finally:
        torch.set_default_dtype(torch.float32)
    return model.cpu()


def _photograph(bench: Bench, number: int) -> None:
    """Patches of colour, larger than will be encoded, with grain so that the JPEG is as slow as a camera's."""
    random, side = np.random.default_rng(number), bench.sizes.side
    patches = Image.fromarray(random.integers(0, 240, (9, 12, 3), np.uint8))
    smooth = np.asarray(patches.resize((side * 3 // 2, side * 9 // 8), Image.Resampling.BILINEAR))
    path = bench.photos / f"{number:04}.jpg"
    Image.fromarray(smooth + random.integers(0, 16, smooth.shape, np.uint8)).save(path, quality=90)
    path.with_suffix(".txt").write_text(caption(number, most_words=10))
