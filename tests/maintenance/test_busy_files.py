"""Builds, gc and repairs where a file in use cannot be deleted or replaced, as on Windows."""

import gc
import json
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest
from support.damage import bake, content, flip
from support.files import assert_same, cli, shards
from support.windows import held, strict_files

import prebake
from prebake.errors import StorageError
from prebake.maintenance.repair import verify
from prebake.store.storage import busy, stale


@pytest.fixture(autouse=True)
def strict():
    """With no collector, which would hide a file that only a cycle holds."""
    gc.disable()
    with strict_files():
        yield
    gc.enable()


def run(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def reader(cache, read):
    loader = prebake.Loader(prebake.open(cache), 4, shuffle=False, read=read)
    return loader, list(loader)


def test_no_command_gets_in_its_own_way(cache):
    for count in (4, 8, 12):
        bake(cache, range(count, 2 * count))
    assert run("gc", cache)["busy"] == []
    assert run("gc", cache, "--keep", 1)["busy"] == []
    for pattern in ("shards/*/*", "index/*", "snapshots/parts/*"):
        for path in cache.glob(pattern):
            flip(path, -20)
        assert run("verify", cache, "--repair")["busy"] == []
        bake(cache, range(12, 24))
        assert run("verify", cache)["ok"]
        assert held(cache) == []
    assert list(cache.glob("tmp/*")) == []


@pytest.mark.parametrize("at", [50, -1])
@pytest.mark.parametrize("pattern", ["nothing", "shards/*/*", "index/*", "snapshots/parts/*"])
def test_no_file_stays_held_after_meeting_damage(cache, pattern, at):
    bake(cache, range(4))
    for path in cache.glob(pattern):
        flip(path, at)
    for use in (content, verify, lambda cache: reader(cache, "mmap"), lambda cache: bake(cache, range(8))):
        with suppress(prebake.CorruptCacheError):
            use(cache)
        assert held(cache) == []


@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_gc_and_builds_work_beside_a_reader(cache, read, monkeypatch):
    pauses = []
    monkeypatch.setattr(stale, "time", SimpleNamespace(sleep=pauses.append))
    bake(cache, range(12))
    loader, before = reader(cache, read)
    bake(cache, range(16))
    assert run("gc", cache, "--keep", 2)["shards_rewritten"]
    assert run("gc", cache, "--keep", 2)["snapshots_dropped"] == []
    assert_same(list(loader), before)
    assert run("verify", cache)["ok"]
    assert not any(bake(cache, range(16)).encoded.values())
    loader.cache.close()
    assert run("gc", cache, "--keep", 2)["busy"] == []
    assert len(shards(cache)) == 2
    assert list(cache.glob("tmp/*")) == []
    assert pauses == []


def test_dropped_entries_in_a_busy_shard_go_with_the_next_gc(cache):
    bake(cache, range(12))
    loader, _ = reader(cache, "pread")
    old = shards(cache)
    bake(cache, range(20, 24))
    assert "Another program holds" in cli("gc", cache, "--keep", 1).stdout
    assert set(old) <= set(shards(cache))
    left = run("gc", cache)
    assert {path.relative_to(cache).as_posix() for path in old} <= set(left["busy"])
    assert left["unfinished_bytes"] == 0
    loader.cache.close()
    assert run("gc", cache)["freed_bytes"] > left["freed_bytes"]
    assert set(old).isdisjoint(shards(cache))
    assert content(cache)["x"][:, 0].tolist() == [20, 21, 22, 23]


def test_a_repair_leaves_a_busy_shard_and_says_so(cache):
    bake(cache, range(12))
    expected, harmed = content(cache), shards(cache, "x")[0]
    flip(harmed, -1)
    with open(harmed, "rb"):
        result = cli("verify", cache, "--repair")
    assert result.exit_code == 1
    assert f"Another program holds shards/x/{harmed.name}" in " ".join(result.stdout.split())
    assert run("verify", cache, "--repair")["damaged"] == []
    assert bake(cache, range(12)).encoded["x"] == 1
    assert_same(content(cache), expected)


def test_a_busy_leftover_does_not_stop_a_copy(cache, out):
    bake(cache, range(4))
    (out / "tmp").mkdir(parents=True)
    with open(out / "tmp" / f"{'a' * 32}.partial", "wb"):
        assert_same(prebake.copy(cache, out).to_dict(), content(cache))


def test_a_commit_waits_for_a_moment_and_then_names_the_busy_file(cache, monkeypatch):
    bake(cache, range(4))
    with open(cache / "prebake.json", "rb") as manifest:
        with monkeypatch.context() as patch:
            patch.setattr(stale, "PAUSES", (0.0,))
            with pytest.raises(StorageError, match=r"prebake\.json: cannot be written .* Close the programs"):
                bake(cache, range(5))
        assert len(prebake.open(cache)) == 4
        failures, real = threading.Semaphore(0), busy.is_busy
        monkeypatch.setattr(busy, "is_busy", lambda error: failures.release() or real(error))
        threading.Thread(target=lambda: failures.acquire() and manifest.close(), daemon=True).start()
        assert not any(bake(cache, range(5)).encoded.values())
    assert len(prebake.open(cache)) == 5


def test_a_local_copy_that_goes_bad_under_its_reader_is_fetched_again(tmp_path):
    url = f"memory://{tmp_path.name}"
    bake(url, range(4), shard_bytes=1 << 20)
    expected = content(url, local_cache=tmp_path / "copies")
    for copy in (tmp_path / "copies").glob("*.copy"):
        flip(copy, -1)
    assert_same(content(url, local_cache=tmp_path / "copies"), expected)
