"""`verify --encode` puts a cache's encoders together again, and compares."""

import json
import shutil

import pytest
import torch
from support import models, pipelines
from support.changes import patched_forward
from support.files import cli, fill, put, tree
from support.functions import colour
from support.videos import film

import prebake
from prebake import encoders


def results(cache, *flags):
    done = cli("verify", cache, "--json", *flags)
    verdict = json.loads(done.stdout)
    assert verdict["ok"] == (done.exit_code == 0)
    return done.exit_code, {each["encoder"]: (each["result"], each["entries"]) for each in verdict["encoded"]}


def test_every_kind_of_model_agrees_with_its_entries_and_nothing_is_written(src, cache, saved):
    for number in range(6):
        put(src / f"{number}.png", number, (40 + 16 * number, 48), f"photo {number}\nthe cat")
    wanted = [
        encoders.from_pipeline(saved / "sd", clip_skip=1, posterior="mean"),
        encoders.Latents(saved / "vae", name="second", tiling=True, dtype="fp32"),
        encoders.Text(saved / "t5", name="t5", max_length=8),
        encoders.Features(saved / "vit", layer=1),
        encoders.Pixels(),
        colour(),
    ]
    prebake.build(src, cache, encoders=wanted, size=prebake.Buckets(32), flip=True, crops=2, seed=3, background="red")
    before = tree(cache)
    expected = dict.fromkeys(("latents", "second", "features", "pixels"), ("agrees", 5))
    expected |= dict.fromkeys(("text", "t5"), ("agrees", 6))
    assert results(cache, "--encode", 5) == (0, expected | {"colour": ("not checked", 0)})
    assert "It is whole, but colour could not" in cli("verify", cache, "--encode", 1).stdout
    assert tree(cache) == before


@pytest.mark.parametrize("family", ["sdxl", "wan"])
def test_a_pipelines_own_rules_are_found_again(src, cache, tmp_path, family):
    torch.manual_seed(0)
    folder = models.save(tmp_path / family, getattr(pipelines, family)())
    film(src / "a.mp4", 12) if family == "wan" else put(src / "a.png", 0)
    (src / "a.txt").write_text("a cat")
    clips = ["--frames", 5] if family == "wan" else []
    assert cli("build", src, cache, "--model", folder, "--size", 32, *clips).exit_code == 0
    assert results(cache, "--encode", 2) == (0, {"latents": ("agrees", 1), "text": ("agrees", 2)})


def test_entries_of_a_patched_model_differ_until_the_build_is_run_again(src, cache, saved):
    fill(src, 3)
    prebake.build(src, cache, encoders=encoders.Text(patched_forward(models.t5()), models.word_tokenizer()))
    assert results(cache, "--encode", 2) == (1, {"text": ("not checked", 0)})
    done = cli("verify", cache, "--encode", 2, "--model", saved / "t5")
    assert done.exit_code == 1
    assert "text: differs" in done.stdout
    assert "--rehash" in done.stdout
    assert cli("build", src, cache, "--text", saved / "t5", "--precision", "fp32", "--rehash").exit_code == 0
    assert results(cache, "--encode", 2) == (0, {"text": ("agrees", 3)})


def test_what_has_moved_can_be_named_and_other_weights_are_told(src, cache, saved, tmp_path):
    fill(src, 3)
    vae = shutil.copytree(saved / "vae", tmp_path / "vae")
    prebake.build(src, cache, encoders=encoders.Latents(vae))
    moved = src.rename(tmp_path / "moved")
    assert "--source" in cli("verify", cache, "--encode", 2).stdout
    assert results(cache, "--encode", 2, "--source", moved) == (0, {"latents": ("agrees", 2)})
    models.save(vae, models.vae(seed=1))
    assert results(cache, "--encode", 2, "--source", moved) == (1, {"latents": ("differs", 0)})
    flags = ["--encode", 9, "--source", moved, "--model", saved / "t5", "--model", saved / "vae"]
    assert results(cache, *flags) == (0, {"latents": ("agrees", 3)})


def test_wrong_calls_are_explained(src, cache):
    fill(src, 1)
    prebake.build(src, cache, encoders=encoders.Pixels())
    assert cli("verify", cache, "--source", src).exit_code == cli("verify", cache, "--encode", 0).exit_code == 2
    assert "does not exist" in cli("verify", cache, "--encode", 1, "--model", src / "none" / "such").stderr
    mistyped = cli("verify", cache, "--encode", 1, "--source", src / "none")
    assert (mistyped.exit_code, mistyped.stdout, "does not exist" in mistyped.stderr) == (1, "", True)


def test_another_tokenizer_in_the_models_folder_is_told(src, cache, saved, tmp_path):
    fill(src, 2)
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    prebake.build(src, cache, encoders=[encoders.Text(folder), encoders.Pixels()])
    models.save(folder, models.word_tokenizer(template="<s> $A"))
    assert results(cache, "--encode", 1) == (1, {"text": ("differs", 0), "pixels": ("agrees", 1)})


@pytest.mark.usefixtures("pretrained")
def test_a_model_from_the_hub_is_found_in_its_local_cache(src, cache):
    fill(src, 2)
    assert cli("build", src, cache, "--features", "facebook/dinov2-small", "--size", 56).exit_code == 0
    assert results(cache, "--encode", 2) == (0, {"features": ("agrees", 2)})
