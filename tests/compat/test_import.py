import json
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import safetensors.torch
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from support.files import assert_same, cli, python, tree
from support.foreign import LAYOUTS, precompute

import prebake
from prebake import InputError, transforms
from prebake.compat.importers import import_cache
from prebake.compat.zeroverse import BevyZeroverseDataset
from prebake.scenes import Scenes


def amoe(rows=5, **more):
    shapes = {"lat": (4, 8, 8), "ehs": (7, 6), "blob": (8, 8)}
    splits = (("", rows), ("val_", 2))
    return {prefix + key: torch.rand(n, *shape) for key, shape in shapes.items() for prefix, n in splits} | more


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_an_amoe_file_with_validation_rows_and_masks(src, cache, zipped):
    torch.save(content := amoe(12, blob_empty_count=0), src / "a.pt", _use_new_zipfile_serialization=zipped)
    before = tree(src)
    assert "14 rows (12 train, 2 val)" in cli("import", src / "a.pt", cache).stdout
    for split, prefix in (("train", ""), ("val", "val_")):
        found = prebake.open(cache, split).to_dict()
        assert_same(
            [found[name] for name in ("latents", "text", "mask")], [content[prefix + k] for k in ("lat", "ehs", "blob")]
        )
    assert tree(src) == before
    assert cli("info", cache).stdout.count("imported: its origin cannot be checked") == 3
    assert {each["imported"] for each in json.loads(cli("info", cache, "--json").stdout)["columns"]} == {"amoe"}
    assert not any(import_cache(src / "a.pt", cache).encoded.values())


def test_caption_dropout_never_passes_over_imported_text(src, cache):
    torch.save({"lat": torch.ones(4, 1, 2, 2), "ehs": torch.ones(4, 3, 2)}, src / "a.pt")
    import_cache(src / "a.pt", cache)
    with pytest.raises(InputError, match="unconditional='zeros'"):
        prebake.Loader(prebake.open(cache), 4, caption_dropout=0.1)
    (batch,) = prebake.Loader(prebake.open(cache), 4, caption_dropout=1, unconditional="zeros")
    assert (batch["text"].any(), batch["latents"].all(), batch["dropped"].all()) == (False, True, True)


def test_what_is_no_cache_is_refused_and_nothing_in_it_runs(src, cache):
    trap = Trap(src / "ran")
    contents = {"is never loaded": amoe(x=trap), "not an amoe cache": [1], "same number of rows": amoe(val_ehs=None)}
    for message, content in contents.items():
        torch.save(content, src / "a.pt")
        assert message in cli("import", src / "a.pt", cache).stderr
    (src / "a.pt").write_bytes((src / "a.pt").read_bytes()[:900])
    for path, message in ((src / "a.pt", "not a whole torch file"), (src, "holds neither"), (src / "b", "not exist")):
        result = cli("import", path, cache)
        assert (result.exit_code, message in result.stderr) == (1, True)
    assert not trap.path.exists()
    assert not cache.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_follow_the_file(src, cache):
    """The buffers are cut to a quarter, so that 300 MiB is a large file."""
    torch.save(amoe(), src / "small.pt")
    torch.save({"lat": torch.rand(300, 4, 256, 256), "ehs": torch.rand(300, 2, 2)}, src / "a.pt")
    code = """import re, sys
from prebake.builder import batcher, encode
from prebake.compat.importers import _amoe, import_cache
_amoe._MAPPED_BYTES //= 4
batcher._BATCH_BYTES //= 4
encode._DECODED_BYTES //= 4
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
small, large, cache = sys.argv[1:]
import_cache(small, cache + "-warm-up")  # loads the libraries
before = peak()
import_cache(large, cache)
print(peak() - before)"""
    assert int(python(code, src / "small.pt", src / "a.pt", cache)) < (src / "a.pt").stat().st_size / 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_finetrainers_files_are_paired_by_number(src, cache, layout):
    samples = precompute(src, layout, 13)
    lost, empty = (src / LAYOUTS[layout].format(kind="latent", number=number) for number in (1, 3))
    lost.unlink()
    empty.write_bytes(b"")
    report, kept = import_cache(src, cache), [each for at, each in enumerate(samples) if at not in (1, 3)]
    assert sorted(why[-12:] for _, why in report.rejected) == ["f its number", "it is empty)"]
    assert LAYOUTS[layout].format(kind="condition", number=1) in dict(report.rejected)
    found = prebake.open(cache).to_dict()
    posterior = DiagonalGaussianDistribution(torch.cat([each["latents"] for each in kept]).float())
    assert_same([found["latents"].float(), found["latents_std"]], [posterior.mean, posterior.std])
    assert_same(found["text"], torch.cat([each["text"] for each in kept]))
    assert found["text_pooled"][:, 0].tolist() == [0, 2, *range(4, 13)]
    assert (found["text_mask"].sum(1).tolist(), found["vae_latents_mean"][5].tolist()) == ([3] * 11, [0, 1, 2, 3])
    assert prebake.open(cache).table["height"].to_pylist() == [each["height"] for each in kept]
    assert "VAE's own values" in dict(report.warnings)["latents"]
    (batch,) = prebake.Loader(prebake.open(cache), 11, transforms=[transforms.SamplePosterior()])
    assert "latents_std" not in batch


def edit(path, **changes):
    content = torch.load(path, weights_only=True) | changes
    torch.save({key: value for key, value in content.items() if value is not None}, path)


def test_texts_of_several_lengths(src, cache):
    precompute(src, "0.2.0", 3, lambda number: 4 + number)
    import_cache(src, cache)
    found = prebake.open(cache).to_dict()
    assert (found["text_mask"].sum(1).tolist(), found["attention_mask"].sum(1).tolist()) == ([4, 5, 6], [3] * 3)


@pytest.mark.parametrize(("frames", "cogvideox"), [(8, True), (13, True), (32, True), (32, False)])
def test_cogvideox_has_its_frames_first(src, cache, frames, cogvideox):
    (sample,) = precompute(src, "0.2.0", 1, shape=(frames, 32, 2, 2))
    edit(src / "latent-0-0.pt", latents_mean=None, original_size=torch.ones(1, 2))
    if cogvideox:
        edit(src / "condition-0-0.pt", pooled_projections=None)
    import_cache(src, cache)
    row, moments = prebake.open(cache)[0], sample["latents"][0]
    assert_same(
        [row["latents"], row["saved_original_size"]],
        [(moments.transpose(0, 1) if cogvideox else moments)[:16], torch.ones(2)],
    )


def test_an_odd_file_costs_only_its_own_row(src, cache):
    samples = precompute(src, "0.2.0", 6)
    edit(src / "latent-0-0.pt", extra=torch.ones(1, 2))
    edit(src / "latent-0-1.pt", latents=samples[1]["latents"].float())
    edit(src / "latent-0-2.pt", latents=samples[2]["latents"] * torch.nan)
    report = import_cache(src, cache)
    assert ([id for id, _ in report.rejected], report.rows) == (["0-1", "0-2"], 4)
    assert "extra is left out" in dict(report.warnings)["0-0"]


def test_a_chunk_with_other_views_is_not_padded(src, cache):
    BevyZeroverseDataset(False, True, 3, 8, 8, 1).chunk_and_save(src / "old")
    BevyZeroverseDataset(False, True, 2, 8, 8, 2).chunk_and_save(src)
    (src / "old/000000.safetensors").rename(src / "000001.safetensors")
    assert import_cache(src, cache).rejected == [
        ("000001/0", "its color is 3 views of torch.uint8, and most are 2 views of torch.uint8")
    ]


@pytest.fixture(scope="module")
def rendered():
    """The same scenes in bevy_zeroverse's conventions and in ours."""
    return list(BevyZeroverseDataset(False, True, 2, 12, 8, 13)), list(Scenes(13, views=2, width=12, height=8))


@pytest.mark.parametrize("layout", ["by sample", "stacked", "lz4", "zstd"])
def test_zeroverse_chunks_in_numeric_order_with_our_poses(rendered, src, cache, tmp_path, layout):
    samples, true = rendered
    for number, some in ((2, samples[:12]), (10, samples[12:])):
        flat = {name: torch.stack([each[name] for each in some]) for name in some[0]}
        if layout == "by sample":
            flat = {f"{at}_{name}": each.clone() for name, stack in flat.items() for at, each in enumerate(stack)}
        codec = layout if layout in ("lz4", "zstd") else None
        with pa.output_stream(src / f"{number}.safetensors{'.' + codec if codec else ''}", compression=codec) as file:
            file.write(safetensors.torch.save(flat))
    (src / "11.safetensors").write_bytes(b"cut")
    report = import_cache(src, cache)
    assert [id for id, _ in report.rejected] == ["11.safetensors"]
    assert sorted(dict(report.warnings)) == ["depth", "normal"]
    found = prebake.open(cache).to_dict()
    for name in ("color", "world_from_view", "view_from_world", "fovy", "intrinsics"):
        assert_same(found[name], torch.stack([each[name] for each in true]), atol=1e-4, rtol=0)
    steps = [transforms.RandomWorldRotation(), transforms.SampleViews(1)]
    assert next(iter(prebake.Loader(prebake.open(cache), 3, transforms=steps)))["depth"].shape == (3, 1, 3, 8, 12)
    assert cli("report", cache, "-o", tmp_path / "page.html").exit_code == 0
    assert "depth, view 1" in (tmp_path / "page.html").read_text(encoding="utf-8")
