"""A cache on a file system that other machines change too, or that has no locks."""

import builtins
import errno
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.windows import not_on_windows

import prebake
from prebake.errors import StorageError
from prebake.store.read import positioned
from prebake.store.storage import locks, stale
from prebake.store.storage.disk_cache import DiskCache
from prebake.store.storage.file_locks import locks_stay_local
from prebake.store.storage.local import LocalStorage
from prebake.store.storage.locks import Beacon, Watcher

needs_flock = not_on_windows("Windows locks files by other means")
needs_mounts = pytest.mark.skipif(sys.platform != "linux", reason="these are Linux's mount options")


@pytest.fixture
def storage(tmp_path):
    return LocalStorage(tmp_path)


@pytest.fixture(params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(getattr(errno, request.param), "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)


def mount(monkeypatch, options):
    mounts = [SimpleNamespace(mountpoint=str(place), opts=own) for place, own in options]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)


def fail_at_first(monkeypatch, module, name, code, times):
    real, failures = getattr(module, name), [OSError(code, "not now")] * times

    def call(path, *arguments, **options):
        if failures and "builder-" in str(path):
            raise failures.pop()
        return real(path, *arguments, **options)

    monkeypatch.setattr(module, name, call)
    monkeypatch.setattr(stale, "PAUSES", (0,) * 3)
    return failures


def holders(storage):
    events = []

    def hold(_):
        with storage.lock(quiet=True):
            events.append("in")
            time.sleep(0.03)
            events.append("out")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(hold, range(3)))
    return events


def test_a_beacon_that_grows_as_it_is_read_is_alive(storage, monkeypatch):
    with Beacon(storage, "builder") as beacon:
        size = storage.size
        monkeypatch.setattr(storage, "size", lambda name: (size(name), beacon.update(shares=[1, 2]))[0])
        (seen,) = Watcher(storage, "builder").look().values()
    assert (seen.dead, seen.facts["shares"]) == (False, [1, 2])


@pytest.mark.parametrize(("module", "name"), [(builtins, "open"), (os, "stat")])
@pytest.mark.parametrize("code", [errno.ESTALE, *([errno.EACCES] if sys.platform == "win32" else [])])
def test_a_read_is_tried_again_while_its_file_is_replaced(storage, monkeypatch, module, name, code):
    with Beacon(storage, "builder"):
        failures = fail_at_first(monkeypatch, module, name, code, 3)
        (seen,) = Watcher(storage, "builder").look().values()
    assert (seen.dead, failures) == (False, [])


def test_a_loader_opens_a_shard_again_when_its_handle_goes_stale(cache, monkeypatch):
    prebake.build(prebake.sources.Tensors({"x": torch.arange(256.0).view(4, 64)}), cache)
    real, seen = positioned._read, []

    def read(file, *arguments):
        seen.append(file)
        if file is seen[0]:
            raise OSError(errno.ESTALE, "Stale file handle")
        real(file, *arguments)

    monkeypatch.setattr(positioned, "_read_cached", lambda *_: False)
    monkeypatch.setattr(positioned, "_read", read)
    (batch,) = prebake.Loader(prebake.open(cache), 4, shuffle=False, read="pread")
    assert torch.equal(batch["x"], torch.arange(256.0).view(4, 64))


@pytest.mark.parametrize(("code", "times"), [(errno.ESTALE, 4), (errno.EIO, 1)])
def test_a_lasting_fault_is_an_error_and_no_death(storage, monkeypatch, code, times):
    with Beacon(storage, "builder") as beacon:
        fail_at_first(monkeypatch, builtins, "open", code, times)
        with pytest.raises(StorageError, match="cannot be read"):
            Watcher(storage, "builder").sweep()
        assert storage.exists(beacon.name)


def test_a_process_that_has_ended_is_known_before_and_after_it_is_reaped():
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as process:
        assert not locks._has_ended(process.pid)
        process.kill()
        deadline = time.monotonic() + 30
        while not locks._has_ended(process.pid):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert locks._has_ended(process.pid)
    assert locks._has_ended(1 << 70)


@needs_flock
@pytest.mark.usefixtures("no_flock")
class TestWithoutFlock:
    def test_a_cache_is_built(self, cache):
        source = prebake.sources.Tensors({"x": torch.arange(8.0).view(4, 2)})
        for rank in range(2):
            prebake.build(source, cache, rank=rank, world_size=2, wait=False)
        assert prebake.build(source, cache).encoded == {"x": 0}
        assert (prebake.open(cache)[3]["x"].tolist(), os.listdir(cache / "tmp")) == ([6, 7], [])

    def test_the_lock_admits_one_at_a_time(self, storage):
        assert holders(storage) == ["in", "out"] * 3

    def test_a_holder_on_another_machine_loses_the_lock_by_silence(self, storage, monkeypatch):
        monkeypatch.setattr(locks, "SILENCE_SECONDS", 0.2)
        storage.write("tmp/lock-0.json", [json.dumps({"machine": "elsewhere", "pid": 1}).encode()])
        started = time.monotonic()
        with storage.lock():
            assert time.monotonic() - started > 0.2
            assert not storage.exists("tmp/lock-0.json")

    def test_local_copies_are_fetched_once_and_evicted(self, tmp_path):
        copies, fetched = DiskCache(tmp_path, 15), []

        def use(key):
            def fetch(path):
                fetched.append(key)
                time.sleep(0.03)
                Path(path).write_text(key * 10)

            return copies.use(key, lambda: 10, fetch, lambda path: Path(path).read_text())

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(use, "aaa")) == ["a" * 10] * 3
        assert (use("b"), fetched, len(list(tmp_path.glob("*.copy")))) == ("b" * 10, ["a", "b"], 1)


@needs_mounts
def test_writers_are_kept_apart_where_each_machine_has_its_own_locks(storage, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    mount(monkeypatch, [("/", "rw"), (storage.root.resolve(), "rw,localflock")])
    assert holders(storage) == ["in", "out"] * 3


@needs_mounts
def test_the_nearest_mount_says_whether_locks_stay_local(monkeypatch):
    mounts = [("/", "rw"), ("/a", "rw"), ("/a", "rw,nolock,local_lock=all"), ("/a/b", "rw,local_lock=none")]
    mount(monkeypatch, mounts)
    assert [locks_stay_local(Path(path)) for path in ("/a/cache", "/a/b/cache", "/ab")] == [True, False, False]
