"""SigLIP, ResNets, V-JEPA 2, timm, several layers and the unusual VAEs, against the libraries called directly."""

import json
import shutil
import sys

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from support import models, versions
from support.files import ROOT, assert_same, cli, fill, importing_from, noise, put, python, rows
from support.pipelines import causal_vae
from support.videos import film

import prebake
from prebake import encoders
from prebake.encoders.base import CPU, Environment
from prebake.encoders.models.finding import Location
from prebake.errors import InputError, MissingExtraError

EXACT = {"precision": "fp32", "dtype": torch.float32}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES = (0.5,) * 3, (0.5,) * 3
TEXT = models.SMALL | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-3)


def normalised(pixels, statistics):
    """A batch of one picture or clip."""
    mean, std = (torch.tensor(values).view(3, *[1] * (pixels.ndim - 1)) for values in statistics)
    return ((pixels / 255 - mean) / std)[None]


def prepared(encoder):
    return encoder._prepare(Environment(CPU))


def built(src, cache, *wanted, size="auto"):
    """The rows, with their pixels, once the plan's estimate is known to be their size."""
    prebake.build(src, cache, encoders=[*wanted, encoders.Pixels()], size=size)
    found = list(rows(cache).values())
    for encoder in map(prepared, wanted):
        for row in found:
            *frames, height, width = row["pixels"].shape[1:]
            stored = sum(row[encoder.column(field)].nbytes for field in encoder.columns)
            assert encoder.entry_bytes((width, height), frames[0] if frames else 1, "") == stored
    return found


def siglip(side=32, **options):
    vision = models.SMALL | {"image_size": side, "patch_size": 8} | options
    config = transformers.SiglipConfig(text_config=TEXT, vision_config=vision)
    return models.seeded(lambda: transformers.SiglipModel(config))


def naflex():
    vision = models.SMALL | {"num_patches": 16, "patch_size": 8}
    config = transformers.Siglip2Config(text_config=TEXT, vision_config=vision)
    return models.seeded(lambda: transformers.Siglip2Model(config))


def resnet(**options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1], **options)
    return models.seeded(lambda: transformers.ResNetForImageClassification(config))


def vjepa():
    sizes = {"crop_size": 32, "patch_size": 8, "frames_per_clip": 6, "hidden_size": 24, "num_attention_heads": 2}
    predictor = {"pred_hidden_size": 12, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
    config = transformers.VJEPA2Config(**sizes, **predictor, num_hidden_layers=2)
    return models.seeded(lambda: transformers.VJEPA2Model(config))


def tiny_vae(**options):
    blocks = {"encoder_block_out_channels": (4,) * 4, "decoder_block_out_channels": (4,) * 4}
    depths = {"num_encoder_blocks": (1,) * 4, "num_decoder_blocks": (1,) * 4}
    return models.seeded(lambda: diffusers.AutoencoderTiny(**blocks, **depths, **options))


def rae(**options):
    encoder = {"encoder_hidden_size": 64, "encoder_num_hidden_layers": 1, "encoder_input_size": 28}
    decoder = {"decoder_hidden_size": 16, "decoder_num_hidden_layers": 1, "decoder_intermediate_size": 16}
    config = encoder | decoder | {"decoder_num_attention_heads": 2, "latents_mean": [0.3], "latents_std": [2.0]}
    return models.seeded(lambda: diffusers.AutoencoderRAE(**config | options))


@pytest.mark.parametrize(("own", "size"), [(32, None), (32, (48, 16)), (36, None), (36, 36)])
def test_siglip_has_no_class_token_and_pools_with_its_head(src, cache, tmp_path, own, size):
    fill(src, 2, (40, 40))
    model = siglip(own)
    encoder = encoders.Features(models.save(tmp_path / "model", model), size, **EXACT)
    for row in built(src, cache, encoder, size=size or "auto"):
        expected = model.vision_model(normalised(row["pixels"], HALVES), interpolate_pos_encoding=True)
        close(row["features"], expected.last_hidden_state[0])
        close(row["features_pooled"], expected.pooler_output[0])


def test_a_siglip_tower_without_a_head_pools_by_the_mean(src, cache):
    fill(src, 1)
    (row,) = built(src, cache, encoders.Features(siglip(vision_use_head=False).vision_model, **EXACT))
    close(row["features_pooled"], row["features"].mean(0))


@pytest.mark.parametrize("size", [(40, 24), (16, 64)])
def test_naflex_gives_what_its_processor_and_padding_give(src, cache, tmp_path, size):
    fill(src, 2, size)
    model = naflex()
    processor = versions.image_processor("Siglip2")(patch_size=8, max_num_patches=16)
    encoder = encoders.Features(models.save(tmp_path / "model", model), **EXACT)
    for row in built(src, cache, encoder, size=None):
        inputs = processor(row["pixels"], return_tensors="pt")
        expected = model.vision_model(inputs.pixel_values, inputs.pixel_attention_mask, inputs.spatial_shapes)
        close(row["features"], expected.last_hidden_state[inputs["pixel_attention_mask"].bool()])
        close(row["features_pooled"], expected.pooler_output[0])


def test_naflex_takes_as_many_patches_as_its_processor(tmp_path):
    processor = versions.image_processor("Siglip2")(patch_size=8, max_num_patches=100)
    encoder = prepared(encoders.Features(models.save(tmp_path, naflex(), processor), **EXACT))
    for size in [(640, 480), (333, 500), (64, 48), (900, 7), (11, 13), (1024, 576)]:
        count = processor(Image.new("RGB", size), return_tensors="pt")["pixel_attention_mask"].sum()
        assert encoder.entry_bytes(size, 1, "") == (count + 1) * 16 * 4


@pytest.mark.parametrize("early", [False, True])
def test_a_resnets_maps_are_tokens_in_row_major_order(src, cache, tmp_path, early):
    put(src / "wide.png", 0, (96, 48))
    put(src / "square.png", 1, (64, 64))
    model = resnet(downsample_in_first_stage=early)
    encoder = encoders.Features(models.save(tmp_path / "model", model), layer=[0, 1, -1], **EXACT)
    for row in built(src, cache, encoder, size=prebake.Buckets(64, step=16)):
        expected = model.resnet(normalised(row["pixels"], IMAGENET), output_hidden_states=True)
        for name, maps in zip(("features_layer0", "features_layer1", "features"), expected.hidden_states, strict=True):
            close(row[name].view(*maps.shape[2:], -1), maps[0].permute(1, 2, 0))
        close(row["features_pooled"], expected.pooler_output[0, :, 0, 0])
    batches = list(prebake.Loader(prebake.open(cache), 1))
    assert len({batch["features"].shape for batch in batches}) == 2
    assert "features_mask" not in batches[0]


def test_vjepa_sees_a_clip_whole_and_repeats_the_first_of_an_odd_count(src, cache, tmp_path):
    put(src / "still.png", 0, (32, 32))
    for frames in (5, 9):
        film(src / f"{frames}.mp4", [noise(number, (32, 32)) for number in range(frames)])
    model = vjepa()
    found = built(src, cache, encoders.Features(models.save(tmp_path / "model", model), layer=[1, -1], **EXACT))
    orders = {"5.mp4": [0, 0, 1, 2, 3, 4], "9.mp4": [0, 1, 2, 3, 4, 5], "still.png": [0]}
    assert [row["features"].shape for row in found] == [(3, 16, 24), (3, 16, 24), (1, 16, 24)]
    for row in found:
        clip = normalised(row["pixels"], IMAGENET).transpose(1, 2)[:, orders[row["id"]]]
        expected = model.get_vision_features(clip)[0]
        close(row["features"].flatten(0, 1), expected)
        close(row["features_pooled"], expected.mean(0))
        close(row["features_layer1"].flatten(0, 1), model.encoder.layer[0](model.encoder.embeddings(clip))[0][0])


def test_vjepa_works_beside_a_video_vae(src, cache):
    film(src / "a.mp4", 12)
    wanted = [encoders.Latents(causal_vae("AutoencoderKLWan")), encoders.Features(vjepa())]
    prebake.build(src, cache, encoders=wanted, size=(48, 16), clips=prebake.Clips(9))
    (row,) = prebake.open(cache)
    assert (row["latents"].shape[1], row["features"].shape) == (3, (5, 16, 24))


@pytest.mark.parametrize(
    ("make", "part"), [(siglip, "vision_model"), (naflex, "vision_model"), (resnet, "resnet"), (vjepa, "base_model")]
)
def test_a_model_and_its_tower_have_one_key_as_objects_and_as_folders(tmp_path, make, part):
    whole = make()
    tower = getattr(whole, part)
    forms = [whole, tower, models.save(tmp_path / "whole", whole)]
    if hasattr(transformers, type(tower).__name__):  # older releases have an inner class, which they cannot load
        forms.append(models.save(tmp_path / "tower", tower))
    assert len({prepared(encoders.Features(form, **EXACT)).fingerprint for form in forms}) == 1


@pytest.mark.parametrize("make", [siglip, naflex, resnet, vjepa, lambda: models.vision("vit")])
def test_features_in_bf16_stay_near_fp32(src, cache, make):
    fill(src, 2)
    wanted = [encoders.Features(make(), name=precision, precision=precision) for precision in ("fp32", "bf16")]
    prebake.build(src, cache, encoders=wanted, size=32)
    found = prebake.open(cache).to_dict()
    assert 0 < (found["bf16"] - found["fp32"]).norm() / found["fp32"].norm() < 0.05


def test_dinov3_runs_with_its_embeddings_and_gives_no_registers(src, cache, tmp_path):
    fill(src, 1)
    config = transformers.DINOv3ViTConfig(**models.SMALL, image_size=32, patch_size=8, num_register_tokens=2)
    model = models.seeded(lambda: transformers.DINOv3ViTModel(config))
    (row,) = built(src, cache, encoders.Features(models.save(tmp_path / "model", model), layer=[1, -1], **EXACT))
    expected = model(normalised(row["pixels"], IMAGENET), output_hidden_states=True)
    close(row["features"], expected.last_hidden_state[0, 3:])
    close(row["features_layer1"], expected.hidden_states[1][0, 3:])
    close(row["features_pooled"], expected.pooler_output[0])


def test_several_layers_come_from_one_pass(src, cache):
    fill(src, 2, (32, 32))
    model, calls = models.vision("registers"), []
    model.register_forward_hook(lambda *_: calls.append(1))
    first, _ = built(src, cache, encoders.Features(model, layer=[-1, 0, -2], **EXACT))
    assert len(calls) == 1
    expected = model(normalised(first["pixels"], IMAGENET), output_hidden_states=True)
    close(first["features_layer0"], expected.hidden_states[0][0, 5:])
    close(first["features_layer-2"], expected.hidden_states[1][0, 5:])
    close(first["features"], expected.last_hidden_state[0, 5:])


def test_only_a_real_choice_changes_the_key(saved):
    def key(**options):
        return prepared(encoders.Features(saved / "dinov2", **options, **EXACT)).fingerprint

    assert key(layer=[1]) == key(layer=1)
    assert key(layer=[1, -1]) == key(layer=(-1, 1, 1))
    assert len({key(), key(layer=1), key(layer=[1, -1]), key(layer=[1, 2]), key(tokens=False)}) == 5


def test_pooled_only_and_layers_from_a_config_reach_info_the_report_and_the_loader(src, cache, saved, tmp_path):
    put(src / "wide.png", 0, (96, 48))
    put(src / "tall.png", 1, (48, 96))
    table = f'[[encoders]]\ntype = "features"\nmodel = {json.dumps(str(saved / "dinov2"))}\n'
    config = tmp_path / "prebake.toml"
    config.write_text(f'{table}tokens = false\n{table}name = "deep"\nlayer = [1, 2]\n')
    assert cli("build", src, cache, "--config", config, "--size", 32, "--buckets").exit_code == 0
    names = ["features_pooled", "deep_layer1", "deep_layer2", "deep_pooled"]
    assert {name for name in prebake.open(cache).columns if name.startswith(("features", "deep"))} == set(names)
    for batch in prebake.Loader(prebake.open(cache), 1):
        assert_same(batch["features_pooled"], batch["deep_pooled"])
    assert all(name in cli("info", cache).output for name in names)
    assert cli("report", cache, "-o", tmp_path / "report.html").exit_code == 0
    assert (tmp_path / "report.html").read_text().count('alt="deep_layer') == 4


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: encoders.Features(resnet(), layer=[]), "a whole number or a list"),
        (lambda: encoders.Features(resnet(), layer="1,2"), "a whole number or a list"),
        (lambda: encoders.Features(resnet(), layer=[1, 3]), "layer is 3, but the model has the layers 0 to 2"),
        (lambda: encoders.Features(resnet(), layer=1, tokens=False), "only the pooled vector"),
        (lambda: encoders.Features(resnet(), 20), "multiple of the model's patch, 8"),
        (lambda: encoders.Features(vjepa(), 64), "only 32x32.*crop_size"),
        (lambda: encoders.Features(LikeTimm("NLC"), 64), "only 24x16.*img_size"),
        (lambda: encoders.Features(LikeTimm("NLC", declared=0)), "not a grid of tokens"),
        (lambda: encoders.Latents(rae(reshape_to_2d=False)), "reshape_to_2d"),
        (lambda: encoders.Latents(rae(), tiling=True), "AutoencoderRAE cannot encode in tiles"),
        (lambda: encoders.Latents(tiny_vae(latent_channels=16), tiling=True), "AutoencoderTiny cannot encode in tiles"),
    ],
)
def test_what_a_model_cannot_do_is_refused(make, words):
    with pytest.raises(InputError, match=words):
        prepared(make())


class LikeTimm(torch.nn.Module):
    """timm's interface in each of its layouts, for where timm does not import."""

    def __init__(self, layout, declared=1):
        super().__init__()
        self.output_fmt, self.num_prefix_tokens = layout, declared
        self.stem = torch.nn.Conv2d(3, 5, 8, 8)
        self.fc = torch.nn.Linear(5, 2)
        settings = {"input_size": (3, 16, 24), "fixed_input_size": True, "mean": (0.1,) * 3, "std": (0.7,) * 3}
        self.pretrained_cfg = {"architecture": "toy", "classifier": "fc", **settings}

    def forward_intermediates(self, pixels):
        return self.forward_features(pixels), [self.stem(pixels) * 2]

    def forward_features(self, pixels):
        maps = self.stem(pixels)
        if self.output_fmt == "NLC":
            return torch.nn.functional.pad(maps.flatten(2).mT, (0, 0, 1, 0))
        return maps.permute(0, 2, 3, 1) if self.output_fmt == "NHWC" else maps

    def forward_head(self, output, pre_logits=False):
        return output.flatten(1)[:, -5:] if pre_logits else None


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NLC"])
def test_a_timm_object_gets_its_own_size_and_statistics(src, cache, layout):
    fill(src, 1)
    model = models.seeded(lambda: LikeTimm(layout))
    encoder = encoders.Features(model, layer=[0, -1], **EXACT)
    (row,) = built(src, cache, encoder)
    expected = model.stem(normalised(row["pixels"], ((0.1,) * 3, (0.7,) * 3)))[0].permute(1, 2, 0)
    close(row["features"].view(2, 3, 5), expected)
    close(row["features_layer0"].view(2, 3, 5), expected * 2)
    key = prepared(encoder).fingerprint
    model.fc = torch.nn.Identity()
    assert prepared(encoder).fingerprint == key


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [
        ({"architecture": "resnet18"}, MissingExtraError, "pip install timm torchvision"),
        ({"model_type": "llama"}, InputError, "not llama"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch, config, error, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setattr(Location, "weights", lambda *_: pytest.fail("asked for the weights"))
    with pytest.raises(error, match=words):
        prepared(encoders.Features(tmp_path))


def test_timm_is_never_given_a_pickle(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    torch.save({}, tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "timm", object())
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        prepared(encoders.Features(tmp_path))


@pytest.mark.parametrize("tiling", [False, True])
def test_a_tiny_autoencoder_gives_its_latents(src, cache, tmp_path, tiling):
    fill(src, 1, (576, 32))
    model = tiny_vae(scaling_factor=0.5, shift_factor=0.25)
    encoder = encoders.Latents(models.save(tmp_path / "vae", model), tiling=tiling, **EXACT)
    assert prepared(encoder).fingerprint == prepared(encoders.Latents(model, tiling=tiling, **EXACT)).fingerprint
    (row,) = built(src, cache, encoder)
    model.use_tiling = tiling
    expected = model.encode(row["pixels"][None] / 127.5 - 1).latents[0]
    close(row["latents"], (expected - 0.25) * 0.5, 1e-6)
    close(prebake.open(cache).denormalize(row["latents"]), expected, 1e-6)
    assert "latents_std" not in row


@pytest.mark.parametrize(("kind", "size"), [("dinov2", "auto"), ("mae", (50, 30))])
def test_an_rae_takes_unit_pixels_and_adds_no_noise(src, tmp_path, kind, size):
    fill(src, 1)
    model = rae(noise_tau=5.0, scaling_factor=0.5, encoder_type=kind)
    for name, form in {"folder": models.save(tmp_path / "vae", model), "object": model.train()}.items():
        (row,) = built(src, tmp_path / name, encoders.Latents(form, **EXACT), size=size)
        assert row["pixels"].shape == ((3, 32, 32) if size == "auto" else (3, 30, 50))
        assert model.training
        pixels = row["pixels"][None] / 255
        close(row["latents"], model.eval().encode(pixels).latent[0])
        raw = prebake.open(tmp_path / name).denormalize(row["latents"])
        close(model.decode(raw[None]).sample, model(pixels).sample)
        model.train()


def test_an_rae_that_diffusers_cannot_build_is_explained(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise AttributeError("no attribute 'vision_model'")

    folder = models.save(tmp_path, rae())
    monkeypatch.setattr(transformers.Dinov2WithRegistersModel, "__init__", fail)
    with pytest.raises(InputError, match=r"cannot build an RAE's dinov2 encoder.*Upgrade diffusers"):
        prepared(encoders.Latents(folder))


@pytest.fixture
def photograph(src, shared, pretrained):
    shutil.copy(min((shared / "coco" / "images").iterdir()), src)


@pytest.mark.usefixtures("photograph")
def test_pretrained_siglip(src, cache):
    name = "google/siglip-base-patch16-224"
    prebake.build(src, cache, encoders=[encoders.Features(name, **EXACT), encoders.Pixels()], size="auto")
    (row,) = prebake.open(cache)
    inputs = versions.image_processor("Siglip").from_pretrained(name)(row["pixels"], return_tensors="pt")
    expected = transformers.SiglipModel.from_pretrained(name).get_image_features(**inputs)
    close(row["features"], expected.last_hidden_state[0], 2e-3)
    close(row["features_pooled"], expected.pooler_output[0], 2e-3)


@pytest.mark.usefixtures("photograph")
def test_pretrained_resnet(src, cache):
    name = "microsoft/resnet-50"
    prebake.build(src, cache, encoders=[encoders.Features(name, **EXACT), encoders.Pixels()], size="auto")
    (row,) = prebake.open(cache)
    model = transformers.ResNetForImageClassification.from_pretrained(name)
    expected = model(normalised(row["pixels"], IMAGENET), output_hidden_states=True)
    close(row["features"].view(7, 7, 2048), expected.hidden_states[-1][0].permute(1, 2, 0), 1e-3)
    close(model.classifier(row["features_pooled"][None]), expected.logits, 1e-3)


# timm imports torchvision, which its models never call.
_TIMM = """
import sys
from unittest import mock

import torch

parts = ["", ".datasets", ".ops", ".ops.misc", ".transforms", ".transforms.functional"]
sys.modules.update({f"torchvision{part}": mock.MagicMock() for part in parts})
import timm

for part in parts:
    del sys.modules[f"torchvision{part}"]
import prebake
from prebake import encoders

src, cache, results = sys.argv[1:]
name, options = "timm/resnet18.a1_in1k", {"layer": [2, -1], "precision": "fp32", "dtype": "fp32"}
prebake.build(src, cache, encoders=[encoders.Features(name, **options), encoders.Pixels()], size="auto")
model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval().requires_grad_(False)
mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
pixels = ((prebake.open(cache)[0]["pixels"] / 255 - mean) / std)[None]
last, layers = model.forward_intermediates(pixels)
torch.save([last[0], layers[2][0], model.forward_head(last, pre_logits=True)[0]], results)
again = prebake.build(src, cache, encoders=[encoders.Features(model, **options), encoders.Pixels()], size="auto")
assert again.encoded["features"] == 0
"""


@pytest.mark.usefixtures("photograph")
def test_pretrained_timm_by_name_and_loaded(src, cache, tmp_path):
    if not (timm := ROOT / ".venv" / "timm").is_dir():
        pytest.skip("needs the timm that make installs")
    python(_TIMM, src, cache, tmp_path / "expected.pt", env=importing_from(timm))
    last, second, pooled = torch.load(tmp_path / "expected.pt")
    (row,) = prebake.open(cache)
    close(row["features"].view(7, 7, 512), last.permute(1, 2, 0), 1e-3)
    close(row["features_layer2"].view(28, 28, 128), second.permute(1, 2, 0), 1e-3)
    close(row["features_pooled"], pooled, 1e-3)
