"""Independent builders of one cache."""

import functools
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.files import assert_same, cli, fill, put, rows
from support.functions import colour, letters

import prebake
from prebake import IncompleteCacheError, encoders
from prebake.builder import decode, team
from prebake.errors import EncoderError
from prebake.maintenance.gc import collect


@pytest.fixture
def alone(src, tmp_path):
    """The report of one builder, on pictures with duplicates, a shared caption and a broken file."""
    fill(src, 20, (16, 16))
    put(src / "copy.png", 4, (16, 16), caption="shared")
    (src / "001-cut.png").write_bytes((src / "000.png").read_bytes()[:300])
    (src / "001-cut.txt").write_text("shared")
    return build(src, tmp_path / "one")


def build(src, cache, picture=None, **options):
    return prebake.build(src, cache, encoders=[picture or colour(), letters()], flip=True, val=3, **options)


def after(event):
    """The colour encoder, which calls `event` before each batch."""

    def encode(image):
        event()
        return image.float().mean((2, 3))

    return encoders.Function("colour", encode)


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0), (2, 0, 1)])
def test_builders_that_run_one_after_another_give_one_builders_cache(src, cache, tmp_path, alone, ranks):
    reports = [build(src, cache, rank=rank, world_size=len(ranks), wait=False) for rank in ranks]
    assert [report.committed for report in reports] == [False] * (len(ranks) - 1) + [True]
    assert (reports[-1].snapshot, reports[-1].rejected) == (alone.snapshot, alone.rejected)
    assert sum(report.encoded["colour"] for report in reports) == alone.encoded["colour"]
    assert min(report.encoded["colour"] for report in reports) >= 10
    assert_same(rows(cache), rows(tmp_path / "one"))
    assert not list((cache / "tmp").iterdir())


def test_a_file_that_comes_between_two_builders_plans_is_committed(src, cache, tmp_path, alone):
    assert not build(src, cache, rank=0, world_size=2, wait=False).committed
    put(src / "0-first.png", 99, (16, 16))
    assert build(src, cache, rank=1, world_size=2, wait=False).snapshot == build(src, tmp_path / "one").snapshot


def test_a_waiting_builder_does_the_share_of_one_that_has_not_come(src, cache, alone, monkeypatch):
    monkeypatch.setattr(team, "GRACE_SECONDS", 0.1)
    first, second = (build(src, cache, rank=rank, world_size=3) for rank in range(2))
    assert first.snapshot == second.snapshot == alone.snapshot
    assert (first.encoded["colour"], second.encoded["colour"]) == (alone.encoded["colour"], 0)


@pytest.mark.parametrize("rehash", [False, True])
def test_all_return_after_the_one_commit(src, cache, alone, monkeypatch, rehash):
    commits, commit = [], prebake.build.__globals__["commit"]
    monkeypatch.setitem(prebake.build.__globals__, "commit", lambda *given: commits.append(1) or commit(*given))
    meeting = threading.Barrier(3)

    def run(rank):
        @functools.cache
        def meet_once():
            meeting.wait(60)
            time.sleep(0.2 * rank)

        report = build(src, cache, after(meet_once), rank=rank, world_size=3, rehash=rehash)
        return report.snapshot, report.rows, report.rejected, prebake.open(cache).snapshot

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [(alone.snapshot, alone.rows, alone.rejected, alone.snapshot)] * 3
    assert (commits, list((cache / "tmp").iterdir())) == ([1], [])


def test_a_file_that_one_builder_cannot_read_does_not_stop_the_commit(src, cache, alone, monkeypatch):
    load_input = decode.load_input

    def flaky(source, *rest):
        if source.path.endswith(("004.png", "005.png")):
            raise OSError(5, "Input/output error")
        return load_input(source, *rest)

    monkeypatch.setattr(decode, "load_input", flaky)
    *_, last = (build(src, cache, rank=rank, world_size=2, wait=False) for rank in range(2))
    # 004.png lives, since its entries could be made from copy.png.
    assert (last.committed, [id for id, _ in last.rejected]) == (True, ["001-cut.png", "005.png"])


def test_a_builders_failure_is_every_builders_error_and_a_rerun_succeeds(src, cache, alone, monkeypatch):
    began, failed = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(build, src, cache, after(lambda: began.set() or failed.wait(60)), rank=0, world_size=2)
        began.wait(60)
        with pytest.raises(EncoderError):
            build(src, cache, after(lambda: 1 / 0), rank=1, world_size=2)
        failed.set()
        with pytest.raises(IncompleteCacheError, match=r"builder 1 of 2, on .*, failed .*ZeroDivisionError"):
            waiting.result()
    monkeypatch.setattr(team, "GRACE_SECONDS", 0)
    assert build(src, cache, rank=0, world_size=2).snapshot == alone.snapshot


def test_a_killed_builder_is_noticed_and_gc_waits_for_a_living_one(src, cache, caplog):
    fill(src, 8)
    code = """import sys, time, prebake
stuck = prebake.encoders.Function("colour", lambda _: print(flush=True) or time.sleep(200))
prebake.build(sys.argv[1], sys.argv[2], encoders=stuck)"""
    command, env = [sys.executable, "-c", code, src, cache], os.environ | {"RANK": "1", "WORLD_SIZE": "2"}
    caplog.set_level("INFO", "prebake")
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as other, ThreadPoolExecutor(2) as pool:
        other.stdout.readline()
        waiting = pool.submit(prebake.build, src, cache, encoders=colour(), rank=0, world_size=2)
        while "waiting for builders 1" not in caplog.text and not waiting.done():
            time.sleep(0.02)
        collecting = pool.submit(collect, cache, unfinished=True)
        time.sleep(1)
        assert not waiting.done()
        assert not collecting.done()
        other.kill()
        with pytest.raises(IncompleteCacheError, match=r"builder 1 of 2, on .*, has died"):
            waiting.result()
        assert collecting.result().freed_bytes > 0


@pytest.mark.servers
def test_under_torchrun(src, cache, tmp_path):
    fill(src, 12)
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 -m prebake"
    command = [sys.executable, *launch.split(), "build", src, cache, "--pixels"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stderr
    snapshot = json.loads(cli("build", src, tmp_path / "one", "--pixels", "--json").stdout)["snapshot"]
    assert result.stdout.count(f"Snapshot {snapshot[:12]}") == result.stdout.count(" 6 entries encoded") == 2


def test_the_command_says_that_a_share_is_done(src, cache):
    fill(src, 4)
    assert "share is done" in cli("build", src, cache, "--pixels", "--rank", 1, "--world-size", 2, "--no-wait").stdout
    assert cli("build", src, cache, "--pixels", "--rank", 2, "--world-size", 2).exit_code == 2
