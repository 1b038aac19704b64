"""Models written as their makers, ComfyUI and llama.cpp write them, without the code that reads them."""

import json
import re

import gguf
import pytest
import torch
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn


def write(path, *groups, metadata=None):
    tensors = {name: each.detach().clone().contiguous() for group in groups for name, each in group.items()}
    if path.suffix in (".safetensors", ".sft"):
        save_file(tensors, path, metadata)
    else:
        torch.save(tensors, path)
    return path


def under(prefix, tensors):
    return {prefix + name: each for name, each in tensors.items()}


def without(tensors, *pieces):
    return {name: each for name, each in tensors.items() if not any(piece in name for piece in pieces)}


def stirred(model, seed=0):
    """With no two weights alike, as norms and biases are at first, so that a swap of names would show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn(weight.shape, generator=generator) * 0.05)
    return model.eval()


def ldm_vae(vae):
    tensors = {}

    def add(name, module):
        tensors.update(under(f"{name}.", module.state_dict()))

    def resnet(name, block):
        for part in ("norm1", "conv1", "norm2", "conv2"):
            add(f"{name}.{part}", getattr(block, part))
        if block.conv_shortcut is not None:
            add(f"{name}.nin_shortcut", block.conv_shortcut)

    for side, half in (("encoder", vae.encoder), ("decoder", vae.decoder)):
        add(f"{side}.conv_in", half.conv_in)
        add(f"{side}.norm_out", half.conv_norm_out)
        add(f"{side}.conv_out", half.conv_out)
        for number, block in enumerate(half.mid_block.resnets, 1):
            resnet(f"{side}.mid.block_{number}", block)
        attention = half.mid_block.attentions[0]
        add(f"{side}.mid.attn_1.norm", attention.group_norm)
        layers = {"q": attention.to_q, "k": attention.to_k, "v": attention.to_v, "proj_out": attention.to_out[0]}
        for name, layer in layers.items():
            tensors[f"{side}.mid.attn_1.{name}.weight"] = layer.weight[:, :, None, None]
            tensors[f"{side}.mid.attn_1.{name}.bias"] = layer.bias
    for way, stages in (("encoder.down", vae.encoder.down_blocks), ("decoder.up", vae.decoder.up_blocks[::-1])):
        for level, stage in enumerate(stages):
            for number, block in enumerate(stage.resnets):
                resnet(f"{way}.{level}.block.{number}", block)
            for name in ("downsample", "upsample"):
                for sampler in getattr(stage, f"{name}rs", None) or ():
                    add(f"{way}.{level}.{name}", sampler)
    is_flux2 = hasattr(vae, "bn")
    if is_flux2:
        add("bn", vae.bn)
    if vae.quant_conv is not None:
        add("encoder.quant_conv" if is_flux2 else "quant_conv", vae.quant_conv)
        add("decoder.post_quant_conv" if is_flux2 else "post_quant_conv", vae.post_quant_conv)
    return tensors


def ldm_unet(unet):
    """Of two levels with one layer each, of which the lower has attention."""
    blocks = {
        "conv_in": "input_blocks.0.0",
        "down_blocks.0.resnets.0": "input_blocks.1.0",
        "down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
        "down_blocks.1.resnets.0": "input_blocks.3.0",
        "down_blocks.1.attentions.0": "input_blocks.3.1",
        "mid_block.resnets.0": "middle_block.0",
        "mid_block.attentions.0": "middle_block.1",
        "mid_block.resnets.1": "middle_block.2",
        "up_blocks.0.upsamplers.0": "output_blocks.1.2",
        "conv_norm_out": "out.0",
        "conv_out": "out.2",
    }
    for layer in range(2):
        blocks[f"up_blocks.0.resnets.{layer}"] = f"output_blocks.{layer}.0"
        blocks[f"up_blocks.0.attentions.{layer}"] = f"output_blocks.{layer}.1"
        blocks[f"up_blocks.1.resnets.{layer}"] = f"output_blocks.{layer + 2}.0"
        blocks[f"time_embedding.linear_{layer + 1}"] = f"time_embed.{2 * layer}"
        blocks[f"add_embedding.linear_{layer + 1}"] = f"label_emb.0.{2 * layer}"
    in_resnets = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    in_resnets |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
    tensors = {}
    for name, weight in unet.state_dict().items():
        block = next(block for block in blocks if name.startswith(f"{block}."))
        part, dot, rest = name.removeprefix(f"{block}.").partition(".")
        tensors[f"{blocks[block]}.{in_resnets.get(part, part)}{dot}{rest}"] = weight
    return under("model.diffusion_model.", tensors)


def sdxl_with_its_unet(pipeline):
    return without(whole("sdxl", pipeline), "model.diffusion_model.") | ldm_unet(pipeline.unet)


def wan_vae(vae):
    """Also Qwen-Image's."""
    tensors = {}

    def add(name, module):
        if not hasattr(module, "conv_shortcut"):
            return tensors.update(under(f"{name}.", module.state_dict()))
        for position, part in ((0, module.norm1), (2, module.conv1), (3, module.norm2), (6, module.conv2)):
            add(f"{name}.residual.{position}", part)
        return add(f"{name}.shortcut", module.conv_shortcut)

    def add_all(name, modules):
        for position, module in enumerate(module for module in modules if module is not None):
            add(f"{name}.{position}", module)

    add("conv1", vae.quant_conv)
    add("conv2", vae.post_quant_conv)
    for side, half in (("encoder", vae.encoder), ("decoder", vae.decoder)):
        add(f"{side}.conv1", half.conv_in)
        add_all(f"{side}.middle", [half.mid_block.resnets[0], half.mid_block.attentions[0], half.mid_block.resnets[1]])
        add_all(f"{side}.head", [half.norm_out, torch.nn.SiLU(), half.conv_out])
    if vae.config.get("is_residual"):
        for level, stage in enumerate(vae.encoder.down_blocks):
            add_all(f"encoder.downsamples.{level}.downsamples", [*stage.resnets, stage.downsampler])
        for level, stage in enumerate(vae.decoder.up_blocks):
            add_all(f"decoder.upsamples.{level}.upsamples", [*stage.resnets, stage.upsampler])
    else:
        add_all("encoder.downsamples", vae.encoder.down_blocks)
        stages = vae.decoder.up_blocks
        add_all("decoder.upsamples", [each for stage in stages for each in (*stage.resnets, *(stage.upsamplers or ()))])
    return tensors


def dc_vae(vae):
    """EfficientViT's names, for a VAE like Sana's."""
    tensors = {}

    def add(name, module):
        tensors.update(under(f"{name}.", module.state_dict()))

    for side, stages in (("encoder", vae.encoder.down_blocks), ("decoder", vae.decoder.up_blocks)):
        for level, stage in enumerate(stages):
            for position, block in enumerate(stage):
                name = f"{side}.stages.{level}.op_list.{position}"
                if hasattr(block, "attn"):
                    attention, mixer = block.attn, block.conv_out
                    joined = torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])
                    tensors[f"{name}.context_module.main.qkv.conv.weight"] = joined[:, :, None, None]
                    tensors[f"{name}.context_module.main.proj.conv.weight"] = attention.to_out.weight[:, :, None, None]
                    add(f"{name}.context_module.main.proj.norm", attention.norm_out)
                    add(f"{name}.context_module.main.aggreg.0.0", attention.to_qkv_multiscale[0].proj_in)
                    add(f"{name}.context_module.main.aggreg.0.1", attention.to_qkv_multiscale[0].proj_out)
                    for part in ("inverted", "depth", "point"):
                        add(f"{name}.local_module.main.{part}_conv.conv", getattr(mixer, f"conv_{part}"))
                    add(f"{name}.local_module.main.point_conv.norm", mixer.norm)
                elif hasattr(block, "conv1"):
                    add(f"{name}.main.conv1.conv", block.conv1)
                    add(f"{name}.main.conv2.conv", block.conv2)
                    add(f"{name}.main.conv2.norm", block.norm)
                else:
                    add(f"{name}.main.conv.conv" if side == "decoder" else f"{name}.main.conv", block.conv)
    add("encoder.project_in.conv", vae.encoder.conv_in)
    add("encoder.project_out.main.op_list.0.conv", vae.encoder.conv_out)
    add("decoder.project_in.main.conv", vae.decoder.conv_in)
    add("decoder.project_out.op_list.0", vae.decoder.norm_out)
    add("decoder.project_out.op_list.2.conv", vae.decoder.conv_out)
    return tensors


def clip(model):
    """As transformers 4 named it, with the positions that it saved."""
    tensors = under("text_model.", getattr(model, "text_model", model).state_dict())
    tensors["text_model.embeddings.position_ids"] = torch.arange(model.config.max_position_embeddings)[None]
    if hasattr(model, "text_projection"):
        tensors["text_projection.weight"] = model.text_projection.weight
    return tensors


def open_clip(model, spare_layer=False):
    tower = getattr(model, "text_model", model)
    tensors = {
        "token_embedding.weight": tower.embeddings.token_embedding.weight,
        "positional_embedding": tower.embeddings.position_embedding.weight,
        "text_projection": model.text_projection.weight.T if hasattr(model, "text_projection") else torch.ones(16, 16),
        "logit_scale": torch.tensor(4.6),
        **under("ln_final.", tower.final_layer_norm.state_dict()),
    }
    layers = list(tower.encoder.layers)
    for number, layer in enumerate(layers + layers[:1] if spare_layer else layers):
        name, attention = f"transformer.resblocks.{number}.", layer.self_attn
        for kind in ("weight", "bias"):
            three = [getattr(part, kind) for part in (attention.q_proj, attention.k_proj, attention.v_proj)]
            tensors[f"{name}attn.in_proj_{kind}"] = torch.cat(three)
        parts = {"ln_1": layer.layer_norm1, "ln_2": layer.layer_norm2, "attn.out_proj": attention.out_proj}
        for part, module in (parts | {"mlp.c_fc": layer.mlp.fc1, "mlp.c_proj": layer.mlp.fc2}).items():
            tensors |= under(f"{name}{part}.", module.state_dict())
    return tensors


def wan_t5(model):
    tensors = {"token_embedding": model.shared, "norm": model.encoder.final_layer_norm}
    for number, block in enumerate(model.encoder.block):
        attention, dense = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        parts = {f"attn.{letter}": getattr(attention, letter) for letter in "qkvo"}
        parts |= {"norm1": block.layer[0].layer_norm, "norm2": block.layer[1].layer_norm}
        parts |= {"ffn.gate.0": dense.wi_0, "ffn.fc1": dense.wi_1, "ffn.fc2": dense.wo}
        tensors |= under(f"blocks.{number}.", parts | {"pos_embedding.embedding": attention.relative_attention_bias})
    return {f"{name}.weight": module.weight for name, module in tensors.items()}


def language(model):
    """ComfyUI's names: `model.` before the language model, and neither a head nor a vision tower."""
    base = model.base_model
    return under("model.", getattr(base, "language_model", base).state_dict())


def scaled_fp8(tensors, form):
    """The file's tensors, its metadata, and the fp32 weights that they stand for."""
    packed, exact, layers = dict(tensors), dict(tensors), {}
    for name, weight in tensors.items():
        if weight.ndim != 2 or re.search("embed|shared|relative", name):
            continue
        layer = name.removesuffix(".weight")
        scale = (weight.abs().amax(1) if form == "rows" else weight.abs().max()) / (127 if form == "int8" else 448)
        small = weight / scale.reshape(-1, 1)
        packed[name] = small.round().to(torch.int8) if form == "int8" else small.to(FP8)
        exact[name] = packed[name].float() * scale.reshape(-1, 1)
        packed[f"{layer}.scale_weight" if form == "old" else f"{layer}.weight_scale"] = scale
        packed[f"{layer}.scale_input" if form == "old" else f"{layer}.input_scale"] = torch.tensor(3.0)
        layers[layer] = {"format": "int8_tensorwise" if form == "int8" else "float8_e4m3fn"}
        if form in ("new", "int8"):
            packed[f"{layer}.comfy_quant"] = as_bytes(layers[layer])
    if form == "old":
        packed["scaled_fp8"] = torch.zeros(0, dtype=FP8)
    return packed, {"_quantization_metadata": json.dumps({"layers": layers})} if form == "header" else None, exact


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def write_gguf(path, tensors, architecture, config, kind="Q8_0"):
    """By the gguf package's names and writer, and llama.cpp's changes. Returns the weights that it stands for."""
    if architecture not in gguf.MODEL_ARCH_NAMES.values():
        pytest.skip(f"this gguf cannot write {architecture}")
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, kind = gguf.get_tensor_name_map(number, 64), gguf.GGMLQuantizationType[kind]
    writer, exact = gguf.GGUFWriter(path, architecture), {}
    writer.add_token_list(["a", "cat"])
    writer.add_token_scores([0.5, 0.25])
    heads = {"q_proj": config.num_attention_heads, "k_proj": getattr(config, "num_key_value_heads", 1)}
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    for name, weight in tensors.items():
        data, its_kind = weight.numpy(), None
        exact[name] = weight
        if weight.ndim == 2 and weight.shape[1] % 32 == 0:
            data, its_kind = gguf.quantize(data, kind), kind
            exact[name] = torch.from_numpy(gguf.dequantize(data, kind))
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            size = len(data) // count
            pairs = [row for first in range(size // 2) for row in (first, first + size // 2)]
            data = data[[head * size + row for head in range(count) for row in pairs]]
        if architecture == "gemma2" and name.endswith("norm.weight"):
            data = data + 1
            exact[name] = torch.from_numpy(data - 1)
        if name != "encoder.embed_tokens.weight":
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=its_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return exact


def _shaped(shapes):
    return {name: torch.zeros(shape) for name, shape in shapes.items()}


_UNET = {"input_blocks.0.0.weight": (8, 4, 3, 3), "out.2.weight": (4, 8, 3, 3)}
_BLOCKS = {"double_blocks.0.img_attn.qkv.weight": (24, 8), "img_in.weight": (8, 16), "txt_in.weight": (8, 64)}
_FLUX = _BLOCKS | {"time_in.in_layer.bias": (8,), "vector_in.in_layer.bias": (8,), "final_layer.linear.bias": (16,)}
_FLUX2 = _BLOCKS | {"double_stream_modulation_img.lin.weight": (48, 8)}
_WAN = {"head.modulation": (1, 2, 8), "head.head.bias": (64,), "patch_embedding.weight": (8, 16, 1, 2, 2)}
_LUMINA = {"cap_embedder.1.weight": (8, 8), "noise_refiner.0.attention.k_norm.weight": (8,)}
_DENOISERS = {
    "sd": _UNET | {"input_blocks.1.1.proj_in.weight": (8, 8, 1, 1)},
    "sd2": _UNET | {"input_blocks.1.1.proj_in.weight": (8, 8)},
    "sdxl": _UNET | {"label_emb.0.0.weight": (8, 2816)},
    "refiner": _UNET | {"label_emb.0.0.weight": (8, 2560)},
    "inpainting": _UNET | {"input_blocks.0.0.weight": (8, 9, 3, 3)},
    "controlnet": _UNET | {"input_hint_block.0.weight": (8, 3, 3, 3)},
    "sd3": {"joint_blocks.0.x_block.attn.qkv.weight": (24, 8)},
    "flux": _FLUX | {"guidance_in.in_layer.bias": (8,)},
    "schnell": _FLUX,
    "fill": _FLUX | {"img_in.weight": (8, 96)},
    "chroma": _BLOCKS | {"distilled_guidance_layer.in_proj.bias": (8,)},
    "flux2": _FLUX2 | {"guidance_in.in_layer.weight": (8, 8)},
    "klein": _FLUX2,
    "wan": _WAN,
    "wan i2v": _WAN | {"patch_embedding.weight": (8, 36, 1, 2, 2), "img_emb.proj.0.bias": (8,)},
    "wan 5b": _WAN | {"patch_embedding.weight": (8, 48, 1, 2, 2), "head.head.bias": (192,)},
    "vace": _WAN | {"vace_patch_embedding.weight": (8, 96, 1, 2, 2)},
    "lumina2": _LUMINA,
    "z-image": _LUMINA | {"cap_pad_token": (1, 8)},
}


def denoiser(kind, prefix="model.diffusion_model."):
    """A few of its tensors, since none is ever read."""
    return under(prefix, _shaped(_DENOISERS[kind]))


def whole(kind, pipeline):
    """A checkpoint of SD 1 ("sd"), "sd2", "sdxl", "sd3" or "flux"."""
    first, second = pipeline.text_encoder, getattr(pipeline, "text_encoder_2", None)
    tensors = denoiser(kind) | under("vae." if kind == "flux" else "first_stage_model.", ldm_vae(pipeline.vae))
    if kind == "sd":
        return tensors | under("cond_stage_model.transformer.", clip(first))
    if kind == "sd2":
        return tensors | under("cond_stage_model.model.", open_clip(first, spare_layer=True))
    if kind == "sdxl":
        tensors |= under("conditioner.embedders.0.transformer.", clip(first))
        return tensors | under("conditioner.embedders.1.model.", open_clip(second))
    tensors |= under("text_encoders.clip_l.transformer.", clip(first))
    if kind == "sd3":
        tensors |= under("text_encoders.clip_g.transformer.", clip(second))
    t5 = pipeline.text_encoder_3 if kind == "sd3" else second
    tensors |= under("text_encoders.t5xxl.transformer.", t5.state_dict() if t5 else {})
    return tensors | {"text_encoders.clip_l.logit_scale": torch.tensor(4.6)}
