"""Real signals to real processes, and encoders that fail."""

import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from support.files import assert_same, fill, rows, shards
from support.functions import colour
from support.windows import not_on_windows

import prebake
from prebake import encoders
from prebake.errors import EncoderError
from prebake.store.format import writer

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, SIGTERM from outside is the hard kill
STALLING = """
import pathlib, sys, time, prebake
calls = []
def colour(image):
    calls.append(1)
    if len(calls) > 10:
        pathlib.Path(sys.argv[3]).touch()
        time.sleep(60)
    return image.float().mean((2, 3))
encoder = prebake.encoders.Function("colour", colour)
prebake.build(sys.argv[1], sys.argv[2], encoders=encoder, batch_size=2, shard_bytes=int(sys.argv[4]))
"""


def stop_midway(src, cache, number, shard_bytes):
    """Signal a build once it has encoded 20 rows."""
    stalled = src.parent / "stalled"
    command = [sys.executable, "-c", STALLING, src, cache, stalled, str(shard_bytes)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not stalled.exists():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(30) != 0


class TestSignals:
    def test_a_rerun_after_kill_9_does_only_the_rest(self, src, cache, tmp_path):
        fill(src, 40)
        stop_midway(src, cache, KILL, 200)
        with pytest.raises(prebake.IncompleteCacheError, match="has not finished"):
            prebake.open(cache)
        report = prebake.build(src, cache, encoders=colour())
        assert 6 <= report.reused["colour"] <= 20
        assert report.encoded["colour"] == 40 - report.reused["colour"]
        assert report.snapshot == prebake.build(src, tmp_path / "fresh", encoders=colour()).snapshot
        assert_same(rows(cache), rows(tmp_path / "fresh"))

    @not_on_windows("one process cannot send these to another")
    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_a_polite_signal_seals_all_finished_work_and_keeps_the_last_snapshot(self, src, cache, number):
        fill(src, 40)
        prebake.build(src, cache, encoders=encoders.Pixels())
        before = rows(cache)
        stop_midway(src, cache, number, 1 << 30)
        assert_same(rows(cache), before)
        assert prebake.build(src, cache, encoders=colour()).reused == {"colour": 20}


def test_a_shard_is_sealed_on_time_while_the_model_is_busy(src, cache, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_SECONDS", 0.01)
    fill(src, 2)
    calls = []

    def waits_for_the_first_shard(image):
        deadline = time.monotonic() + 20
        while calls and not shards(cache) and time.monotonic() < deadline:
            time.sleep(0.01)
        calls.append(len(shards(cache)))
        return image[:, 0, 0, 0]

    prebake.build(src, cache, encoders=encoders.Function("x", waits_for_the_first_shard), batch_size=1)
    assert calls == [0, 1]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_the_batch_halves_on_out_of_memory(src, cache, tmp_path, error):
    fill(src, 20)
    sizes = []

    def greedy(image):
        sizes.append(len(image))
        if len(image) > 2:
            raise error
        return image.float().mean((2, 3))

    prebake.build(src, cache, encoders=encoders.Function("colour", greedy), batch_size=16)
    assert sizes == [16, 8, 4] + [2] * 10
    prebake.build(src, tmp_path / "fresh", encoders=colour())
    assert_same(rows(cache), rows(tmp_path / "fresh"))


@pytest.mark.parametrize(("error", "words"), [(KeyError("boom"), "KeyError"), (MemoryError(), "smaller size")])
def test_an_encoder_that_always_raises_commits_nothing(src, cache, error, words):
    fill(src, 6)
    threads = threading.active_count()

    def broken(image):
        raise error

    with pytest.raises(EncoderError, match=rf"broken failed on 000\.png.*{words}"):
        prebake.build(src, cache, encoders=encoders.Function("broken", broken))
    assert threading.active_count() == threads
    with pytest.raises(prebake.IncompleteCacheError):
        prebake.open(cache)


def test_a_build_works_off_the_main_thread(src, cache):
    fill(src, 2)
    thread = threading.Thread(target=prebake.build, args=(src, cache), kwargs={"encoders": colour()})
    thread.start()
    thread.join()
    assert len(prebake.open(cache)) == 2
