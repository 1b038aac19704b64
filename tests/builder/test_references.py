"""References, with no model: their sizes, their entries and their batches."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.files import assert_same, cli, noise, planes, put, reasons, rows, shards
from support.videos import film

import prebake
from prebake import Buckets, InputError, Loader, encoders, sources, transforms
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify


@pytest.fixture
def build(tmp_path, cache):
    """Takes each row's references as (seed, size)."""

    def run(*by_row, target=(64, 64), wanted=None, **options):
        for row, references in enumerate(by_row):
            put(tmp_path / "targets" / f"{row}.png", 100 + row, target, f"row {row}")
            for number, (seed, size) in enumerate(references):
                put(tmp_path / "inputs" / f"{row}_{number}.png", seed, size)
        source = sources.Folder(tmp_path / "targets", references=tmp_path / "inputs")
        return prebake.build(source, cache, encoders=wanted or encoders.Pixels(), **options)

    return run


WIDE, TALL = (96, 48), (40, 72)


def test_each_has_its_own_size_and_a_batch_agrees_in_their_number_and_sizes(build, cache):
    build([(0, WIDE)], [(1, WIDE)], [(2, TALL)], [(3, WIDE), (4, TALL)], [(5, WIDE), (6, TALL)], [])
    assert_same(rows(cache)["3.png"]["reference_1_pixels"], planes(noise(4, TALL)))
    for options in (
        {},
        {"preload": True},
        {"read": "pread"},
        {"transforms": [transforms.RandomFlip(), transforms.ToRange()]},
    ):
        found = {
            tuple(sorted(batch["id"])): [
                tuple(values.shape[2:]) for name, values in batch.items() if "reference" in name
            ]
            for batch in Loader(prebake.open(cache), 8, **options)
        }
        assert found == {
            ("0.png", "1.png"): [(48, 96)],
            ("2.png",): [(72, 40)],
            ("3.png", "4.png"): [(48, 96), (72, 40)],
            ("5.png",): [],
        }
    assert "64x64 with 96x48 + 40x72" in cli("info", cache).stdout


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"size": Buckets(32, 8)}, (24, 40)),
        ({"size": 32}, (24, 40)),
        ({"size": 32, "reference_size": "target"}, (32, 32)),
        ({"size": 32, "reference_size": "own"}, (48, 96)),
        ({"size": 32, "reference_size": 64}, (48, 80)),
    ],
)
def test_the_size_that_is_asked_for(build, cache, options, shape):
    build([(0, WIDE)], **options)
    assert rows(cache)["0.png"]["reference_0_pixels"].shape[1:] == shape


def test_one_of_its_targets_shape_is_cropped_and_mirrored_with_it(build, cache):
    build([(100, WIDE)], target=WIDE, size=32, crops=3, flip=True, reference_size="target")
    batches = [batch for seed in range(40) for batch in Loader(prebake.open(cache), 1, seed=seed)]
    assert len({batch["pixels"].numpy().tobytes() for batch in batches}) >= 4
    for batch in batches:
        assert_same(batch["reference_0_pixels"], batch["pixels"])


def test_one_that_rows_share_is_encoded_once_in_whatever_place(build, cache, saved):
    logo, other = (7, WIDE), (8, TALL)
    by_row = [logo], [logo], [other, logo], [logo, other], [logo]
    options = {"wanted": encoders.Latents(saved / "vae"), "size": 64, "reference_size": "own"}
    planned = build(*by_row, dry_run=True, **options).encoded
    encoded = build(*by_row, **options).encoded
    assert planned == encoded == {"latents": 5, "reference_0_latents": 2, "reference_1_latents": 0}
    cached = rows(cache)
    assert_same(cached["2.png"]["reference_1_latents"], cached["0.png"]["reference_0_latents"])
    (batch,) = Loader(prebake.open(cache).select([0]), 1, transforms=transforms.SamplePosterior())
    assert_same(batch["reference_0_latents"][0], cached["0.png"]["reference_0_latents"])  # the mode, as in generation


def test_bad_references_are_named_and_the_rest_is_built(build, cache, tmp_path):
    build(*[[(seed, WIDE)] for seed in range(5)])
    (tmp_path / "inputs" / "1_0.png").write_text("not a picture")
    whole = (tmp_path / "inputs" / "2_0.png").read_bytes()
    (tmp_path / "inputs" / "2_0.png").write_bytes(whole[:2000])
    (tmp_path / "inputs" / "3_0.png").unlink()
    film(tmp_path / "inputs" / "3_0.mp4", 4)
    report = build(max_rejected=1)
    assert list(rows(cache)) == ["0.png", "4.png"]
    assert reasons(report.rejected, "1.png").startswith("its reference_0, 1_0.png: ")
    assert reasons(report.rejected, "2.png").startswith("its reference_0, 2_0.png: the file ends early")
    assert reasons(report.rejected, "3.png") == "its reference_0 is a video, and must be a picture"


def test_many_rows_alone_in_their_buckets_get_a_warning_with_its_remedy(build):
    by_row = [[(row, (48 + 8 * row, 48))] for row in range(4)]
    assert "leave 4 of 4 training rows alone" in reasons(build(*by_row, dry_run=True).warnings, "references")
    assert not build(*by_row, reference_size="target").warnings


def test_rows_that_lack_one_make_format_2_and_survive_gc(build, cache):
    def format():
        return json.loads((cache / "prebake.json").read_text())["format"]

    build([(0, WIDE)], [(1, TALL)])
    assert format() == 1
    build([(0, WIDE)], [(1, TALL), (2, WIDE)])
    before = rows(cache)
    collect(cache, 1)
    assert (format(), verify(cache).ok) == (2, True)
    assert_same(rows(cache), before)


def test_caches_with_other_numbers_of_references_mix(build, cache, tmp_path):
    build([(0, WIDE)], [(1, WIDE), (2, TALL)], [])
    prebake.build(tmp_path / "targets", tmp_path / "plain", encoders=encoders.Pixels())
    mixed = prebake.mix([prebake.open(tmp_path / "plain"), prebake.open(cache)])
    batches = Loader(mixed, lambda bucket: 8 if bucket.references else 4)
    found = [(sorted(batch["source"].tolist()), sum("reference" in name for name in batch)) for batch in batches]
    assert sorted(found) == [([0, 0, 0, 1], 0), ([1], 1), ([1], 2)]


def test_beside_clips_a_reference_is_one_frame(tmp_path, cache):
    (tmp_path / "clips").mkdir()
    for name in "ab":
        film(tmp_path / "clips" / f"{name}.mp4", 6)
    put(tmp_path / "inputs" / "a.png", 0, WIDE)
    source = sources.Folder(tmp_path / "clips", references=tmp_path / "inputs")
    prebake.build(source, cache, encoders=encoders.Pixels(), size=32, clips=prebake.Clips(5), reference_size="own")
    cached = rows(cache)
    assert_same(cached["a.mp4"]["reference_0_pixels"], planes(noise(0, WIDE))[:, None])
    assert "reference_0_pixels" not in cached["b.mp4"]


def test_a_function_may_read_one_with_the_caption_and_gets_dropout_with_the_same_picture(build, cache):
    def encode(captions, pictures):
        return torch.stack([torch.tensor([len(text) for text in captions]), pictures.flatten(1)[:, 0]], 1)

    report = build(
        [(0, WIDE)], [], wanted=encoders.Function("seen", encode, ("caption", "reference_0")), max_rejected=1
    )
    assert report.rejected == [("1.png", "it has no reference_0")]
    corner = int(noise(0, WIDE)[0, 0, 0])
    for dropout, length in ((0, 5), (1, 0)):
        (batch,) = Loader(prebake.open(cache), 1, caption_dropout=dropout)
        assert batch["seen"].tolist() == [[length, corner]]
    assert prebake.open(cache).table["captions"].to_pylist() == [["row 0"]]


def test_worker_processes_give_the_same_cache(build, cache, one_process):
    by_row = [(0, WIDE)], [(1, TALL), (0, WIDE)], []
    options = {"size": Buckets([32, 48], 8), "flip": True}
    together, cached = build(*by_row, **one_process, **options), rows(cache)
    for shard in shards(cache):
        shard.unlink()
    assert build(**options).snapshot == together.snapshot
    assert_same(rows(cache), cached)


def test_a_rotated_photo_is_upright(build, cache, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    put(tmp_path / "inputs" / "0.png", 0, WIDE, exif=exif)
    build([])
    assert_same(rows(cache)["0.png"]["reference_0_pixels"], planes(np.rot90(noise(0, WIDE), -1)))


@pytest.mark.parametrize(
    ("size", "words"), [("bucket", "must be 'auto', 'target'"), (0, "whole number"), ("target", "has none")]
)
def test_a_wrong_reference_size_is_refused(src, cache, size, words):
    put(src / "a.png", 0)
    with pytest.raises(InputError, match=words):
        prebake.build(src, cache, encoders=encoders.Pixels(), reference_size=size)
