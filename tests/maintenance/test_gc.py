import json
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from support.damage import bake, content, flip, numbers
from support.files import assert_same, cli, fill, shards, tree
from support.functions import colour
from support.videos import film

import prebake
from prebake import encoders
from prebake.builder import decode
from prebake.errors import EncoderError
from prebake.maintenance import gc
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify


def size(cache):
    return sum(len(data) for data, _ in tree(cache).values())


def interrupt(cache, values):
    def fail(_):
        raise KeyError

    with pytest.raises(EncoderError):
        prebake.build(numbers(values), cache, encoders=[colourless(), encoders.Function("late", fail, "x")])


def colourless():
    return encoders.Function("early", lambda x: x.repeat(1, 100), "x")


def test_small_shards_are_joined_and_nothing_else_changes(cache):
    old, new = bake(cache, range(20)), bake(cache, range(10, 30))
    expected, before = [content(cache, snapshot=each.snapshot) for each in (old, new)], tree(cache)
    assert "would compact" in cli("gc", cache, "--dry-run").stdout
    assert tree(cache) == before
    assert "--keep 1 would drop 1 other snapshot" in cli("gc", cache).stdout
    assert len(shards(cache)) == 2
    assert_same([content(cache, snapshot=each.snapshot) for each in (old, new)], expected)
    assert verify(cache).ok
    before = tree(cache)
    assert collect(cache).shards_rewritten == 0
    assert not any(bake(cache, range(10, 30)).encoded.values())
    assert tree(cache) == before


def test_keep_drops_the_oldest_and_frees_what_it_said(cache):
    wide = encoders.Function("wide", lambda x: x.repeat(1, 1000), "x")
    ids = [prebake.build(numbers(range(at, at + 10)), cache, encoders=wide).snapshot for at in (0, 10, 20, 0)]
    promised, before = collect(cache).old_snapshot_bytes, size(cache)
    assert collect(cache, keep=2).snapshots_dropped == [ids[1]]
    assert json.loads(cli("gc", cache, "--keep", 1, "--json").stdout)["snapshots_kept"] == [ids[0]]
    assert before - size(cache) == pytest.approx(promised, rel=0.02)
    assert [len(list(cache.glob(each))) for each in ("snapshots/*.*", "snapshots/parts/*", "index/*")] == [1, 2, 2]
    with pytest.raises(FileNotFoundError, match="no snapshots match"):
        prebake.open(cache, snapshot=ids[1])
    assert cli("gc", cache, "--keep", 0).exit_code == 2


@pytest.mark.parametrize("built_before", [False, True])
def test_unfinished_work_goes_only_when_asked(cache, built_before):
    if built_before:
        bake(cache, range(3))
    interrupt(cache, range(10))
    assert collect(cache, keep=1).unfinished_bytes > 10 * 6400
    assert prebake.build(numbers(range(10)), cache, encoders=colourless(), dry_run=True).encoded["early"] == 0
    collect(cache, unfinished=True)
    assert not shards(cache, "early")


def test_a_large_shard_is_rewritten_once_it_is_mostly_dead(cache, monkeypatch):
    monkeypatch.setattr(gc, "SMALL_SHARD", 0)
    bake(cache, range(10), shard_bytes=1 << 20)
    (shard,) = shards(cache, "x")
    for count, stays in ((7, True), (4, False)):
        bake(cache, range(count))
        assert collect(cache, keep=1).unfinished_bytes == 0
        assert shard.exists() == stays
    assert bake(cache, range(10)).encoded["x"] == 6


def test_rejections_notes_and_ranks_survive(src, cache, monkeypatch):
    broken = fill(src, 6, extension="jpg")[0]
    broken.write_bytes(broken.read_bytes()[:900])
    film(src / "a.mp4", 3, prepare=None)
    options = {"encoders": encoders.Pixels(), "size": 32, "shard_bytes": 1}
    first = [prebake.build(src, cache, clips=clips, **options) for clips in (None, prebake.Clips(2))]
    collect(cache)
    monkeypatch.setattr(decode, "_decode", None)
    for report, clips in zip(first, (None, prebake.Clips(2)), strict=True):
        again = prebake.build(src, cache, clips=clips, **options)
        assert (again.snapshot, again.rejected) == (report.snapshot, report.rejected)


def test_other_peoples_files_are_never_touched(cache):
    bake(cache, range(5))
    bake(cache, range(5, 9))
    theirs = ["notes.txt", "tmp/a.partial", "shards/x/mine.safetensors", "snapshots/a.json", "index/b.safetensors"]
    for name in [*theirs, f"tmp/{'a' * 32}.partial"]:
        (cache / name).write_text("mine")
    collect(cache, keep=1, unfinished=True)
    verify(cache, repair=True)
    assert sorted(name for name, (data, _) in tree(cache).items() if data == b"mine") == sorted(theirs)


@pytest.mark.parametrize("pattern", ["shards/x/*", "snapshots/*.json"])
def test_a_damaged_cache_is_not_collected(cache, pattern):
    bake(cache, range(9))
    flip(next(cache.glob(pattern)), -5)
    before = tree(cache)
    assert "verify --repair" in cli("gc", cache, "--keep", 1, "--unfinished").stderr
    assert tree(cache).items() >= before.items()


@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_a_reader_goes_on_through_builds_and_collections(cache, read):
    bake(cache, range(60))
    loader = prebake.Loader(prebake.open(cache), 4, read=read, prefetch=0)
    expected = list(prebake.Loader(prebake.open(cache), 4))
    for step, batch in enumerate(loader):
        assert_same(batch, expected[step])
        bake(cache, range(60 + step, 64 + step))
        collect(cache)
    late = prebake.open(cache)
    bake(cache, [1])
    collect(cache, keep=1)
    with pytest.raises(prebake.PrebakeError, match="dropped while it was being read"):
        late[0]


def test_readers_race_a_collector(cache):
    first, stop, errors = bake(cache, range(40)), threading.Event(), []
    expected = content(cache)

    def read():
        try:
            while not stop.is_set():
                assert_same(content(cache, snapshot=first.snapshot), expected)
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=read)
    thread.start()
    for step in range(15):
        bake(cache, range(40, 42 + step))
        collect(cache)
    stop.set()
    thread.join()
    assert errors == []


def test_a_second_writer_waits_and_a_dead_one_leaves_no_lock(src, cache, caplog):
    fill(src, 2)
    prebake.build(src, cache, encoders=colour())
    code = "import sys, time; from prebake.store.storage.local import LocalStorage\n"
    code += "with LocalStorage(sys.argv[1]).lock(): print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", code, cache], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        jobs = [lambda: prebake.build(src, cache, encoders=encoders.Pixels()), lambda: collect(cache)]
        threads = [threading.Thread(target=job) for job in jobs]
        for thread in threads:
            thread.start()
        while caplog.text.count("Waiting for it") < 2:
            assert all(thread.is_alive() for thread in threads)
            time.sleep(0.01)
        assert "pixels" not in prebake.open(cache).columns
        holder.kill()
    for thread in threads:
        thread.join()
    assert "pixels" in prebake.open(cache).columns


def test_two_first_builds_at_once_encode_each_entry_once(cache):
    reports = []
    threads = [threading.Thread(target=lambda: reports.append(bake(cache, range(50)))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(report.encoded["x"] for report in reports) == [0, 50]


def test_a_read_only_cache_is_only_read(cache, tmp_path, monkeypatch):
    bake(cache, range(5))
    next(cache.glob("index/*")).unlink()
    before = tree(cache)
    # The tests may run as root, whom permissions do not stop.
    monkeypatch.setattr("prebake.store.storage.base.Storage.writing", None)
    assert torch.equal(content(cache)["x"][:, 0], torch.arange(5))
    for command in (["info"], ["verify"], ["gc", "--dry-run"], ["report", "-o", tmp_path / "a.html"]):
        assert cli(command[0], cache, *command[1:]).exit_code == 0
    assert tree(cache) == before


def test_keep_names_the_columns_that_go_for_good_before_it_deletes(src, cache, caplog, monkeypatch):
    fill(src, 2)
    for wanted in ([colour("first"), colour("second")], [colour("second"), colour("third")], [colour("third")]):
        prebake.build(src, cache, encoders=wanted)
    assert [collect(cache, keep, dry_run=True).columns_lost for keep in (None, 3, 2)] == [[], [], ["first"]]
    assert "Would lose these columns for good: first, second\n" in cli("gc", cache, "--keep", 1, "--dry-run").stdout
    assert json.loads(cli("gc", cache, "--keep", 2, "--json").stdout)["columns_lost"] == ["first"]
    said, rename = [], os.rename
    monkeypatch.setattr(os, "rename", lambda *paths: (said.append(caplog.text), rename(*paths)))
    result = cli("gc", cache, "--keep", 1)
    assert (result.exit_code, "Lost these columns for good: second\n" in result.stdout) == (0, True)
    assert "about to lose these columns for good: second\n" in said[0]
    assert "for good" not in cli("gc", cache, "--keep", 1).output
