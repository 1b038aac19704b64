"""`gc --keep` frees space on a disk that has none."""

import errno
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count

import pytest
from support.damage import content, numbers
from support.files import assert_same, cli, shards, tree

import prebake
from prebake import encoders
from prebake.errors import StorageError
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.store.storage.local import LocalStorage

ROW = 64_000


def build(cache, values):
    wide = encoders.Function("wide", lambda x: x.repeat(1, ROW // 64), "x")
    prebake.build(numbers(values), cache, encoders=wide, shard_bytes=4 * ROW)


def size(cache):
    return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())


@pytest.fixture
def crowded(cache):
    """Of 20 wide entries in five shards, one shard's are all dead, and the rest keep 1, 2, 3 and 4."""
    build(cache, range(20))
    build(cache, [4, 8, 9, 12, 13, 14, 16, 17, 18, 19])
    assert len(shards(cache, "wide")) == 5
    return cache


def limit(monkeypatch, cache, capacity, code=errno.ENOSPC):
    write = LocalStorage.write

    def limited(self, name, chunks):
        data = b"".join(chunks)
        with self.writing(name):
            if size(cache) + len(data) > capacity:
                raise OSError(code, os.strerror(code))
        write(self, name, [data])

    monkeypatch.setattr(LocalStorage, "write", limited)


def test_each_shard_makes_room_for_the_next(crowded, monkeypatch):
    expected, before = content(crowded), size(crowded)
    limit(monkeypatch, crowded, before)
    done = collect(crowded, keep=1)
    assert (before - size(crowded)) // ROW == 10
    assert done.freed_bytes == pytest.approx(before - size(crowded), rel=0.02)
    assert (verify(crowded).ok, verify(crowded).entries) == (True, 20)
    assert_same(content(crowded), expected)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_where_nothing_can_be_written_dead_shards_go_and_the_rest_waits(crowded, monkeypatch, code):
    expected, before = content(crowded), size(crowded)
    with monkeypatch.context() as patch:
        limit(patch, crowded, 0, code)
        result = cli("gc", crowded, "--keep", 1)
    assert (result.exit_code, "no room to compact 5 shards" in result.stdout) == (0, True)
    assert (before - size(crowded)) // ROW == 4
    assert_same(content(crowded), expected)
    done = collect(crowded)
    assert (done.shards_left, done.unfinished_bytes, verify(crowded).entries) == (0, 0, 20)
    assert [len(list(crowded.glob(each))) for each in ("snapshots/*.*", "snapshots/parts/*")] == [1, 2]
    assert_same(content(crowded), expected)


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_on_a_full_disk_loses_nothing(crowded, tmp_path, monkeypatch):
    def mortal(real):
        def call(*arguments):
            if next(steps) >= at:
                raise Killed
            return real(*arguments)

        return call

    expected, start = content(crowded), shutil.copytree(crowded, tmp_path / "start")
    limit(monkeypatch, crowded, size(crowded))
    for at in count():
        shutil.rmtree(crowded)
        shutil.copytree(start, crowded)
        steps = count()
        with monkeypatch.context() as patch, suppress(Killed):
            for name in ("write", "delete", "rename"):
                patch.setattr(LocalStorage, name, mortal(getattr(LocalStorage, name)))
            collect(crowded, keep=1)
        verdict = verify(crowded)
        assert (verdict.ok, verdict.older) == (True, {})
        assert_same(content(crowded), expected)
        assert collect(crowded, keep=1).unfinished_bytes == 0
        assert verify(crowded).entries == 20
        if next(steps) <= at:
            break
    assert at > 15


def test_a_disk_too_full_for_a_rename(crowded, monkeypatch):
    def rename(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "rename", rename)
    collect(crowded, keep=1)
    assert (verify(crowded).ok, verify(crowded).entries) == (True, 20)


def test_another_failure_is_not_taken_for_a_full_disk(crowded, monkeypatch):
    limit(monkeypatch, crowded, 0, errno.EIO)
    with pytest.raises(StorageError, match="cannot be written"):
        collect(crowded, keep=1)


_ON_A_FULL_DISK = """
mount -t tmpfs -o size=2m tmpfs "$1" || exit 77
cp -r "$2" "$1/cache"
cat /dev/zero > "$1/filler"
test "$(stat -f -c %a "$1")" = 0 && "$0" -m prebake gc "$1/cache" --keep 1 --json && cp -r "$1/cache" "$3"
"""


def test_a_real_disk_with_not_a_byte_free(crowded, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    disk, after = tmp_path / "disk", tmp_path / "after"
    disk.mkdir()
    command = ["unshare", "-rm", "sh", "-c", _ON_A_FULL_DISK, sys.executable, disk, crowded, after]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    if result.returncode == 77:
        pytest.skip("needs to mount a tmpfs")
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["snapshots_dropped"]) == 1
    assert (size(crowded) - size(after)) // ROW == 10
    assert not [name for name in tree(after) if name.startswith("tmp")]
    assert verify(after).ok
    assert_same(content(after), content(crowded))
