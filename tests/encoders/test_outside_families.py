"""A family that a user defines, with AuraFlow standing for one that prebake does not know."""

import dataclasses
import functools
import json
import logging
import sys

import diffusers
import pytest
import torch
from support import models, pipelines
from support.files import assert_same, cli, put, rows

import prebake
from prebake import InputError, Loader, encoders
from prebake.errors import EncoderError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
AURA = encoders.Family("aura-flow", "AuraFlowPipeline", padding="zeros", shift=0, patch=2)
EXACT = {"precision": "fp32", "dtype": "fp32"}


@pytest.fixture(scope="module")
def aura(tmp_path_factory):
    parts = pipelines.words(models.t5(kind="UMT5"))
    pipeline = diffusers.AuraFlowPipeline(**parts, vae=models.vae(), transformer=None, scheduler=pipelines.flow())
    return pipeline, models.save(tmp_path_factory.mktemp("aura"), pipeline)


@pytest.fixture(autouse=True)
def pictures(src):
    put(src / "a.png", 0, caption="a red cat")
    put(src / "b.png", 1, caption="the dog")


def build(src, cache, model, family, **options):
    return prebake.build(src, cache, encoders=encoders.from_pipeline(model, family=family, **EXACT), size=32, **options)


@torch.no_grad()
def test_it_gives_its_pipelines_text_and_the_latents_that_it_states(aura, src, cache):
    pipeline, folder = aura
    wanted = [encoders.from_pipeline(folder, family=AURA, **EXACT), encoders.Pixels()]
    prebake.build(src, cache, encoders=wanted, size=32)
    (batch,) = Loader(prebake.open(cache), 2, shuffle=False)
    torch.testing.assert_close(batch["text"], pipeline.encode_prompt(["a red cat", "the dog"])[0])
    assert sum(shard.stat().st_size for shard in cache.glob("*/text/*")) in range(1, batch["text"][0].nbytes)
    torch.testing.assert_close(batch["latents"], pipeline.vae.encode(batch["pixels"] / 127.5 - 1)[0].mean * 0.7)
    with pytest.raises(InputError, match="multiple of 16"):
        prebake.build(src, cache, encoders=wanted, size=40)


def doubled(pipeline, captions, **options):
    return [pipeline.encode_prompt(captions, **options)[0] * 2]


def barely_changed(pipeline, captions, **options):
    """By less than the spot check can see."""
    return [pipeline.encode_prompt(captions, **options)[0] * 2.001]


def test_its_rules_are_in_the_key_and_its_name_is_not(aura, src, cache):
    family = AURA
    build(src, cache, aura[1], family)
    for change, encoded in [
        ({"name": "pony-v7", "size": 512, "repository": "some/where"}, (0, 0)),
        ({"padding": "kept"}, (0, 3)),
        ({"options": {"max_sequence_length": 12}}, (0, 3)),
        ({"encode": doubled}, (0, 3)),
        ({"encode": barely_changed}, (0, 3)),
        ({"scale": [1, 2, 3, 4]}, (2, 0)),
        ({"shift": None}, (2, 0)),
    ]:
        family = dataclasses.replace(family, **change)
        report = build(src, cache, aura[1], family)
        assert (report.encoded["latents"], report.encoded["text"], report.warnings) == (*encoded, []), change


def test_one_with_its_own_pipeline_class_and_several_columns_works_in_workers(aura, src, cache, tmp_path):
    class Mine(diffusers.AuraFlowPipeline):
        def encode_prompt(self, prompt, device=None, max_sequence_length=256):
            text, mask = super().encode_prompt(prompt, device=device, max_sequence_length=max_sequence_length)[:2]
            mask = mask.view(text.shape)[:, :, 0]
            return text, mask, [row[:1] * 3 for row in text], text[:, 0]

    family = encoders.Family("mine", Mine, ("text", "text_mask", "text_first", "text_pooled"), padding="masked")
    build(src, cache, aura[1], family)
    row = rows(cache)["a.png"]
    assert (row["text"].shape, row["text_first"].shape, row["text_pooled"].shape) == ((4, 64), (1, 64), (64,))
    build(src, tmp_path / "workers", aura[1], family, device="cpu,cpu")
    torch.testing.assert_close(rows(tmp_path / "workers")["a.png"]["text_first"], row["text"][:1] * 3)


class Prefixed(diffusers.AuraFlowPipeline):
    def __init__(self, tokenizer, text_encoder, vae, transformer, scheduler, prefix=""):
        super().__init__(tokenizer, text_encoder, vae, transformer, scheduler)
        self.register_to_config(prefix=prefix)
        self.gain = 1

    def encode_prompt(self, prompt, device=None, max_sequence_length=256):
        prompt = [self.config.prefix + each for each in prompt]
        return super().encode_prompt(prompt, device=device, max_sequence_length=max_sequence_length)[0] * self.gain


@torch.no_grad()
def test_the_pipelines_own_settings_reach_its_text_and_its_key(aura, src, cache, tmp_path):
    family = encoders.Family("prefixed", Prefixed)

    def assert_encoded_as(pipeline, given):
        report = build(src, cache, given, family)
        assert (report.encoded["text"], report.warnings) == (3, [])
        torch.testing.assert_close(rows(cache)["b.png"]["text"], pipeline.encode_prompt(["the dog"])[0])

    for prefix in ("", "red "):
        pipeline = Prefixed(**aura[0].components, prefix=prefix)
        assert_encoded_as(pipeline, models.save(tmp_path / "prefixed", pipeline))
    pipeline.gain = 1.001
    assert_encoded_as(pipeline, pipeline)


GAINS = {"global": 1}


def amplified(pipeline, captions, gain, **options):
    return pipeline.encode_prompt(captions, **options)[0] * gain * GAINS["global"]


def test_a_change_that_is_not_in_its_source_is_found(aura, src, cache, monkeypatch):
    def text_encoded(gain):
        family = dataclasses.replace(AURA, encode=functools.partial(amplified, gain=gain))
        return build(src, cache, aura[1], family).encoded["text"]

    assert [text_encoded(gain) for gain in (1, 1.001, 1.001)] == [3, 3, 0]
    before = rows(cache)["a.png"]["text"]
    monkeypatch.setitem(GAINS, "global", 2)
    assert text_encoded(1.001) == 3
    torch.testing.assert_close(rows(cache)["a.png"]["text"], before * 2)


def test_a_pipeline_of_another_class_is_warned_of(aura, saved, caplog):
    with caplog.at_level(logging.WARNING, "prebake"):
        for given, pipeline in [(aura[0], "AuraFlowPipeline"), (aura[1], Prefixed), (saved / "sd", Prefixed)]:
            encoders.from_pipeline(given, family=encoders.Family("mine", pipeline))
    (message,) = caplog.messages
    assert "is StableDiffusionPipeline, but it is encoded as Prefixed does" in message


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site"
    (site / "aura-1.dist-info").mkdir(parents=True)
    (site / "aura-1.dist-info/METADATA").write_text("Name: aura\nVersion: 1\n")
    points = "broken = nowhere:FAMILY\naura-flow = aura_family:FAMILY\npadded = aura_family:PADDED\n"
    (site / "aura-1.dist-info/entry_points.txt").write_text(f"[prebake.families]\n{points}")
    (site / "aura_family.py").write_text(
        "from prebake.encoders import Family\n"
        "FAMILY = Family('aura-flow', 'AuraFlowPipeline', padding='zeros', shift=0, patch=2)\n"
        "PADDED = Family('padded', 'AuraFlowPipeline', scale=3)\n"
    )
    yield site
    del sys.modules["aura_family"]


def test_verify_finds_one_that_was_named_in_place_of_the_pipelines_own(aura, src, cache, site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    build(src, cache, aura[1], "padded")
    checks = json.loads(cli("verify", cache, "--json", "--encode", 1).stdout)["encoded"]
    assert [check["result"] for check in checks] == ["agrees", "agrees"]


def test_the_command_finds_it_through_an_entry_point(aura, src, cache, tmp_path, site, monkeypatch):
    flags = ["--model", aura[1], "--size", 32, "--precision", "fp32", "--dtype", "fp32"]
    assert "add it with encoders.Family" in cli("build", src, cache, *flags).stderr

    monkeypatch.syspath_prepend(site)
    result = cli("build", src, cache, *flags)
    assert (result.exit_code, "the family broken" in result.stderr) == (0, True)
    assert "0 entries encoded" in cli("build", src, cache, *flags, "--family", "aura-flow").stdout
    build(src, tmp_path / "python", aura[1], AURA)
    assert_same(rows(cache), rows(tmp_path / "python"))


class NeedsItsVae(diffusers.AuraFlowPipeline):
    def __init__(self, vae):
        self.scale = vae.config.scaling_factor


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"name": "Aura Flow"}, "short and lower-case"),
        ({"returns": ("embeds",)}, "returns must name text"),
        ({"returns": ("text", "text_2_mask")}, "not the column that it masks"),
        ({"returns": ("text", "text_mask")}, "text_mask, which padding='zeros' would not store"),
        ({"pipeline": NeedsItsVae}, "NeedsItsVae cannot be made with None"),
        ({"frames": 9}, "is for pictures, so the family cannot have frames="),
        ({"padding": "left"}, "padding must be one of"),
        ({"options": {"generator": object()}}, "options must be a dict of"),
        ({"scale": "big"}, "scale must be a number"),
        ({"scale": [1, 2, 3]}, "scale has 3 values, but the VAE has 4 channels"),
        ({"pipeline": "AuraflowPipeline"}, "has no AuraflowPipeline"),
        ({"encode": lambda pipeline, captions, **_: [torch.ones(len(captions), 7, 2)]}, "text has 7 rows"),
        ({"padding": "masked"}, "names no text_mask"),
        ({"returns": ("text", "", "text_pooled")}, "text_pooled is not a tensor"),
    ],
)
def test_a_mistake_in_it_is_named(aura, src, cache, change, words):
    with pytest.raises((InputError, EncoderError), match=words):
        build(src, cache, aura[1], dataclasses.replace(AURA, **change))
