"""`from_pipeline`: choosing the encoders that a diffusion pipeline needs."""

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
    components = Components(pipeline)
    class_name, family = find_family(components.class_names)
    latents = PipelineLatents(
        vae=components.find("vae") if vae is None else vae,
        posterior=posterior,
        dtype=dtype,
        precision=precision,
        tiling=tiling,
        slicing=slicing,
        denoiser_config=components.denoiser,
        own_vae_config=components.config_of("vae"),
        patch=family.patch,
        size=family.size,
        frames=family.frames,
        offset=family.offset,
    )
    encoders: list[Encoder] = [latents]
    if not text:
        if prompting:
            raise InputError(f"from_pipeline takes no {listed(list(prompting))} for text=False.")
    elif family.text is None:
        if unknown := [name for name in prompting if name != "clip_skip"]:
            raise InputError(f"from_pipeline takes no {listed(unknown)} for {class_name}.")
        clip = Text(
            model=components.find("text_encoder"),
            tokenizer=components.find("tokenizer"),
            max_length=max_length,
            dtype=dtype,
            precision=precision,
            **prompting,
        )
        encoders.append(clip)
    else:
        if max_length is not None:
            prompting["max_sequence_length"] = whole_number("max_length", max_length, 2)
        prompts = PipelineText(
            class_name=family.text.pipeline or class_name,
            rule=family.text,
            components=components,
            options=prompting,
            dtype=dtype,
            precision=precision,
        )
        encoders.append(prompts)
    if family.conditions:
        encoders += family.conditions(class_name, components, latents)
    return encoders
