"""The models' architectures, with whatever weights their classes draw."""

from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    Dinov2Config,
    Dinov2Model,
    T5Config,
    T5EncoderModel,
)

from gpu.sizes import Sizes

_CLIP_TOKENS = {"bos_token_id": 76, "eos_token_id": 77, "pad_token_id": 77}  # of the tests' tokenizer
_TIME_WIDTH, _TIME_IDS = 256, 6  # SDXL is told two sizes and a crop


def vae(sizes: Sizes) -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        sample_size=sizes.side,
        scaling_factor=0.13025,
        **sizes.vae,
    )


def unet(sizes: Sizes) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=sizes.side // 8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=sizes.clip_l["hidden_size"] + sizes.clip_g["hidden_size"],
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=_TIME_WIDTH,
        projection_class_embeddings_input_dim=sizes.clip_g["projection_dim"] + _TIME_IDS * _TIME_WIDTH,
        **sizes.unet,
    )


def clip_l(sizes: Sizes) -> CLIPTextModel:
    return CLIPTextModel(CLIPTextConfig(**sizes.clip_l, **_CLIP_TOKENS))


def clip_g(sizes: Sizes) -> CLIPTextModelWithProjection:
    return CLIPTextModelWithProjection(CLIPTextConfig(**sizes.clip_g, **_CLIP_TOKENS, hidden_act="gelu"))


def t5(sizes: Sizes) -> T5EncoderModel:
    return T5EncoderModel(T5Config(**sizes.t5, feed_forward_proj="gated-gelu"))


def dino(sizes: Sizes) -> Dinov2Model:
    return Dinov2Model(Dinov2Config(**sizes.dino, image_size=518, patch_size=14))
