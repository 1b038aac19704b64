"""A build that changes a column's codec takes what is stored."""

import pytest
from support import models
from support.changes import hooked, patched_forward
from support.files import assert_same, fill, put, rows

import prebake
from prebake import encoders
from prebake.encoders.models.loading import Model


def bake(src, cache, text, features, codec, **options):
    tokenizer = None if isinstance(text, type(src)) else models.word_tokenizer()
    wanted = [encoders.Text(text, tokenizer, codec=codec), encoders.Features(features, codec=codec)]
    return prebake.build(src, cache, encoders=wanted, size=32, **options)


def test_it_loads_no_model_and_gives_a_fresh_builds_bytes(src, cache, tmp_path, saved, monkeypatch):
    fill(src, 3)
    named = saved / "t5", saved / "dinov2"
    fresh = bake(src, tmp_path / "fresh", *named, "int8", prompts=["a cat"])
    bake(src, cache, *named, "raw", prompts=["a cat"])
    monkeypatch.setattr(Model, "_take", lambda *_, **__: pytest.fail("a model was loaded"))
    planned = bake(src, cache, *named, "int8", prompts=["a cat"], dry_run=True)
    report = bake(src, cache, *named, "int8", prompts=["a cat"])
    assert planned.converted == report.converted == {"text": 5, "features": 3}
    assert (report.snapshot, sum(report.encoded.values())) == (fresh.snapshot, 0)
    assert_same(rows(cache), rows(tmp_path / "fresh"))
    assert not any(bake(src, cache, *named, "raw", prompts=["a cat"]).encoded.values())


def test_new_rows_are_encoded_beside_converted_ones_and_pass_the_spot_check(src, cache):
    fill(src, 3)
    loaded = models.bert(), models.vision("vit")
    bake(src, cache, *loaded, "raw")
    put(src / "new.png", 9, caption="a red cat")
    report = bake(src, cache, *loaded, "int8")
    assert (report.encoded, report.converted["features"]) == ({"text": 1, "features": 1}, 3)
    again = bake(src, cache, *loaded, "int8", batch_size=1)
    assert (again.snapshot, again.warnings, sum(again.encoded.values())) == (report.snapshot, [], 0)


@pytest.mark.parametrize("first", ["raw", "int8"])
def test_a_model_that_behaves_otherwise_is_not_given_the_old_entries(src, cache, tmp_path, first):
    fill(src, 3)
    bake(src, cache, models.bert(), models.vision("vit"), first)
    changed = patched_forward(models.bert()), hooked(models.vision("vit"))
    report = bake(src, cache, *changed, "int8")
    assert (report.encoded, report.converted) == ({"text": 4, "features": 3}, {})
    bake(src, tmp_path / "fresh", *changed, "int8")
    assert_same(rows(cache), rows(tmp_path / "fresh"))
