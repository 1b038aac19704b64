"""Draw cached captions with the model in RUN: python -m examples.latent_diffusion.sample CACHE RUN [--vae VAE]"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from torch import Tensor

import prebake
from prebake.denoisers import predict

from .model import Batch, Denoiser, has_only_pixels, with_latents

_ACROSS = 6
_LEAST_HEIGHT = 128  # in pixels, to which a smaller picture is enlarged


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("cache")
    parser.add_argument("run", type=Path, help="as it was given to train; samples.png is written there")
    parser.add_argument("--vae", help="for latents: the AutoencoderKL that made them, or its pipeline")
    parser.add_argument("--count", type=int, default=12, help="of samples")
    parser.add_argument("--steps", type=int, default=20, help="of denoising")
    args = parser.parse_args(argv)
    if args.count < 1 or args.steps < 1:
        parser.error("--count and --steps must be 1 or more")
    return args


def generate(model: Denoiser, batch: Batch, steps: int) -> Tensor:
    """Euler's method, from noise at s = 1 to latents at 0."""
    latents = torch.randn(batch["latents"].shape, generator=torch.Generator().manual_seed(0))
    for step in range(steps, 0, -1):
        latents -= predict(model.unet, batch, latents, 1000 * step / steps) / steps
    return latents


def load_vae(name: str) -> Any:
    try:
        return AutoencoderKL.from_pretrained(name)
    except OSError:
        return AutoencoderKL.from_pretrained(name, subfolder="vae")


def decoder(cache: prebake.Cache, vae_name: str | None) -> Callable[[Tensor], Tensor]:
    """From one row's latents to its pixels, from -1 to 1."""
    if has_only_pixels(cache.columns):
        return lambda latents: torch.pixel_shuffle(latents, 2)
    if vae_name is None:
        raise prebake.InputError("The cache has latents, so give the --vae that made them.")
    vae = load_vae(vae_name)
    return lambda latents: vae.decode(cache.denormalize(latents[None], "latents")).sample[0]


def picture(pixels: Tensor) -> Image.Image:
    image = Image.fromarray(((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())
    return ImageOps.scale(image, math.ceil(_LEAST_HEIGHT / image.height), Image.Resampling.NEAREST)


def sheet(originals: list[Image.Image], samples: list[Image.Image]) -> Image.Image:
    """Each sample stands under the picture whose caption it was given."""
    (width, height), lines = originals[0].size, -(-len(originals) // _ACROSS)
    gap = height // 8
    page = Image.new("RGB", (width * min(len(originals), _ACROSS), (2 * height + gap) * lines - gap), "white")
    for number, (original, sample) in enumerate(zip(originals, samples, strict=True)):
        left, top = number % _ACROSS * width, number // _ACROSS * (2 * height + gap)
        page.paste(original, (left, top))
        page.paste(sample, (left, top + height))
    return page


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    saved = torch.load(args.run / "checkpoint.pt", "cpu", weights_only=True)
    if "shape" not in saved:
        raise prebake.InputError(f"{args.run} is not a run of examples.latent_diffusion.train.")
    cache = prebake.open(args.cache, snapshot=saved["loader"]["snapshot"])
    decode = decoder(cache, args.vae)
    batch = with_latents(next(iter(prebake.Loader(cache, args.count, shuffle=False, dtype=torch.float32))))
    model = Denoiser(batch["latents"].shape[1], batch["text"].shape[-1], saved["shape"]["width"])
    model.load_state_dict({name: value for name, value in saved["model"].items() if name.startswith("unet.")})
    originals = [picture(decode(latents)) for latents in batch["latents"]]
    samples = [picture(decode(latents)) for latents in generate(model.eval(), batch, args.steps)]
    sheet(originals, samples).save(args.run / "samples.png")
    print(f"{args.run / 'samples.png'} has each cached picture, and under it what the model draws from its caption.")


if __name__ == "__main__":
    try:
        main()
    except (prebake.PrebakeError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
