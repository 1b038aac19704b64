"""Each kind of file gives the model that the same weights give in a folder."""

import json
import pickle

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import checkpoints, models, pipelines
from support.checkpoints import FP8, stirred, under, without, write

from prebake import InputError
from prebake.encoders.files.matching import Place, parts_of_files
from prebake.encoders.models.finding import Location
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Model, load_pretrained, quiet
from prebake.store.memo import Memo

IDS = torch.tensor([[3, 9, 17, 5, 40, 1]])
WIDE = {**pipelines.LANGUAGE, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
WIDE |= {"num_key_value_heads": 2}


def causal(name, whole="ForCausalLM", **options):
    return getattr(transformers, name + whole)(getattr(transformers, f"{name}Config")(**WIDE | options))


def seeing(name, config, text, vision):
    config = getattr(transformers, config)(text_config=WIDE | text, vision_config=vision)
    return getattr(transformers, name)(config)


ROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}}
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
PIXTRAL = {**models.SMALL, "model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 8}
WAN = {"base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
STAGES = {
    "block_out_channels": (8, 16),
    "layers_per_block": (1, 1),
    "qkv_multiscales": ((), (5,)),
    "block_types": ("ResBlock", "EfficientViTBlock"),
}
MAKERS = {
    "kl": lambda: models.vae(block_out_channels=(4, 8, 8, 12)),
    "flux's vae": lambda: models.vae(use_quant_conv=False, use_post_quant_conv=False, latent_channels=16),
    "flux2's vae": pipelines.flux2_vae,
    "wan's vae": lambda: diffusers.AutoencoderKLWan(**WAN),
    "qwen's vae": lambda: pipelines.causal_vae("AutoencoderKLQwenImage"),
    "wan 5b's vae": lambda: diffusers.AutoencoderKLWan(
        **WAN, decoder_base_dim=8, is_residual=True, in_channels=12, out_channels=12, patch_size=2
    ),
    "dc": lambda: diffusers.AutoencoderDC(
        latent_channels=4,
        attention_head_dim=4,
        downsample_block_type="Conv",
        upsample_block_type="interpolate",
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in STAGES.items()},
    ),
    "clip": models.clip_text,
    "clip-g": lambda: models.clip_text(projected=True),
    "clip-h": lambda: transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(**models.SMALL, image_size=16, patch_size=8)
    ),
    "t5": models.t5,
    "umt5": lambda: models.t5(kind="UMT5"),
    "llama": lambda: causal("Llama"),
    "gemma2": lambda: causal("Gemma2", "Model"),
    "qwen3": lambda: causal("Qwen3", tie_word_embeddings=True),
    "qwen2.5-vl": lambda: seeing(
        "Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLConfig", ROPE | {"bos_token_id": 3, "eos_token_id": 1}, TOWER
    ),
    "qwen3-vl": lambda: seeing("Qwen3VLModel", "Qwen3VLConfig", ROPE, TOWER | {"deepstack_visual_indexes": [0]}),
    "mistral": lambda: seeing("Mistral3ForConditionalGeneration", "Mistral3Config", {"model_type": "mistral"}, PIXTRAL),
}


def made(name, folder):
    """The model, saved in `folder`."""
    model = stirred(models.seeded(MAKERS[name]))
    with quiet("transformers"):
        model.save_pretrained(folder)
    return model


def from_file(file, folder, model):
    (part,) = parts_of_files([file], {"it": Place(Location(folder), type(model).__name__)}).values()
    return Model(pickle.loads(pickle.dumps(part)), load=None)


def identity(model):
    return model.describe(Memo(), "test", lambda network: {"identity": model_identity(network)})["identity"]


def in_folder(folder, model):
    with quiet("transformers"):
        return model_identity(load_pretrained(type(model), folder, None))


def states(model):
    with torch.no_grad():
        return model(input_ids=IDS, output_hidden_states=True).hidden_states


def assert_same_states(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def as_saved(folder):
    return load_file(next(folder.glob("*.safetensors")))


def early_diffusers(vae):
    tensors = vae.state_dict()
    for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        tensors = {name.replace(new, old): each for name, each in tensors.items()}
    return tensors


WHOLE = [
    ("kl", ".ckpt", lambda vae: checkpoints.ldm_vae(vae) | {"loss.logvar": torch.ones(1)}),
    ("kl", ".safetensors", early_diffusers),
    ("flux's vae", ".sft", checkpoints.ldm_vae),
    ("flux2's vae", ".safetensors", checkpoints.ldm_vae),
    ("flux2's vae", ".safetensors", None),
    ("wan's vae", ".pth", checkpoints.wan_vae),
    ("wan 5b's vae", ".safetensors", checkpoints.wan_vae),
    ("qwen's vae", ".safetensors", checkpoints.wan_vae),
    ("qwen's vae", ".bin", None),
    ("dc", ".safetensors", checkpoints.dc_vae),
    ("clip", ".safetensors", lambda clip: checkpoints.clip(clip) | {"text_projection.weight": torch.eye(16)}),
    ("clip", ".pt", lambda clip: checkpoints.open_clip(clip, spare_layer=True)),
    ("clip-g", ".safetensors", checkpoints.clip),
    ("clip-g", ".safetensors", checkpoints.open_clip),
    ("clip-h", ".safetensors", None),
    ("t5", ".safetensors", lambda t5: t5.state_dict() | {"decoder.final_layer_norm.weight": torch.ones(64)}),
    ("umt5", ".safetensors", lambda t5: without(t5.state_dict(), "embed_tokens") | {"spiece_model": IDS.byte()}),
    ("umt5", ".pth", checkpoints.wan_t5),
    ("gemma2", ".safetensors", checkpoints.language),
    ("qwen3", ".safetensors", checkpoints.language),
    ("llama", ".safetensors", None),
    ("qwen2.5-vl", ".safetensors", None),
    ("qwen3-vl", ".safetensors", lambda model: under("model.", model.state_dict())),
    ("mistral", ".safetensors", None),
]


@pytest.mark.parametrize(("name", "suffix", "layout"), WHOLE)
def test_a_whole_file_has_the_fingerprint_of_the_folder(tmp_path, name, suffix, layout):
    model = made(name, tmp_path)
    file = write(tmp_path / f"z{suffix}", layout(model) if layout else as_saved(tmp_path))
    found = from_file(file, tmp_path, model)
    assert identity(found) == in_folder(tmp_path, model)
    assert (type(found.take()), found.take().training, found.label) == (type(model), False, file.name)


@pytest.mark.parametrize(("name", "dtype"), [("t5", FP8), ("t5", torch.float16), ("llama", torch.bfloat16)])
def test_narrow_floats_have_the_fingerprint_of_their_values(tmp_path, name, dtype):
    model = made(name, tmp_path)
    narrow = {name: each.to(dtype) for name, each in model.state_dict().items()}
    model.load_state_dict(narrow)
    model.to(torch.float32 if dtype == FP8 else dtype).save_pretrained(tmp_path)
    found = from_file(write(tmp_path / "z.safetensors", narrow), tmp_path, model)
    assert identity(found) == in_folder(tmp_path, model)
    assert {weight.itemsize for weight in found.take().parameters()} == {2}


@pytest.mark.parametrize("name", ["llama", "qwen2.5-vl", "qwen3-vl", "mistral"])
def test_a_head_and_a_vision_tower_may_be_absent(tmp_path, name, caplog):
    model = made(name, tmp_path)
    found = from_file(write(tmp_path / "z.safetensors", checkpoints.language(model)), tmp_path, model)
    assert_same_states(states(found.take()), states(model))
    assert ("has no vision tower" in caplog.text) == name.startswith("qwen")


@pytest.mark.parametrize(("absent", "depth", "lacking"), [("layers.2.", 2, "layers.2"), ("nothing", 2, "final norm")])
def test_last_layers_may_be_absent_and_are_never_taken_for_others(tmp_path, absent, depth, lacking):
    model = made("mistral", tmp_path)
    tensors = without(checkpoints.language(model), absent, "model.norm.") | {"tekken_model": IDS.byte()}
    found = from_file(write(tmp_path / "z.safetensors", tensors), tmp_path, model)
    *first, last = states(found.take())
    assert_same_states(first, list(states(model)[:-1]))
    assert last.isnan().all()
    description = found.describe(Memo(), "test", lambda network: {})
    found.check_depth(description, depth)
    found.check_depth(description, -2)
    for deepest in (None, -1, depth + 1):
        with pytest.raises(InputError, match=f"z.safetensors lacks .*{lacking}"):
            found.check_depth(description, deepest)


def assert_stands_for(found, model, exact):
    base = model.base_model
    tower = getattr(base, "language_model", base)
    tower.load_state_dict({name.removeprefix("model."): each for name, each in exact.items()})
    assert_same_states(states(found.take()), states(model))
    narrow = found.take(torch.bfloat16).get_input_embeddings().weight
    assert torch.equal(narrow.bfloat16(), model.get_input_embeddings().weight.bfloat16())
    matrices = [weight for name, weight in found.take(torch.bfloat16).named_parameters() if "q" in name.lower()]
    assert {weight.dtype for weight in matrices if weight.ndim == 2} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("umt5", "old"),
        ("qwen2.5-vl", "old"),
        ("mistral", "header"),
        ("qwen3", "new"),
        ("qwen3-vl", "rows"),
        ("t5", "int8"),
    ],
)
def test_scaled_weights_are_their_products(tmp_path, name, form):
    model = made(name, tmp_path)
    plain = model.state_dict() if "t5" in name else checkpoints.language(model)
    tensors, metadata, exact = checkpoints.scaled_fp8(plain, form)
    file = write(tmp_path / "z.safetensors", tensors, metadata=metadata)
    assert_stands_for(from_file(file, tmp_path, model), model, exact)
    before = identity(from_file(file, tmp_path, model))
    scale = next(name for name in tensors if name.endswith(("scale_weight", "weight_scale")))
    write(file, tensors | {scale: tensors[scale] * 1.0001}, metadata=metadata)
    assert identity(from_file(file, tmp_path, model))["weights"] != before["weights"]


@pytest.mark.parametrize(
    ("name", "architecture", "kind"),
    [
        ("t5", "t5encoder", "Q8_0"),
        ("umt5", "t5encoder", "Q5_1"),
        ("llama", "llama", "Q4_0"),
        ("mistral", "llama", "Q8_0"),
        ("gemma2", "gemma2", "Q8_0"),
        ("qwen3", "qwen3", "Q8_0"),
        ("qwen2.5-vl", "qwen2vl", "Q8_0"),
        ("qwen3-vl", "qwen3vl", "Q8_0"),
    ],
)
def test_gguf_gives_what_its_blocks_stand_for(tmp_path, monkeypatch, name, architecture, kind):
    monkeypatch.setattr("prebake.encoders.files.packing._BLOCK", 200)
    monkeypatch.setattr("prebake.encoders.files.stored._WINDOW", 1 << 14)
    model = made(name, tmp_path)
    plain = model.state_dict() if "t5" in name else checkpoints.language(model)
    exact = checkpoints.write_gguf(tmp_path / "z.gguf", plain, architecture, model.config.get_text_config(), kind)
    found = from_file(tmp_path / "z.gguf", tmp_path, model)
    assert_stands_for(found, model, exact)
    monkeypatch.setattr("gguf.dequantize", None)  # describing it expands nothing
    assert identity(found)["config"] == model_identity(model)["config"]


def test_tensors_that_are_not_aligned_are_read(tmp_path):
    model = made("t5", tmp_path)
    content = (tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(content[:8], "little")
    file = tmp_path / "z.safetensors"
    file.write_bytes((length + 1).to_bytes(8, "little") + content[8 : 8 + length] + b" " + content[8 + length :])
    assert identity(from_file(file, tmp_path, model)) == model_identity(model)


def test_t5s_second_embedding_is_the_first_even_if_the_config_unties_its_head_as_wans_does(tmp_path):
    model = made("umt5", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    save_file(without(as_saved(tmp_path), "embed_tokens"), tmp_path / "model.safetensors", {"format": "pt"})
    with quiet("transformers"):
        assert model_identity(load_pretrained(type(model), tmp_path, None)) == model_identity(model)
