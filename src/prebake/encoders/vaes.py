"""What each class of VAE needs around its `encode`. Every constant comes from the loaded model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prebake.encoders.models.finding import read_json
from prebake.encoders.models.identity import config_digest, weights_digest
from prebake.encoders.models.loading import load_pretrained, model_bytes, quiet
from prebake.errors import InputError, listed


@dataclass(frozen=True)
class Rule:
    """The denoiser takes (fold(z) - shift) * scale."""

    channels: int
    factor: int  # pixels for each latent, before the fold
    scale: list[float]
    shift: list[float] = field(default_factory=lambda: [0.0])
    fold: int = 1
    time: int | None = None  # frames for each latent frame after the first, in a video model
    frame_axis: bool = False  # a picture model that takes a clip of one frame
    gaussian: bool = True
    size: tuple[int, int] | None = None


def _halvings(blocks: Any) -> int:
    return int(2 ** (len(blocks) - 1))


def _kl(vae: Any) -> Rule:
    config, side = vae.config, vae.config.sample_size
    shift, scale = [config.shift_factor or 0.0], [config.scaling_factor]
    if config.latents_mean is not None and config.latents_std is not None:
        shift, scale = list(config.latents_mean), [config.scaling_factor / std for std in config.latents_std]
    size = (side, side) if isinstance(side, int) else (side[-1], side[0])
    return Rule(config.latent_channels, _halvings(config.block_out_channels), scale, shift, size=size)


def _flux2(vae: Any) -> Rule:
    config, scale = vae.config, (vae.bn.running_var.double() + vae.config.batch_norm_eps).rsqrt().tolist()
    return Rule(config.latent_channels, _halvings(config.block_out_channels), scale, vae.bn.running_mean.tolist(), 2)


def _dc(vae: Any) -> Rule:
    return Rule(vae.config.latent_channels, vae.spatial_compression_ratio, [vae.config.scaling_factor], gaussian=False)


def _qwen(vae: Any) -> Rule:
    config, scale = vae.config, [1 / std for std in vae.config.latents_std]
    return Rule(config.z_dim, vae.spatial_compression_ratio, scale, list(config.latents_mean), frame_axis=True)


def _wan(vae: Any) -> Rule:
    config, scale = vae.config, [1 / std for std in vae.config.latents_std]
    shift = list(config.latents_mean)
    return Rule(config.z_dim, config.scale_factor_spatial, scale, shift, time=config.scale_factor_temporal)


def _ltx(vae: Any) -> Rule:
    scale, shift = (vae.config.scaling_factor / vae.latents_std.double()).tolist(), vae.latents_mean.tolist()
    return Rule(len(shift), vae.spatial_compression_ratio, scale, shift, time=vae.temporal_compression_ratio)


def _scaled_video(vae: Any) -> Rule:
    config = vae.config
    factor = config.get("spatial_compression_ratio") or _halvings(config.block_out_channels)
    return Rule(config.latent_channels, factor, [config.scaling_factor], time=int(config.temporal_compression_ratio))


RULES: dict[str, Callable[[Any], Rule]] = {
    "AutoencoderKL": _kl,
    "AutoencoderKLFlux2": _flux2,
    "AutoencoderDC": _dc,
    "AutoencoderKLQwenImage": _qwen,
    "AutoencoderKLWan": _wan,
    "AutoencoderKLLTXVideo": _ltx,
    "AutoencoderKLHunyuanVideo": _scaled_video,
    "AutoencoderKLCogVideoX": _scaled_video,
}
# Attributes, outside the config, that decide how an input is cut up and so change the values.
_CUTTING = re.compile(r"tile_\w+|use_framewise_\w+|num_sample_frames_batch_size")


def _unsupported(kind: object) -> InputError:
    return InputError(f"Latents takes {listed(list(RULES), 20)}, not {kind}. For another, use encoders.Function.")


def load_vae(folder: Path, variant: str | None) -> Any:
    kind = read_json(folder / "config.json").get("_class_name")
    if kind not in RULES:
        raise _unsupported(kind or f"what {folder} holds")
    with quiet("diffusers") as diffusers:
        return load_pretrained(getattr(diffusers, kind), folder, variant)


def _kind(vae: Any) -> str:
    kind = next((each.__name__ for each in type(vae).__mro__ if each.__name__ in RULES), None)
    if kind is None:
        raise _unsupported(type(vae).__name__)
    return kind


def rule_of(vae: Any) -> Rule:
    return RULES[_kind(vae)](vae)


def inspect_vae(vae: Any) -> dict[str, Any]:
    return {
        "kind": _kind(vae),
        "identity": {"weights": weights_digest(vae), "config": config_digest(vae)},
        "rule": vars(rule_of(vae)),
        "plain": {"scale": [vae.config.get("scaling_factor")], "shift": [vae.config.get("shift_factor") or 0.0]},
        "tiled": bool(vae.use_tiling),
        "cutting": {name: value for name, value in sorted(vars(vae).items()) if _CUTTING.fullmatch(name)},
        "upcast": bool(vae.config.get("force_upcast")),
        "bytes": model_bytes(vae),
    }
