"""Tiny pipelines of the families that came after the first release, which can all generate."""

import diffusers
import torch
import transformers

from support import versions
from support.models import SMALL, clip_text, t5, vae, word_tokenizer
from support.pipelines import HEADS, LANGUAGE, TEMPLATE, causal_vae, clips, flow, flux2_vae, words


def qwen3(layers=3):
    return transformers.Qwen3Model(transformers.Qwen3Config(**LANGUAGE | {"num_hidden_layers": layers}))


def qwen3_vl(layers):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {**LANGUAGE, "num_hidden_layers": layers, "rope_parameters": rope}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16, "num_position_embeddings": 4}
    vision = {**sizes, "depth": 1, "num_heads": 2, "patch_size": 2, "deepstack_visual_indexes": []}
    return transformers.Qwen3VLModel(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))


def z_image():
    sizes = {"in_channels": 4, "dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2}
    denoiser = diffusers.ZImageTransformer2DModel(**sizes, cap_feat_dim=16, axes_dims=[4, 2, 2])
    for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
        torch.nn.init.normal_(token)
    return diffusers.ZImagePipeline(flow(), vae(), **words(qwen3(), chat_template=TEMPLATE), transformer=denoiser)


def krea2():
    versions.skip_without("Krea2Pipeline")
    image = {"attention_head_dim": 8, "num_key_value_heads": 1, "intermediate_size": 16, "timestep_embed_dim": 8}
    text = {"hidden_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
    denoiser = diffusers.Krea2Transformer2DModel(
        **HEADS,
        **image,
        **{f"text_{name}": value for name, value in text.items()},
        num_text_layers=2,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 2, 2),
    )
    parts = {"vae": causal_vae("AutoencoderKLQwenImage"), **words(qwen3_vl(4), template="$A")}
    return diffusers.Krea2Pipeline(flow(), **parts, transformer=denoiser, text_encoder_select_layers=(1, 3))


def anima():
    versions.skip_without("AnimaModularPipeline")
    denoiser = diffusers.CosmosTransformer3DModel(
        **HEADS,
        attention_head_dim=16,
        text_embed_dim=16,
        adaln_lora_dim=4,
        max_size=(1, 16, 16),
        extra_pos_embed_type=None,
        concat_padding_mask=False,  # which would need torchvision
    )
    conditioner = diffusers.AnimaTextConditioner(16, 16, 16, **HEADS, target_vocab_size=64, min_sequence_length=16)
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    pipeline.update_components(
        **words(qwen3(), template="$A"),
        t5_tokenizer=word_tokenizer(4096),
        text_conditioner=conditioner,
        transformer=denoiser,
        vae=causal_vae("AutoencoderKLQwenImage"),
        scheduler=flow(),
    )
    return pipeline


def ideogram4():
    versions.skip_without("Ideogram4Pipeline")

    def denoiser():
        sizes = {"attention_head_dim": 8, "intermediate_size": 16, "adaln_dim": 8, "mrope_section": (2, 1, 1)}
        return diffusers.Ideogram4Transformer2DModel(8, **HEADS, **sizes, llm_features_dim=13 * 16)

    parts = words(qwen3_vl(36), template="$A", chat_template=TEMPLATE)
    return diffusers.Ideogram4Pipeline(
        flow(), flux2_vae(), **parts, transformer=denoiser(), unconditional_transformer=denoiser()
    )


def ernie_image():
    versions.skip_without("ErnieImagePipeline")
    sizes = {"ffn_hidden_size": 16, "in_channels": 8, "out_channels": 8, "text_in_dim": 16, "rope_axes_dim": (4, 2, 2)}
    text = {**LANGUAGE, "model_type": "mistral", "num_hidden_layers": 3}
    vision = {**SMALL, "model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 8}
    model = transformers.Mistral3Model(transformers.Mistral3Config(vision_config=vision, text_config=text))
    denoiser = diffusers.ErnieImageTransformer2DModel(16, **HEADS, **sizes)
    parts = words(model, template="$A", bos_token="<s>")
    return diffusers.ErnieImagePipeline(denoiser, flux2_vae(), **parts, scheduler=flow())


def chroma():
    sizes = {"attention_head_dim": 8, "joint_attention_dim": 64, "axes_dims_rope": (4, 2, 2), "in_channels": 16}
    approximator = {"approximator_num_channels": 8, "approximator_hidden_dim": 8, "approximator_layers": 1}
    denoiser = diffusers.ChromaTransformer2DModel(**HEADS, **sizes, **approximator, num_single_layers=1)
    return diffusers.ChromaPipeline(flow(), vae(), **words(t5()), transformer=denoiser)


def lumina2():
    sizes = {"hidden_size": 16, "num_kv_heads": 1, "multiple_of": 8, "axes_dim_rope": (4, 2, 2), "cap_feat_dim": 16}
    denoiser = diffusers.Lumina2Transformer2DModel(4, in_channels=4, **HEADS, **sizes, num_refiner_layers=1)
    gemma = transformers.Gemma2Model(transformers.Gemma2Config(**LANGUAGE | {"num_hidden_layers": 3}))
    return diffusers.Lumina2Pipeline(denoiser, flow(), vae(), **words(gemma, template="<s> $A"))


def hidream():
    text = {"caption_channels": [64, 16], "text_emb_dim": 16, "llama_layers": [0, 1]}
    sizes = {"attention_head_dim": 8, "axes_dims_rope": (4, 2, 2), "num_single_layers": 1}
    denoiser = diffusers.HiDreamImageTransformer2DModel(2, 4, 4, **HEADS, **sizes, **text, max_resolution=(8, 8))
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LANGUAGE))
    parts = clips("", "_2", projected=["", "_2"], length=128) | words(t5(), "_3")
    parts |= words(llama, "_4", template="<s> $A")
    parts["text_encoder_2"] = clip_text(1, projected=True, length=128, num_hidden_layers=3)  # the larger, as published
    pipeline = diffusers.HiDreamImagePipeline(flow(), vae(), **parts, transformer=denoiser)
    pipeline.default_sample_size = 8  # it scales every request to that area
    return pipeline


def hunyuan_video_15(from_picture=False):
    autoencoder = diffusers.AutoencoderKLHunyuanVideo15(
        latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1, scaling_factor=0.6
    )
    widths = {"text_embed_dim": 16, "text_embed_2_dim": 32, "image_embed_dim": 16, "rope_axes_dim": (4, 2, 2)}
    denoiser = diffusers.HunyuanVideo15Transformer3DModel(
        9, 4, **HEADS, **widths, attention_head_dim=8, num_refiner_layers=1, target_size=32
    )
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    language = LANGUAGE | {"num_hidden_layers": 4, "rope_parameters": rope, "bos_token_id": 3, "eos_token_id": 1}
    qwen = transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**language))
    # Its first 108 tokens are cut off.
    parts = words(qwen, template="$A", chat_template="the " * 30 + TEMPLATE)
    byt5 = transformers.T5Config(vocab_size=384, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    parts |= {"text_encoder_2": transformers.T5EncoderModel(byt5), "tokenizer_2": transformers.ByT5Tokenizer()}
    parts |= {"vae": autoencoder, "transformer": denoiser, "scheduler": flow()}
    parts["guider"] = diffusers.ClassifierFreeGuidance()
    if not from_picture:
        return diffusers.HunyuanVideo15Pipeline(**parts)
    siglip = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**SMALL, image_size=16, patch_size=8))
    processor = versions.image_processor("Siglip")(size={"height": 16, "width": 16})
    return diffusers.HunyuanVideo15ImageToVideoPipeline(**parts, image_encoder=siglip, feature_extractor=processor)


MAKERS = {
    "z-image": z_image,
    "krea2": krea2,
    "anima": anima,
    "ideogram4": ideogram4,
    "ernie-image": ernie_image,
    "chroma": chroma,
    "lumina2": lumina2,
    "hidream": hidream,
    "hunyuan-video-1.5": hunyuan_video_15,
    "hunyuan-video-1.5 i2v": lambda: hunyuan_video_15(from_picture=True),
}


def make(family):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pipeline = MAKERS[family]()
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()
        # Gates and last layers start at zero, behind which any text would give the same output.
        for weight in pipeline.transformer.parameters():
            if not weight.any():
                torch.nn.init.normal_(weight, std=0.3)
    return pipeline
