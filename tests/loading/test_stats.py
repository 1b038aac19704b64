"""`cache.stats` against numpy on the values themselves, and `info`'s flags."""

import json
import tracemalloc

import numpy as np
import pytest
import torch
from support.files import assert_same, cli, noise, put
from support.functions import letters
from support.serving import served
from support.videos import film

import prebake
from prebake import InputError, encoders, sources
from prebake.loading import stats
from prebake.scenes import Scenes


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(stats, "_CHUNK_VALUES", 100)
    monkeypatch.setattr(stats, "_CHUNK_ROWS", 3)


def assert_stats(found, rows, axis, weights=None, rtol=1e-11):
    """`axis` is of one row, or None for one channel."""
    arrays = [torch.as_tensor(row).double().numpy() for row in rows]
    vectors = [row.reshape(-1, 1) if axis is None else np.moveaxis(row, axis, -1) for row in arrays]
    vectors = [row.reshape(-1, row.shape[-1]) for row in vectors]
    values, each = np.concatenate(vectors), np.repeat(weights or [1] * len(rows), list(map(len, vectors)))
    mean = np.average(values, 0, each)
    std = np.sqrt(np.average((values - mean) ** 2, 0, each))
    assert_same([found.mean, found.std], [torch.from_numpy(mean), torch.from_numpy(std)], rtol=rtol, atol=1e-12)


def spelling(caption):
    return letters().fn([caption])[0]


def test_flips_and_captions_share_their_row_and_padding_is_left_out(flippable, tiny_chunks):
    pixels = [row["pixels"] for row in flippable]
    assert_stats(flippable.stats("pixels"), pixels, 0)
    squares = [flipped for row in pixels[1::2] for flipped in (row, row.flip(-1))]
    assert_stats(flippable.select(slice(1, None, 2)).stats("pixels", axis=-1), squares, -1)
    captions = flippable.table["captions"].to_pylist()
    assert {len(own) for own in captions} == {1, 2}
    texts = [spelling(caption) for own in captions for caption in own]
    assert_stats(flippable.stats("text"), texts, -1, [1 / len(own) for own in captions for _ in own])


def test_a_row_counts_as_often_as_it_is_drawn(flippable, tiny_chunks):
    view = flippable.select([4, 1, 2, 1]).repeat([3, 1, 0, 1])
    pixels = [flippable[row]["pixels"] for row in (4, 1, 7)]
    assert_stats(view.stats("pixels"), pixels, 0, [3, 2, 0])
    mixed = prebake.mix([view, flippable.select([7])], weights=[1, 3], length=20)
    assert_stats(mixed.stats("pixels"), pixels, 0, [3, 2, 15])


def test_held_out_rows_prompts_and_the_dropout_caption_are_left_out(src, cache):
    for number in range(4):
        put(src / f"{number}.png", number, (8, 8), "cat" * (number + 1))
    options = {"caption_rules": prebake.CaptionRules("zz", keep_trigger=True), "prompts": ["~~~"], "val": 1}
    prebake.build(src, cache, encoders=letters(), **options)
    train = prebake.open(cache)
    assert_stats(train.stats("text"), [spelling(row["caption"]) for row in train], -1)


def test_a_small_spread_about_a_large_mean_survives(cache, tiny_chunks):
    values = 1e9 + torch.randn(40, 30, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    prebake.build(sources.Tensors({"x": values}), cache)
    assert_stats(prebake.open(cache).stats("x"), list(values), -1, rtol=1e-6)


def test_the_channels_of_supplied_tensors(cache):
    def made(*shape):
        return torch.randn(*shape, generator=torch.Generator().manual_seed(0))

    given = {
        "scalar": (torch.arange(3), None),
        "truth": (made(3, 4) > 0, 0),
        "tokens": (made(3, 5, 4), -1),
        "planes": (made(3, 2, 5, 4), 0),
        "features": (made(3, 2, 5, 4), -1),
        "pixels": (made(3, 5, 4), None),
        "mask": (made(3, 5, 4), None),
        "ids": ([torch.arange(length) for length in (2, 0, 5)], None),
        "tall": ([made(length, 5, 3) for length in (2, 1, 5)], -1),
    }
    prebake.build(sources.Tensors({name: values for name, (values, _) in given.items()}), cache)
    for name, (values, axis) in given.items():
        assert_stats(prebake.open(cache).stats(name), list(values), axis)


def test_the_channels_of_models_scenes_and_clips(rich, src, tmp_path, tiny_chunks):
    square = prebake.open(rich).select([0])
    assert [len(square.stats(name).mean) for name in ("latents", "latents_std", "text")] == [4, 4, 64]
    prebake.build(Scenes(2, width=8, height=6, views=2, processes=1), tmp_path / "scenes")
    scenes = prebake.open(tmp_path / "scenes")
    for name, axis in (("color", 1), ("normal", 1), ("depth", None)):
        assert_stats(scenes.stats(name), [row[name] for row in scenes], axis)
    film(src / "a.mp4", [noise(frame, (32, 32)) for frame in range(5)])
    prebake.build(src, tmp_path / "clips", encoders=encoders.Pixels(), clips=prebake.Clips(5), size=16)
    clips = prebake.open(tmp_path / "clips")
    assert_stats(clips.stats("pixels"), [row["pixels"] for row in clips], 0)


def test_int8_is_measured_as_it_is_read(src, cache, saved):
    for number in range(3):
        put(src / f"{number}.png", number, (8, 8), "a cat " * number)
    prebake.build(src, cache, encoders=encoders.Text(saved / "t5", codec="int8"))
    opened = prebake.open(cache)
    assert_stats(opened.stats("text"), [row["text"][row["text_mask"]] for row in opened], -1)


def test_references_that_rows_lack_are_left_out(src, cache, tmp_path):
    for number in range(2):
        put(src / f"{number}.png", number)
    references = put(tmp_path / "inputs" / "1.png", 9).parent
    prebake.build(sources.Folder(src, references=references), cache, encoders=encoders.Pixels())
    prebake.build(src, tmp_path / "plain", encoders=encoders.Pixels())
    opened = prebake.open(cache)
    for view in (opened, prebake.mix([prebake.open(tmp_path / "plain"), opened])):
        assert_stats(view.stats("reference_0_pixels"), [noise(9)], -1)
    with pytest.raises(InputError, match=r"No row .* has any values of reference_0_pixels"):
        opened.select([0]).stats("reference_0_pixels")


def test_it_holds_a_small_part_of_the_column_at_a_time(cache):
    values = torch.ones(256, 4, 128, 128, dtype=torch.float16)
    prebake.build(sources.Tensors({"x": values + torch.arange(256).half().view(-1, 1, 1, 1)}), cache)
    tracemalloc.start()  # it sees numpy's arrays, into which the entries are read
    try:
        found = prebake.open(cache).stats("x")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.mean.tolist() == pytest.approx([128.5] * 4)
    assert peak < values.nbytes / 4


def test_wrong_calls_are_named(flippable):
    with pytest.raises(InputError, match=r"no tensor column 'caption'. It has pixels, text"):
        flippable.stats("caption")
    with pytest.raises(InputError, match="one of the 3 axes"):
        flippable.stats("pixels", axis=3)
    with pytest.raises(InputError, match=r"channels in some rows .* select rows of one shape"):
        flippable.stats("pixels", axis=1)


def test_info_shows_them_for_any_snapshot(cache):
    odd = torch.tensor([1, torch.inf])
    first = prebake.build(sources.Tensors({"x": torch.tensor([[1.0, 10], [3, 30]]), "odd": odd}), cache).snapshot
    second = prebake.build(sources.Tensors({"x": torch.arange(18.0).view(3, 6)}), cache).snapshot

    def lines(*flags):
        return [" ".join(line.split()) for line in cli("info", cache, *flags).stdout.splitlines()]

    assert "x 6 6 to 11 4.899 to 4.899" in lines("--stats")
    older = lines("--stats", "--snapshot", first[:8])
    assert {"x 2 2, 20 1, 10", "odd 1 not finite not finite"} <= set(older)
    assert "2 rows" in older[0]
    assert older[1].startswith(f"as of snapshot {first[:12]}")
    assert [line[:12] for line in older if line.endswith(" current")] == [second[:12]]
    with served(cache) as url:
        described = json.loads(cli("info", url, "--stats", "--json", "--snapshot", first).stdout)
    assert (described["snapshot"], described["current"], len(described["snapshots"])) == (first, second, 2)
    assert described["stats"] == {"x": {"mean": [2, 20], "std": [1, 10]}, "odd": {"mean": [None], "std": [None]}}
    assert "no snapshots match 'zz'" in cli("info", cache, "--snapshot", "zz").stderr
