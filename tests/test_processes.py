import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import pooled
from support.windows import WINDOWS, not_on_windows

from prebake import _processes
from prebake._processes import PoolClosed, ProcessEnded, ProcessPool

KILLED = 9 if WINDOWS else -9


@pytest.fixture(scope="module")
def pool():
    with ProcessPool(1, env={"POOLED": "yes"}) as pool:
        yield pool


def assert_gone(pid):
    assert not psutil.pid_exists(pid)


def assert_arrays_survive(pool):
    random = np.random.default_rng(0)
    large = random.integers(0, 256, (3000, 1000, 3), np.uint8)
    read_only = np.frombuffer(random.bytes(10_000), np.float16)
    many = list(random.random((1100, 600)))  # more than one read can fill
    sent = [large, large[::2, :, 1], read_only, read_only[:3], np.empty((0, 3)), *many]
    for before, after in zip(sent, pool.call(pooled.echo, sent), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
        assert after.flags.writeable


def test_arrays_come_back_equal_and_writable(pool):
    assert_arrays_survive(pool)


def test_replies_come_by_pipe_where_sockets_cannot_scatter(monkeypatch):
    monkeypatch.setattr(_processes, "_SOCKETS_SCATTER", False)
    with ProcessPool(1) as pool:
        assert_arrays_survive(pool)
        with pytest.raises(ProcessEnded):
            pool.call(os._exit, 3)


@not_on_windows("Windows has no sessions")
def test_a_process_has_its_own_session(pool):
    assert pool.call(os.getsid, 0) == pool.call(os.getpid) != os.getpid()


def test_a_process_has_the_environment_and_no_torch(pool):
    assert pool.call(os.getenv, "POOLED") == "yes"
    assert not pool.call(pooled.has_imported, "torch")


def test_errors_are_raised_here_and_the_process_lives_on(pool, tmp_path):
    pid = pool.call(os.getpid)
    with pytest.raises(FileNotFoundError) as caught:
        pool.call(os.stat, str(tmp_path / "absent"))
    assert caught.value.filename == str(tmp_path / "absent")
    with pytest.raises(RuntimeError, match=r"^Fussy: this and that$") as caught:
        pool.call(pooled.fail_fussily)
    assert "in fail_fussily" in str(caught.value.__cause__)
    with pytest.raises(TypeError, match="pickle"):
        pool.call(threading.Lock)
    assert pool.call(os.getpid) == pid


def test_progress_arrives_in_order_on_the_calling_thread(pool):
    seen = []
    result = pool.call(pooled.count_to, 3, on_progress=lambda count: seen.append((count, threading.get_ident())))
    assert result == "counted"
    assert seen == [(count, threading.get_ident()) for count in (1, 2, 3)]
    assert pool.call(pooled.count_to, 3) == pooled.count_to(3) == "counted"


def test_a_process_that_dies_is_replaced(pool):
    pid = pool.call(os.getpid)
    with pytest.raises(ProcessEnded) as caught:
        pool.call(os.kill, pid, 9)
    assert caught.value.status == KILLED
    assert pool.call(os.getpid) != pid


def test_an_interrupted_call_unwinds_its_process_and_leaves_no_stale_reply(pool, tmp_path):
    def interrupt(pid):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pool.call(pooled.work_until_stopped, tmp_path / "sealed", on_progress=interrupt)
    assert (tmp_path / "sealed").exists()
    assert pool.call(pooled.echo, "next") == "next"


def test_processes_start_only_when_needed_and_threads_get_their_own_answers():
    with ProcessPool(2) as pool, ThreadPoolExecutor(6) as threads:
        assert len({pool.call(os.getpid) for _ in range(5)}) == 1
        assert list(threads.map(lambda number: pool.call(pooled.echo, number), range(200))) == list(range(200))
        pids = set(threads.map(lambda _: pool.call(os.getpid), range(200)))
    assert len(pids) <= 2
    for pid in pids:
        assert_gone(pid)


def test_closing_unwinds_busy_processes_and_wakes_every_caller(tmp_path):
    pool = ProcessPool(2)
    started = queue.SimpleQueue()
    with ThreadPoolExecutor(3) as threads:
        calls = [
            threads.submit(pool.call, pooled.work_until_stopped, tmp_path / name, on_progress=started.put)
            for name in "abc"
        ]
        pids = {started.get(timeout=30), started.get(timeout=30)}
        pool.close()
        assert len(list(tmp_path.iterdir())) == len(pids) == 2
        for pid in pids:
            assert_gone(pid)
        for call in calls:
            assert isinstance(call.exception(timeout=30), PoolClosed)
    pool.close()
    with pytest.raises(PoolClosed):
        pool.call(os.getpid)


def test_a_busy_process_unwinds_when_its_parent_is_killed(tmp_path):
    script = f"""import os, sys
sys.path[:] = {sys.path!r}
from support import pooled
from prebake._processes import ProcessPool
ProcessPool(1).call(pooled.work_until_stopped, sys.argv[1], on_progress=lambda _: os.kill(os.getpid(), 9))"""
    # Its standard error is shared with the child, so this returns once both have ended.
    parent = subprocess.run([sys.executable, "-c", script, tmp_path / "sealed"], stderr=subprocess.PIPE, timeout=30)
    assert (parent.returncode, parent.stderr) == (KILLED, b"")
    assert (tmp_path / "sealed").exists()


def test_output_and_warnings_go_to_standard_error(capfd):
    with ProcessPool(1) as pool:
        assert pool.call(pooled.chatter) == ""
    output = capfd.readouterr()
    assert output.out == ""
    assert sorted(output.err.splitlines()) == ["printed", "warned"]


def test_a_default_timeout_for_sockets_does_not_cut_a_call_short():
    socket.setdefaulttimeout(0.001)
    try:
        with ProcessPool(1) as pool:
            assert pool.call(time.sleep, 0.05) is None
    finally:
        socket.setdefaulttimeout(None)
