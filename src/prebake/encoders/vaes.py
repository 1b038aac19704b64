"""What each class of VAE needs around its `encode`. Every constant comes from the loaded model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from prebake.encoders.models.finding import read_json
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Description, load_pretrained, quiet
from prebake.encoders.models.weights import model_bytes
from prebake.errors import InputError, gist, listed


@dataclass(frozen=True, kw_only=True)
class VaeRule:
    """The shape of a VAE's output z, and how it is normalised: the denoiser takes (fold(z) - shift) * scale."""

    channels: int
    factor: int  # pixels for each latent, before the fold
    scale: list[float]
    shift: list[float] = field(default_factory=lambda: [0.0])
    fold: int = 1  # the side of the blocks of latents that are moved into the channels
    channel_last: bool = False  # whether those channels go by row, column and channel, and not by channel first
    time: int | None = None  # frames for each latent frame after the first, in a video model
    frame_axis: bool = False  # a picture model that takes a clip of one frame
    gaussian: bool = True  # whether it gives a posterior, and not the latents themselves
    size: tuple[int, int] | None = None  # that it was trained at
    stretches: bool = False  # whether it resizes any picture for itself, and gives the latents of one of `size`
    unit_pixels: bool = False  # whether its pixels, in and out, run from 0 to 1 and not from -1 to 1
    tiles: bool = True  # whether it can encode in tiles
    batches: bool = True  # whether it can encode several rows at once


def _factor_of_blocks(config: Any) -> int:
    """Every block but the last halves the sides."""
    return int(2 ** (len(config.block_out_channels) - 1))


def _kl(vae: Any) -> VaeRule:
    config = vae.config
    if config.latents_mean is not None and config.latents_std is not None:
        scale = [config.scaling_factor / std for std in config.latents_std]
        shift = list(config.latents_mean)
    else:
        scale = [config.scaling_factor]
        shift = [config.shift_factor or 0.0]
    sides = config.sample_size
    return VaeRule(
        channels=config.latent_channels,
        factor=_factor_of_blocks(config),
        scale=scale,
        shift=shift,
        size=(sides, sides) if isinstance(sides, int) else (sides[-1], sides[0]),
    )


def _flux2(vae: Any) -> VaeRule:
    return VaeRule(
        channels=vae.config.latent_channels,
        factor=_factor_of_blocks(vae.config),
        scale=(vae.bn.running_var.double() + vae.config.batch_norm_eps).rsqrt().tolist(),
        shift=vae.bn.running_mean.tolist(),
        fold=2,
    )


def _dc(vae: Any) -> VaeRule:
    return VaeRule(
        channels=vae.config.latent_channels,
        factor=vae.spatial_compression_ratio,
        scale=[vae.config.scaling_factor],
        gaussian=False,
    )


def _tiny(vae: Any) -> VaeRule:
    config = vae.config
    factor = 2 ** (len(config.encoder_block_out_channels) - 1)
    return VaeRule(
        channels=config.latent_channels,
        factor=factor,
        scale=[config.scaling_factor],
        shift=[config.shift_factor or 0.0],
        gaussian=False,
        tiles=(config.latent_channels, factor) == (4, 8),  # diffusers joins the tiles in a tensor of that shape
    )


def _rae(vae: Any) -> VaeRule:
    """Its `encode` normalises and its `decode` undoes that, so nothing is left to do around them."""
    if not vae.config.reshape_to_2d:
        raise InputError("Latents stores an RAE's tokens as (D, h, w). Set reshape_to_2d to true in its config.")
    return VaeRule(
        channels=vae.config.encoder_hidden_size,
        factor=vae.config.patch_size,
        scale=[1.0],
        gaussian=False,
        size=(vae.decoder_image_size, vae.decoder_image_size),
        stretches=True,
        unit_pixels=True,
        tiles=False,
    )


def _qwen(vae: Any) -> VaeRule:
    return VaeRule(
        channels=vae.config.z_dim,
        factor=vae.spatial_compression_ratio,
        scale=[1 / std for std in vae.config.latents_std],
        shift=list(vae.config.latents_mean),
        frame_axis=True,
    )


def _wan(vae: Any) -> VaeRule:
    return VaeRule(
        channels=vae.config.z_dim,
        factor=vae.config.scale_factor_spatial,
        scale=[1 / std for std in vae.config.latents_std],
        shift=list(vae.config.latents_mean),
        time=vae.config.scale_factor_temporal,
    )


def _ltx(vae: Any) -> VaeRule:
    return VaeRule(
        channels=len(vae.latents_mean),
        factor=vae.spatial_compression_ratio,
        scale=(vae.config.scaling_factor / vae.latents_std.double()).tolist(),
        shift=vae.latents_mean.tolist(),
        time=vae.temporal_compression_ratio,
    )


def _scaled_video(vae: Any) -> VaeRule:
    return VaeRule(
        channels=vae.config.latent_channels,
        factor=vae.config.get("spatial_compression_ratio") or _factor_of_blocks(vae.config),
        scale=[vae.config.scaling_factor],
        time=int(vae.config.temporal_compression_ratio),
    )


def _hunyuan_video_15(vae: Any) -> VaeRule:
    """Its attention's mask lacks an axis, which fails for a batch of more than one."""
    return replace(_scaled_video(vae), batches=False)


RULES: dict[str, Callable[[Any], VaeRule]] = {
    "AutoencoderKL": _kl,
    "AutoencoderKLFlux2": _flux2,
    "AutoencoderDC": _dc,
    "AutoencoderTiny": _tiny,
    "AutoencoderRAE": _rae,
    "AutoencoderKLQwenImage": _qwen,
    "AutoencoderKLWan": _wan,
    "AutoencoderKLLTXVideo": _ltx,
    "AutoencoderKLHunyuanVideo": _scaled_video,
    "AutoencoderKLHunyuanVideo15": _hunyuan_video_15,
    "AutoencoderKLCogVideoX": _scaled_video,
}
# Attributes, outside the config, that decide how an input is cut up and so change the values.
_CUTTING = re.compile(r"tile_\w+|use_framewise_\w+|num_sample_frames_batch_size")


def rule_of(vae: Any) -> VaeRule:
    return RULES[_known_class(vae)](vae)


def load_vae(folder: Path, variant: str | None) -> Any:
    config = read_json(folder / "config.json")
    class_name = config.get("_class_name")
    if class_name not in RULES:
        raise _unsupported(class_name or f"what {folder} holds")
    with quiet("diffusers") as diffusers:
        if not hasattr(diffusers, class_name):
            raise InputError(f"{folder}: this diffusers has no {class_name}. Run: pip install --upgrade diffusers")
        try:
            return load_pretrained(getattr(diffusers, class_name), folder, variant)
        except AttributeError as error:
            if class_name != "AutoencoderRAE":
                raise
            # It reaches into a model of transformers, whose layout differs between releases.
            raise InputError(
                f"{folder}: this diffusers cannot build an RAE's {config.get('encoder_type')} encoder with this "
                f"transformers ({gist(error)}). Upgrade diffusers, or use an RAE with another encoder."
            ) from error


def inspect_vae(vae: Any) -> Description:
    return {
        "kind": _known_class(vae),
        "identity": model_identity(vae),
        "rule": vars(rule_of(vae)),
        # For the pipelines that ignore an AutoencoderKL's latents_mean and latents_std.
        "plain": {"scale": [vae.config.get("scaling_factor")], "shift": [vae.config.get("shift_factor") or 0.0]},
        "tiled": bool(getattr(vae, "use_tiling", False)),
        "cutting": {name: value for name, value in sorted(vars(vae).items()) if _CUTTING.fullmatch(name)},
        "upcast": bool(vae.config.get("force_upcast")),
        "bytes": model_bytes(vae),
    }


def _known_class(vae: Any) -> str:
    """The name of its class, or of the nearest ancestor that has a rule."""
    for ancestor in type(vae).__mro__:
        if ancestor.__name__ in RULES:
            return ancestor.__name__
    raise _unsupported(type(vae).__name__)


def _unsupported(found: object) -> InputError:
    return InputError(f"Latents takes {listed(list(RULES), 20)}, not {found}. For another, use encoders.Module.")
