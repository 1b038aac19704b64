"""A look without the lock gives a right answer, at whichever of its steps a build and a gc fall."""

import os
import shutil
from itertools import count

import pytest
from support.damage import bake, flip
from support.files import cli, shards
from support.windows import not_on_windows

from prebake.maintenance.gc import collect
from prebake.maintenance.info import describe
from prebake.store.storage.local import LocalStorage


def check_gc(cache, ids, caplog):
    done = collect(cache, keep=1, dry_run=True)
    assert (done.snapshots_kept, done.snapshots_dropped) in [([ids[1]], [ids[0]]), ([ids[2]], [])]


def check_info(cache, ids, caplog):
    described = describe(cache)
    assert (described["snapshot"], described["rows"]) in [(ids[1], 5), (ids[2], 6)]
    assert None not in [snapshot["committed"] for snapshot in described["snapshots"]]


def check_build(cache, ids, caplog):
    report = bake(cache, range(5), dry_run=True)
    assert report.encoded == {"text": 0, "x": 0}
    # It saw the cache before or after the build of six rows.
    assert (report.removed_rows, [about for about, _ in report.warnings]) in [([], []), (["5"], ["rows"])]
    assert "damaged" not in caplog.text


@not_on_windows("it stands in for a writer by deleting files that are mapped")
@pytest.mark.parametrize("check", [check_gc, check_info, check_build])
def test_writers_at_every_step(cache, tmp_path, monkeypatch, caplog, check):
    before, after = tmp_path / "before", tmp_path / "after"
    ids = [bake(before, range(rows)).snapshot for rows in (4, 5)]
    ids.append(bake(shutil.copytree(before, after), range(6)).snapshot)
    collect(after, keep=1)
    path = LocalStorage.path

    def overtaken(self, name):
        if next(steps) == at:
            shutil.rmtree(cache)
            shutil.copytree(after, cache)
        return path(self, name)

    monkeypatch.setattr(LocalStorage, "path", overtaken)
    for at in count():
        steps = count()
        shutil.rmtree(cache, ignore_errors=True)
        shutil.copytree(before, cache)
        check(cache, ids, caplog)
        if next(steps) <= at:
            break
    assert at > 20


def test_a_dry_run_at_every_write_of_a_build_and_a_gc(cache, monkeypatch):
    replace, answers = os.replace, []

    def watched(source, target):
        answers.append(collect(cache, keep=1, dry_run=True))
        replace(source, target)

    monkeypatch.setattr(os, "replace", watched)
    ids = [bake(cache, range(rows)).snapshot for rows in (4, 5)]
    collect(cache, keep=1)
    assert list(dict.fromkeys(tuple(answer.snapshots_kept) for answer in answers)) == [(), (ids[0],), (ids[1],)]


def test_real_damage_is_still_reported(cache):
    bake(cache, range(4))
    flip(shards(cache)[0], 50)
    result = cli("gc", cache, "--dry-run")
    assert (result.exit_code, "verify --repair" in result.stderr) == (1, True)
