"""The families of diffusion pipelines that prebake knows, and what sets each apart."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias

from prebake.encoders.base import Encoder
from prebake.encoders.pipelines import wan
from prebake.encoders.pipelines.components import Components
from prebake.encoders.pipelines.latents import PipelineLatents
from prebake.errors import InputError
from prebake.media.sizing import Size

DenoiserConfig: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class TextRule:
    """How to call a pipeline's `encode_prompt`, and what to keep."""

    returns: tuple[str, ...]  # its first results, each "text", "pooled", "mask" or "" for one that is not wanted
    # kept: the denoiser attends to it. masked: it is given a mask. zeros: it is not, but the padding is zeros.
    padding: Literal["kept", "masked", "zeros"] = "kept"
    pad_to_longest: bool = False  # the encoder is given a mask, so padding to the batch's longest changes nothing
    cleaners: tuple[str, ...] = ()  # packages whose presence changes the text
    attributes: tuple[str, ...] = ()  # of the pipeline, that change the text
    denoiser_keys: tuple[str, ...] = ()  # of the denoiser's config, likewise
    pipeline: str | None = None  # the class whose encode_prompt serves the whole family
    empty_options: Mapping[str, Any] | None = None  # where the unconditional text is made differently
    adjust: Callable[[Any, Components, Mapping[str, Any]], None] | None = None  # readies a pipeline with no denoiser


def _sample_size(denoiser: DenoiserConfig, factor: int) -> Size:
    sides = denoiser.get("sample_size", 128)
    if isinstance(sides, int):
        return sides * factor, sides * factor
    return sides[1] * factor, sides[0] * factor


@dataclass(frozen=True, kw_only=True)
class Family:
    """Pipelines whose denoisers take latents and text that are made in the same way."""

    pipelines: tuple[str, ...]  # the names of their classes
    text: TextRule | None  # None for one CLIP's last layer, which `Text` gives
    patch: int = 1  # latents along a token's side, where the denoiser's config has no patch_size
    size: Callable[[DenoiserConfig, int], Size] = _sample_size  # the second argument is the VAE's pixels a latent
    frames: int | None = None  # what generation makes by default
    # Which of an AutoencoderKL's settings the pipeline applies besides its scaling_factor.
    offset: Literal["none", "shift_factor", "latents_mean"] = "none"
    # Further encoders, given the pipeline's class, its components and its encoder of latents.
    conditions: Callable[[str, Components, PipelineLatents], list[Encoder]] | None = None


def _give_sd3_its_text_width(pipeline: Any, components: Components, options: Mapping[str, Any]) -> None:
    """Without T5, the pipeline asks the denoiser how wide its zeros should be."""
    width = components.denoiser.get("joint_attention_dim", 4096)
    vars(pipeline)["transformer"] = SimpleNamespace(config=SimpleNamespace(joint_attention_dim=width))


def _truncate_qwens_tokens(pipeline: Any, components: Components, options: Mapping[str, Any]) -> None:
    """The model is causal, so cutting the tokens equals cutting the result, and shows which captions were cut."""
    pipeline.tokenizer_max_length = min(pipeline.tokenizer_max_length, options["max_sequence_length"])


def _cogvideox_size(denoiser: DenoiserConfig, factor: int) -> Size:
    return denoiser.get("sample_width", 90) * factor, denoiser.get("sample_height", 60) * factor


FAMILIES = (
    # Stable Diffusion 1 and 2.
    Family(pipelines=("StableDiffusionPipeline",), text=None),
    # The second-last layers of two CLIPs, side by side.
    Family(
        pipelines=("StableDiffusionXLPipeline",),
        text=TextRule(returns=("text", "", "pooled")),
        offset="latents_mean",
    ),
    # Two CLIPs' rows, and then T5's.
    Family(
        pipelines=("StableDiffusion3Pipeline",),
        text=TextRule(
            returns=("text", "", "pooled"),
            denoiser_keys=("joint_attention_dim",),
            adjust=_give_sd3_its_text_width,
        ),
        patch=2,
        offset="shift_factor",
    ),
    # T5's rows, padding and all, and CLIP's pooled vector.
    Family(
        pipelines=("FluxPipeline",),
        text=TextRule(returns=("text", "pooled")),
        patch=2,
        offset="shift_factor",
    ),
    # Three layers of a language model, side by side. The VAE's rule does the folding.
    Family(
        pipelines=("Flux2Pipeline", "Flux2KleinPipeline"),
        text=TextRule(returns=("text",), attributes=("system_message",)),
    ),
    Family(
        pipelines=("PixArtAlphaPipeline", "PixArtSigmaPipeline"),
        text=TextRule(returns=("text", "mask"), padding="masked", pad_to_longest=True, cleaners=("bs4", "ftfy")),
        patch=2,
    ),
    # Gemma reads an instruction before each caption, but not before the unconditional one.
    Family(
        pipelines=("SanaPipeline",),
        text=TextRule(
            returns=("text", "mask"),
            padding="masked",
            cleaners=("bs4", "ftfy"),
            empty_options={"complex_human_instruction": None},
        ),
    ),
    Family(
        pipelines=("QwenImagePipeline",),
        text=TextRule(
            returns=("text", "mask"),
            padding="masked",
            attributes=("prompt_template_encode", "prompt_template_encode_start_idx", "tokenizer_max_length"),
            adjust=_truncate_qwens_tokens,
        ),
        patch=2,
    ),
    # Wan 2.1 and 2.2, from text or from a first frame.
    Family(
        pipelines=("WanPipeline", "WanImageToVideoPipeline"),
        text=TextRule(
            returns=("text",),
            padding="zeros",
            pad_to_longest=True,
            cleaners=("ftfy",),
            pipeline="WanPipeline",  # the other has a copy of the same text code, but one that fails without ftfy
        ),
        patch=2,
        size=lambda denoiser, factor: (832, 480),
        frames=81,
        conditions=wan.conditions,
    ),
    # T5 is given no mask, so its padding can go only after it has run.
    Family(
        pipelines=("LTXPipeline",),
        text=TextRule(returns=("text", "mask"), padding="masked"),
        size=lambda denoiser, factor: (704, 512),
        frames=161,
    ),
    # Llama's rows after a template, and CLIP's pooled vector.
    Family(
        pipelines=("HunyuanVideoPipeline",),
        text=TextRule(returns=("text", "pooled", "mask"), padding="masked", pad_to_longest=True),
        patch=2,
        size=lambda denoiser, factor: (1280, 720),
        frames=129,
    ),
    # Its denoiser wants frames before channels, so a trainer transposes the latents' first two axes.
    Family(
        pipelines=("CogVideoXPipeline",),
        text=TextRule(returns=("text",)),
        patch=2,
        size=_cogvideox_size,
        frames=49,
    ),
)
_BY_CLASS = {class_name: family for family in FAMILIES for class_name in family.pipelines}
_CONDITIONED = re.compile("Edit|Inpaint|Fill|Kontext|Control|Pix2Pix|Upscale|Depth|Image2|ImageTo|VideoTo|VACE|Animate")


def find_family(class_names: list[str]) -> tuple[str, Family]:
    """The first that is known of a pipeline's class and its ancestors, and its family."""
    for class_name in class_names:
        if class_name in _BY_CLASS:
            return class_name, _BY_CLASS[class_name]
        if _CONDITIONED.search(class_name):
            raise InputError(
                f"{class_name} is conditioned on a picture, and prebake does not make its conditioning columns. "
                "Use encoders.Latents (with input='control' for a second picture) and encoders.Function."
            )
    raise InputError(
        f"{class_names[0]} is not a known family. The known ones are {', '.join(_BY_CLASS)}.\n"
        "For this one, use encoders.Latents(vae) and encoders.Function('text', fn, inputs=('caption',)); or add it "
        "to FAMILIES in prebake/encoders/pipelines/families.py."
    )
