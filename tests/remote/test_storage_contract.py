"""What holds for every kind of storage."""

import pickle
import threading
import time
import uuid
from pathlib import Path

import pytest
from support.files import python

from prebake.store.storage import locks
from prebake.store.storage.locate import storage_at

pytestmark = pytest.mark.servers


@pytest.fixture(params=["folder", "memory", "s3"])
def storage(request, tmp_path, bucket):
    return storage_at({"folder": tmp_path, "memory": f"memory://{uuid.uuid4().hex}", "s3": bucket}[request.param])


def test_files_are_written_listed_read_and_deleted(storage):
    assert (storage.names("index"), storage.exists("index/a")) == ([], False)
    storage.write("index/a", iter([b"0123", b"456789"]))
    storage.write("index/ab", [b""])
    assert (storage.names("index"), "index" in storage.names()) == (["a", "ab"], True)
    assert (storage.is_file("index/a"), storage.is_file("index"), storage.size("index/a")) == (True, False, 10)
    ranges = {(0, -1): b"0123456789", (3, 4): b"3456", (8, 5): b"89", (12, 2): b"", (4, 0): b"", (7, -1): b"789"}
    assert {each: storage.read("index/a", *each) for each in ranges} == ranges
    for content in (b"0123456789", b"9876543210"):
        storage.ensure("index/a", content)
        assert storage.load("index/a", lambda path: Path(path).read_bytes()) == content
    assert pickle.loads(pickle.dumps(storage)).read("index/ab") == b""
    for _ in range(2):
        storage.delete("index/a")
    for attempt in (storage.read, storage.size, lambda name: storage.read(name, 1, 2), lambda x: storage.load(x, str)):
        with pytest.raises(FileNotFoundError):
            attempt("index/a")


def test_a_write_that_fails_leaves_nothing(storage):
    def chunks():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        storage.write("shards/a", chunks())
    assert storage.names("shards") == []


def test_the_lock_admits_one_at_a_time(storage):
    events = []

    def hold(own):
        with own.lock():
            events.append("in")
            time.sleep(0.05)
            events.append("out")

    threads = [threading.Thread(target=hold, args=(storage_at(storage.label),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert events == ["in", "out"] * 4


def test_a_dead_process_does_not_keep_a_remote_lock(bucket):
    hold = "import os, sys; from prebake.store.storage.locate import storage_at\n"
    hold += "with storage_at(sys.argv[1]).lock(): os._exit(0)"
    python(hold, bucket)
    storage = storage_at(bucket)
    (left,) = storage.names("tmp")
    with storage.lock():
        assert left not in storage.names("tmp")


def test_a_holder_on_another_machine_keeps_the_lock_until_it_falls_silent(bucket, monkeypatch):
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "SILENCE_SECONDS", 1.0)
    storage, entered = storage_at(bucket), threading.Event()

    def enter():
        with storage.lock():
            entered.set()

    with locks.Beacon(storage, "lock", machine="elsewhere") as other:
        (thread := threading.Thread(target=enter)).start()
        assert not entered.wait(2)
        other._stop.set()
        assert entered.wait(60)
    thread.join()
