"""Worker processes and Ray give what one process gives."""

import _thread
import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import ExitStack

import psutil
import pytest
import torch
from support import models
from support.changes import patched_forward
from support.files import assert_same, cli, fill, put, rows, shards
from support.functions import colour, letters
from support.layouts import SOURCES

import prebake
from prebake import IncompleteCacheError, InputError, encoders
from prebake.builder.executors.workers import packed
from prebake.errors import EncoderError
from prebake.sources.base import Scan
from prebake.sources.detect import as_source
from prebake.sources.inputs import Home, preloaded

RAY = pytest.param("ray", marks=[pytest.mark.servers, pytest.mark.filterwarnings("ignore::ResourceWarning")])


@pytest.fixture(scope="module")
def running_ray():
    from prebake.builder.executors.ray import local_ray

    with ExitStack() as stack:
        stack.enter_context(local_ray())
        yield
        # An old Ray does not wait for the processes that it stops, which would fail whichever test came next.
        with warnings.catch_warnings(action="ignore", category=ResourceWarning):
            stack.close()
            gc.collect()


def recorded(log, then=None):
    """Notes each process and picture that it sees."""

    def encode(image):
        with open(log, "a") as file:
            file.writelines(f"{os.getpid()} {int(each.sum())}\n" for each in image)
        if then:
            then()
        return image.float().mean((2, 3))

    return encoders.Function("colour", encode)


def calls(log):
    return [line.split() for line in log.read_text().splitlines()]


@pytest.mark.parametrize("executor", ["local", RAY])
def test_two_workers_give_what_one_process_gives(src, tmp_path, saved, executor, request, monkeypatch):
    """They also check a named model against what a patched one stored, and on Ray the cluster does the hashing."""
    fill(src, 3, (32, 32))
    prebake.build(src, tmp_path / "one", encoders=encoders.Text(patched_forward(models.t5()), models.word_tokenizer()))
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    fill(src, 70, (32, 32))
    put(src / "copy.png", 3, (32, 32), caption="photo 3\nanother")
    put(src / "wide.png", 1, (64, 16), caption="wide")
    (src / "cut.png").write_bytes((src / "000.png").read_bytes()[:900])
    named = [encoders.Latents(saved / "vae", precision="fp32"), encoders.Text(saved / "t5", precision="fp32")]
    chosen = [*named, letters("letters"), recorded(tmp_path / "log")]
    options = {"encoders": chosen, "size": prebake.Buckets(32, 16), "flip": True, "val": 5}
    two = {"device": "cpu,cpu"}
    with monkeypatch.context() as patch:
        if executor == "ray":
            request.getfixturevalue("running_ray")
            two = {"executor": "ray", "workers": 2, "device": "cpu"}
            patch.setattr("prebake.builder.executors.ray._WORTH_THE_CLUSTER", 0)
            patch.setattr("prebake.builder.executors.ray._MOST_CALLS", 1)
            patch.setattr("prebake.builder.hashing.make_record", None)
        spread = prebake.build(src, tmp_path / "two", **options, **two)
    assert len(calls(tmp_path / "log")) == spread.encoded["colour"] == 142
    assert spread.reasons["text"] == {"behaviour changed": 73}
    assert str(os.getpid()) not in (pids := {pid for pid, _ in calls(tmp_path / "log")})
    assert len(pids) == 2 or executor == "ray"  # an actor that starts late may find nothing left
    assert spread == prebake.build(src, tmp_path / "one", **options)
    assert_same(rows(tmp_path / "two"), rows(tmp_path / "one"), atol=5e-3, rtol=5e-3)


def test_a_patch_that_does_not_reach_the_workers_is_an_error(src, cache, monkeypatch, one_process):
    fill(src, 2)
    model = models.t5()
    monkeypatch.setattr(type(model.encoder.block[0].layer[1]), "forward", lambda self, states: states.roll(1, -1))
    with pytest.raises(InputError, match="the workers' copy of the model gives other values"):
        prebake.build(src, cache, encoders=encoders.Text(model, models.word_tokenizer()), **one_process)
    assert not shards(cache)


@pytest.mark.parametrize("executor", ["local", RAY])
def test_a_failure_in_a_worker_is_the_builds_error(src, cache, executor, request, one_process):
    fill(src, 4)
    options = one_process
    if executor == "ray":
        request.getfixturevalue("running_ray")
        options = {"executor": "ray", "workers": 1, "device": "cpu"}
    with pytest.raises(EncoderError, match=r"broken failed on 00.\.png.*ZeroDivisionError"):
        prebake.build(src, cache, encoders=encoders.Function("broken", lambda _: 1 / 0), **options)


@pytest.mark.parametrize("executor", ["local", RAY])
def test_a_killed_worker_costs_only_its_unsealed_shard(src, cache, tmp_path, executor, request):
    fill(src, 24, (16, 16))
    log, once = tmp_path / "log", tmp_path / "killed"

    def die():
        own = [pid for pid, *_ in map(str.split, log.read_text().splitlines()) if pid == str(os.getpid())]
        time.sleep(0.05)
        if len(own) >= 8 and not os.path.lexists(once):
            os.mkdir(once)
            os.kill(os.getpid(), 9)

    options = {"encoders": recorded(log, die), "batch_size": 1, "shard_bytes": 200, "device": "cpu"}
    if executor == "ray":
        request.getfixturevalue("running_ray")
        assert prebake.build(src, cache, executor="ray", workers=1, **options).encoded == {"colour": 24}
    else:
        with pytest.raises(EncoderError, match=r"worker on cpu ended with status -?9"):
            prebake.build(src, cache, workers=2, **options)
        prebake.build(src, cache, **options)
    assert once.exists()
    assert 24 < len(calls(log)) <= 24 + (3 if executor == "ray" else 7)
    prebake.build(src, tmp_path / "one", encoders=colour())
    assert_same(rows(cache), rows(tmp_path / "one"))


@pytest.mark.servers
def test_the_command_starts_a_local_ray(src, tmp_path):
    fill(src, 5)
    command = [sys.executable, "-m", "prebake", "build", "src", "cache", "--pixels", "--executor", "ray", "--json"]
    command += ["--workers", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stderr
    assert (json.loads(result.stdout)["encoded"], len(rows(tmp_path / "cache"))) == ({"pixels": 5}, 5)


def test_a_loaded_model_gives_its_hidden_states_in_a_worker_that_ignores_sigterm(src, tmp_path, one_process):
    fill(src, 2)
    deaf = recorded(tmp_path / "log", lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    prebake.build(
        src, tmp_path / "two", encoders=[encoders.Features(models.vision("dinov2"), layer=-2), deaf], **one_process
    )
    prebake.build(src, tmp_path / "one", encoders=[encoders.Features(models.vision("dinov2"), layer=-2), colour()])
    assert_same(rows(tmp_path / "two"), rows(tmp_path / "one"), atol=2e-3, rtol=2e-3)


def test_workers_that_cannot_see_the_cache_say_so(src, tmp_path, one_process):
    fill(src, 1)
    with pytest.raises(InputError, match="a worker cannot see it"):
        prebake.build(src, f"memory://{tmp_path.name}", encoders=colour(), **one_process)


def test_ctrl_c_makes_the_workers_seal_and_end(src, cache, tmp_path):
    fill(src, 40, (16, 16))
    log = tmp_path / "log"

    def interrupt():
        while not log.exists() or len(calls(log)) < 6:
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        prebake.build(src, cache, encoders=recorded(log, lambda: time.sleep(0.2)), workers=2, batch_size=1)
    for pid in {pid for pid, _ in calls(log)}:
        assert not psutil.pid_exists(int(pid))
    with pytest.raises(IncompleteCacheError):
        prebake.open(cache)
    assert prebake.build(src, cache, encoders=colour()).reused["colour"] >= len(calls(log)) - 2


@pytest.mark.parametrize("kind", [*SOURCES, "scenes"])
def test_every_sources_inputs_can_be_sent(src, kind):
    source = prebake.scenes.Scenes(2, width=8, height=8, processes=1) if kind == "scenes" else SOURCES[kind](src)
    columns = next(as_source(source)._scan(Scan())).inputs
    for name, sent in pickle.loads(packed(preloaded(columns, [Home.OBJECT]))).items():
        ours, theirs = columns[name].inputs()[1].load(), sent.inputs()[1].load()
        assert ours == theirs if isinstance(ours, bytes) else ours.digest() == theirs.digest()


def test_nothing_is_started_without_work_and_wrong_calls_are_explained(src, cache, monkeypatch):
    fill(src, 2)
    lock = threading.Lock()
    locked = encoders.Function("colour", lambda image: lock and image)
    with pytest.raises(InputError, match="cannot be sent to the workers"):
        prebake.build(src, cache, encoders=locked, workers=2)
    prebake.build(src, cache, encoders=locked, device="all")
    for starter in ("processes.ProcessPool", "ray.session"):
        monkeypatch.setattr(f"prebake.builder.executors.{starter}", None)
    for options in ({"workers": 2}, {"executor": "ray"}):
        assert prebake.build(src, cache, encoders=locked, **options).committed
    assert len(shards(cache)) == 1
    for options, message in [
        ({"device": "cpu,cuda:99"}, "'cuda:99' is not available"),
        ({"device": ["cpu", "cpu"], "workers": 1}, "need one each"),
        ({"executor": "ray", "device": "cuda:0"}, "Ray assigns the GPUs"),
    ]:
        with pytest.raises(InputError, match=message):
            prebake.build(src, cache, encoders=locked, **options)
    assert cli("build", src, cache, "--executor", "spark").exit_code == 2


@pytest.mark.cuda
def test_a_worker_on_each_gpu(src, tmp_path, saved):
    fill(src, 8)
    options = {"encoders": encoders.Latents(saved / "vae", precision="fp32")}
    prebake.build(src, tmp_path / "gpus", device="all", workers=max(2, torch.cuda.device_count()), **options)
    prebake.build(src, tmp_path / "cpu", device="cpu", **options)
    assert_same(rows(tmp_path / "gpus"), rows(tmp_path / "cpu"), atol=2e-2, rtol=2e-2)
