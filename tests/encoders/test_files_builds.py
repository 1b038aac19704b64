"""Building from a checkpoint or from split files."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from support import checkpoints, models, pipelines, recent_pipelines
from support.checkpoints import stirred, write
from support.files import assert_same, cli, fill, rows, settle

import prebake
from prebake import encoders
from prebake.encoders.files.part import FilePart
from prebake.encoders.files.stored import WeightsFile
from prebake.encoders.models.loading import quiet

EXACT = {"precision": "fp32", "dtype": "fp32"}
RECENT_IMAGE_FAMILIES = [family for family in recent_pipelines.MAKERS if "video" not in family]


def saved_twice(root, family):
    """The pipeline, its folder, and a copy of that without weights."""
    pipeline = models.stable_diffusion() if family in ("sd", "sd2") else pipelines.make(family)
    for seed, part in enumerate(pipeline.components.values()):
        if isinstance(part, torch.nn.Module):
            stirred(part, seed)
    with quiet("transformers"):
        folder = models.save(root / "pipeline", pipeline)
    return pipeline, folder, shutil.copytree(folder, root / "configs", ignore=shutil.ignore_patterns("*.safetensors"))


def build(src, cache, wanted):
    return prebake.build(src, cache, encoders=wanted, size=32)


def verified(cache, *files):
    """Why each encoder does not agree, or "" if it does."""
    done = cli("verify", cache, "--json", "--encode", 1, *(f"--model={file}" for file in files))
    checks = json.loads(done.stdout)["encoded"]
    return {each["encoder"]: each["reason"] if each["result"] != "agrees" else "" for each in checks}


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    root = tmp_path_factory.mktemp("flux")
    pipeline, folder, configs = saved_twice(root, "flux")
    write(root / "ae.safetensors", checkpoints.ldm_vae(pipeline.vae))
    write(root / "clip_l.safetensors", checkpoints.clip(pipeline.text_encoder))
    write(root / "t5xxl.safetensors", pipeline.text_encoder_2.state_dict())
    return root, pipeline, folder, configs


@pytest.mark.parametrize(
    ("kind", "suffix"), [("sd", ".ckpt"), ("sd2", ".safetensors"), ("sdxl", ".safetensors"), ("sd3", ".safetensors")]
)
def test_a_checkpoint_gives_the_tensors_and_keys_of_its_folder(src, cache, tmp_path, kind, suffix):
    fill(src, 2)
    pipeline, folder, configs = saved_twice(tmp_path, kind)
    file = write(tmp_path / f"model{suffix}", checkpoints.whole(kind, pipeline))
    build(src, cache, encoders.from_pipeline(file, config=configs, **EXACT))
    build(src, tmp_path / "expected", encoders.from_pipeline(folder, **EXACT))
    assert_same(rows(cache), rows(tmp_path / "expected"))
    assert build(src, cache, encoders.from_pipeline(folder, **EXACT)).encoded == {"latents": 0, "text": 0}


def as_comfyui_has_it(part):
    kind = type(part).__name__
    if kind.startswith("Autoencoder"):
        causal = kind.endswith(("Wan", "QwenImage"))
        return checkpoints.wan_vae(part) if causal else checkpoints.ldm_vae(part)
    if kind.startswith("CLIPText"):
        return checkpoints.clip(part)
    return part.state_dict() if "T5" in kind or "CLIP" in kind else checkpoints.language(part)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", [*RECENT_IMAGE_FAMILIES, "flux2", "qwen", "wan i2v"])
def test_a_familys_split_files_give_the_tensors_of_its_folder(src, cache, tmp_path, family):
    fill(src, 1)
    pipeline = (recent_pipelines if family in recent_pipelines.MAKERS else pipelines).make(family)
    pipeline.save_pretrained(str(folder := tmp_path / "pipeline"))
    configs = shutil.copytree(folder, tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    parts = {name: part for name, part in pipeline.components.items() if part and ("encoder" in name or name == "vae")}
    files = {name: write(tmp_path / f"{name}.sft", as_comfyui_has_it(part)) for name, part in parts.items()}
    name = {"qwen": "qwen-image", "wan i2v": "wan"}.get(family, family)
    vae, text = files.pop("vae"), sorted(files.values(), reverse=True)
    build(src, cache, encoders.from_files(name, vae, text, config=configs, **EXACT))
    build(src, tmp_path / "expected", encoders.from_pipeline(folder, **EXACT))
    assert_same(rows(cache), rows(tmp_path / "expected"))
    if len(text) > 1:
        with pytest.raises(prebake.InputError, match=f"No file was given for {name}'s {text[-1].stem} "):
            encoders.from_files(name, vae, text[:-1], config=configs)


def test_split_files_are_found_in_any_order_and_again_by_verify_and_the_report(src, cache, tmp_path, flux, caplog):
    root, _, folder, configs = flux
    fill(src, 2)
    vae, clip, t5 = (root / f"{name}.safetensors" for name in ("ae", "clip_l", "t5xxl"))
    flags = ["--family", "flux", "--vae", vae, "--text", t5, "--text", clip, "--model-config", configs]
    settle()
    assert cli("build", src, cache, *flags, "--size", 32, "--precision", "fp32").exit_code == 0
    build(src, tmp_path / "expected", encoders.from_pipeline(folder, precision="fp32"))
    assert_same(rows(cache), rows(tmp_path / "expected"))

    assert verified(cache, t5, vae, clip) == {"latents": "", "text": ""}
    assert verified(cache)["latents"] == "it was made from ae.safetensors. Name each file with --model"
    assert "clip_l.safetensors, t5xxl.safetensors" in verified(cache, clip)["text"]
    with caplog.at_level(logging.INFO, "prebake"):
        plain = cli("report", cache, "--output", tmp_path / "plain.html")
    assert "give the file ae.safetensors as --vae" in caplog.text + plain.output
    assert cli("report", cache, "--output", tmp_path / "decoded.html", "--vae", vae).exit_code == 0
    pages = [(tmp_path / f"{name}.html").read_text() for name in ("plain", "decoded")]
    assert pages[0].count("decoded") < pages[1].count("decoded")


def test_the_denoiser_is_never_read_and_a_rebuild_reads_nothing(src, cache, tmp_path, flux, monkeypatch):
    _, pipeline, _, configs = flux
    fill(src, 2)
    tensors, read, raw = checkpoints.whole("flux", pipeline), set(), WeightsFile.raw
    monkeypatch.setattr(WeightsFile, "raw", lambda file, name: read.add(name) or raw(file, name))

    def encoded(changed=None):
        if changed is not None:
            write(tmp_path / "flux.safetensors", tensors, {name: tensors[name] + 1 for name in changed})
        return build(src, cache, encoders.from_pipeline(tmp_path / "flux.safetensors", config=configs, **EXACT)).encoded

    assert encoded([]) == {"latents": 2, "text": 3}
    assert encoded(checkpoints.denoiser("flux")) == {"latents": 0, "text": 0}
    assert {name.partition(".")[0] for name in read} == {"vae", "text_encoders"}
    assert encoded(["vae.encoder.conv_in.bias"]) == {"latents": 2, "text": 0}
    read.clear()
    monkeypatch.setattr(FilePart, "load", None)
    assert (encoded(), read) == ({"latents": 0, "text": 0}, set())


def test_slow_hashing_shows_progress(src, cache, flux, monkeypatch, caplog):
    root, _, folder, configs = flux
    fill(src, 1)
    monkeypatch.setattr("prebake._progress._LINE_EVERY", 0)
    monkeypatch.setattr("prebake.encoders.models.progress._MEGABYTE", 100)
    with caplog.at_level(logging.INFO, "prebake"):
        build(src, cache, encoders.from_files("flux", root / "ae.safetensors", config=configs))
        build(src, cache, encoders.Latents(folder))
    for step in ("hashing ae.", "hashing diffusion_pytorch_model.", "fingerprinting AutoencoderKL"):
        assert any(step in line and "0:00:00 left" in line for line in caplog.messages)


def test_a_pruned_and_scaled_encoder_runs_offloaded_unless_it_lacks_a_layer_that_is_read(src, cache, tmp_path):
    fill(src, 1)
    pipeline, folder, configs = saved_twice(tmp_path, "klein")
    tensors, _, exact = checkpoints.scaled_fp8(checkpoints.language(pipeline.text_encoder), "new")
    pipeline.text_encoder.load_state_dict(exact, strict=False)
    models.save(folder / "text_encoder", pipeline.text_encoder)

    def text(*absent):
        file = write(tmp_path / "qwen.safetensors", checkpoints.without(tensors, "model.norm.", *absent))
        return encoders.from_files("klein", text=file, config=configs, offload=True, **EXACT)

    build(src, cache, text("layers.27."))
    build(src, tmp_path / "expected", encoders.from_pipeline(folder, **EXACT)[1])
    assert_same(rows(cache), rows(tmp_path / "expected"))
    with pytest.raises(prebake.InputError, match=r"qwen\.safetensors lacks layers\.26"):
        build(src, cache, text("layers.27.", "layers.26."))


def test_a_vae_of_unstated_family_is_refused(src, cache, flux):
    fill(src, 1)
    with pytest.raises(prebake.InputError, match=r"ae\.safetensors is a single file.*--family"):
        build(src, cache, encoders.Latents(flux[0] / "ae.safetensors"))


@pytest.mark.parametrize("absent", ["text_projection", "nothing"])
def test_sd3s_clip_l_has_the_identity_for_a_projection_whatever_its_file_holds(src, cache, tmp_path, absent):
    fill(src, 1)
    pipeline = pipelines.make("sd3")
    pipeline.text_encoder.config.projection_dim = 16
    clip = pipeline.text_encoder = transformers.CLIPTextModelWithProjection(pipeline.text_encoder.config).eval()
    tensors = checkpoints.without(checkpoints.whole("sd3", pipeline), f"clip_l.transformer.{absent}")
    file = write(tmp_path / "sd3.sft", tensors)
    clip.text_projection.weight.data = torch.eye(16)
    folder = models.save(tmp_path / "pipeline", pipeline)
    build(src, cache, encoders.from_pipeline(file, config=folder, **EXACT))
    assert build(src, cache, encoders.from_pipeline(folder, **EXACT)).encoded == {"latents": 0, "text": 0}


def test_wans_image_encoder_comes_as_text_with_or_without_the_others(src, cache, tmp_path):
    fill(src, 1)
    pipeline, _, configs = saved_twice(tmp_path, "wan i2v")
    names = ("vae", "text_encoder", "image_encoder")
    vae, t5, clip = (write(tmp_path / f"{name}.sft", as_comfyui_has_it(getattr(pipeline, name))) for name in names)

    def columns(*files):
        return list(build(src, cache, encoders.from_files("wan", *files, config=configs, **EXACT)).encoded)

    assert columns(None, [t5, clip]) == ["text"]
    with pytest.raises(prebake.InputError, match=r"image_encoder .* give only the image encoder"):
        columns(vae)
    assert columns(vae, clip) == ["latents", "condition", "image_embeds"]
    assert columns(vae, [clip, t5]) == ["latents", "text", "condition", "image_embeds"]
    assert set(verified(cache, vae, t5, clip).values()) == {""}


def test_a_folder_takes_its_place_in_a_checkpoint_even_as_half_of_a_whole_clip(src, cache, tmp_path, flux):
    _, pipeline, folder, configs = flux
    fill(src, 1)
    sizes = {"text_config": pipeline.text_encoder.config.to_dict(), "vision_config": models.SMALL}
    clip = transformers.CLIPModel(transformers.CLIPConfig(**sizes))
    clip.text_model.load_state_dict(getattr(pipeline.text_encoder, "text_model", pipeline.text_encoder).state_dict())
    file = write(tmp_path / "flux.sft", checkpoints.without(checkpoints.whole("flux", pipeline), "clip_l."))
    flags = ["--model", file, "--model-config", configs, "--text", models.save(tmp_path / "clip", clip)]
    assert cli("build", src, cache, *flags, "--size", 32, "--precision", "fp32").exit_code == 0
    build(src, tmp_path / "expected", encoders.from_pipeline(folder, precision="fp32"))
    assert_same(rows(cache), rows(tmp_path / "expected"))


def test_flags_that_do_not_suit_single_files_are_named(src, cache, flux, caplog):
    root, _, folder, configs = flux
    fill(src, 1)
    several = cli("build", src, cache, "--text", root / "t5xxl.safetensors", "--text", folder / "text_encoder")
    assert "t5xxl.safetensors is a single file" in several.stderr
    with pytest.raises(prebake.InputError, match=r"configs/vae has no vae.*--model-config"):
        encoders.from_files("flux", root / "ae.safetensors", config=configs / "vae")
    with caplog.at_level(logging.WARNING, "prebake"):
        encoders.from_files("flux", root / "ae.safetensors", config=configs, variant="fp16")
    assert "variant has no effect" in caplog.text
