"""A build, an update, a repair and a gc, stopped at every write, sync, rename and deletion in turn."""

import errno
import shutil
from contextlib import suppress
from itertools import count

import pytest
from support.damage import bake, content, flip
from support.faults import failing
from support.files import assert_same, shards
from support.windows import STRIDE
from torch import nn

import prebake
from prebake.encoders import Module
from prebake.errors import StorageError
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.store.storage.local import LocalStorage


def prepare_build(cache):
    bake(cache, range(3))
    return lambda: bake(cache, range(2, 7), shard_bytes=300)


def prepare_update(cache):
    """With no source and no model: a row less, another codec, and a column that is made from a stored one."""
    bake(cache, range(3))
    prebake.update(cache, encoders=Module("y", nn.Tanh(), "text"), drop="x")
    return lambda: prebake.update(cache, encoders=Module("z", nn.ReLU(), "y"), exclude="1", codec={"y": "int8"})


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
@pytest.mark.parametrize("prepare", [prepare_build, prepare_update, prepare_gc, prepare_repair])
def test_stopped_at_every_step(cache, tmp_path, prepare, mode):
    act = prepare(cache)
    start, before, old = shutil.copytree(cache, tmp_path / "start"), readable(cache), prebake.open(cache).snapshot
    act()
    after, undisturbed = readable(cache), verify(cache)
    for at in count(step=STRIDE):
        shutil.rmtree(cache)
        shutil.copytree(start, cache)
        with failing(at, mode) as struck:
            act()
        assert_same(readable(cache), before if prebake.open(cache).snapshot == old else after)
        if prepare is not prepare_repair:
            verdict = verify(cache)
            assert (verdict.ok, verdict.older) == (True, {})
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
        if name.startswith("shards"):
            written.append(name)
        with self.writing(name):
            if len(written) >= 5:
                raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, chunks)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match=r"No space.*finished work is kept"):  # noqa: PT012
        patch.setattr(LocalStorage, "write", fills)
        bake(cache, range(10), shard_bytes=1)
    assert_same(content(cache), before)
    assert sum(bake(cache, range(10)).encoded.values()) == 20 - 4
