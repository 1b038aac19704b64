import gc
import os
import shutil
import threading

import pyarrow.compute as pc
import pytest
import torch
from support.files import assert_same, put, python, shards
from support.functions import letters
from support.windows import not_on_windows
from torch.utils.data import DataLoader

import prebake
from prebake import InputError, Loader, sources, transforms
from prebake.store.format import parts
from prebake.store.read import entries as access
from prebake.store.read import positioned

WAYS = [{"read": "mmap"}, {"read": "pread"}, {"preload": True}, {"prefetch": 0, "checksums": False}]
ways = pytest.mark.parametrize("way", WAYS, ids=str)


def drawn(path, **options):
    return list(Loader(prebake.open(path), 3, caption_dropout=0.3, **options))


@ways
def test_every_way_of_reading_gives_the_same_batches(rich, way):
    assert_same(drawn(rich, **way), drawn(rich))


def test_reading_needs_no_posix_calls(rich, monkeypatch):
    for name in ("preadv", "posix_fadvise", "sysconf"):
        monkeypatch.delattr(f"os.{name}", raising=False)
    assert_same(drawn(rich, read="pread"), drawn(rich))


@pytest.mark.parametrize(
    ("read", "memory", "unused"),
    [
        ("auto", 1 << 40, "PositionedReader"),
        ("auto", 1000, "MappedReader"),
        ("mmap", 1000, "PositionedReader"),
        ("pread", 1 << 40, "MappedReader"),
    ],
)
def test_a_cache_is_mapped_if_it_fits_in_memory_unless_read_says_otherwise(rich, monkeypatch, read, memory, unused):
    expected = drawn(rich)
    monkeypatch.setattr(access, "total_memory", lambda: memory)
    monkeypatch.setattr(access, unused, None)
    assert_same(drawn(rich, read=read), expected)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_cold_ranges_are_all_announced_before_any_is_read(cache, monkeypatch):
    prebake.build(sources.Tensors({"x": torch.arange(400).view(4, 100)}), cache)
    loader, calls, read = Loader(prebake.open(cache), 4, read="pread", prefetch=0), [], positioned._read

    def watched(file, target, offset):
        calls.append(("read", offset, len(target)))
        read(file, target, offset)

    monkeypatch.setattr(positioned, "_read_cached", lambda *_: False)
    monkeypatch.setattr(positioned, "_read", watched)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, offset, size, advice: calls.append((advice, offset, size)))
    list(loader)
    assert [call[0] for call in calls] == [os.POSIX_FADV_WILLNEED] * 4 + ["read"] * 4
    assert [call[1:] for call in calls[:4]] == [call[1:] for call in calls[4:]]


@ways
def test_a_batch_belongs_to_its_user(rich, way):
    loader, expected = Loader(prebake.open(rich), 3, caption_dropout=0.3, **way), drawn(rich)
    kept = list(loader)
    for _ in range(2):
        loader.set_epoch(0)
        for batch, right in zip(loader, expected, strict=True):
            assert_same(batch, right)
            for value in batch.values():
                if isinstance(value, list):
                    value.clear()
                else:
                    value.fill_(1)
    assert_same(kept, expected)


@pytest.mark.parametrize("way", WAYS[:3], ids=str)
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_damage_reaches_the_caller(rich, cache, way, damage):
    shutil.copytree(rich, cache)
    for shard in shards(cache, "pixels"):
        shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(prebake.CorruptCacheError, match=r"pixels entry of \d\d\.png"):
        drawn(cache, **way)


def test_columns_reads_only_what_is_asked_for(rich, cache):
    shutil.copytree(rich, cache)
    shutil.rmtree(cache / "shards" / "pixels")
    assert drawn(cache, columns=["text"])[0].keys() == {"text", "text_mask", "valid", "weight", "dropped"}
    with pytest.raises(InputError, match=r"no column latent\. It has .*latents"):
        drawn(cache, columns=["latent"])


@ways
def test_caption_dropout_of_0_and_1(rich, way):
    cache = prebake.open(rich)
    assert not any(batch["dropped"].any() or "" in batch["caption"] for batch in Loader(cache, 4, **way))
    for batch in Loader(cache, 4, caption_dropout=1, **way):
        assert batch["dropped"].all()
        assert set(batch["caption"]) == {""}
        assert batch["text"].shape[1:] == (1, 64)
        assert batch["text"].any()
        assert (batch["text"] == batch["text"][0]).all()
    for batch in Loader(cache, 4, caption_dropout=0.5, unconditional="zeros", **way):
        assert torch.equal(~batch["text"].flatten(1).any(1), batch["dropped"])


def test_dropout_needs_an_unconditional_value(cache):
    picky = prebake.encoders.Function("text", lambda texts: torch.tensor([ord(text[0]) for text in texts]), "caption")
    prebake.build(sources.Tensors({"caption": ["a", "b"]}), cache, encoders=picky)
    with pytest.raises(InputError, match="no entry for the empty caption"):
        Loader(prebake.open(cache), 2, caption_dropout=0.1)


def test_dtype_casts_encoders_outputs_after_the_transforms(rich):
    batch = drawn(rich, dtype=torch.bfloat16, transforms=[transforms.SamplePosterior()])[0]
    found = {name: batch[name].dtype for name in ("latents", "pixels", "weight", "text_mask")}
    assert found == {"latents": torch.bfloat16, "pixels": torch.uint8, "weight": torch.float32, "text_mask": torch.bool}


def test_select_takes_indices_slices_and_masks(numbered):
    cache = numbered(10)
    assert cache.select([7, -1, 2]).select(slice(1, None)).to_dict()["row"].tolist() == [9, 2]
    assert cache.select(pc.equal(cache.table["caption"], "4")).table["id"].to_pylist() == ["4"]
    assert len(cache.select(torch.arange(10) > 6)) == 3
    assert list(Loader(cache.select([]), 2)) == []
    for wrong in ([10], [True], [0.5]):
        with pytest.raises(InputError, match="select"):
            cache.select(wrong)


def test_a_transforms_error_reaches_the_caller_and_no_thread_is_left(numbered):
    gc.collect()
    threads = threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(Loader(numbered(40), 2, transforms=[lambda batch, _: 1 / 0]))
    for _ in Loader(numbered(40), 2).forever():
        break
    assert threading.active_count() == threads


def test_a_program_can_end_in_mid_loop(rich):
    code = "import prebake, sys; batches = prebake.Loader(prebake.open(sys.argv[1]), 2).forever(); next(batches)"
    assert python(f"{code}; print('done')", rich) == "done\n"


@not_on_windows("needs ulimit")
def test_a_thousand_shards_under_a_limit_of_256_files(cache):
    prebake.build(sources.Tensors({"x": torch.arange(1000)}), cache, shard_bytes=1)
    assert len(shards(cache)) == 1000
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import prebake
for read in ("auto", "pread"):
    print(sum(int(batch["x"].sum()) for batch in prebake.Loader(prebake.open(sys.argv[1]), 512, read=read)))
"""
    assert python(code, cache).split() == [str(sum(range(1000)))] * 2


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("method", "workers"), [pytest.param("fork", 2, marks=not_on_windows("Windows cannot fork")), ("spawn", 1)]
)
def test_a_cache_in_a_stock_dataloader(cache, method, workers):
    tensors = {"x": torch.arange(6.0), "caption": ["a" * count for count in range(6)]}
    prebake.build(sources.Tensors(tensors), cache, encoders=letters())
    opened = prebake.open(cache)
    expected = list(DataLoader(opened, 2))
    assert_same(list(DataLoader(opened, 2, num_workers=workers, multiprocessing_context=method)), expected)
    assert expected[2]["text_mask"].sum(1).tolist() == [5, 6]


@pytest.mark.cuda
@ways
def test_cuda_batches_equal_the_cpus(rich, way):
    steps = [transforms.SamplePosterior(), transforms.Dequantize()]
    found = drawn(rich, device="cuda", transforms=steps, **way)
    assert all(value.is_cuda for value in found[0].values() if isinstance(value, torch.Tensor))
    assert_same(found, drawn(rich, transforms=steps), check_device=False)


def test_a_large_table_is_read_in_place_and_gives_the_same(src, cache, monkeypatch):
    monkeypatch.setattr(parts, "PART_ROWS", 4)
    for number in range(24):
        put(src / f"{number % 2}/{number}.png", number, (40 + number, 32))
    prebake.build(src, cache, encoders=prebake.encoders.Pixels(), size=16, crops=3)
    assert len(list(cache.glob("snapshots/parts/*"))) > 4
    joined = list(prebake.Loader(prebake.open(cache), 5))
    monkeypatch.setattr(parts, "_FEW_ROWS", 0)
    monkeypatch.setattr("prebake.loading.columns._FEW_TEXTS", 0)
    assert_same(list(prebake.Loader(prebake.open(cache), 5)), joined)


@pytest.mark.parametrize("kept_texts", [0, 1 << 19])
def test_ids_and_captions_stay_with_their_rows_across_parts(cache, monkeypatch, kept_texts):
    monkeypatch.setattr("prebake.loading.columns._FEW_TEXTS", kept_texts)
    monkeypatch.setattr(parts, "PART_ROWS", 4)
    captions = [f"猫 {number}" for number in range(60)]
    prebake.build(prebake.sources.Tensors({"x": torch.arange(60.0), "caption": captions}), cache)
    assert len(list(cache.glob("snapshots/parts/*"))) > 4
    batches = list(prebake.Loader(prebake.open(cache), 7))
    assert len(batches) == 9
    for batch in batches:
        numbers = batch["x"].long().tolist()
        assert list(map(int, batch["id"])) == numbers
        assert batch["caption"] == [captions[number] for number in numbers]
