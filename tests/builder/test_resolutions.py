"""Several sizes in one cache."""

import pytest
from PIL import Image
from support.files import assert_same, cli, fill, noise, put, reasons, rows
from support.functions import letters
from support.videos import film

import prebake
from prebake import Buckets, InputError, encoders, sources
from prebake.maintenance.reencode import reencode
from prebake.media import images
from prebake.sources import inputs


def build(src, cache, sides, upscale=True, **options):
    wanted = options.pop("encoders", [encoders.Pixels(), letters()])
    return prebake.build(src, cache, encoders=wanted, size=Buckets(sides, upscale=upscale), **options)


def test_each_row_is_what_a_cache_of_that_size_alone_has(src, cache, tmp_path):
    # The JPEG is decoded at an eighth, a quarter and half of its size.
    put(src / "a.jpg", Image.fromarray(noise(0, (40, 30))).resize((800, 600)), caption="a cat")
    put(src / "b.png", 1, (70, 130), "a dog")
    put(src / "masks" / "b.png", 2, (70, 130))
    options = {"encoders": [encoders.Pixels(), encoders.Mask(), letters()], "flip": True, "crops": 2}
    report = build(src, cache, [128, 32, 64], **options)
    cached = rows(cache)
    assert list(cached) == [f"{name}@{side}" for name in ("a.jpg", "b.png") for side in (32, 64, 128)]
    assert report.encoded["text"] == 3  # with the empty caption
    for side in (32, 64, 128):
        assert not any(build(src, cache, side, dry_run=True, **options).encoded.values())
        build(src, tmp_path / str(side), side, **options)
        for id, row in rows(tmp_path / str(side)).items():
            assert_same(cached[f"{id}@{side}"], row | {"id": f"{id}@{side}"})


def test_a_picture_is_read_and_decoded_once(src, cache, monkeypatch):
    fill(src, 40, (200, 200))
    calls = []
    for owner, name in ((images, "_decoded"), (inputs.File, "load")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, call=original, name=name: calls.append(name) or call(*given))
    assert build(src, cache, [32, 48, 64]).encoded["pixels"] == 120
    assert (calls.count("_decoded"), calls.count("load")) == (40, 80)  # it is loaded to be hashed, too


def test_adding_a_size_encodes_only_that_and_loses_no_row(src, cache):
    fill(src, 3, (96, 96))
    build(src, cache, 32)
    for sides in ([32, 64], [32, 48, 64]):
        report = build(src, cache, sides)
        assert (report.encoded, report.removed_rows) == ({"pixels": 3, "text": 0}, [])
    assert "at the sizes 32, 48, 64" in cli("info", cache).stdout
    assert [found.result for found in reencode(cache, 9) if found.encoder == "pixels"] == ["agrees"]


@pytest.mark.parametrize("val", [0.4, 7])
def test_all_sizes_of_a_picture_are_in_one_split(src, cache, val):
    fill(src, 20)
    build(src, cache, 32, val=val)
    before = set(rows(cache, "val"))
    build(src, cache, [32, 48, 64], val=val)
    train, held = ({id.partition("@")[0] for id in rows(cache, split)} for split in ("train", "val"))
    assert held == before
    assert train.isdisjoint(held)
    assert len(prebake.open(cache, "val")) == 3 * len(held)


def test_without_upscaling_a_picture_has_the_smallest_size_and_those_that_it_fills(src, cache):
    for side in (24, 50, 64, 200):
        put(src / f"{side}.png", side, (side, side), "a cat")
    report = build(src, cache, [32, 64, 128], upscale=False)
    assert {id: row["pixels"].shape[1] for id, row in rows(cache).items()} == {
        "24.png@32": 24,
        "50.png@32": 32,
        **{f"64.png@{side}": side for side in (32, 64)},
        **{f"200.png@{side}": side for side in (32, 64, 128)},
    }
    assert report.warnings == report.rejected == []


def test_a_bad_file_is_named_once_and_counts_as_one_of_the_pictures(src, cache):
    fill(src, 2)
    (src / "bad.png").write_text("no picture")
    with pytest.raises(InputError, match="1 of 3 items rejected"):
        build(src, cache, [32, 48, 64])
    assert [id for id, _ in build(src, cache, [32, 48, 64], max_rejected=0.4).rejected] == ["bad.png"]


def test_a_videos_chunks_come_at_each_size(src, cache):
    film(src / "a.mp4", 10)
    put(src / "b.png", 0)
    build(src, cache, [16, 32], clips=prebake.Clips([1, 5], take="chunks"))
    assert list(rows(cache)) == ["a.mp4@16#0", "a.mp4@16#1", "a.mp4@32#0", "a.mp4@32#1", "b.png@16", "b.png@32"]


def test_a_reference_that_its_family_sizes_is_encoded_once_for_all_sizes(src, cache, tmp_path):
    put(src / "a.png", 0)
    source = sources.Folder(src, references=put(tmp_path / "logo.png", 1, (48, 24)))
    report = build(source, cache, [32, 64], encoders=encoders.Pixels(), reference_size="own")
    assert report.encoded == {"pixels": 2, "reference_0_pixels": 1}
    assert not reasons(report.warnings, "references")


class TestCommand:
    def test_commas_are_several_sizes_and_a_list_of_two_is_still_one(self, src, cache, tmp_path):
        put(src / "a.png", 0, (128, 128))
        assert cli("build", src, cache, "--pixels", "--size", "32, 64", "--buckets").exit_code == 0
        assert list(rows(cache)) == ["a.png@32", "a.png@64"]
        for setting, ids in (("[32, 128]", ["a.png"]), ("[32, 48, 64]", ["a.png@32", "a.png@48", "a.png@64"])):
            (tmp_path / "own.toml").write_text(f"size = {setting}\nbuckets = true\npixels = true")
            assert cli("build", src, cache, "--config", tmp_path / "own.toml").exit_code == 0
            assert list(rows(cache)) == ids

    @pytest.mark.parametrize(
        ("flags", "words"), [(["32,64"], "go with --buckets"), (["32,64x64", "--buckets"], "sides with commas")]
    )
    def test_a_wrong_call_says_how(self, src, cache, flags, words):
        result = cli("build", src, cache, "--pixels", "--size", *flags)
        assert (result.exit_code, words in result.stderr) == (2, True)
