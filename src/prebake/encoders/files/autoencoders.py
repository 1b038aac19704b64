"""Finding a VAE in a file, and diffusers' names for its weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from prebake.encoders.files.held import VAE, Held, Outline, Source
from prebake.encoders.files.networks import Renaming, renamed
from prebake.encoders.files.stored import WeightsFile
from prebake.errors import import_extra

Weights = dict[str, torch.Tensor]

# The start of a name that only this layout has.
_SIGNS = {
    "LDM": "encoder.down.0.block.",
    "Wan": "encoder.downsamples.",
    "DC-AE": "encoder.stages.",
    "diffusers": "encoder.down_blocks.",
}
# Whatever else lies beside these is for training, such as `loss` and `model_ema`.
_HEADS = ("encoder", "decoder", "quant_conv", "post_quant_conv", "conv1", "conv2", "bn", "latents_mean", "latents_std")
_DECODERS_INPUT = re.compile(r"decoder\.(conv_in|conv1|project_in)(\.main)?(\.conv)?\.weight")

_EARLY_DIFFUSERS: Renaming = (
    (r"(attentions\.\d+)\.(q)uery\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.(k)ey\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.(v)alue\.", r"\1.to_\2."),
    (r"(attentions\.\d+)\.proj_attn\.", r"\1.to_out.0."),
)
_WAN: Renaming = (
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
    # Wan 2.2's 5B VAE has a list in each stage, whose last item changes the size.
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)\.", r".\1_blocks.\2.\1sampler.\3."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.downsamples\.", ".down_blocks."),
)


def autoencoders_in(file: WeightsFile) -> Iterator[Held]:
    for layout, sign in _SIGNS.items():
        for prefix in dict.fromkeys(name.partition(sign)[0] for name in file.tensors if sign in name):
            if prefix not in ("", "vae.", "first_stage_model."):
                continue
            inside = {name[len(prefix) :]: name for name in file.tensors if name.startswith(prefix)}
            sources = {name: Source(whole) for name, whole in inside.items() if name.partition(".")[0] in _HEADS}
            yield Held(layout, prefix, _outline(file, sources), sources)


def _outline(file: WeightsFile, sources: Mapping[str, Source]) -> Outline:
    shapes = [file.tensors[source.name].shape for name, source in sources.items() if _DECODERS_INPUT.fullmatch(name)]
    if not shapes or len(shapes[0]) < 4:
        return Outline(VAE)
    if "bn.running_mean" in sources:
        return Outline(VAE, shapes[0][1], style="Flux2")
    return Outline(VAE, shapes[0][1], style="video" if len(shapes[0]) == 5 else "plain")


def in_diffusers_names(layout: str, weights: Weights, config: Mapping[str, Any]) -> Weights:
    if layout == "diffusers":
        return {renamed(name, _EARLY_DIFFUSERS): weight for name, weight in weights.items()}
    if layout == "Wan":
        return _from_wan(weights, config)
    converters = import_extra("diffusers.loaders.single_file_utils", "models")
    if layout == "DC-AE":
        return dict(converters.convert_autoencoder_dc_checkpoint_to_diffusers(dict(weights)))
    # FLUX.2 keeps these two inside its halves.
    weights = {re.sub(r"^\w+coder\.(\w*quant_conv)", r"\1", name): weight for name, weight in weights.items()}
    converted: Weights = converters.convert_ldm_vae_checkpoint(weights, config)
    # The converter drops what it does not know, which is FLUX.2's statistics or a sign of another model.
    taken = {weight.data_ptr() for weight in converted.values()}
    return converted | {name: weight for name, weight in weights.items() if weight.data_ptr() not in taken}


def _from_wan(weights: Weights, config: Mapping[str, Any]) -> Weights:
    """diffusers' converter knows neither the 5B VAE nor any other number of blocks than two."""
    resnets = config.get("num_res_blocks", 2) + 1  # in each stage of the decoder, before its upsampler

    def in_stages(match: re.Match[str]) -> str:
        stage, position = divmod(int(match[1]), resnets + 1)
        return f".up_blocks.{stage}." + (f"resnets.{position}." if position < resnets else "upsamplers.0.")

    return {re.sub(r"\.upsamples\.(\d+)\.", in_stages, renamed(name, _WAN)): weight for name, weight in weights.items()}
