"""Buckets, flips, several captions and the split, as a loader sees them."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.files import fill, noise, planes, put, reasons, rows
from support.functions import colour, letters, spelled

import prebake
from prebake import encoders, sources
from prebake.media import sizing


@pytest.mark.parametrize(
    ("native", "resized", "top", "left"),
    [((100, 60), (53, 32), 0, 2), ((61, 99), (48, 78), 23, 0), ((24, 16), (48, 32), 0, 0)],
)
def test_a_fixed_size_covers_and_crops_the_centre(src, cache, native, resized, top, left):
    smooth = Image.fromarray(noise(0, (5, 4))).resize(native, Image.Resampling.BICUBIC)
    put(src / "a.png", smooth)
    prebake.build(src, cache, encoders=encoders.Pixels(), size=(48, 32))
    row = rows(cache)["a.png"]
    expected = planes(smooth.resize(resized, Image.Resampling.LANCZOS))[:, top : top + 32, left : left + 48]
    assert torch.equal(row["pixels"], expected)
    assert row["crop_top_left"].tolist() == [top, left]
    assert (row["original_size"].tolist(), row["target_size"].tolist()) == ([*native[::-1]], [32, 48])


def test_a_large_jpeg_decoded_at_reduced_scale_matches_a_full_decode(src, cache):
    path = put(src / "a.jpg", Image.fromarray(noise(0, (40, 30))).resize((2001, 1501)), quality=95)
    prebake.build(src, cache, encoders=encoders.Pixels(), size=(80, 60))
    with Image.open(path) as full:
        expected = planes(full.resize((80, 60), Image.Resampling.LANCZOS))
    assert (rows(cache)["a.jpg"]["pixels"].float() - expected).abs().mean() < 1


@given(st.integers(1, 5000), st.integers(1, 5000), st.sampled_from([(1024, 64), (512, 32), (224, 16), (100, 8)]))
def test_buckets_keep_the_area_and_treat_portraits_as_landscapes(width, height, grid):
    side, step = grid
    across, down = sizing.choose_bucket((width, height), side, step, True)
    assert sizing.choose_bucket((height, width), side, step, True) == (down, across)
    assert across % step == down % step == 0
    assert 0.85 * side**2 <= across * down <= side**2
    if 1 / 3 < width / height < 3:
        assert abs(math.log(across / down * height / width)) < 0.12


def test_a_batch_holds_one_bucket(src, cache, saved):
    for number, size in enumerate([(200, 100), (100, 200), (128, 128)] * 3):
        put(src / f"{number}.png", number, size)
    wanted = [encoders.Latents(saved / "vae"), encoders.Features(saved / "dinov2")]
    prebake.build(src, cache, encoders=wanted, size=prebake.Buckets(64))
    seen = Counter()
    for batch in prebake.Loader(prebake.open(cache), 2):
        height, width = batch["target_size"][0].tolist()
        assert batch["latents"].shape[2:] == (height // 8, width // 8)
        assert batch["features"].shape[1] == height * width // 64
        seen[width, height] += len(batch["id"])
    assert seen == {(80, 48): 3, (48, 80): 3, (64, 64): 3}


def test_picture_and_caption_agree_in_every_row(src, cache):
    for number in range(8):
        put(src / f"{number}.png", (30 * number,) * 3, caption=str(number))
    prebake.build(src, cache, encoders=[colour(), letters()], batch_size=3)
    loader = prebake.Loader(prebake.open(cache), 3)
    batches = [batch for _ in range(3) for batch in loader]
    assert sum(len(batch["id"]) for batch in batches) == 24
    for batch in batches:
        for row, caption in enumerate(batch["caption"]):
            assert batch["colour"][row, 0] == 30 * int(caption)
            assert spelled(batch["text"][row], batch["text_mask"][row]) == caption


def test_mask_features_and_crop_offset_follow_a_flip(src, cache, saved, tmp_path):
    picture = np.zeros((32, 37, 3), np.uint8)
    picture[:, :18] = 255
    put(src / "a.png", picture)
    put(tmp_path / "masks" / "a.png", picture)
    features = encoders.Features(saved / "dinov2", precision="fp32")
    wanted = [encoders.Pixels(), encoders.Mask(), features]
    prebake.build(sources.Folder(src, masks=tmp_path / "masks"), cache, encoders=wanted, size=32, flip=True)
    put(tmp_path / "both" / "plain.png", picture[:, 2:34])
    put(tmp_path / "both" / "mirrored.png", picture[:, 2:34][:, ::-1])
    prebake.build(tmp_path / "both", tmp_path / "reference", encoders=features)
    reference, loader, seen = rows(tmp_path / "reference"), prebake.Loader(prebake.open(cache), 1), set()
    for _ in range(50):
        (batch,) = loader
        flipped = bool(batch["pixels"][0, 0, 0, 0] == 0)
        seen.add(flipped)
        assert batch["mask"][0, 0].tolist() == ([0, 0, 1, 1] if flipped else [1, 1, 0, 0])
        assert batch["crop_top_left"].tolist() == [[0, 3 if flipped else 2]]
        expected = reference["mirrored.png" if flipped else "plain.png"]["features"]
        torch.testing.assert_close(batch["features"][0], expected, atol=2e-3, rtol=0)
    assert seen == {False, True}


def test_several_captions_are_drawn_with_their_own_embeddings(src, cache):
    put(src / "a.png", 0, caption="one\ntwo\n\nthree\n")
    put(src / "b.png", 1, caption="lone")
    both = encoders.Function(
        "both",
        lambda image, texts: image[:, 0, 0, 0] + 1000 * torch.tensor(list(map(len, texts))),
        ("image", "caption"),
    )
    report = prebake.build(src, cache, encoders=[encoders.Pixels(), letters(), both], flip=True)
    assert report.encoded == {"pixels": 4, "text": 5, "both": 8}
    loader, seen = prebake.Loader(prebake.open(cache), 2), set()
    for _ in range(30):
        (batch,) = loader
        for row, caption in enumerate(batch["caption"]):
            assert spelled(batch["text"][row], batch["text_mask"][row]) == caption
            assert batch["both"][row] == int(batch["pixels"][row, 0, 0, 0]) + 1000 * len(caption)
            seen.add(caption)
    assert seen == {"one", "two", "three", "lone"}


def test_missing_and_empty_masks_are_named_by_every_build(src, cache, tmp_path):
    fill(src, 3)
    put(tmp_path / "masks" / "000.png", (255, 255, 255))
    put(tmp_path / "masks" / "001.png", (0, 0, 0))
    for _ in range(2):
        report = prebake.build(sources.Folder(src, masks=tmp_path / "masks"), cache, encoders=encoders.Mask())
        assert [id for id, _ in report.warnings] == ["001.png", "002.png"]
        assert "empty" in reasons(report.warnings, "001.png")
        assert "missing" in reasons(report.warnings, "002.png")
    assert prebake.open(cache).to_dict()["mask"].mean((1, 2)).tolist() == [1, 0, 0]


def test_a_mask_is_the_share_of_each_cell(src, cache, tmp_path):
    fill(src, 1)
    mask = noise(1)[..., 0] > 100
    put(tmp_path / "masks" / "000.png", mask)
    prebake.build(sources.Folder(src, masks=tmp_path / "masks"), cache, encoders=encoders.Mask(4))
    expected = torch.nn.functional.avg_pool2d(torch.from_numpy(mask).float()[None], 4)[0]
    torch.testing.assert_close(rows(cache)["000.png"]["mask"], expected)


def test_a_row_keeps_its_side_as_files_come_go_and_are_renamed(src, cache):
    paths = fill(src, 60, (8, 8), captions=False)
    report = prebake.build(src, cache, encoders=colour(), val=0.3)
    held = set(rows(cache, "val"))
    assert 8 < len(held) == report.splits["val"] < 30
    assert not held & set(rows(cache, "train"))
    for path in paths[:20]:
        path.unlink()
    for path in paths[20:]:
        path.rename(src / f"x{path.name}")
    prebake.build(src, cache, encoders=colour(), val=0.3)
    assert set(rows(cache, "val")) == {f"x{id}" for id in held if id >= "020"}
    prebake.build(src, cache, encoders=colour(), val=0.3, seed=1)
    assert set(rows(cache, "val")) != {f"x{id}" for id in held if id >= "020"}


def test_a_count_is_exact_and_warns_of_rows_that_changed_side(src, cache):
    fill(src, 10, (8, 8), captions=False)
    prebake.build(src, cache, encoders=colour(), val=3)
    before = set(rows(cache, "val"))
    fill(src, 60, (8, 8), captions=False)
    report = prebake.build(src, cache, encoders=colour(), val=3)
    after = set(rows(cache, "val"))
    assert len(before) == len(after) == 3
    assert {id for id, reason in report.warnings if "moved from val" in reason} == before - after != set()


@pytest.mark.parametrize("val", [0.5, 5])
def test_duplicates_never_straddle_the_split(src, cache, val):
    for number in range(30):
        put(src / f"{number}.png", number % 10, (8, 8))
    prebake.build(src, cache, encoders=colour(), val=val)
    sides = [{int(id[:-4]) % 10 for id in rows(cache, split)} for split in ("train", "val")]
    assert all(sides)
    assert not sides[0] & sides[1]
