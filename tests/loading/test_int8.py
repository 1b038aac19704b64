"""Every way of reading an int8 column gives the same floats."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import models
from support.files import assert_same, cli, put
from support.serving import served
from support.windows import WINDOWS
from torch.utils.data import DataLoader

import prebake
from prebake import Loader, _int8, encoders, sources
from prebake._int8 import pack, unpack
from prebake.loading.mix import Mix
from prebake.loading.order import row_bytes
from prebake.loading.prefetch import Mover
from prebake.maintenance.info import describe

PACKED = ("text", "features", "features_pooled")


@pytest.fixture(scope="module")
def pair(tmp_path_factory, saved):
    """The paths of one cache in 16 bits and in 8, with buckets, flips, ragged captions and prompts."""
    root = tmp_path_factory.mktemp("int8")
    for number in range(10):
        put(root / "src" / f"{number}.png", number, [(96, 48), (64, 64)][number % 2], "a cat\n" + "dog " * number)
    for codec in ("raw", "int8"):
        wanted = [
            encoders.Text(models.t5(width=40), models.word_tokenizer(), dtype="bf16", codec=codec),
            encoders.Features(saved / "dinov2", 32, codec=codec),
            encoders.Pixels(),
        ]
        options = {"size": prebake.Buckets(32), "flip": True, "prompts": ["a red cat", "dog"], "shard_bytes": 2000}
        prebake.build(root / "src", root / codec, encoders=wanted, **options)
    return SimpleNamespace(raw=root / "raw", int8=root / "int8")


def rounded(batch):
    """A batch of 16 bits, as the codec leaves it."""
    return batch | {name: unpack(pack(batch[name]), batch[name].dtype) for name in PACKED if name in batch}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1,), (1, 33), (7, 5, 64), (9, 40), (2, 300), (0, 40), (3, 0)])
def test_a_value_is_its_code_times_its_scale_rounded_once(monkeypatch, dtype, shape):
    monkeypatch.setattr(_int8, "_HOST_CHUNK", 256)
    random = np.random.default_rng(0)
    # Down to where float16 could not hold the scale.
    values = random.normal(size=shape) * 10.0 ** random.integers(-6, 4, (*shape[:-1], 1))
    packed, width = pack(torch.from_numpy(values).to(dtype)), shape[-1]
    low, high = (packed.numpy()[..., width + byte :: 2].astype(np.uint8).astype(np.uint32) for byte in (0, 1))
    scales = (high << 24 | low << 16).view(np.float32).repeat(32, -1)[..., :width]
    found = unpack(packed, dtype)
    assert_same(found, torch.from_numpy(packed.numpy()[..., :width] * scales).to(dtype))
    assert found.is_contiguous()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"read": "pread", "prefetch": 0},
        {"preload": True, "device": "cpu"},
        {"rank": 1, "world_size": 2},
        {"unconditional": "zeros"},
        {"unconditional": "zeros", "preload": True},
    ],
    ids=str,
)
def test_a_loader_gives_the_batches_of_16_bits_rounded(pair, options):
    raw, int8 = (list(Loader(prebake.open(path), 3, caption_dropout=0.4, **options)) for path in (pair.raw, pair.int8))
    assert any(batch["dropped"].any() for batch in int8)
    assert_same(int8, [rounded(batch) for batch in raw])


def test_indexing_to_dict_prompts_and_workers_give_floats(pair):
    raw, int8 = prebake.open(pair.raw), prebake.open(pair.int8)
    assert_same(list(int8), [rounded(row) for row in raw])
    expected = rounded(raw.select(slice(0, None, 2)).to_dict())
    square = int8.select(slice(0, None, 2))
    assert_same(square.to_dict(), expected)
    assert_same(
        list(DataLoader(square, 5, num_workers=1, multiprocessing_context="spawn" if WINDOWS else "fork")), [expected]
    )
    for unconditional in (False, True):
        assert_same(int8.prompts(unconditional=unconditional), rounded(raw.prompts(unconditional=unconditional)))


@pytest.mark.parametrize("preload", [False, True])
def test_dropout_values_are_exact(pair, preload):
    empty = torch.linspace(0.001, 9, 14 * 40).view(14, 40).bfloat16()
    assert not torch.equal(rounded({"text": empty})["text"], empty)
    options = {"caption_dropout": 1, "dropout_values": {"text": empty, "features": 0.3}, "preload": preload}
    batch = next(iter(Loader(prebake.open(pair.int8), 2, **options)))
    assert_same(batch["text"], empty.expand(2, -1, -1))
    assert_same(batch["features"], torch.full((2, 16, 16), 0.3, dtype=torch.float16))
    assert batch["text_mask"].all()


@pytest.mark.parametrize("preload", [False, True])
def test_a_mix_is_decoded_whether_or_not_its_caches_are_stored_alike(pair, preload):
    def batches(*paths):
        mixed = Mix([prebake.open(path) for path in paths], [0.5, 0.5], 20)
        return list(Loader(mixed, 5, caption_dropout=0.3, preload=preload))

    raw = batches(pair.raw, pair.raw)
    assert_same(batches(pair.int8, pair.int8), [rounded(batch) for batch in raw])
    for found, exact in zip(batches(pair.raw, pair.int8), raw, strict=True):
        is_int8 = exact["source"][:, None, None] == 1
        assert_same(found["text"], torch.where(is_int8, rounded(exact)["text"], exact["text"]))


@pytest.mark.parametrize("local_bytes", [1 << 30, 8000], ids=["whole shards", "extents"])
def test_a_remote_cache_is_decoded(pair, tmp_path, local_bytes):
    options = {"shuffle": "blocks", "block_bytes": 20_000, "columns": PACKED}
    with served(pair.int8) as url:
        remote = prebake.open(url, local_cache=tmp_path, local_bytes=local_bytes)
        assert_same(list(Loader(remote, 3, **options)), list(Loader(prebake.open(pair.int8), 3, **options)))
        assert_same(remote.stats("text").std, prebake.open(pair.int8).stats("text").std)


def test_blocks_are_sized_by_the_stored_bytes(pair):
    raw, int8 = (row_bytes(prebake.open(path)._content) for path in (pair.raw, pair.int8))
    assert int8 < raw


@pytest.mark.parametrize("preload", [False, True])
def test_bytes_go_to_the_device_and_floats_to_the_transforms(pair, monkeypatch, preload):
    copied, seen, moved = set(), set(), Mover.moved

    def watched(mover, tensor):
        if tensor.ndim == 3:
            copied.add((tensor.device.type, tensor.dtype, tensor.shape[-1]))
        return moved(mover, tensor)

    def transform(batch, _):
        seen.add((batch["text"].device.type, batch["text"].dtype, batch["text"].shape[-1]))
        return batch

    monkeypatch.setattr(Mover, "moved", watched)
    options = {"columns": ["text"], "transforms": [transform], "dtype": torch.float32, "preload": preload}
    batches = list(Loader(prebake.open(pair.int8), 3, device="meta", **options))
    assert copied - seen == {("meta" if preload else "cpu", torch.int8, 44)}
    assert seen == {("meta", torch.bfloat16, 40)}
    assert {batch["text"].dtype for batch in batches} == {torch.float32}


@pytest.mark.cuda
@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize("dropout", [{"unconditional": "zeros"}, {"dropout_values": {"text": torch.rand(3, 40)}}])
def test_a_busy_gpu_decodes_what_the_cpu_does(pair, preload, dropout):
    cache, busy, found = prebake.open(pair.int8), torch.randn(4096, 4096, device="cuda"), []
    for batch in Loader(cache, 2, device="cuda", preload=preload, caption_dropout=0.4, **dropout):
        for _ in range(20):
            busy @ busy
        found.append(batch)
    assert all(batch["text"].is_cuda for batch in found)
    assert_same(found, list(Loader(cache, 2, caption_dropout=0.4, **dropout)), check_device=False, rtol=0, atol=0)


@pytest.mark.parametrize("preload", [False, True])
def test_a_reference_that_a_row_lacks_is_left_out(src, cache, tmp_path, saved, preload):
    for number in range(2):
        put(src / f"{number}.png", number, (32, 32))
    source = sources.Folder(src, references=put(tmp_path / "inputs" / "1.png", 1, (32, 32)).parent)
    prebake.build(source, cache, encoders=encoders.Latents(saved / "vae", codec="int8"))
    lacking, having = Loader(prebake.open(cache), 2, shuffle=False, preload=preload)
    assert "reference_0_latents" not in lacking
    assert_same(having["reference_0_latents"], having["latents"], rtol=0, atol=0.01)


def test_info_shows_the_codec_beside_what_a_reader_gets(pair):
    lines = [line.split() for line in cli("info", pair.int8).stdout.splitlines()]
    assert ["features", "float16", "16", "x", "16", "stored", "as", "int8"] in lines
    assert "stored as" not in cli("info", pair.raw).stdout


def test_pretrained_tokens_keep_within_the_error_and_the_disk_bounds(pretrained, shared, src, tmp_path):
    annotations = json.loads((shared / "coco" / "captions.json").read_bytes())["annotations"]
    for number, picture in enumerate(sorted((shared / "coco" / "images").iterdir())[:4]):
        (src / picture.name).write_bytes(picture.read_bytes())
        captions = [annotation["caption"].strip() for annotation in annotations[number:40:4]]
        (src / picture.name).with_suffix(".txt").write_text("\n".join(captions))
    batches, sizes = {}, {}
    for codec in ("raw", "int8"):
        options = {"precision": "fp32", "codec": codec}
        wanted = [
            encoders.Text("google-t5/t5-small", **options),
            encoders.Features("facebook/dinov2-small", 112, **options),
        ]
        prebake.build(src, tmp_path / codec, encoders=wanted, size=112)
        batches[codec] = prebake.open(tmp_path / codec).to_dict()
        sizes[codec] = {encoder["name"]: encoder["bytes"] for encoder in describe(tmp_path / codec)["encoders"]}
    for name, real in (("text", batches["raw"]["text_mask"]), ("features", ...)):
        exact, found = (batches[codec][name][real].float() for codec in ("raw", "int8"))
        assert 0 < ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).mean() < 0.012
        assert sizes["int8"][name] <= 0.55 * sizes["raw"][name]
