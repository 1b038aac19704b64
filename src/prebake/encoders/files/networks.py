"""Finding text and image encoders in a file, and transformers' names for their weights.

Names are given without the wrappers (`model.`, `language_model.`, `text_model.`), which differ between files, between
classes and between versions of transformers.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from prebake.encoders.files.held import Held, Outline, Source
from prebake.encoders.files.stored import WeightsFile
from prebake.errors import InputError

Sources = dict[str, Source]
Renaming = Sequence[tuple[str, str]]  # patterns and their replacements, applied in turn

LANGUAGE_MODELS = ("Llama or Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3")
VISION_PARTS = ("visual", "vision_tower", "multi_modal_projector")
_WRAPPERS = r"(?:(?:model|language_model|text_model|vision_model)\.)*"
_COMPUTED = re.compile(r"position_ids$|inv_freq$")  # older versions saved these

_OPEN_CLIP: Renaming = (
    (r"^token_embedding", "embeddings.token_embedding"),
    (r"^positional_embedding", "embeddings.position_embedding.weight"),
    (r"^ln_final", "final_layer_norm"),
    (r"^transformer\.resblocks", "encoder.layers"),
    (r"\.ln_(\d)", r".layer_norm\1"),
    (r"\.attn\.", ".self_attn."),
    (r"\.c_fc", ".fc1"),
    (r"\.c_proj", ".fc2"),
)
_WAN_T5: Renaming = (
    (r"^token_embedding", "shared"),
    (r"^norm", "encoder.final_layer_norm"),
    (r"^blocks", "encoder.block"),
    (r"\.norm1", ".layer.0.layer_norm"),
    (r"\.attn", ".layer.0.SelfAttention"),
    (r"\.pos_embedding\.embedding", ".layer.0.SelfAttention.relative_attention_bias"),
    (r"\.norm2", ".layer.1.layer_norm"),
    (r"\.ffn\.gate\.0", ".layer.1.DenseReluDense.wi_0"),
    (r"\.ffn\.fc1", ".layer.1.DenseReluDense.wi_1"),
    (r"\.ffn\.fc2", ".layer.1.DenseReluDense.wo"),
)
_GGUF_T5: Renaming = (
    (r"^token_embd", "shared"),
    (r"^enc\.output_norm", "encoder.final_layer_norm"),
    (r"^enc\.blk", "encoder.block"),
    (r"\.attn_norm", ".layer.0.layer_norm"),
    (r"\.attn_rel_b", ".layer.0.SelfAttention.relative_attention_bias"),
    (r"\.attn_([qkvo])", r".layer.0.SelfAttention.\1"),
    (r"\.ffn_norm", ".layer.1.layer_norm"),
    (r"\.ffn_gate", ".layer.1.DenseReluDense.wi_0"),
    (r"\.ffn_down", ".layer.1.DenseReluDense.wo"),
)
_GGUF_LANGUAGE: Renaming = (
    (r"^token_embd", "embed_tokens"),
    (r"^output_norm", "norm"),
    (r"^output\.", "lm_head."),
    (r"^blk", "layers"),
    (r"\.attn_norm", ".input_layernorm"),
    (r"\.attn_([qk])_norm", r".self_attn.\1_norm"),
    (r"\.attn_([qkv])\.", r".self_attn.\1_proj."),
    (r"\.attn_output", ".self_attn.o_proj"),
    (r"\.ffn_(gate|up|down)", r".mlp.\1_proj"),
    (r"\.post_attention_norm", ".post_attention_layernorm"),
    (r"\.post_ffw_norm", ".post_feedforward_layernorm"),
)
_GGUF_ARCHITECTURES = ("llama", "mistral3", "qwen2", "qwen2vl", "qwen3", "qwen3vl", "gemma2", "gemma3")


def bare_name(name: str) -> str:
    return re.sub(f"^{_WRAPPERS}", "", name)


def renamed(name: str, renaming: Renaming) -> str:
    for pattern, replacement in renaming:
        name = re.sub(pattern, replacement, name)
    return name


def networks_in(file: WeightsFile) -> Iterator[Held]:
    for layout in _LAYOUTS:
        sign = re.compile(rf"(.*\.|){layout.sign}")
        found = map(sign.fullmatch, (name for name in file.tensors if name.endswith(layout.ending)))
        for prefix in dict.fromkeys(match[1] for match in found if match):
            sources = layout.sources(file, prefix)
            if outline := _outline(file, sources):
                yield Held(layout.name, prefix, outline, sources)


def _under(file: WeightsFile, prefix: str, heads: Sequence[str], renaming: Renaming = ()) -> Sources:
    """The tensors that have one of `heads` after `prefix`."""
    sources = {}
    for name in file.tensors:
        rest = name[len(prefix) :]
        if name.startswith(prefix) and rest.partition(".")[0] in heads and not _COMPUTED.search(rest):
            sources[renamed(rest, renaming)] = Source(name)
    return sources


def _outside(prefix: str) -> str:
    """`prefix` without the wrappers that it ends in."""
    return re.sub(rf"(^|\.){_WRAPPERS}$", r"\1", prefix, count=1)


def _projection(file: WeightsFile, prefix: str) -> Sources:
    sources = _under(file, prefix, ["text_projection"])
    if matrix := sources.pop("text_projection", None):  # OpenCLIP multiplies by it from the right
        sources["text_projection.weight"] = Source(matrix.name, lambda weight: weight.T.contiguous())
    return sources


def _clip(file: WeightsFile, prefix: str) -> Sources:
    sources = _under(file, prefix, ["embeddings", "encoder", "final_layer_norm", "pre_layrnorm", "post_layernorm"])
    if "embeddings.patch_embedding.weight" in sources:
        return sources | _under(file, _outside(prefix), ["visual_projection"])
    return sources | _projection(file, _outside(prefix))


def _open_clip(file: WeightsFile, prefix: str) -> Sources:
    if prefix.endswith("visual."):
        return {}
    sources = _under(file, prefix, ["token_embedding", "positional_embedding", "ln_final", "transformer"], _OPEN_CLIP)
    for name in [name for name in sources if name.endswith(("in_proj_weight", "in_proj_bias"))]:
        joined = sources.pop(name).name
        for index, letter in enumerate("qkv"):
            sources[name.replace("in_proj_", f"{letter}_proj.")] = Source(joined, partial(_third, index))
    return sources | _projection(file, prefix)


def _third(index: int, joined: torch.Tensor) -> torch.Tensor:
    return joined.chunk(3)[index]


def _t5(file: WeightsFile, prefix: str) -> Sources:
    sources = _under(file, prefix, ["shared", "encoder"])
    if copy := sources.pop("encoder.embed_tokens.weight", None):
        sources.setdefault("shared.weight", copy)
    return sources


def _wan_t5(file: WeightsFile, prefix: str) -> Sources:
    return _under(file, prefix, ["token_embedding", "blocks", "norm"], _WAN_T5)


def _gguf_t5(file: WeightsFile, prefix: str) -> Sources:
    up = "wi_1" if f"{prefix}enc.blk.0.ffn_gate.weight" in file.tensors else "wi"
    return _under(file, prefix, ["token_embd", "enc"], [*_GGUF_T5, (r"\.ffn_up", f".layer.1.DenseReluDense.{up}")])


def _language(file: WeightsFile, prefix: str) -> Sources:
    sources = _under(file, prefix, ["embed_tokens", "layers", "norm"])
    for wrapper in ("", "model.", "language_model."):
        sources |= _under(file, _outside(prefix) + wrapper, ["lm_head", *VISION_PARTS])
    return sources


def _gguf_language(file: WeightsFile, prefix: str) -> Sources:
    architecture = file.metadata.get("general.architecture")
    if architecture not in _GGUF_ARCHITECTURES:
        raise InputError(
            f"{file.path}: prebake reads GGUF files of T5, {', '.join(_GGUF_ARCHITECTURES)}, and this is of "
            f"{architecture}. Use the model's safetensors file."
        )
    is_gemma = architecture.startswith("gemma")
    second_norm = ".pre_feedforward_layernorm" if is_gemma else ".post_attention_layernorm"
    heads = ["token_embd", "blk", "output_norm", "output"]
    sources = _under(file, prefix, heads, [*_GGUF_LANGUAGE, (r"\.ffn_norm", second_norm)])
    queries = file.metadata.get(f"{architecture}.attention.head_count")
    counts = {"q_proj": queries, "k_proj": file.metadata.get(f"{architecture}.attention.head_count_kv", queries)}
    for name, source in sources.items():
        layer = name.rpartition(".")[0].rpartition(".")[2]
        if is_gemma and layer.endswith("norm"):  # llama.cpp stores the 1 that Gemma adds
            sources[name] = Source(source.name, lambda weight: weight.float() - 1)
        elif architecture in ("llama", "mistral3") and layer in counts:
            if not queries:
                raise InputError(f"{file.path} does not state its number of attention heads. Use another file.")
            sources[name] = Source(source.name, partial(_in_halves, counts[layer]))
    return sources


def _in_halves(heads: int, weight: torch.Tensor) -> torch.Tensor:
    """llama.cpp rotates neighbouring rows of a head together, and transformers its two halves."""
    return torch.unflatten(weight, 0, (heads, -1, 2)).transpose(1, 2).reshape(weight.shape)


class _Layout(NamedTuple):
    name: str
    layer: str  # a pattern for the start of the name of a tensor that each layer has
    ending: str  # of that name
    sources: Callable[[WeightsFile, str], Sources]

    @property
    def sign(self) -> str:
        return self.layer + re.escape(self.ending)


_LAYOUTS = (
    _Layout("CLIP", r"encoder\.layers\.\d+", ".layer_norm1.weight", _clip),
    _Layout("OpenCLIP", r"transformer\.resblocks\.\d+", ".ln_1.weight", _open_clip),
    _Layout("T5", r"encoder\.block\.\d+", ".layer.0.layer_norm.weight", _t5),
    _Layout("Wan's T5", r"blocks\.\d+", ".pos_embedding.embedding.weight", _wan_t5),
    _Layout("llama.cpp's T5", r"enc\.blk\.\d+", ".attn_norm.weight", _gguf_t5),
    _Layout("language model", r"layers\.\d+", ".input_layernorm.weight", _language),
    _Layout("llama.cpp", r"(?<!enc\.)(?<!dec\.)blk\.\d+", ".attn_norm.weight", _gguf_language),
)
_LAYER = re.compile(r"(?:encoder\.layers|encoder\.block|layers)\.(\d+)\.")
_EMBEDDINGS = ("embeddings.token_embedding.weight", "shared.weight", "embed_tokens.weight")
_FIRST_NORMS = (".layer_norm1.weight", ".layer.0.layer_norm.weight", ".input_layernorm.weight")


def layer_of(name: str) -> int | None:
    match = _LAYER.match(name)
    return int(match[1]) if match else None


def _outline(file: WeightsFile, sources: Mapping[str, Source]) -> Outline | None:
    shapes = {name: file.tensors[source.name].shape for name, source in sources.items()}
    layers = {layer_of(name) for name in shapes} - {None}
    widths = [
        shape[0] for name, shape in shapes.items() if shape and _LAYER.match(name) and name.endswith(_FIRST_NORMS)
    ]
    if not widths:
        return None
    vocabulary = next((shapes[name][0] for name in _EMBEDDINGS if shapes.get(name)), None)
    kind = _kind(list(shapes), len(layers))
    sees = _sees(file, sources) if kind in LANGUAGE_MODELS else None
    return Outline(kind, widths[0], 1 + max(layer or 0 for layer in layers), vocabulary, sees=sees)


def _kind(names: Sequence[str], layers: int) -> str | None:
    def count(piece: str) -> int:
        return sum(piece in name for name in names if _LAYER.match(name))

    if count(".layer_norm1."):
        return "CLIP's image encoder" if "embeddings.patch_embedding.weight" in names else "CLIP"
    if count(".SelfAttention."):
        # Each of UMT5's layers has its own table of positions, and T5's share the first's.
        if count("relative_attention_bias.weight") > 1:
            return "UMT5"
        return "T5" if layers > 1 else "T5 or UMT5"
    if count(".pre_feedforward_layernorm."):
        return "Gemma3" if count(".q_norm.") else "Gemma2"
    if count(".q_norm."):
        return "Qwen3"
    return "Qwen2" if count(".q_proj.bias") else "Llama or Mistral"


def _sees(file: WeightsFile, sources: Mapping[str, Source]) -> bool | None:
    """Qwen3 and Qwen3-VL's language half have the same shapes. Without a vision tower only GGUF says which it is."""
    architecture = str(file.metadata.get("general.architecture"))
    if architecture.startswith("qwen"):
        return architecture.endswith("vl")
    if any(name.startswith(VISION_PARTS) or "language_model." in source.name for name, source in sources.items()):
        return True
    return None
