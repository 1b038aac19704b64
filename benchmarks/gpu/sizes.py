"""How large the models and the data are. The real models are SDXL, T5-XXL's encoder and DINOv2-base."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, kw_only=True)
class Sizes:
    vae: dict[str, Any]
    unet: dict[str, Any]
    clip_l: dict[str, Any]
    clip_g: dict[str, Any]
    t5: dict[str, Any]
    dino: dict[str, Any]
    stored: torch.dtype  # of the large models' files
    side: int  # of the pictures that are encoded
    photos: int  # in a timed build
    captions: int  # likewise
    few: int  # rows in the other builds
    busy_side: int  # of the matrices that keep a stream busy
    steps: int  # of training, in each timed round
    room: int  # bytes that are left of a full card, and that a capped process may take


def _layers(width: int, layers: int, heads: int) -> dict[str, Any]:
    return {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}


def _clip(width: int, layers: int, heads: int) -> dict[str, Any]:
    return _layers(width, layers, heads) | {"intermediate_size": 4 * width, "projection_dim": width}


REAL = Sizes(
    vae={"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
    unet={
        "block_out_channels": (320, 640, 1280),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
    },
    clip_l=_clip(768, 12, 12),
    clip_g=_clip(1280, 32, 20),
    t5={"d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24},
    dino=_layers(768, 12, 12),
    stored=torch.bfloat16,
    side=1024,
    photos=512,
    captions=4096,
    few=64,
    busy_side=4096,
    steps=6,
    room=4 << 30,
)
SMALL = Sizes(
    vae={"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 4},
    unet={"block_out_channels": (8,) * 3, "attention_head_dim": 2, "layers_per_block": 1, "norm_num_groups": 4},
    clip_l=_clip(8, 2, 2),
    clip_g=_clip(16, 2, 2),
    t5={"d_model": 64, "d_ff": 64, "d_kv": 8, "num_heads": 2, "num_layers": 2},
    dino=_layers(32, 2, 2),
    stored=torch.float32,  # a CPU has only a cast copy to offload
    side=64,
    photos=8,
    captions=16,
    few=8,
    busy_side=32,
    steps=1,
    room=1 << 16,
)
