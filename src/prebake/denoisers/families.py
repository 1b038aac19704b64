"""Each family's denoiser: what it takes, and how its pipeline calls it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from prebake.denoisers.base import DenoiserRule, Inputs, Run
from prebake.denoisers.fitting import Needs, Shape
from prebake.denoisers.tokens import grid_of, packed, positions, unpacked

SDXL_SIZES = ("original_size", "crop_top_left", "target_size")


def _unet_needs(config: Any) -> Needs:
    width = config.encoder_hid_dim or config.cross_attention_dim
    # SD's text has no mask, but that of a UNet which is trained from scratch on another encoder may.
    columns: dict[str, Shape] = {"text": (None, width if isinstance(width, int) else width[0]), "text_mask": (None,)}
    if config.addition_embed_type == "text_time":
        columns["text_pooled"] = (config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim,)
        columns |= dict.fromkeys(SDXL_SIZES, (2,))
    return Needs(latents=(config.in_channels, None, None), columns=columns, optional=("text_mask",))


def _unet(run: Run, given: Inputs) -> Tensor:
    options: dict[str, Any] = {"encoder_attention_mask": given.columns.get("text_mask")}
    if given.config.addition_embed_type == "text_time":
        sizes = torch.cat([given.columns[name] for name in SDXL_SIZES], dim=1)
        options["added_cond_kwargs"] = {"text_embeds": given.columns["text_pooled"], "time_ids": sizes.float()}
    if width := given.config.time_cond_proj_dim:  # a latent consistency model
        rates = torch.linspace(0, -math.log(10_000), width // 2, device=given.noisy.device).exp()
        angles = torch.outer(1000 * (given.guidances(usual=None) - 1), rates)
        options["timestep_cond"] = torch.cat([angles.sin(), angles.cos()], dim=1).to(given.noisy.dtype)
    output: Tensor = run(sample=given.noisy, timestep=given.timesteps, encoder_hidden_states=given.text, **options)
    return output


def _sd3_needs(config: Any) -> Needs:
    columns = {"text": (None, config.joint_attention_dim), "text_pooled": (config.pooled_projection_dim,)}
    return Needs(latents=(config.in_channels, None, None), columns=columns, patch=config.patch_size)


def _sd3(run: Run, given: Inputs) -> Tensor:
    output: Tensor = run(
        hidden_states=given.noisy,
        timestep=given.timesteps,
        encoder_hidden_states=given.text,
        pooled_projections=given.columns["text_pooled"],
    )
    return output


def _flux_needs(config: Any) -> Needs:
    columns = {"text": (None, config.joint_attention_dim), "text_pooled": (config.pooled_projection_dim,)}
    return Needs(latents=(config.in_channels // 4, None, None), columns=columns, patch=2, references=1)


def _flux(run: Run, given: Inputs) -> Tensor:
    """Kontext is Flux with a reference."""
    tokens = run(
        hidden_states=packed(given.pictures, 2),
        timestep=given.sigmas,
        guidance=given.guidances(usual=3.5) if given.config.guidance_embeds else None,
        encoder_hidden_states=given.text,
        pooled_projections=given.columns["text_pooled"],
        txt_ids=_zero_positions(given.text),
        img_ids=positions(given.pictures, 2),
    )
    return unpacked(tokens, given.noisy, 2)


def _zero_positions(text: Tensor) -> Tensor:
    return torch.zeros(text.shape[1], 3, device=text.device)


def _chroma_needs(config: Any) -> Needs:
    columns = {"text": (None, config.joint_attention_dim), "text_mask": (None,)}
    return Needs(latents=(config.in_channels // 4, None, None), columns=columns, patch=2)


def _chroma(run: Run, given: Inputs) -> Tensor:
    """The pipeline's mask is of floats, which attention adds as a bias. The model was trained with a true mask."""
    picture = packed(given.pictures, 2)
    tokens = run(
        hidden_states=picture,
        timestep=given.sigmas,
        encoder_hidden_states=given.text,
        txt_ids=_zero_positions(given.text),
        img_ids=positions(given.pictures, 2),
        attention_mask=functional.pad(given.columns["text_mask"], (0, picture.shape[1]), value=True),
    )
    return unpacked(tokens, given.noisy, 2)


def _flux2_needs(config: Any) -> Needs:
    columns = {"text": (None, config.joint_attention_dim)}
    return Needs(latents=(config.in_channels, None, None), columns=columns, references=None)


def _flux2(run: Run, given: Inputs) -> Tensor:
    """Its latents are stored folded, and a fourth axis of its positions counts the text's tokens."""
    words = torch.arange(given.text.shape[1], device=given.text.device)
    text_ids = functional.pad(words[:, None], (3, 0))
    picture_ids = functional.pad(positions(given.pictures, 1, spacing=10), (0, 1))
    tokens = run(
        hidden_states=packed(given.pictures, 1),
        timestep=given.sigmas,
        guidance=given.guidances(usual=4.0) if given.config.get("guidance_embeds", True) else None,
        encoder_hidden_states=given.text,
        txt_ids=text_ids.expand(len(given.noisy), -1, -1),
        img_ids=picture_ids.expand(len(given.noisy), -1, -1),
    )
    return unpacked(tokens, given.noisy, 1)


def _qwen_needs(config: Any) -> Needs:
    columns = {"text": (None, config.joint_attention_dim), "text_mask": (None,)}
    return Needs(latents=(config.in_channels // 4, None, None), columns=columns, patch=2, references=None)


def _qwen(run: Run, given: Inputs) -> Tensor:
    mask = given.columns["text_mask"]
    tokens = run(
        hidden_states=packed(given.pictures, 2),
        timestep=given.sigmas,
        guidance=given.guidances(usual=None) if given.config.guidance_embeds else None,
        encoder_hidden_states=given.text,
        encoder_hidden_states_mask=None if mask.all() else mask,  # a mask rules out flash attention
        img_shapes=[[(1, *grid_of(latents, 2)) for latents in given.pictures]] * len(given.noisy),
    )
    return unpacked(tokens, given.noisy, 2)


def _z_image_needs(config: Any) -> Needs:
    columns = {"text": (None, config.cap_feat_dim), "text_mask": (None,)}
    return Needs(latents=(config.in_channels, None, None), columns=columns, patch=2)


def _z_image(run: Run, given: Inputs) -> Tensor:
    """Its time runs from noise at 0 to the picture at 1, so its velocity has the other sign."""
    rows = run(
        x=list(given.noisy[:, :, None]),
        t=(1000 - given.timesteps) / 1000,
        cap_feats=[text[real] for text, real in zip(given.text, given.columns["text_mask"], strict=True)],
    )
    return -torch.stack(rows)[:, :, 0]


def _krea2_needs(config: Any) -> Needs:
    columns = {"text": (None, config.num_text_layers, config.text_hidden_dim), "text_mask": (None,)}
    return Needs(latents=(config.in_channels // 4, None, None), columns=columns, patch=2)


def _krea2(run: Run, given: Inputs) -> Tensor:
    tokens = run(
        hidden_states=packed(given.pictures, 2),
        timestep=(given.timesteps / 1000).to(given.noisy.dtype),
        encoder_hidden_states=given.text,
        encoder_attention_mask=given.columns["text_mask"],
        position_ids=torch.cat([_zero_positions(given.text), positions(given.pictures, 2)]),
    )
    return unpacked(tokens, given.noisy, 2)


def _wan_needs(config: Any) -> Needs:
    channels, joined = config.out_channels, config.in_channels - config.out_channels
    columns: dict[str, Shape] = {"text": (None, config.text_dim)}
    columns["condition"] = (joined, None, None, None) if joined else (channels, 1, None, None)
    if config.image_dim:
        columns["image_embeds"] = (None, config.image_dim)
    return Needs(
        latents=(channels, None, None, None),
        columns=columns,
        optional=() if joined else ("condition",),
        patch=config.patch_size[-1],
    )


def _wan(run: Run, given: Inputs) -> Tensor:
    clip, timesteps, condition = given.noisy, given.timesteps, given.columns.get("condition")
    if condition is not None and given.config.in_channels > given.config.out_channels:
        clip = torch.cat([clip, condition], dim=1)
    elif condition is not None:  # the 5B model is given the first frame itself, and told that it has no noise
        clip = torch.cat([condition, clip[:, :, 1:]], dim=2)
        frame = math.prod(grid_of(clip, given.config.patch_size[-1]))
        timesteps = functional.pad(timesteps[:, None].expand(-1, (clip.shape[2] - 1) * frame), (frame, 0))
    output: Tensor = run(
        hidden_states=clip,
        timestep=timesteps,
        encoder_hidden_states=given.text,
        encoder_hidden_states_image=given.columns.get("image_embeds"),
    )
    return output


_QWEN_PIPELINES = ("QwenImagePipeline", "QwenImageEditPipeline", "QwenImageEditPlusPipeline")

# By the name of the denoiser's class.
RULES = {
    "UNet2DConditionModel": DenoiserRule(("StableDiffusionXLPipeline",), _unet_needs, _unet),
    "SD3Transformer2DModel": DenoiserRule(("StableDiffusion3Pipeline",), _sd3_needs, _sd3),
    "FluxTransformer2DModel": DenoiserRule(("FluxPipeline",), _flux_needs, _flux),
    "ChromaTransformer2DModel": DenoiserRule(("ChromaPipeline",), _chroma_needs, _chroma),
    "Flux2Transformer2DModel": DenoiserRule(("Flux2Pipeline", "Flux2KleinPipeline"), _flux2_needs, _flux2),
    "QwenImageTransformer2DModel": DenoiserRule(_QWEN_PIPELINES, _qwen_needs, _qwen),
    "ZImageTransformer2DModel": DenoiserRule(("ZImagePipeline",), _z_image_needs, _z_image),
    "Krea2Transformer2DModel": DenoiserRule(("Krea2Pipeline",), _krea2_needs, _krea2),
    "WanTransformer3DModel": DenoiserRule(("WanPipeline",), _wan_needs, _wan),
}
