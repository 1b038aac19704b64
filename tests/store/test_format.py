"""docs/format.md is enough to write a reader, and stock libraries open every file."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support.files import assert_same, put, shards
from support.fixture import documented_reader
from support.functions import letters

import prebake
from prebake import encoders, sources
from prebake.store.format import parts
from prebake.store.tensor import DTYPES


def test_the_reader_on_the_format_page_reads_a_cache(src, cache):
    for number in range(5):
        put(src / f"{number}.png", number, [(128, 64), (64, 64)][number % 2], "a\nbc" * number)
    wanted = [encoders.Pixels(), letters()]
    prebake.build(src, cache, encoders=wanted, size=prebake.Buckets(32), flip=True, shard_bytes=10_000)
    theirs = list(documented_reader()(cache))
    assert len(theirs) == 5
    for row, ours in zip(theirs, prebake.open(cache), strict=True):
        assert row["id"] == ours["id"]
        assert_same(row["pixels"], ours["pixels"])
        assert_same(row["text"], ours["text"][ours["text_mask"]])


def test_the_reader_on_the_format_page_reads_int8(src, cache, tmp_path, saved):
    for number in range(2):
        put(src / f"{number}.png", number, (32, 32), "a cat " * number)
    source = sources.Folder(src, references=put(tmp_path / "inputs" / "1.png", 9, (32, 32)).parent)
    wanted = [encoders.Latents(saved / "vae", codec="int8"), encoders.Text(saved / "t5", codec="int8")]
    prebake.build(source, cache, encoders=wanted)
    theirs = list(documented_reader()(cache))
    assert [row["reference_0_latents"].numel() for row in theirs] == [0, 64]
    assert_same(theirs[1]["reference_0_latents"], prebake.open(cache)[1]["reference_0_latents"])
    for row, ours in zip(theirs, prebake.open(cache), strict=True):
        assert_same(row["latents"], ours["latents"])
        assert_same(row["text"], ours["text"][ours["text_mask"]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_survives_and_stock_safetensors_opens_it(cache, dtype):
    values = torch.eye(3).to(getattr(torch, dtype))
    prebake.build(sources.Tensors({"x": values, "scalar": values[0]}), cache)
    stored = prebake.open(cache).to_dict()
    assert_same([stored["x"], stored["scalar"]], [values, values[0]])
    with safe_open(shards(cache, "x")[0], "pt") as shard:
        assert_same(shard.get_tensor("value.data"), values)
    for index in (cache / "index").iterdir():
        with safe_open(index, "pt") as opened:
            assert opened.get_tensor("shard_ids").tolist() == [0, 0, 0]


def test_supplied_tensors_are_stored_as_they_are(cache):
    odd = torch.tensor([[torch.nan, torch.inf], [1e30, -0.0]])
    given = {"odd": odd, "swapped": np.array([1, 256], ">i4"), "none": torch.zeros(2, 0), "strided": odd.T}
    prebake.build(sources.Tensors(given | {"ragged": [torch.ones(0, 2), torch.ones(3, 2)]}), cache)
    stored = prebake.open(cache).to_dict()
    assert stored["odd"].numpy().tobytes() == odd.numpy().tobytes()
    assert stored["strided"].numpy().tobytes() == odd.T.numpy().tobytes()
    assert (stored["swapped"].tolist(), stored["none"].shape) == ([1, 256], (2, 0))
    assert stored["ragged_mask"].sum(1).tolist() == [0, 3]


def test_a_newer_format_is_refused_by_name(cache):
    source = sources.Tensors({"x": torch.ones(2)})
    prebake.build(source, cache)
    manifest = cache / "prebake.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    for use in (lambda: prebake.open(cache), lambda: prebake.build(source, cache)):
        with pytest.raises(prebake.InputError, match=r"format 3.*Upgrade"):
            use()


def test_a_changed_byte_raises_and_names_its_row(cache):
    prebake.build(sources.Tensors({"x": torch.arange(40.0).view(4, 10)}), cache)
    (shard,) = shards(cache)
    shard.write_bytes(shard.read_bytes()[:-1] + b"\1")
    opened = prebake.open(cache)
    assert opened[2]["x"][0] == 20
    with pytest.raises(prebake.CorruptCacheError, match="entry of 3 fails its checksum"):
        opened[3]


def test_the_index_can_be_lost(cache):
    prebake.build(sources.Tensors({"x": torch.arange(9)}), cache, shard_bytes=200)
    for index in (cache / "index").iterdir():
        index.unlink()
    assert prebake.open(cache).to_dict()["x"].tolist() == list(range(9))


def test_a_deleted_shard_is_named_and_a_build_encodes_only_that(cache):
    source = sources.Tensors({"x": torch.arange(9)})
    prebake.build(source, cache, shard_bytes=200)
    shards(cache)[0].unlink()
    with pytest.raises(prebake.CorruptCacheError, match="and then the build"):
        prebake.open(cache).to_dict()
    assert prebake.build(source, cache).reasons == {"x": {"lost or damaged": 3}}
    assert prebake.open(cache).to_dict()["x"].tolist() == list(range(9))


def test_an_edit_rewrites_one_part_of_the_rows(cache, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 16)
    captions = [f"row {number}" for number in range(200)]
    prebake.build(sources.Tensors({"x": torch.arange(200), "caption": captions}), cache)
    before = set((cache / "snapshots" / "parts").iterdir())
    captions[50] = "edited"
    prebake.build(sources.Tensors({"x": torch.arange(200), "caption": captions}), cache)
    assert len(before) > 8
    assert len(set((cache / "snapshots" / "parts").iterdir()) - before) == 1
    assert prebake.open(cache).to_dict()["caption"] == captions
