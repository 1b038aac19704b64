"""`verify --repair` deletes only what fails its checksum."""

import errno
import json
import os
import shutil

import pyarrow as pa
import pytest
from support.damage import bake, content, current, files, flip, forge
from support.files import assert_same, cli, shards
from support.windows import not_on_windows

import prebake
from prebake.errors import StorageError
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.store.format import index, parts
from prebake.store.storage.local import LocalStorage


@pytest.fixture
def built(cache):
    bake(cache, range(3))
    bake(cache, range(2, 7))
    return cache


def rows_of(snapshot):
    digest = json.loads(snapshot.read_text())["content"]["parts"][0]["digest"]
    return snapshot.parent / "parts" / f"{digest}.arrow"


def test_a_file_that_is_not_copied_yet_costs_no_other(built, tmp_path):
    expected = content(built)
    for name in files(built).keys() - {"prebake.json"}:
        (built / name).rename(tmp_path / "late")
        before = files(built)
        verify(built, repair=True)
        after = files(built)
        assert {each: after.get(each) for each in before} == before
        (tmp_path / "late").replace(built / name)
        verdict = verify(built)
        assert (verdict.ok, verdict.older) == (True, {})
        assert_same(content(built), expected)


def test_a_part_that_is_half_copied_goes_and_its_snapshot_stays(built):
    expected, part = content(built), rows_of(current(built))
    data = part.read_bytes()
    part.write_bytes(data[:3])
    name = part.relative_to(built).as_posix()
    verdict = verify(built, repair=True)
    assert (verdict.repaired, verdict.damaged) == ([(name, "removed")], [(name, "the file is missing")])
    assert "let the copy finish" in cli("verify", built, "--repair").stdout
    part.write_bytes(data)
    assert_same(content(built), expected)


def test_an_older_snapshot_that_lacks_its_rows_is_dropped_only_when_asked(built):
    (old,) = set(built.glob("snapshots/*.json")) - {current(built)}
    rows_of(old).unlink()
    verdict = verify(built, repair=True)
    assert (verdict.ok, verdict.older) == (True, {old.stem: 7})
    before = files(built)
    assert "`gc --keep 1` drops that snapshot" in cli("gc", built, "--unfinished").stderr
    assert files(built) == before
    assert collect(built, keep=1).snapshots_dropped == [old.stem]
    assert verify(built).older == {}


def test_a_lost_manifest_names_the_newest_snapshot_though_its_rows_are_yet_to_come(built):
    newest = current(built)
    rows_of(newest).unlink()
    (built / "prebake.json").unlink()
    verify(built, repair=True)
    assert current(built) == newest


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_a_file_that_cannot_be_looked_at_is_not_missing(built, monkeypatch, code):
    monkeypatch.setattr("prebake.store.storage.stale.PAUSES", (0,))
    before, stat = files(built), os.stat
    for name in (name for name in before if not name.startswith("memo/")):  # which is disposable

        def failing(path, name=name, **options):
            if str(path).replace(os.sep, "/").endswith(name):
                raise OSError(code, os.strerror(code))
            return stat(path, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", failing)
            with pytest.raises(StorageError, match=os.strerror(code)):
                verify(built, repair=True)
        assert files(built) == before


@pytest.mark.parametrize("error", [ValueError("a limit"), OverflowError(), RecursionError(), MemoryError()], ids=repr)
def test_a_librarys_failure_is_not_damage(built, monkeypatch, error):
    def failing(*_):
        raise error

    before = files(built)
    for module, name in ((parts, "mapped"), (index, "mapped"), (pa.ipc, "open_file"), (parts, "check_rows")):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, failing)
            assert not passes(built)
        assert files(built) == before


def passes(cache):
    try:
        return verify(cache, repair=True).ok
    except (prebake.InputError, MemoryError):
        return False


def test_a_snapshot_that_is_whole_but_does_not_fit_its_rows_stays(built):
    body = json.loads(current(built).read_text())
    body["content"]["parts"][0]["splits"][0] += 1
    forge(built, body)
    before = files(built)
    assert "cannot be used" in verify(built, repair=True).damaged[0][1]
    with pytest.raises(prebake.CorruptCacheError, match="No checksum fails"):
        collect(built, keep=1)
    assert files(built) == before


@not_on_windows("needs links")
def test_a_link_to_a_file_that_is_out_of_reach_stays(built, tmp_path):
    for path in (built / "prebake.json", current(built), rows_of(current(built)), shards(built)[0]):
        shutil.move(path, tmp_path / "unmounted")
        path.symlink_to(tmp_path / "mounted")
        assert not verify(built, repair=True).ok
        assert path.is_symlink()
        shutil.move(tmp_path / "unmounted", path)
    assert verify(built).ok


def test_bytes_that_are_spoilt_once_on_their_way_condemn_nothing(built, monkeypatch):
    flip(shards(built, "text")[0], -1)
    verify(shutil.copytree(built, built.with_name("undisturbed")), repair=True)
    expected = {name: data for name, (data, _) in files(built.with_name("undisturbed")).items()}
    read, reads, at = LocalStorage.read, [], 0

    def spoiling(self, name, *span):
        data = read(self, name, *span)
        reads.append(name)
        return data[:-2] + bytes([data[-2] ^ 1, data[-1]]) if len(reads) == at else data

    monkeypatch.setattr(LocalStorage, "read", spoiling)
    while len(reads) >= at:
        at += 1
        reads.clear()
        copy = shutil.copytree(built, built.with_name(str(at)))
        cli("verify", copy, "--repair")
        if len(reads) >= at:
            verify(copy, repair=True)
            assert {name: data for name, (data, _) in files(copy).items()} == expected
    assert at > 30
