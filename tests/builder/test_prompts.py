"""Validation prompts."""

import json

import pytest
import torch
from support import pipelines
from support.damage import flip
from support.files import assert_same, cli, fill, reasons, shards
from support.functions import letters, spelled

import prebake
from prebake import InputError, Loader, encoders
from prebake.errors import EncoderError
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify

PROMPTS = ["a big red cat sits on the mat", "photo 1", "a dog"]


@pytest.mark.parametrize("family", ["sdxl", "flux", "wan"])
def test_they_are_what_the_pipeline_makes_of_them(family, src, cache):
    fill(src, 2)
    pipeline = pipelines.make(family)
    prebake.build(src, cache, encoders=encoders.from_pipeline(pipeline, dtype="fp32")[1], prompts=PROMPTS)
    batch, negative = prebake.open(cache).prompts(), prebake.open(cache).prompts(unconditional=True)
    with torch.no_grad():
        theirs = pipeline.encode_prompt(PROMPTS, **{} if family == "sdxl" else {"max_sequence_length": 512})
        empty = theirs[1] if family != "flux" else pipeline.encode_prompt([""] * 3)[0]
    assert batch["caption"] == PROMPTS
    assert_same([batch["text"], negative["text"]], [theirs[0], empty], atol=1e-5, rtol=1e-5)
    assert ("text_pooled" in batch) == (family != "wan")


def test_they_are_no_rows_and_only_new_ones_are_encoded(src, cache):
    fill(src, 2)
    options = {"encoders": [encoders.Pixels(), letters()]}
    prebake.build(src, cache, **options)
    before = list(Loader(prebake.open(cache), 2, caption_dropout=0.5))
    report = prebake.build(src, cache, prompts=PROMPTS, **options)
    assert (report.rows, report.reasons) == (2, {"pixels": {}, "text": {"new prompt": 2}})  # one is a caption too
    assert_same(list(Loader(prebake.open(cache), 2, caption_dropout=0.5)), before)
    collect(cache, 1)
    batch = prebake.open(cache).prompts()
    assert list(batch) == ["caption", "text", "text_mask"]
    assert list(map(spelled, batch["text"], batch["text_mask"])) == PROMPTS
    assert (verify(cache).ok, json.loads((cache / "prebake.json").read_text())["format"]) == (True, 2)


def test_a_damaged_one_is_named_and_the_next_build_mends_it(src, cache):
    fill(src, 1)
    prebake.build(src, cache, encoders=letters())
    old = shards(cache)
    prebake.build(src, cache, encoders=letters(), prompts=["a dog"])
    flip(next(shard for shard in shards(cache) if shard not in old), -1)
    assert verify(cache).rows == [("prompt 1", "text")]
    with pytest.raises(prebake.CorruptCacheError, match="prompt 1"):
        prebake.open(cache).prompts()
    cli("verify", cache, "--repair")
    assert prebake.build(src, cache, encoders=letters(), prompts=["a dog"]).encoded == {"text": 1}


def test_a_file_is_read_as_trainers_have_it_and_a_long_prompt_gets_a_warning(src, cache, saved, tmp_path):
    fill(src, 1)
    lines = ["# for the first run", "a café --w 768 --h 512 --n blurry, bad", "", "a dog -- running ", "cat " * 30]
    (tmp_path / "prompts.txt").write_bytes("\r\n".join(lines).encode("utf-16"))
    result = cli("build", src, cache, "--text", saved / "t5", "--prompts", tmp_path / "prompts.txt", "--json")
    assert prebake.open(cache).prompts()["caption"] == ["a café", "a dog -- running", lines[-1].strip()]
    assert "truncated from 31 tokens to 16" in reasons(json.loads(result.stdout)["warnings"], "prompt 3")
    assert "options such as --w are cut from 1 line" in result.stderr
    (tmp_path / "prompts.txt").write_text("a red cat")
    result = cli(
        "build", src, cache, "--text", saved / "t5", "--prompts", tmp_path / "prompts.txt", "--json", "--dry-run"
    )
    assert json.loads(result.stdout)["estimated_bytes"] == 4 * 64 * 2  # tokens, their width and bytes


def test_a_function_that_fails_on_the_empty_caption_still_has_them(src, cache):
    fill(src, 1)
    first = encoders.Function("text", lambda texts: torch.tensor([[ord(text[0])] for text in texts]), ("caption",))
    prebake.build(src, cache, encoders=first, prompts=["a", "b"])
    assert prebake.open(cache).prompts()["text"].tolist() == [[97], [98]]


def test_what_cannot_be_done_is_said(src, cache):
    fill(src, 1)
    with pytest.raises(InputError, match="need a text encoder"):
        prebake.build(src, cache, encoders=encoders.Pixels(), prompts=["a"])
    with pytest.raises(InputError, match="list of texts"):
        prebake.build(src, cache, encoders=letters(), prompts="a cat")
    inverse = encoders.Function(
        "text", lambda texts: 1 / torch.tensor([len(text) - 1.0 for text in texts]), ("caption",)
    )
    for _ in range(2):
        with pytest.raises(EncoderError, match=r"prompt 2: .*NaN or infinity"):
            prebake.build(src, cache, encoders=inverse, prompts=["ab", "a"])
    prebake.build(src, cache, encoders=inverse)
    with pytest.raises(InputError, match="no validation prompts"):
        prebake.open(cache).prompts()
