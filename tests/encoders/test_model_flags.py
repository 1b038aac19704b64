"""The flags that choose and shape models reach their encoders."""

import diffusers
import pytest
import torch
from support import models
from support.files import cli, fill, rows

import prebake
from prebake import encoders


def test_the_features_flags(src, cache, saved):
    fill(src, 1)
    flags = ["build", src, cache, "--features", saved / "dinov2", "--size", 32, "--features-size", "16x24"]
    assert cli(*flags, "--features-layers", "1, -1").exit_code == 0
    row = prebake.open(cache)[0]
    assert row["features"].shape == row["features_layer1"].shape == (6, 16)
    assert cli(*flags, "--features-pooled").exit_code == 0
    assert [name for name in prebake.open(cache).columns if name.startswith("features")] == ["features_pooled"]
    assert cli("verify", cache, "--encode", 1).exit_code == 0


@pytest.mark.parametrize("alone", [True, False])
def test_text_has_its_own_precision_and_quantising(src, cache, saved, alone):
    fill(src, 1)
    named = ["--vae", saved / "vae", "--text", saved / "clip"] if alone else ["--model", saved / "sd"]
    flags = ["build", src, cache, *named, "--size", 32, "--precision", "fp32"]
    assert cli(*flags).exit_code == 0
    for more, encoded in [
        (["--offload", "--text-device", "cpu"], 0),
        (["--text-precision", "bf16"], 2),
        (["--quantize", "int8", "--no-offload"], 2),
    ]:
        assert f" {encoded} entries encoded" in cli(*flags, *more).stdout, more
    assert cli("verify", cache, "--encode", 1).exit_code == 0


def test_a_variant_reaches_a_lone_model(src, cache, tmp_path):
    fill(src, 1)
    models.vae().save_pretrained(tmp_path / "vae")
    models.vae(1).save_pretrained(tmp_path / "vae", variant="ema")
    assert cli("build", src, cache, "--vae", tmp_path / "vae", "--variant", "ema", "--precision", "fp32").exit_code == 0
    assert cli("verify", cache, "--encode", 1).exit_code == 0
    assert prebake.build(src, cache, encoders=encoders.Latents(models.vae(1)), size=64).encoded == {"latents": 0}
    assert " 1 entry encoded" in cli("build", src, cache, "--vae", tmp_path / "vae", "--precision", "fp32").stdout
    assert prebake.build(src, cache, encoders=encoders.Latents(models.vae()), size=64).encoded == {"latents": 0}


def test_a_tiny_vae_stands_in_for_a_pipelines_own_and_is_not_scaled_again(src, cache, saved):
    fill(src, 1)
    widths = {"encoder_block_out_channels": (4,) * 4, "decoder_block_out_channels": (4,) * 4}
    tiny = models.seeded(lambda: diffusers.AutoencoderTiny(**widths))
    wanted = [encoders.from_pipeline(saved / "sd", tiny, False, dtype="fp32"), encoders.Pixels()]
    prebake.build(src, cache, encoders=wanted, size=32)
    (row,) = rows(cache).values()
    torch.testing.assert_close(row["latents"], tiny.encode(row["pixels"][None] / 127.5 - 1).latents[0].detach())


def test_a_vae_with_another_scale_than_the_pipelines_is_warned_of(src, cache, saved):
    fill(src, 1)

    def warnings(vae):
        return prebake.build(src, cache, encoders=encoders.from_pipeline(saved / "sd", vae, False), size=32).warnings

    assert warnings(models.vae(1)) == []
    assert "scaling_factor is 0.13025 and the pipeline's is 0.7" in str(warnings(models.vae(scaling_factor=0.13025)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--features-pooled --pixels", "goes with --features"),
        ("--features m --features-layers last", "such as 8 or 4,8,-1"),
        ("--model-config m --vae v", "--model-config goes with"),
        ("--vae v --text t --revision r", "or with one other model alone"),
        ("--features m --quantize int8", "--quantize is for text encoders"),
        ("--vae v --text-device cpu", "--text-device is for text encoders"),
        ("--model m --quantize int3", "quantize must be one of"),
        ("--model m --text-precision half", "text_precision must be one of"),
    ],
)
def test_a_wrong_call_fails_before_any_model_is_looked_for(src, cache, flags, words):
    result = cli("build", src, cache, *flags.split())
    assert (result.exit_code, words in result.stderr) == (2, True)
