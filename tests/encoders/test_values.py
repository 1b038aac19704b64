"""At fp32, what is stored is what the models give when called directly."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import models
from support.files import assert_same, cli, fill, noise, planes, put, reasons, rows

import prebake
from prebake import encoders

EXACT = {"precision": "fp32", "dtype": torch.float32}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual.float(), expected, atol=atol, rtol=1e-3)


def normalised(pixels, mean, std):
    return ((pixels / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1))[None]


def test_latents_are_the_normalised_posterior_and_can_be_undone(src, cache, saved):
    fill(src, 3)
    prebake.build(src, cache, encoders=encoders.Latents(saved / "vae", **EXACT))
    posterior = models.vae().encode(planes(noise(2))[None] / 127.5 - 1).latent_dist
    row = rows(cache)["002.png"]
    close(row["latents"], (posterior.mean[0] - 0.1) * 0.7)
    close(row["latents_std"], posterior.std[0] * 0.7)
    close(prebake.open(cache).denormalize(row["latents"]), posterior.mean[0])


def test_the_mean_takes_shift_and_scale_and_the_std_only_the_scale(src, cache):
    fill(src, 1)
    vae = models.vae(shift_factor=0.25, scaling_factor=2.0)
    vae.quant_conv.weight.zero_()
    vae.quant_conv.bias.copy_(torch.tensor([1.0] * 4 + [np.log(0.25)] * 4))
    prebake.build(src, cache, encoders=encoders.Latents(vae))
    row = rows(cache)["000.png"]
    assert (row["latents"].unique().tolist(), row["latents_std"].unique().tolist()) == ([1.5], [1.0])


def test_clip_is_padded_and_unmasked_as_in_the_pipeline(src, cache, saved):
    fill(src, 2)
    report = prebake.build(src, cache, encoders=encoders.from_pipeline(saved / "sd", **EXACT), size="auto")
    assert report.encoded == {"latents": 2, "text": 3}
    pipeline, row = models.stable_diffusion(), rows(cache)["001.png"]
    text, empty = pipeline.encode_prompt("photo 1", "cpu", 1, True)
    close(row["text"], text[0])
    assert "text_mask" not in row
    assert row["latents"].shape == (4, 4, 4)
    (batch,) = prebake.Loader(prebake.open(cache), 2, caption_dropout=1)
    close(batch["text"][0], empty[0])
    assert (
        prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, **EXACT), size=32).snapshot
        == report.snapshot
    )


@pytest.mark.parametrize(("name", "make"), [("t5", models.t5), ("bert", models.bert)])
def test_masked_text_equals_the_padded_call_without_its_padding(src, cache, saved, name, make):
    captions = ["a cat", "the big red dog runs on the mat"]
    for number, caption in enumerate(captions):
        put(src / f"{number}.png", number, caption=caption)
    prebake.build(src, cache, encoders=encoders.Text(saved / name, **EXACT))
    tokens = transformers.AutoTokenizer.from_pretrained(saved / name)(
        captions, padding="max_length", return_tensors="pt"
    )
    expected = make()(input_ids=tokens.input_ids, attention_mask=tokens.attention_mask)
    (batch,) = prebake.Loader(prebake.open(cache), 2, shuffle=False)
    close(batch["text"][batch["text_mask"]], expected.last_hidden_state[tokens.attention_mask.bool()])
    assert not batch["text"][~batch["text_mask"]].any()
    if name == "bert":
        close(batch["text_pooled"], expected.pooler_output)


def test_a_caption_has_the_same_key_and_length_alone_and_in_company(tmp_path, saved):
    text, captions = encoders.Text(saved / "t5"), {"short": "a cat", "long": "the big red dog runs on the mat"}
    for name, caption in captions.items():
        put(tmp_path / "all" / name / "a.png", 0, caption=caption)
        prebake.build(tmp_path / "all" / name, tmp_path / "apart", encoders=text)
    assert prebake.build(tmp_path / "all", tmp_path / "apart", encoders=text).encoded == {"text": 0}
    prebake.build(tmp_path / "all", tmp_path / "together", encoders=text)
    for cache in ("apart", "together"):
        (batch,) = prebake.Loader(prebake.open(tmp_path / cache), 2, shuffle=False)
        assert batch["text_mask"].sum(1).tolist() == [9, 3]
    assert prebake.open(tmp_path / "apart").snapshot == prebake.open(tmp_path / "together").snapshot


def test_truncated_captions_are_named_by_every_build(src, cache, saved):
    put(src / "fits.png", 0, caption="a red cat")
    put(src / "long.png", 0, caption="a big red cat")
    for _ in range(2):
        report = prebake.build(src, cache, encoders=encoders.Text(saved / "t5", max_length=4))
        assert report.warnings == [("long.png", "its caption was truncated from 5 tokens to 4")]


@pytest.mark.parametrize(
    ("kind", "statistics", "extra"),
    [("dinov2", IMAGENET, 1), ("registers", IMAGENET, 5), ("vit", ((0.5,) * 3,) * 2, 1), ("clip-vision", CLIP, 1)],
)
def test_features_are_the_patch_tokens_alone(src, cache, saved, kind, statistics, extra):
    fill(src, 2, (32, 32))
    wanted = [encoders.Features(saved / kind, **EXACT), encoders.Features(saved / kind, layer=1, name="early", **EXACT)]
    prebake.build(src, cache, encoders=wanted)
    expected = models.vision(kind)(normalised(planes(noise(1, (32, 32))), *statistics), output_hidden_states=True)
    row = rows(cache)["001.png"]
    close(row["features"], expected.last_hidden_state[0, extra:])
    close(row["early"], expected.hidden_states[1][0, extra:])
    close(row["features_pooled"], expected.last_hidden_state[0, 0] if kind == "vit" else expected.pooler_output[0])


def test_features_follow_the_preprocessor_file_and_resize_the_shared_crop(src, cache, saved, tmp_path):
    put(src / "a.png", (200, 100, 50), (100, 60))
    folder = shutil.copytree(saved / "dinov2", tmp_path / "dino")
    statistics = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": statistics[0], "image_std": statistics[1]})
    )
    prebake.build(src, cache, encoders=encoders.Features(folder, (24, 16), **EXACT), size=(96, 64))
    pixels = planes(Image.new("RGB", (24, 16), (200, 100, 50)))
    close(rows(cache)["a.png"]["features"], models.vision("dinov2")(normalised(pixels, *statistics))[0][0, 1:])


def test_bf16_stays_near_fp32(src, tmp_path, saved):
    fill(src, 2)
    found = []
    for precision in ("fp32", "bf16"):
        prebake.build(src, tmp_path / precision, encoders=encoders.Latents(saved / "vae", precision=precision))
        found.append(prebake.open(tmp_path / precision).to_dict()["latents"].float())
    assert 0 < (found[0] - found[1]).norm() / found[0].norm() < 0.05


def test_auto_never_runs_a_force_upcast_vae_in_fp16(src, cache):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Latents(models.vae().half()))
    assert json.loads(cli("info", cache, "--json").stdout)["encoders"][0]["settings"]["precision"] == "fp32"
    report = prebake.build(src, cache, encoders=encoders.Latents(models.vae(), precision="fp16"))
    assert "fp16" in reasons(report.warnings, "latents")


def test_a_loaded_model_is_left_as_it_was_found(src, cache):
    fill(src, 1)
    vae, text = models.vae().train(), models.t5().train()
    before = [{name: each.clone() for name, each in model.state_dict().items()} for model in (vae, text)]
    wanted = [encoders.Latents(vae, precision="bf16"), encoders.Text(text, models.word_tokenizer(), precision="bf16")]
    prebake.build(src, cache, encoders=wanted)
    assert_same([dict(vae.state_dict()), dict(text.state_dict())], before)
    assert all(module.training for module in (*vae.modules(), *text.modules()))
    assert all(each.is_contiguous() and each.requires_grad for each in vae.parameters())


def test_a_functions_dict_becomes_columns(src, cache):
    fill(src, 2)
    stats = encoders.Function("x", lambda image: {"x": image[:, 0, 0], "peak": image.amax((1, 2, 3)).numpy()})
    prebake.build(src, cache, encoders=stats)
    row = rows(cache)["001.png"]
    assert row["x"].tolist() == noise(1)[0, :, 0].tolist()
    assert row["x_peak"] == 255


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks` argument")
def test_a_pretrained_vaes_latents_have_unit_scale_and_decode_to_the_photo(shared, src, cache):
    import diffusers
    from huggingface_hub import snapshot_download

    name = "stabilityai/sd-vae-ft-mse"
    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"needs {name} from the model hub: {error}")
    shutil.copy(min((shared / "coco" / "images").iterdir()), src)
    prebake.build(src, cache, encoders=[encoders.Latents(folder, **EXACT), encoders.Pixels()], size=64)
    opened, vae = prebake.open(cache), diffusers.AutoencoderKL.from_pretrained(folder)
    batch = opened.to_dict()
    pixels = batch["pixels"] / 127.5 - 1
    close(batch["latents"], 0.18215 * vae.encode(pixels).latent_dist.mean, 1e-3)
    assert 0.5 < batch["latents"].std() < 2
    assert (vae.decode(opened.denormalize(batch["latents"])).sample - pixels).std() < 0.5 * pixels.std()


@pytest.mark.usefixtures("pretrained")
def test_pretrained_models_on_real_photos(shared, src, cache):
    notes = json.loads((shared / "coco" / "captions.json").read_text())
    for image in notes["images"][:4]:
        caption = next(each["caption"] for each in notes["annotations"] if each["image_id"] == image["id"])
        shutil.copyfile(shared / "coco" / "images" / image["file_name"], src / image["file_name"])
        (src / image["file_name"]).with_suffix(".txt").write_text(caption)
    dino, t5 = "facebook/dinov2-small", "google-t5/t5-small"
    flags = ["--features", dino, "--text", t5, "--pixels", "--size", 224, "--precision", "fp32", "--dtype", "fp32"]
    assert cli("build", src, cache, *flags).exit_code == 0
    (batch,) = prebake.Loader(prebake.open(cache), 4)
    pixels = torch.cat([normalised(each, *IMAGENET) for each in batch["pixels"]])
    close(batch["features"], transformers.AutoModel.from_pretrained(dino)(pixels)[0][:, 1:], 1e-3)
    tokenize = transformers.AutoTokenizer.from_pretrained(t5)
    tokens = tokenize(batch["caption"], padding="max_length", max_length=64, return_tensors="pt")
    expected = transformers.T5EncoderModel.from_pretrained(t5)(**tokens)[0]
    close(batch["text"][batch["text_mask"]], expected[tokens.attention_mask.bool()])
