"""The encoders of a diffusion pipeline."""

from typing import Any

import torch

from prebake.encoders.base import Encoder
from prebake.encoders.pipelines.components import Components
from prebake.encoders.pipelines.families import find_family
from prebake.encoders.pipelines.latents import PipelineLatents
from prebake.encoders.pipelines.prompts import PipelineText
from prebake.encoders.text import Text
from prebake.errors import InputError, listed, whole_number


def from_pipeline(
    pipeline: Any,
    vae: Any = None,
    text: bool = True,
    *,
    posterior: str = "moments",
    max_length: int | None = None,
    dtype: torch.dtype | str | None = None,
    precision: str = "auto",
    tiling: bool | None = None,
    slicing: bool = False,
    **prompting: Any,
) -> list[Encoder]:
    """The latents and text that this pipeline's denoiser takes. Its weights are never fetched.

    `pipeline` is a hub name, a folder or a loaded pipeline, and `vae` replaces its VAE. Text is encoded as the
    pipeline's generation does by default; `prompting` overrides such arguments as `clip_skip` and `clean_caption`.
    """
    parts = Components(pipeline)
    kind, family = find_family(parts.class_names)
    latents = PipelineLatents(
        parts.given("vae") if vae is None else vae,
        posterior,
        dtype=dtype,
        precision=precision,
        tiling=tiling,
        slicing=slicing,
        denoiser=parts.denoiser,
        own_vae=parts.config("vae"),
        patch=family.patch,
        size=family.size,
        frames=family.frames,
        offset=family.offset,
    )
    found: list[Encoder] = [latents]
    if text and family.text:
        if max_length is not None:
            prompting["max_sequence_length"] = whole_number("max_length", max_length, 2)
        found.append(PipelineText(family.text.pipeline or kind, family.text, parts, prompting, dtype, precision))
    elif unknown := [name for name in prompting if name != "clip_skip" or not text]:
        raise InputError(f"from_pipeline takes no {listed(unknown)} for {kind if text else 'text=False'}.")
    elif text:
        encoder, tokenizer = parts.given("text_encoder"), parts.given("tokenizer")
        found.append(Text(encoder, tokenizer, max_length, dtype=dtype, precision=precision, **prompting))
    return found + (family.conditions(kind, parts, latents) if family.conditions else [])
