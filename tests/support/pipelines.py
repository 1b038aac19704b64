"""A tiny pipeline of the real classes for each family, with statistics that are not 0 and 1."""

import diffusers
import torch
import transformers

from support import versions
from support.models import SMALL, clip_text, clip_tokenizer, seeded, t5, unet, vae, word_tokenizer

TEMPLATE = (
    "{% for message in messages %}<s> {{ message.role }} {% if message.content is string %}{{ message.content }}"
    "{% else %}{{ message.content[0].text }}{% endif %} </s> {% endfor %}"
)
LANGUAGE = {**SMALL, "vocab_size": 64, "num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_layers": 1}


def spread(count, low, high):
    return torch.linspace(low, high, count).tolist()


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def clips(*suffixes, projected=(), length=24):
    parts = {}
    for seed, suffix in enumerate(suffixes):
        parts[f"text_encoder{suffix}"] = clip_text(seed, suffix in projected, length)
        parts[f"tokenizer{suffix}"] = clip_tokenizer(length)
    return parts


def words(encoder, suffix="", **options):
    return {f"text_encoder{suffix}": encoder, f"tokenizer{suffix}": word_tokenizer(4096, **options)}


def sdxl():
    autoencoder = vae(shift_factor=None, latents_mean=spread(4, -1, 1), latents_std=spread(4, 2, 3))
    parts = clips("", "_2", projected=["_2"])
    return diffusers.StableDiffusionXLPipeline(autoencoder, unet=unet(), scheduler=flow(), **parts)


def sd3(with_t5=True):
    sizes = {"attention_head_dim": 4, "joint_attention_dim": 64, "caption_projection_dim": 8, "sample_size": 4}
    denoiser = diffusers.SD3Transformer2DModel(**HEADS, **sizes, in_channels=4, pooled_projection_dim=16)
    third = words(t5(), "_3") if with_t5 else {"text_encoder_3": None, "tokenizer_3": None}
    return diffusers.StableDiffusion3Pipeline(denoiser, flow(), vae(), **clips("", "_2", projected=["", "_2"]), **third)


def flux():
    return diffusers.FluxPipeline(flow(), vae(), **clips(""), **words(t5(), "_2"), transformer=None)


def flux2_vae():
    model = diffusers.AutoencoderKLFlux2(
        block_out_channels=(8,) * 4, layers_per_block=1, latent_channels=2, norm_num_groups=4
    )
    model.bn.running_mean.copy_(torch.linspace(-1, 1, 8))
    model.bn.running_var.copy_(torch.linspace(0.001, 3, 8))
    return model


def flux2():
    text = {**LANGUAGE, "model_type": "mistral", "num_hidden_layers": 31}
    vision = {**SMALL, "model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 8}
    model = transformers.Mistral3ForConditionalGeneration(
        transformers.Mistral3Config(vision_config=vision, text_config=text)
    )
    # The published model has PixtralProcessor, which needs torchvision. Both inherit their handling of text.
    tokenizer = word_tokenizer(4096, "<s> $A", bos_token="<s>")
    pictures = versions.image_processor("CLIP")()
    processor = transformers.LlavaProcessor(pictures, tokenizer, chat_template=TEMPLATE, image_token="29")
    return diffusers.Flux2Pipeline(flow(), flux2_vae(), model, processor, None)


def klein():
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**LANGUAGE | {"num_hidden_layers": 28}))
    return diffusers.Flux2KleinPipeline(flow(), flux2_vae(), **words(model, chat_template=TEMPLATE), transformer=None)


def pixart(kind="PixArtSigmaPipeline"):
    sizes = {"attention_head_dim": 4, "cross_attention_dim": 8, "caption_channels": 64, "sample_size": 4}
    parts = {"vae": vae(shift_factor=None), "transformer": diffusers.PixArtTransformer2DModel(**HEADS, **sizes)}
    return getattr(diffusers, kind)(**words(t5()), **parts, scheduler=flow())


def sana():
    stages = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 4, "qkv_multiscales": ((),) * 4}
    both = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in stages.items()}
    autoencoder = diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **both)
    cross = {"num_cross_attention_heads": 2, "cross_attention_head_dim": 4, "cross_attention_dim": 8}
    sizes = {"in_channels": 4, "attention_head_dim": 4, "caption_channels": 16, "sample_size": 4}
    denoiser = diffusers.SanaTransformer2DModel(**HEADS, **cross, **sizes)
    gemma = transformers.Gemma2Model(transformers.Gemma2Config(**LANGUAGE))
    return diffusers.SanaPipeline(
        **words(gemma, template="<s> $A"), vae=autoencoder, transformer=denoiser, scheduler=flow()
    )


def causal_vae(kind):
    return getattr(diffusers, kind)(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1)


def qwen():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    text = {**LANGUAGE, "rope_parameters": rope, "bos_token_id": 3, "eos_token_id": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    model = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    denoiser = diffusers.QwenImageTransformer2DModel(
        **HEADS, attention_head_dim=8, joint_attention_dim=16, axes_dims_rope=(2, 2, 4)
    )
    return diffusers.QwenImagePipeline(
        flow(), causal_vae("AutoencoderKLQwenImage"), **words(model, template="$A"), transformer=denoiser
    )


def wan(kind="WanPipeline", **options):
    denoiser = {"attention_head_dim": 12, "text_dim": 64, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 32}
    parts = {"vae": causal_vae("AutoencoderKLWan"), "scheduler": flow(), **words(t5(kind="UMT5"))}
    if kind != "WanPipeline" and not options:
        denoiser |= {"in_channels": 36, "image_dim": 16, "added_kv_proj_dim": 24}
        vision = transformers.CLIPVisionConfig(**SMALL, image_size=16, patch_size=8)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(vision)
        parts["image_processor"] = versions.image_processor("CLIP")(size=16, crop_size=16)
    return getattr(diffusers, kind)(
        **parts, transformer=diffusers.WanTransformer3DModel(**HEADS, **denoiser), **options
    )


def ltx():
    widths = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    halves = widths | {f"decoder_{name}": value for name, value in widths.items()}
    autoencoder = diffusers.AutoencoderKLLTXVideo(latent_channels=8, scaling_factor=0.8, **halves)
    autoencoder.latents_mean.copy_(torch.linspace(-1, 1, 8))
    autoencoder.latents_std.copy_(torch.linspace(0.5, 2, 8))
    denoiser = diffusers.LTXVideoTransformer3DModel(
        8, 8, **HEADS, attention_head_dim=8, cross_attention_dim=16, caption_channels=64
    )
    return diffusers.LTXPipeline(flow(), autoencoder, **words(t5()), transformer=denoiser)


def hunyuan():
    autoencoder = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=4
    )
    sizes = {"attention_head_dim": 10, "text_embed_dim": 16, "pooled_projection_dim": 16, "rope_axes_dim": (2, 4, 4)}
    denoiser = diffusers.HunyuanVideoTransformer3DModel(
        4, 4, **HEADS, **sizes, num_single_layers=1, num_refiner_layers=1
    )
    llama = transformers.LlamaModel(transformers.LlamaConfig(**LANGUAGE | {"num_hidden_layers": 4}))
    parts = words(llama, template="<s> $A") | clips("_2", length=77)
    return diffusers.HunyuanVideoPipeline(**parts, transformer=denoiser, vae=autoencoder, scheduler=flow())


def cogvideox(**options):
    autoencoder = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    sizes = {"attention_head_dim": 16, "in_channels": 4, "time_embed_dim": 4, "text_embed_dim": 64}
    denoiser = diffusers.CogVideoXTransformer3DModel(**HEADS, **sizes, sample_width=4, sample_height=4, **options)
    return diffusers.CogVideoXPipeline(**words(t5()), vae=autoencoder, transformer=denoiser, scheduler=flow())


MAKERS = {
    "sdxl": sdxl,
    "sd3": sd3,
    "sd3 without t5": lambda: sd3(False),
    "flux": flux,
    "flux2": flux2,
    "klein": klein,
    "pixart alpha": lambda: pixart("PixArtAlphaPipeline"),
    "pixart sigma": pixart,
    "sana": sana,
    "qwen": qwen,
    "wan": wan,
    "ltx": ltx,
    "hunyuan": hunyuan,
    "cogvideox": cogvideox,
    "wan i2v": lambda: wan("WanImageToVideoPipeline"),
    "wan 5b i2v": lambda: wan("WanImageToVideoPipeline", expand_timesteps=True),
    "cogvideox 1.5": lambda: cogvideox(patch_size_t=2, use_rotary_positional_embeddings=True),
}


def make(family):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = MAKERS[family]()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            seeded(lambda part=part: part)
    return pipeline
