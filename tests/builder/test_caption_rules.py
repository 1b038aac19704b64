"""Caption variants, and the trigger that dropout keeps."""

import json
from collections import Counter
from itertools import permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import pipelines
from support.files import assert_same, cli, put, reasons
from support.functions import letters, spelled

import prebake
from prebake import CaptionRules, InputError, Loader, encoders, sources
from prebake.media.caption_rules import Marks, variants_of

TAGS = "sks, red, blue, big"


def varied(caption, seed=0, **rules):
    return variants_of([caption] if caption else [], CaptionRules(**rules), Marks(), seed)


def captions(cache):
    table = prebake.open(cache, None).table
    return dict(zip(table["id"].to_pylist(), table["captions"].to_pylist(), strict=True))


class TestVariants:
    def test_a_seed_gives_these_very_captions_in_every_release(self):
        """Or else caches would be encoded again. If this fails, mend the code."""
        rules = {"prefix": "photo,", "variants": 3, "shuffle": True, "keep": 1, "tag_dropout": 0.3, "wildcards": True}
        assert varied("sks, {red|green}, blue, big, small", seed=5, **rules) == (
            "photo, sks, small, red, blue, big",
            "photo, sks, blue, green, big",
            "photo, sks, red, small, blue",
        )

    @pytest.mark.parametrize(
        ("caption", "rules", "expected"),
        [
            ("a dog", {"prefix": "sks"}, "sks a dog"),
            ("a dog", {"prefix": "sks, ", "suffix": ", best"}, "sks, a dog, best"),
            ("a dog,red", {"suffix": "by sks"}, "a dog,red by sks"),
            ("", {"prefix": "sks,", "suffix": ", best"}, "sks, best"),
            ("red, blue", {"prefix": "sks,", "tag_dropout": 1}, "sks"),
            ("red , blue,, big,", {"prefix": "sks,", "keep": 2, "tag_dropout": 1}, "sks, red, blue"),
            ("a {{b|c}} {d} e|f", {"wildcards": True}, "a {b|c} d e|f"),
            ("a {b|c}", {"prefix": "x"}, "x a {b|c}"),
        ],
    )
    def test_what_does_not_vary(self, caption, rules, expected):
        assert varied(caption, variants=5, **rules) == (expected,)

    def test_every_order_of_the_free_tags_is_as_likely(self):
        seen = Counter(varied(TAGS, variants=997, shuffle=True, keep=1))
        orders = [", ".join(["sks", *order]) for order in permutations(["red", "blue", "big"])]
        assert seen == pytest.approx(dict.fromkeys(orders, 166), abs=40)

    def test_each_free_tag_is_dropped_by_its_chance(self):
        seen = Counter(tag for text in varied(TAGS, variants=997, tag_dropout=0.25, keep=1) for tag in text.split(", "))
        assert seen == pytest.approx({"sks": 997, "red": 748, "blue": 748, "big": 748}, abs=45)

    def test_wildcards_may_nest_and_be_empty(self):
        assert set(varied("{big |}{cat|{red|blue} dog}", variants=99, wildcards=True)) == {
            size + animal for size in ("big ", "") for animal in ("cat", "red dog", "blue dog")
        }

    @given(st.text("ab,{}| \n", max_size=20), st.integers(1, 6), st.booleans(), st.integers(0, 2))
    def test_more_variants_only_add_to_fewer(self, caption, count, shuffle, keep):
        rules = {"shuffle": shuffle, "keep": keep, "tag_dropout": 0.3}
        assert set(varied(caption, variants=count, **rules)) <= set(varied(caption, variants=count + 3, **rules))

    def test_a_caption_that_does_not_vary_is_drawn_as_often_as_one_that_does(self):
        texts = variants_of(["plain", TAGS], CaptionRules(variants=6, shuffle=True), Marks(), 0)
        assert 2 * texts.count("plain") == len(texts)

    @pytest.mark.parametrize(
        ("rules", "words"),
        [
            ({"variants": 0}, "whole number"),
            ({"variants": 1001}, "may have 1,000"),
            ({"tag_dropout": 10}, "from 0 to 1"),
            ({"prefix": None}, "must be text"),
            ({"prefix": "{a|b", "wildcards": True}, "prefix cannot be used.*no } closes"),
        ],
    )
    def test_wrong_rules_are_refused(self, rules, words):
        with pytest.raises(InputError, match=words):
            CaptionRules(**rules)


class TestBuilds:
    @pytest.fixture
    def build(self, src, cache):
        put(src / "a.png", 0, caption=TAGS + ", small, old")
        put(src / "b.png", 1, caption="one, two")

        def run(dry_run=False, wanted=None, **rules):
            options = {"encoders": wanted or letters(), "dry_run": dry_run, "max_rejected": 1}
            return prebake.build(src, cache, caption_rules=CaptionRules(**rules), **options)

        return run

    def test_only_new_variants_are_encoded_and_equal_ones_once(self, build, src, cache):
        first = build(variants=6, shuffle=True)
        before = captions(cache)
        assert len(set(before["b.png"])) == 2
        assert first.encoded["text"] == len(set(before["a.png"])) + 2 + 1
        for suffix in (".png", ".txt"):
            (src / f"a{suffix}").rename(src / f"z{suffix}")
        put(src / "0.png", 2, caption="one, two")
        assert build(variants=6, shuffle=True).encoded == {"text": 0}
        assert captions(cache)["z.png"] == before["a.png"]
        report = build(variants=9, shuffle=True)
        assert report.encoded["text"] == len(set(captions(cache)["z.png"]) - set(before["a.png"])) > 0

    def test_a_loader_draws_them_all_with_their_own_text(self, build, cache):
        build(prefix="x", variants=4, shuffle=True)
        seen = set()
        for batch in (batch for seed in range(40) for batch in Loader(prebake.open(cache), 2, seed=seed)):
            assert list(map(spelled, batch["text"], batch["text_mask"])) == batch["caption"]
            seen.update(batch["caption"])
        assert seen == {text for texts in captions(cache).values() for text in texts}
        assert json.loads((cache / "prebake.json").read_text())["format"] == 1

    def test_the_plan_has_the_disk_that_they_take(self, build, saved):
        options = {"wanted": encoders.Text(saved / "clip"), "variants": 8, "shuffle": True}
        planned, entry_bytes = build(dry_run=True, **options), 24 * 16 * 2
        assert planned.estimated_bytes == (build(**options).encoded["text"] - 1) * entry_bytes > 8 * entry_bytes

    def test_bad_captions_are_named_and_the_rest_is_built(self, build, src, cache):
        put(src / "open.png", 2, caption="a {red|blue cat")
        put(src / "closed.png", 3, caption="a red} cat")
        put(src / "many.png", 4, caption="one\ntwo\nthree")
        report = build(variants=400, wildcards=True)
        assert "a { that no } closes" in reasons(report.rejected, "open.png")
        assert "a } that no { opens" in reasons(report.rejected, "closed.png")
        assert "1,200 variants, and a row may have 1,000" in reasons(report.rejected, "many.png")
        assert list(captions(cache)) == ["a.png", "b.png"]

    def test_a_trigger_alone_is_a_missing_caption_only_beside_others(self, build, src, cache):
        put(src / "bare.png", 2)
        assert build(prefix="sks,").warnings == [("bare.png", "it has no caption but the prefix or suffix")]
        for path in src.glob("*.txt"):
            path.unlink()
        assert build(prefix="sks,").warnings == []
        assert captions(cache)["bare.png"] == ["sks"]

    @pytest.mark.parametrize(
        ("rules", "words"), [({"shuffle": True}, "one variant"), ({"variants": 4}, "nothing makes")]
    )
    def test_half_of_a_request_gets_a_warning(self, build, rules, words):
        assert words in reasons(build(**rules).warnings, "captions")

    def test_other_rules_move_no_text_to_another_split(self, cache):
        source, splits = sources.Tensors({"caption": [f"a, b, {number}" for number in range(30)]}), []
        for rules in (None, CaptionRules("x", variants=3, shuffle=True)):
            prebake.build(source, cache, encoders=letters(), val=0.5, caption_rules=rules)
            splits.append(prebake.open(cache, None).table["split"].to_pylist())
        assert splits[0] == splits[1]

    def test_the_flags_are_the_rules(self, build, src, cache, saved, tmp_path):
        rules = {"prefix": "x,", "suffix": ", {y|z}", "variants": 3, "keep": 1, "tag_dropout": 0.2}
        switches = dict.fromkeys(("shuffle", "wildcards", "keep_trigger"), True)
        report = build(wanted=encoders.Text(saved / "t5"), **rules, **switches)
        flags = ["--caption-prefix", "x,", "--caption-suffix", ", {y|z}", "--caption-variants", 3, "--keep-tags", 1]
        flags += ["--tag-dropout", 0.2, "--shuffle-tags", "--wildcards", "--keep-trigger", "--json"]
        result = cli("build", src, tmp_path / "other", "--text", saved / "t5", *flags)
        assert json.loads(result.stdout)["snapshot"] == report.snapshot


class TestKeptTrigger:
    @pytest.mark.parametrize("preload", [False, True])
    def test_dropout_gives_each_rows_own_and_nothing_else_draws_it(self, src, cache, preload):
        put(src / "a.png", 0, caption="cat, red, big\ncat, blue")
        put(src / "b.png", 1, caption="dog, small")
        rules = CaptionRules("sks,", keep=1, keep_trigger=True)
        prebake.build(src, cache, encoders=letters(), caption_rules=rules)

        def seen(**options):
            loader = Loader(prebake.open(cache), 2, preload=preload, **options)
            batches = [batch for _ in range(30) for batch in loader]
            for batch in batches:
                assert list(map(spelled, batch["text"], batch["text_mask"])) == batch["caption"]
            return {pair for batch in batches for pair in zip(batch["caption"], batch["dropped"].tolist(), strict=True)}

        drawn = {(text, False) for text in ("sks, cat, red, big", "sks, cat, blue", "sks, dog, small")}
        assert seen() == drawn
        assert seen(caption_dropout=0.5) == drawn | {("sks, cat", True), ("sks, dog", True)}
        assert seen(caption_dropout=1, unconditional="empty") == {("", True)}
        assert captions(cache)["b.png"] == ["sks, dog, small"]
        assert "3 captions" in cli("info", cache).stdout
        assert json.loads((cache / "prebake.json").read_text())["format"] == 2

    def test_it_takes_the_place_of_sdxls_zeros_also_in_a_mix(self, src, cache, tmp_path):
        put(src / "a.png", 0, caption="a cat")
        pipeline = pipelines.make("sdxl")
        text = encoders.from_pipeline(pipeline, dtype="fp32")[1]
        prebake.build(src, cache, encoders=text, caption_rules=CaptionRules("sks", keep_trigger=True))
        prebake.build(src, tmp_path / "plain", encoders=text)
        mixed = prebake.mix([prebake.open(cache), prebake.open(tmp_path / "plain")])
        (batch,) = Loader(mixed, 2, caption_dropout=1, shuffle=False)
        assert batch["caption"] == ["sks", ""]
        with torch.no_grad():
            assert_same(batch["text"][0], pipeline.encode_prompt("sks")[0][0], atol=1e-5, rtol=1e-5)
        assert not batch["text"][1].any()

    def test_there_must_be_one(self, src, cache):
        put(src / "a.png", 0, caption="a cat")
        with pytest.raises(InputError, match="no trigger to keep"):
            prebake.build(src, cache, encoders=letters(), caption_rules=CaptionRules(keep_trigger=True))
