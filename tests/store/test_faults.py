"""A build, a repair and a gc, stopped at every write, sync, rename and deletion in turn."""

import errno
import io
import os
import random
import shutil
from contextlib import contextmanager, suppress
from itertools import count

import pytest
from support.damage import bake, content, flip
from support.files import assert_same, shards

import prebake
from prebake.errors import StorageError
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.store.storage import local
from prebake.store.storage.local import LocalStorage


class Crash(BaseException):
    pass


@contextmanager
def failing(at, mode):
    """After a crash nothing more reaches the disk. A full disk still allows deletion, and renaming in place."""
    steps, synced, struck = count(), set(), []

    def step(frees=False):
        if next(steps) >= at and not (frees and mode == "full disk"):
            struck.append(True)
            raise OSError(errno.ENOSPC, "No space left on device") if mode == "full disk" else Crash

    class File(io.FileIO):
        def write(self, data):
            fresh = not struck
            try:
                step()
            except BaseException:
                if fresh and mode != "crash":
                    super().write(data[: random.Random(at).randrange(len(data) + 1)])
                raise
            return super().write(data)

    class Spool(io.BytesIO):
        def write(self, data):
            step()
            return super().write(data)

    def fsync(descriptor):
        step()
        synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    def replace(source, target, real=os.replace):
        step()
        assert (os.stat(source).st_ino, os.stat(source).st_size) in synced, "a power cut could empty this file"
        real(source, target)

    def rename(source, target, real=os.rename):
        step(frees=True)
        real(source, target)

    def unlink(path, real=os.unlink):
        if os.path.exists(path) and not str(path).endswith(".lock"):
            step(frees=True)
        real(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "open", lambda path, how: File(path, "x") if how == "xb" else io.FileIO(path), False)
        patch.setattr(LocalStorage, "spool", lambda _: Spool())
        for function in (fsync, replace, rename, unlink):
            patch.setattr(os, function.__name__, function)
        with suppress(Crash, StorageError):
            yield struck


def prepare_build(cache):
    bake(cache, range(3))
    return lambda: bake(cache, range(2, 7), shard_bytes=300)


def prepare_gc(cache):
    bake(cache, range(6))
    bake(cache, range(4, 9))
    return lambda: collect(cache, keep=1)


def prepare_repair(cache):
    bake(cache, range(6))
    flip(shards(cache, "x")[0], -1)
    flip(shards(cache, "text")[0], 50)
    return lambda: verify(cache, repair=True)


def readable(cache):
    opened, found = prebake.open(cache), {}
    for row in range(len(opened)):
        with suppress(prebake.CorruptCacheError):
            found[row] = opened[row]
    return found


@pytest.mark.parametrize("mode", ["crash", "torn write", "full disk"])
@pytest.mark.parametrize("prepare", [prepare_build, prepare_gc, prepare_repair])
def test_stopped_at_every_step(cache, tmp_path, prepare, mode, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    act = prepare(cache)
    start, before, old = shutil.copytree(cache, tmp_path / "start"), readable(cache), prebake.open(cache).snapshot
    act()
    after, undisturbed = readable(cache), verify(cache)
    for at in count():
        shutil.rmtree(cache)
        shutil.copytree(start, cache)
        with failing(at, mode) as struck:
            act()
        assert_same(readable(cache), before if prebake.open(cache).snapshot == old else after)
        assert prepare is prepare_repair or (verify(cache).ok, verify(cache).older) == (True, {})
        act()
        assert_same(readable(cache), after)
        again = verify(cache)
        assert (again.snapshot, again.entries, again.rows, again.damaged) == (
            undisturbed.snapshot,
            undisturbed.entries,
            undisturbed.rows,
            [],
        )
        if not struck:
            break
    assert at > 20


def test_a_disk_that_fills_at_the_fifth_shard(cache, monkeypatch):
    bake(cache, range(100, 103))
    before, write, written = content(cache), LocalStorage.write, []

    def fills(self, name, chunks):
        written.extend([name] * name.startswith("shards"))
        with self.writing(name):
            if len(written) >= 5:
                raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, chunks)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"No space.*finished work is kept"):  # noqa: PT012
        patch.setattr(LocalStorage, "write", fills)
        bake(cache, range(10), shard_bytes=1)
    assert_same(content(cache), before)
    assert sum(bake(cache, range(10)).encoded.values()) == 20 - 4
