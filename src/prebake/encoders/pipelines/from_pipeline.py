"""`from_pipeline` and `from_files`: choosing the encoders that a diffusion model needs."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from prebake.encoders.base import Encoder
from prebake.encoders.models.fitting import Fitting
from prebake.encoders.models.precision import check_precision
from prebake.encoders.pipelines.assembly import Assembly, Request, assemble
from prebake.encoders.pipelines.latents import PipelineLatents
from prebake.encoders.pipelines.outside import Family
from prebake.encoders.pipelines.prompts import PipelineText
from prebake.encoders.pipelines.seeing import SeeingText
from prebake.encoders.text import Text
from prebake.errors import InputError, listed, whole_number

_Name = str | os.PathLike[str]


def from_pipeline(
    pipeline: Any,
    vae: Any = None,
    text: bool | _Name | Sequence[_Name] = True,
    *,
    posterior: str = "moments",
    max_length: int | None = None,
    dtype: torch.dtype | str | None = None,
    precision: str = "auto",
    tiling: bool | None = None,
    slicing: bool = False,
    config: _Name | None = None,
    family: str | Family | None = None,
    revision: str | None = None,
    variant: str | None = None,
    offload: bool | None = None,
    quantize: str | None = None,
    text_device: str | torch.device | None = None,
    text_precision: str | None = None,
    codec: str = "raw",
    **prompting: Any,
) -> list[Encoder]:
    """The latents and text that this pipeline's denoiser takes. Its weights are never fetched or read.

    Text is encoded as the pipeline's generation does by default; `prompting` overrides such arguments as `clip_skip`
    and `clean_caption`.

    Args:
        pipeline: A hub name, a folder, a checkpoint in one file, or a loaded pipeline.
        vae: Another VAE: a hub name, a folder, a file or a loaded one.
        text: False for no text, or text encoders to take in place of the pipeline's own, in any order.
        config: For a checkpoint, the repository or folder of its configs and tokenizers. Default: its family's.
        family: A family's name or a `Family`, where the pipeline does not tell.
        revision: A branch, tag or commit of the repository.
        variant: Of the weights' files, such as "fp16".
        offload: Whether text encoders stay off the device, and visit it a layer at a time. Default: if they do not fit.
        quantize: "int8" or "nf4", for the text encoders. It changes the values.
        text_device: Where the text encoders run. Default: the build's device.
        text_precision: Their arithmetic. Default: `precision`.
        codec: "int8" stores the text in 8 bits a value.
    """
    given = dict(locals())
    fitting = Fitting(offload=offload, quantize=quantize, device=text_device)
    check_precision(text_precision or precision, dtype, codec)
    given_text = _text_encoders(text)
    if given_text is None and prompting:
        raise InputError(f"from_pipeline takes no {listed(list(prompting))} for text=False.")
    assembly = assemble(Request(pipeline, vae, given_text, family, config, revision, variant))
    rule, components = assembly.family, assembly.components

    encoders: list[Encoder] = []
    conditions: list[Encoder] = []
    if assembly.vae is not None:
        latents = PipelineLatents(
            vae=assembly.vae,
            posterior=posterior,
            dtype=dtype,
            precision=precision,
            tiling=tiling,
            slicing=slicing,
            family=rule,
            denoiser_config=components.denoiser,
            own_vae_config=components.config_of("vae"),
            patch=components.config.get("patch_size") or rule.patch,
        )
        encoders.append(latents)
        conditions = rule.conditions(components, latents) if rule.conditions else []
    if assembly.has_text:
        encoders.append(_text(assembly, max_length, dtype, text_precision or precision, codec, fitting, prompting))

    defaults = {name: parameter.default for name, parameter in inspect.signature(from_pipeline).parameters.items()}
    stated = {name: value for name, value in given.items() if name != "prompting" and value != defaults[name]}
    for encoder in encoders + conditions:
        object.__setattr__(encoder, "_made_by", stated | prompting)
    return encoders + conditions


def from_files(
    family: str | Family,
    vae: Any = None,
    text: _Name | Sequence[_Name] = (),
    *,
    config: _Name | None = None,
    revision: str | None = None,
    variant: str | None = None,
    offload: bool | None = None,
    quantize: str | None = None,
    text_device: str | torch.device | None = None,
    text_precision: str | None = None,
    **options: Any,
) -> list[Encoder]:
    """As `from_pipeline`, with all its options, for a VAE and text encoders in separate files, as ComfyUI has them.

    Args:
        family: Such as "sdxl", "flux", "qwen-image" or "z-image", or a `Family`.
        vae: Its file. Without it, no latents are stored.
        text: The text encoders' files, in any order. Without them, no text is stored.
        config: The repository or folder of the configs and tokenizers. Default: the family's.
    """
    if vae is None and not text:
        raise InputError("A family needs files: a VAE (--vae), text encoders (--text), or a checkpoint (--model).")
    return from_pipeline(
        None,
        vae,
        text,
        config=config,
        family=family,
        revision=revision,
        variant=variant,
        offload=offload,
        quantize=quantize,
        text_device=text_device,
        text_precision=text_precision,
        **options,
    )


def _text_encoders(text: Any) -> list[Any] | None:
    """Those that the user gave, or None if no text is wanted."""
    if not text:
        return None
    if isinstance(text, str | os.PathLike):
        return [text]
    return list(text) if isinstance(text, Sequence) else []


def _text(
    assembly: Assembly,
    max_length: int | None,
    dtype: Any,
    precision: str,
    codec: str,
    fitting: Fitting,
    options: Mapping[str, Any],
) -> Encoder:
    family, components = assembly.family, assembly.components
    if family.text is None:
        if unknown := [name for name in options if name != "clip_skip"]:
            raise InputError(f"from_pipeline takes no {listed(unknown)} for {family.class_name}.")
        return Text(
            model=components.find("text_encoder"),
            tokenizer=components.find("tokenizer"),
            max_length=max_length,
            dtype=dtype,
            precision=precision,
            codec=codec,
            **{name: value for name, value in vars(fitting).items() if value is not None},
            **options,
        )
    if max_length is not None:
        options = {**options, "max_sequence_length": whole_number("max_length", max_length, 2)}
    return (SeeingText if family.sees else PipelineText)(
        family=family,
        components=components,
        options=options,
        dtype=dtype,
        precision=precision,
        codec=codec,
        fitting=fitting,
    )
