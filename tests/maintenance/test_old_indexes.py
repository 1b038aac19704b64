"""Plain gc drops the indexes of old snapshots, which read the same without them."""

import json

import pytest
from support.damage import bake, content, flip
from support.files import assert_same, shards, tree
from support.serving import served
from support.windows import WINDOWS

import prebake
from prebake.errors import NotFoundError
from prebake.maintenance import gc
from prebake.maintenance.repair import verify


@pytest.fixture
def history(cache):
    """Each of three snapshots' content, oldest first. They have two indexes each."""
    ids = [bake(cache, range(first, first + 6)).snapshot for first in (0, 3, 6)]
    assert len(indexes(cache)) == 6
    return {id: content(cache, snapshot=id) for id in ids}


def indexes(cache):
    return {path.stem for path in cache.glob("index/*")}


def current_indexes(cache):
    return {record.keys for record in prebake.open(cache)._content.encoders}


def test_only_the_current_indexes_stay_and_a_dry_run_counts_the_rest(cache, history, monkeypatch):
    monkeypatch.setattr(gc, "SMALL_SHARD", 0)  # so that indexes are all that is freed
    old_bytes = sum(path.stat().st_size for path in cache.glob("index/*") if path.stem not in current_indexes(cache))
    before = tree(cache)
    assert gc.collect(cache, dry_run=True).freed_bytes == old_bytes
    assert tree(cache) == before
    assert gc.collect(cache).freed_bytes == old_bytes
    assert indexes(cache) == current_indexes(cache)
    assert gc.collect(cache, dry_run=True).freed_bytes == 0


@pytest.mark.parametrize("read", ["mmap", "pread"])
def test_old_snapshots_read_the_same_and_an_open_one_goes_on(cache, history, read):
    oldest = prebake.open(cache, snapshot=next(iter(history)))
    expected = list(prebake.Loader(oldest, 1))
    batches = iter(prebake.Loader(oldest, 1, read=read, prefetch=0))
    first = next(batches)
    assert gc.collect(cache).shards_rewritten
    assert WINDOWS or indexes(cache) == current_indexes(cache)  # there the reader keeps its own
    assert_same([first, *batches], expected)
    assert_same({id: content(cache, snapshot=id) for id in history}, history)
    verdict = verify(cache)
    assert (verdict.ok, verdict.older) == (True, {})


def test_keep_and_a_build_bring_indexes_back_but_a_repair_does_not(cache, history):
    gc.collect(cache)
    flip(next(cache.glob("index/*")), -1)
    verdict = verify(cache, repair=True)
    assert (verdict.ok, len(verdict.repaired), indexes(cache)) == (True, 1, current_indexes(cache))
    assert not any(bake(cache, range(6)).encoded.values())
    assert indexes(cache) > current_indexes(cache)
    gc.collect(cache, keep=3)
    assert len(indexes(cache)) == 6


@pytest.mark.servers
def test_over_http_an_old_snapshot_opens_or_names_the_remedy(cache, history, tmp_path):
    oldest = next(iter(history))
    gc.collect(cache)
    options = {"snapshot": oldest, "local_cache": tmp_path / "copies"}
    with served(cache.parent) as url:
        url += cache.name
        assert_same(content(url, **options), history[oldest])
        bake(cache, [50])
        assert len(shards(cache, "x")) == 2  # of which the current snapshot names only the new one
        with pytest.raises(NotFoundError, match="gc --keep N"):
            content(url, **options)
        gc.collect(cache, keep=4)
        assert_same(content(url, **options), history[oldest])


def test_release_1_reads_and_verifies_old_snapshots_without_indexes(cache, history, release_1):
    gc.collect(cache)
    oldest = next(iter(history))
    code = """
import json, sys, prebake
from prebake.inspection.repair import verify
print(json.dumps([prebake.open(sys.argv[1], snapshot=sys.argv[2]).to_dict()["x"].tolist(), verify(sys.argv[1]).ok]))
"""
    assert json.loads(release_1(code, cache, oldest)) == [history[oldest]["x"].tolist(), True]
