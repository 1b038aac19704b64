"""The encoders of a diffusion pipeline."""

from typing import Any

import torch

from prebake.encoders.base import Encoder
from prebake.encoders.hub import Location, read_json
from prebake.encoders.latents import Latents
from prebake.encoders.model import as_location
from prebake.encoders.text import Text
from prebake.errors import InputError


def from_pipeline(
    pipeline: Any,
    vae: Any = None,
    text: bool = True,
    *,
    posterior: str = "moments",
    max_length: int | None = None,
    dtype: torch.dtype | str | None = None,
    precision: str = "auto",
) -> list[Encoder]:
    """The latents and text that this pipeline's denoiser takes. Its weights are never fetched."""
    location = as_location(pipeline)
    kind: str | None = type(pipeline).__name__
    if location:
        kind = read_json(location.settings() / "model_index.json").get("_class_name")
        if kind is None:
            raise InputError(f"{location} is not a diffusers pipeline: it has no model_index.json.")
    if kind != "StableDiffusionPipeline":
        raise InputError(f"{kind} is not a known family. The known one is StableDiffusionPipeline.")

    def part(name: str) -> Any:
        return Location(location.name, name) if location else getattr(pipeline, name)

    def config(name: str) -> Any:
        return read_json(part(name).settings() / "config.json") if location else getattr(part(name), "config", {})

    side = config("unet").get("sample_size", 64) * 2 ** (len(config("vae").get("block_out_channels", "8888")) - 1)
    chosen = part("vae") if vae is None else vae
    found: list[Encoder] = [Latents(chosen, posterior, dtype=dtype, precision=precision, _native_size=(side, side))]
    if text:
        found.append(Text(part("text_encoder"), part("tokenizer"), max_length, dtype=dtype, precision=precision))
    return found
