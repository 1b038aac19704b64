"""A cache that is larger than the local disk."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from support.files import assert_same, cli, fill, put
from support.functions import letters

import prebake
from prebake import encoders
from prebake.store.storage.disk_cache import DiskCache

pytestmark = pytest.mark.servers
# These count what prebake asks for, which is the same of any store.
one_store = pytest.mark.parametrize("server", ["moto"], indirect=True)
ROWS = 120
RANK = """
import json, sys, time, pathlib, prebake
url, folder, limit, rank = sys.argv[1:]
cache = prebake.open(url, local_cache=folder, local_bytes=int(limit))
ids = []
for step, batch in enumerate(prebake.Loader(cache, 2, shuffle="blocks", rank=int(rank), world_size=2)):
    ids += batch["id"]
    pathlib.Path(f"{folder}-{step}-{rank}").touch()  # in step, as ranks that average gradients are
    while not pathlib.Path(f"{folder}-{step}-{1 - int(rank)}").exists():
        time.sleep(0.02)
print(json.dumps(ids))
"""


def wide():
    return encoders.Function("wide", lambda texts: [torch.full((1024,), float(len(x))) for x in texts], ("caption",))


@pytest.fixture(scope="module")
def built(server, tmp_path_factory):
    """The same cache in a bucket and in a folder, and its size. Half the rows share four captions."""
    server.reset()
    values = torch.rand(ROWS, 4096, generator=torch.Generator().manual_seed(0))
    captions = ["c" * (row % 8) if row % 2 else "x" * (row * 7 % 40) + str(row) for row in range(ROWS)]
    source = prebake.sources.Tensors({"x": values, "y": torch.arange(ROWS), "caption": captions})
    places = "s3://bucket/large", tmp_path_factory.mktemp("large")
    for place in places:
        prebake.build(source, place, encoders=[letters(), wide()], shard_bytes=150_000)
    return *places, json.loads(cli("info", places[0], "--json").stdout)["bytes"]


def held(folder):
    total = 0
    for entry in folder.glob("*.*"):
        with suppress(FileNotFoundError):
            total += entry.stat().st_size
    return total


@one_store
def test_a_quarter_sized_local_cache_fetches_each_byte_about_once_despite_faults(built, proxy, tmp_path):
    url, folder, size = built
    options = {"shuffle": "blocks", "caption_dropout": 0.3, "block_bytes": size // 16}
    turns, faults = count(), {3: 503, 9: "cut", 17: "flip"}
    proxy.fault = lambda method, path, _: faults.get(next(turns) % 40) if "/shards/" in path else None
    remote = prebake.Loader(prebake.open(url, local_cache=tmp_path, local_bytes=size // 4), 4, **options)
    local = prebake.Loader(prebake.open(folder), 4, **options)
    for _ in range(2):
        seen = []
        for ours, theirs in zip(remote, local, strict=True):
            assert_same(ours, theirs)
            assert held(tmp_path) <= size // 4
            seen += ours["y"].tolist()
        assert sorted(seen) == list(range(ROWS)) != seen
        assert {503, "cut", "flip"} <= {fault for *_, fault in proxy.requests}
        assert 0.7 * size < proxy.fetched() <= 1.2 * size
        proxy.requests.clear()


@one_store
def test_ranks_share_the_local_copies(built, proxy, tmp_path):
    url, _, size = built
    command = [sys.executable, "-c", RANK, url, str(tmp_path / "local"), str(size // 4)]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE) for rank in range(2)]
    ids = [id for rank in ranks for id in json.loads(rank.communicate(timeout=240)[0])]
    assert sorted(map(int, ids)) == list(range(ROWS))
    assert proxy.fetched() <= 1.2 * size


@one_store
def test_a_cache_that_fits_is_fetched_once_and_checked_on_arrival(built, proxy, tmp_path):
    url, folder, size = built
    faults = iter(["flip", "cut", 500])
    proxy.fault = lambda method, path, _: next(faults, None) if method == "GET" and "/shards/" in path else None
    for most in (1.2 * size, 0):
        remote = prebake.Loader(prebake.open(url, local_cache=tmp_path), 16, checksums=False)
        assert_same(list(remote), list(prebake.Loader(prebake.open(folder), 16)))
        assert proxy.fetched("/shards/") <= most
        assert not [path for _, path, *_ in proxy.requests if "prefix=large%2Fshards" in path]
        proxy.reset()


@one_store
def test_one_row_of_a_large_cache_costs_one_row(built, proxy, tmp_path, caplog):
    url, folder, size = built
    opened = prebake.open(url, local_cache=tmp_path, local_bytes=size // 4)
    assert_same(opened[77], prebake.open(folder)[77])
    assert proxy.fetched("/shards/") < 24_000
    prebake.Loader(opened, 8)
    assert 'shuffle="blocks"' in caplog.text


def test_reading_goes_on_when_gc_moves_the_entries(bucket, tmp_path):
    values = torch.rand(24, 1000)
    prebake.build(prebake.sources.Tensors({"x": values}), bucket, shard_bytes=20_000)
    seen = []
    for batch in prebake.Loader(prebake.open(bucket, local_cache=tmp_path, local_bytes=40_000), 2, shuffle="blocks"):
        seen += map(int, batch["id"])
        assert_same(batch["x"], values[seen[-2:]])
        if len(seen) == 4:
            assert cli("gc", bucket).exit_code == 0
    assert sorted(seen) == list(range(24))


@one_store
def test_a_mix_whose_caches_fit_only_one_at_a_time_is_streamed(bucket, proxy, tmp_path):
    for number in range(3):
        prebake.build(prebake.sources.Tensors({"x": torch.rand(16, 16384)}), f"{bucket}/{number}", shard_bytes=1 << 18)
    proxy.reset()
    caches = [prebake.open(f"{bucket}/{number}", local_cache=tmp_path, local_bytes=1_300_000) for number in range(3)]
    for _ in range(2):
        assert sum(len(batch["id"]) for batch in prebake.Loader(prebake.mix(caches), 2, shuffle="blocks")) == 48
        assert 1 << 20 < proxy.fetched("/shards/") <= 1.2 * (3 << 20)
        proxy.reset()


def test_the_least_recently_used_copy_goes_and_other_files_stay(tmp_path):
    mirror, fetched = DiskCache(tmp_path, 3500), []
    (tmp_path / "notes.txt").write_bytes(bytes(9000))

    def use(key, size=1000):
        def fetch(path):
            fetched.append(key)
            np.zeros(size, np.uint8).tofile(path)

        path = mirror.use(key, lambda: size, fetch, str)
        os.utime(path, ns=(0, next(clock)))  # file times tick too slowly to order these
        return os.path.getsize(path)

    clock = count(10**18)
    for key in "abcadab":
        use(key)
    assert fetched == list("abcdb")
    assert use("larger than the limit", 5000) == 5000
    use("a")
    assert held(tmp_path) == 9000 + 1000


@pytest.mark.parametrize("local_bytes", [100_000, 10_000_000])
def test_references_that_rows_lack_triggers_and_prompts_read_as_they_do_locally(bucket, src, tmp_path, local_bytes):
    fill(src, 12)
    for row in range(12):
        for number in range(row % 3):
            put(tmp_path / "inputs" / f"{row:03}_{number}.png", row + number, (48, 32))
    source = prebake.sources.Folder(src, references=tmp_path / "inputs")
    options = {"caption_rules": prebake.CaptionRules("sks", keep_trigger=True), "prompts": ["a dog"]}
    read = []
    for place in (bucket, tmp_path / "local"):
        prebake.build(source, place, encoders=[encoders.Pixels(), letters()], **options)
        cache = prebake.open(place, local_cache=tmp_path / "copies", local_bytes=local_bytes)
        loader = prebake.Loader(cache, 2, shuffle="blocks", block_bytes=50_000, caption_dropout=0.5)
        read.append([*loader, cache.prompts()])
    assert_same(*read)
