"""What sets one family of pipelines apart from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from prebake.encoders.base import Encoder
from prebake.encoders.pipelines.parts import Parts
from prebake.media.sizing import Size

Config: TypeAlias = Mapping[str, Any]  # the denoiser's


@dataclass(frozen=True)
class TextRule:
    """How to call a pipeline's `encode_prompt`, and what to keep."""

    returns: tuple[str, ...]  # its first results, each "text", "pooled", "mask" or "" for one that is not wanted
    # kept: the denoiser attends to it. masked: it is given a mask. zeros: it is not, but the padding is zeros.
    padding: Literal["kept", "masked", "zeros"] = "kept"
    unpadded: bool = False  # the encoder is given a mask, so padding to the batch's longest changes nothing
    cleaners: tuple[str, ...] = ()  # packages whose presence changes the text
    attributes: tuple[str, ...] = ()  # of the pipeline, that change the text
    denoiser_keys: tuple[str, ...] = ()  # of the denoiser's config, likewise
    pipeline: str | None = None  # the class whose encode_prompt serves the whole family
    empty_options: Mapping[str, Any] | None = None  # where the unconditional text is made differently
    adjust: Callable[[Any, Parts, Mapping[str, Any]], None] | None = None  # readies a pipeline with no denoiser


def sample_size(config: Config, factor: int) -> Size:
    side = config.get("sample_size", 128)
    return (side * factor, side * factor) if isinstance(side, int) else (side[1] * factor, side[0] * factor)


@dataclass(frozen=True)
class Family:
    pipelines: tuple[str, ...]
    text: TextRule | None  # None for one CLIP's last layer, which `Text` gives
    patch: int = 1  # latents along a token's side, where the denoiser's config has no patch_size
    size: Callable[[Config, int], Size] = sample_size  # from the VAE's pixels a latent
    frames: int | None = None  # what generation makes by default
    # Which of an AutoencoderKL's settings the pipeline applies besides its scaling_factor.
    offset: Literal["none", "shift_factor", "latents_mean"] = "none"
    conditions: Callable[[str, Parts, Any], list[Encoder]] | None = None  # from the class, the parts and the latents
