"""Telling a checkpoint's family from the names and shapes of its denoiser's weights, none of which is read."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from prebake.encoders.files.stored import WeightsFile

_PREFIX = re.compile(r"^(model\.diffusion_model\.|diffusion_model\.|net\.)")
_ADAPTER = re.compile(r"lora_(up|down|A|B)\b|lora\.(up|down)\.|\.hada_w1_a|\.lokr_w1")
_CONDITIONED = "takes more channels than it gives, as models for inpainting, editing and control do"


class Denoiser(NamedTuple):
    family: str
    repository: str | None = None  # of its configs, where that is not the family's usual one
    unlike: str | None = None  # why the family's columns are not what it takes


class _Names:
    def __init__(self, file: WeightsFile) -> None:
        self._shapes: Mapping[str, tuple[int, ...]] = {
            _PREFIX.sub("", name): stored.shape for name, stored in file.tensors.items()
        }

    def has(self, *starts: str) -> bool:
        return any(name.startswith(starts) for name in self._shapes)

    def side(self, name: str, axis: int) -> int:
        """Zero if there is no such tensor or axis."""
        shape = self._shapes.get(name, ())
        return shape[axis] if axis < len(shape) else 0

    def widens(self, first: str, last: str) -> bool:
        """Whether the layer `first` takes more channels than the layer `last` gives."""
        return self.side(f"{first}.weight", 1) > (self.side(f"{last}.bias", 0) or self.side(f"{last}.weight", 0)) > 1


def is_adapter(file: WeightsFile) -> bool:
    """Some whole checkpoints keep a few tensors of a LoRA that was merged into them."""
    adapting = {name for name in file.tensors if _ADAPTER.search(name)}
    return len(adapting) > sum(name.endswith(".weight") for name in file.tensors.keys() - adapting)


def denoiser_in(file: WeightsFile) -> Denoiser | None:
    if is_adapter(file):
        return None
    names = _Names(file)
    if names.has("input_blocks."):
        return _unet(names)
    if names.has("joint_blocks."):
        return _sd3(names)
    if names.has("txt_in.individual_token_refiner."):
        return _hunyuan(names)
    if names.has("double_blocks."):
        return _flux(names)
    if names.has("head.modulation"):
        return _wan(names)
    if names.has("cap_embedder.") and names.has("noise_refiner."):
        return Denoiser("z-image" if names.has("cap_pad_token") else "lumina2")
    if names.has("txt_norm.weight") and names.has("transformer_blocks.0.img_mod."):
        return Denoiser("qwen-image")
    for start, family in _BY_ONE_NAME.items():
        if names.has(start):
            return Denoiser(family)
    return None


_BY_ONE_NAME = {
    "txtfusion.projector.": "krea2",
    "llm_adapter.blocks.": "anima",
    "embed_image_indicator.": "ideogram4",
    "layers.0.adaLN_sa_ln.": "ernie-image",
    "double_stream_blocks.0.block.": "hidream",
}


def _unet(names: _Names) -> Denoiser | None:
    if names.has("input_hint_block.", "input_blocks.1.0.time_stack."):  # a ControlNet, or Stable Video Diffusion
        return None
    is_xl = names.has("label_emb.0.0.", "conditioner.embedders.")
    if names.side("input_blocks.0.0.weight", 1) > (names.side("out.2.weight", 0) or 4):
        return Denoiser("sdxl" if is_xl else "sd", unlike=_CONDITIONED)
    if names.has("noise_augmentor."):
        return Denoiser("sd", unlike="is unCLIP, which is conditioned on a picture")
    if names.has("conditioner.embedders.0.model.") or names.side("label_emb.0.0.weight", 1) == 2560:
        return Denoiser("sdxl", unlike="is SDXL's refiner, which takes the text of one CLIP and not of two")
    if names.has("edm_mean"):
        return Denoiser("sdxl", "playgroundai/playground-v2.5-1024px-aesthetic")
    if is_xl:
        return Denoiser("sdxl")
    # SD 2 has OpenCLIP, and linear layers around its attention where SD 1 has convolutions.
    projection = "input_blocks.1.1.proj_in.weight"
    if names.has("cond_stage_model.model.") or (names.side(projection, 1) and not names.side(projection, 2)):
        return Denoiser("sd", "sd2-community/stable-diffusion-2-1")
    return Denoiser("sd")


def _sd3(names: _Names) -> Denoiser:
    if names.has("joint_blocks.0.x_block.attn2."):
        return Denoiser("sd3", "stabilityai/stable-diffusion-3.5-medium")
    if names.has("joint_blocks.0.x_block.attn.ln_q."):
        return Denoiser("sd3", "stabilityai/stable-diffusion-3.5-large")
    return Denoiser("sd3", "stabilityai/stable-diffusion-3-medium-diffusers")


def _flux(names: _Names) -> Denoiser | None:
    if names.has("distilled_guidance_layer."):
        if names.has("nerf_blocks."):
            return Denoiser("chroma", unlike="is Chroma Radiance, which takes pixels and not latents")
        return Denoiser("chroma")
    if names.has("double_stream_modulation_img.", "single_stream_modulation."):
        if names.has("guidance_in."):
            return Denoiser("flux2")
        size = "9B" if names.side("txt_in.weight", 0) == 4096 else "4B"
        return Denoiser("klein", f"black-forest-labs/FLUX.2-klein-base-{size}")
    # Others have Flux's blocks, but no CLIP.
    if names.has("txt_norm.", "early_stream_modulations.", "controlnet_blocks.") or (
        names.has("txt_in.") and names.has("time_in.") and not names.has("vector_in.")
    ):
        return None
    if names.widens("img_in", "final_layer.linear"):
        return Denoiser("flux", unlike=_CONDITIONED)
    return Denoiser("flux", None if names.has("guidance_in.") else "black-forest-labs/FLUX.1-schnell")


def _hunyuan(names: _Names) -> Denoiser | None:
    if not names.side("img_in.proj.weight", 4):  # HunyuanImage
        return None
    return Denoiser("hunyuan-video-1.5" if names.has("byt5_in.") else "hunyuan-video")


def _wan(names: _Names) -> Denoiser:
    channels = names.side("patch_embedding.weight", 1)
    extras = ("vace_", "control_adapter.", "casual_audio_encoder.", "audio_proj.", "face_adapter.", "ref_conv.")
    if names.has(*extras, "patch_embedding_", "img_emb.emb_pos"):
        return Denoiser("wan", unlike="is conditioned on more than text and a first frame")
    if channels == 36:
        version = "Wan2.1-I2V-14B-480P" if names.has("img_emb.") else "Wan2.2-I2V-A14B"
        return Denoiser("wan", f"Wan-AI/{version}-Diffusers")
    if channels > names.side("head.head.bias", 0) // 4 > 0:  # it gives 2x2 latents a token
        return Denoiser("wan", unlike=_CONDITIONED)
    return Denoiser("wan", "Wan-AI/Wan2.2-TI2V-5B-Diffusers" if channels == 48 else None)
