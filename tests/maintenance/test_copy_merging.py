"""Several caches as one: their ids, their metadata and their precisions."""

from datetime import date

import pytest
import torch
from support.damage import bake, numbers
from support.files import assert_same, cli, fill, shards
from support.functions import colour, letters

import prebake
from prebake import InputError, Loader, encoders, sources
from prebake.maintenance.repair import verify
from prebake.store.format.shard import read_shard, shard_paths
from prebake.store.storage.local import LocalStorage


@pytest.fixture
def built(tmp_path_factory):
    def build(source, **options):
        prebake.build(source, path := tmp_path_factory.mktemp("built"), **options)
        return prebake.open(path, None)

    return build


def test_a_merge_has_what_a_mix_has_and_clashing_ids_get_their_caches_number(built, out, caplog):
    caches = [built(numbers(values), encoders=letters()) for values in ([1, 2], [300, 4, 5])]
    merged, mixed = prebake.copy(caches, out).to_dict(), prebake.mix(caches).to_dict()
    assert merged.pop("id") == ["0", "1", "1/0", "1/1", "2"]
    assert_same(merged, {name: mixed[name] for name in merged})
    assert "2 rows have an id that an earlier cache gives to another row" in caplog.text
    again = prebake.copy([out, built(numbers([9]), encoders=letters())], out.with_name("again"))
    assert again.table["id"].to_pylist()[-1] == "1/1/0"
    assert verify(out).ok


def test_a_row_that_several_caches_have_is_kept_once(cache, tmp_path, out):
    bake(cache, range(4))
    original = prebake.open(cache)
    part = prebake.copy(original.select([1, 3]), tmp_path / "part")
    table = prebake.copy([original.select([0, 1]), part.repeat(3)], out).table
    assert (table["id"].to_pylist(), table["repeats"].to_pylist()) == (["0", "1", "3"], [1, 3, 3])


def test_the_halves_of_a_cache_merge_into_its_snapshot(cache, tmp_path, out):
    whole = bake(cache, range(12), val=3)
    halves = [prebake.open(cache, None).select(half) for half in (slice(5), slice(5, None))]
    copies = [prebake.copy(half, tmp_path / str(number)) for number, half in enumerate(halves)]
    assert prebake.copy(copies, out).snapshot == whole.snapshot


def test_metadata_of_every_encoding_is_joined(built, out):
    def cache_of(first, records):
        samples = [{"x": torch.tensor(first + row), **record} for row, record in enumerate(records)]
        return built(sources.Dataset(samples))

    caches = [
        cache_of(0, [{"score": 1, "tag": "a", "day": date(2024, 1, 2), "rare3": "common", "odd": [1, "b"]}]),
        cache_of(10, [{"score": 0.5, "tag": 7, f"rare{row}": row} for row in range(300)]),
    ]
    assert caches[1]._content.metadata[-1] == "sparse"
    merged = prebake.copy([caches[0], caches[1].select([3, 4])], out)
    expected = {
        "tag": ["a", 7, 7],
        "day": [date(2024, 1, 2), None, None],
        "odd": [[1, "b"], None, None],
        "rare3": ["common", 3, None],
        "rare4": [None, None, 4],
        "score": torch.tensor([1, 0.5, 0.5]),
    }
    (batch,) = Loader(merged, 3, shuffle=False, columns=list(expected))
    assert_same({name: batch[name] for name in expected}, expected)


def test_a_merged_cache_keeps_its_lineages_apart_when_it_is_copied(built, out):
    merged = prebake.copy([built(numbers(values), encoders=letters()) for values in ([1, 2], [3])], out)
    again = out.with_name("again")
    prebake.copy(merged.select([0, 2, 1]), again)
    assert [path.name for path in shards(again, "text")] == [path.name for path in shards(out, "text")]


def test_prompts_are_joined(built, out):
    caches = [built(numbers([1]), encoders=letters(), prompts=prompts) for prompts in (["a", "bb"], [], ["ccc", "a"])]
    expected = built(numbers([1]), encoders=letters(), prompts=["a", "bb", "ccc"])
    assert_same(prebake.copy(caches, out).prompts(), expected.prompts())


def test_a_later_spot_check_samples_each_caches_entries(built, out):
    prebake.copy([built(numbers([value]), encoders=letters()) for value in (1, 2)], out)
    tables = [read_shard(LocalStorage(out), path, None) for path in shard_paths(LocalStorage(out))]
    assert sorted(table.about.get("lineage", 0) for table in tables if "/text/" in table.path) == [0, 1]
    assert len(shards(out, "x")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": colour(version="2")}, "colour's version"),
        ({"encoders": [colour(), encoders.Pixels()]}, "columns"),
        ({"flip": True}, r"their variants.*\(1 with 0 mirrored and 2 with 1 mirrored\).*prebake.mix"),
    ],
)
def test_what_cannot_be_merged_is_named(built, src, out, options, message):
    fill(src, 1, (8, 8))
    caches = [built(src, encoders=colour()), built(src, **{"encoders": colour()} | options)]
    with pytest.raises(InputError, match=f"0 and 1 cannot be merged: they differ in {message}") as refusal:
        prebake.copy(caches, out)
    assert "any_precision" not in str(refusal.value)
    assert not out.exists()


class TestPrecisions:
    @pytest.fixture
    def extremes(self, built):
        """Each has a value that the other's dtype cannot hold."""
        values = {"fine": 1 + 2**-10, "huge": 2.0**100, "": 0}

        def encode(captions):
            return torch.tensor([[values[caption]] for caption in captions], dtype=torch.float32)

        return [
            built(numbers([1], [caption]), encoders=encoders.Function("text", encode, "caption", dtype=dtype), **more)
            for caption, dtype, more in (("fine", torch.float16, {"prompts": ["fine"]}), ("huge", torch.bfloat16, {}))
        ]

    def test_they_are_refused_with_the_options_name(self, extremes, out):
        with pytest.raises(InputError, match=r"text's dtype \('float16' and 'bfloat16'\).*any_precision=True"):
            prebake.mix(extremes)
        paths = [cache._snapshot.storage.label for cache in extremes]
        assert "(--any-precision)" in cli("copy", *paths, out).stderr
        assert cli("copy", *paths, out, "--any-precision").exit_code == 0

    def test_every_batch_holds_every_value_exactly(self, extremes, out):
        mixed = prebake.mix(extremes, any_precision=True)
        merged = prebake.copy(extremes, out, any_precision=True)
        expected = torch.tensor([[1 + 2**-10], [2.0**100]])
        for view in (mixed, mixed.select([0, 1]), merged):
            assert_same(view.to_dict()["text"], expected)
            assert_same(view.prompts()["text"], expected[:1])
            for preload in (False, True):
                found = [batch["text"] for batch in Loader(view, 1, shuffle=False, preload=preload)]
                assert_same(found, list(expected.split(1)))
        assert len(prebake.mix([merged, *extremes], any_precision=True)) == 4

    def test_whole_numbers_are_no_precision(self, built):
        caches = [built(sources.Tensors({"x": torch.ones(1, dtype=dtype)})) for dtype in (torch.int32, torch.float32)]
        with pytest.raises(InputError, match=r"x's stored dtype.*same encoders"):
            prebake.mix(caches, any_precision=True)

    @pytest.mark.parametrize("precision", ["fp32", "bf16"])
    def test_a_build_in_the_merged_cache_takes_no_entry_for_its_own(self, built, saved, out, precision):
        def text(precision, **options):
            return encoders.Text(saved / "t5", precision=precision, **options)

        source = numbers([1, 2], ["a cat", "the dog"])
        caches = [built(source, encoders=text(own)).select([row]) for row, own in enumerate(["fp32", "bf16"])]
        merged = prebake.copy(caches, out, any_precision=True)
        assert_same(
            merged.to_dict(),
            {
                name: values
                for name, values in prebake.mix(caches, any_precision=True).to_dict().items()
                if name != "source"
            },
        )
        assert "bf16+fp32" in cli("info", out).stdout
        assert prebake.build(source, out, encoders=text(precision, dtype="fp32")).encoded["text"] == 3

    def test_another_codec_is_refused_by_name(self, built, saved):
        caches = [built(numbers([1]), encoders=encoders.Text(saved / "t5", codec=codec)) for codec in ("raw", "int8")]
        with pytest.raises(InputError, match="text's codec"):
            prebake.mix(caches, any_precision=True)
