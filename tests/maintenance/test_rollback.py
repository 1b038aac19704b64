"""A rollback, and what the other commands make of the cache after it."""

import json
import shlex
import shutil
import threading
import uuid
from itertools import count

import pytest
from support.damage import bake, content, current, files, flip, sign
from support.faults import failing
from support.files import assert_same, cli, shards
from support.serving import served

import prebake
from prebake.errors import CorruptCacheError, InputError, NotFoundError
from prebake.maintenance.diff import diff
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify
from prebake.maintenance.rollback import rollback
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import alone


def version(cache, number, **options):
    """Each has rows of its own."""
    return bake(cache, range(10 * number, 10 * number + 3), **options).snapshot


@pytest.fixture
def ids(cache):
    return [version(cache, number) for number in range(3)]


def description(cache, id):
    return json.loads((cache / "snapshots" / f"{id}.json").read_text())


def edit(cache, id, **changes):
    sign(cache / "snapshots" / f"{id}.json", description(cache, id) | changes)


def part(cache, digest):
    return cache / "snapshots" / "parts" / f"{digest}.arrow"


def way_back(cache):
    """Where rollbacks lead, until there is nowhere to go."""
    visited = []
    for _ in range(10):
        try:
            expected = diff(cache).old.id
        except NotFoundError:
            break
        visited.append(rollback(cache).snapshot)
        assert visited[-1] == expected == prebake.open(cache).snapshot
    with pytest.raises(NotFoundError, match="no snapshot before"):
        rollback(cache)
    return visited


def test_it_goes_back_step_by_step_deletes_nothing_and_says_how_to_undo_it(tmp_path):
    cache = tmp_path / "my cache"
    first, second, third = (version(cache, number) for number in range(3))
    before = files(cache)
    said = cli("rollback", cache).stdout
    assert content(cache)["x"][:, 0].tolist() == [10, 11, 12]
    assert cli(*shlex.split(said.splitlines()[1].partition(": prebake ")[2])).exit_code == 0
    assert prebake.open(cache).snapshot == third
    assert way_back(cache) == [second, first]
    assert files(cache).keys() == before.keys()
    done = json.loads(cli("rollback", cache, third[:6], "--json").stdout)
    assert (done["was"], done["snapshot"], done["rows"]) == (first, third, 3)
    before = files(cache)
    assert "already" in cli("rollback", cache, third).stdout
    assert "no snapshots match" in cli("rollback", cache, "z").stderr
    assert files(cache) == before


def test_a_later_build_passes_over_what_was_undone(cache, ids):
    rollback(cache)
    fourth = version(cache, 3)
    assert way_back(cache) == [ids[1], ids[0]]
    rollback(cache, fourth)
    assert collect(cache, keep=3).snapshots_dropped == [ids[2]]


def test_a_build_that_returns_to_a_snapshot_is_a_step_like_any_other(cache, ids):
    assert version(cache, 1) == ids[1]
    assert way_back(cache) == [ids[2], ids[1], ids[0]]
    assert not any(bake(cache, range(20, 23)).encoded.values())
    assert way_back(cache) == [ids[0]]


def test_a_snapshot_is_not_its_own_predecessor_once_the_one_between_is_gone(cache, ids):
    version(cache, 1)
    (cache / "snapshots" / f"{ids[2]}.json").unlink()
    assert way_back(cache) == [ids[0]]


def test_a_lost_manifest_returns_to_the_rollback_also_after_a_build_that_changes_nothing(cache, ids):
    rollback(cache)
    before = current(cache).read_bytes()
    assert version(cache, 1) == ids[1]
    assert current(cache).read_bytes() == before
    (cache / "prebake.json").unlink()
    assert verify(cache, repair=True).snapshot == ids[1]
    version(cache, 2)
    (cache / "prebake.json").unlink()
    assert verify(cache, repair=True).snapshot == ids[2]


def test_gc_keeps_what_was_current_last_and_says_when_the_way_forward_goes(cache, ids):
    rollback(cache)
    rollback(cache)
    assert collect(cache, keep=2, dry_run=True).snapshots_kept == ids[:2]
    assert f"way forward to these newer snapshots: {ids[2][:12]}\n" in cli("gc", cache, "--keep", 2).stdout
    rollback(cache, ids[1])
    assert (verify(cache).ok, content(cache)["x"][:, 0].tolist()) == (True, [10, 11, 12])
    assert "way forward" not in cli("gc", cache, "--keep", 1).stdout
    assert way_back(cache) == []


def test_the_date_and_the_build_survive_a_rollback_and_a_repair(cache, ids):
    edit(cache, ids[1], build={"source": "photos"})
    before = description(cache, ids[1])
    rollback(cache)
    after = description(cache, ids[1])
    assert (after["build"], after["committed"]) == ({"source": "photos"}, before["committed"])
    flip(part(cache, after["notes"]["problems"]), 20)
    assert verify(cache, repair=True).ok
    repaired = description(cache, ids[1])
    assert [repaired[name] for name in ("build", "restored", "earlier")] == [after["build"], after["restored"], ids[:1]]


def test_a_format_2_cache_stays_so(cache):
    first = version(cache, 0)
    version(cache, 0, prompts=["a cat"])
    rollback(cache)
    assert (json.loads((cache / "prebake.json").read_text())["format"], description(cache, first)["format"]) == (2, 1)


@pytest.mark.servers
def test_indexes_come_back_so_that_a_web_server_can_serve_it(cache, ids):
    expected = content(cache, snapshot=ids[0])
    collect(cache)
    rollback(cache, ids[0])
    with served(cache.parent) as url:
        assert_same(content(url + cache.name), expected)
        with pytest.raises(InputError, match="can only be read"):
            rollback(url + cache.name, ids[1])


def test_in_an_object_store():
    url = f"memory://{uuid.uuid4().hex}"
    first, second, _ = (version(url, number) for number in range(3))
    assert way_back(url) == [second, first]


@pytest.mark.parametrize("harm", ["missing shard", "cut shard", "missing rows", "damaged rows"])
def test_a_snapshot_that_is_not_whole_is_refused(cache, harm):
    first = version(cache, 0)
    shard, rows = shards(cache, "x")[0], part(cache, description(cache, first)["content"]["parts"][0]["digest"])
    version(cache, 1)
    harms = {
        "missing shard": shard.unlink,
        "cut shard": lambda: shard.write_bytes(shard.read_bytes()[:-1]),
        "missing rows": rows.unlink,
        "damaged rows": lambda: flip(rows, 100),
    }
    harms[harm]()
    before = files(cache)
    with pytest.raises(CorruptCacheError, match="lacks 3 entries of x" if "shard" in harm else "lacks its rows"):
        rollback(cache)
    assert files(cache) == before


def test_a_lost_list_of_problems_does_not_stand_in_the_way(cache, ids):
    edit(cache, ids[1], notes=description(cache, ids[1])["notes"] | {"problems": "0" * 32})
    assert "list of problems is lost" in cli("rollback", cache).stderr
    assert (verify(cache).ok, verify(cache).snapshot) == (True, ids[1])


def test_a_named_snapshot_can_replace_a_current_one_that_is_lost(cache, ids):
    flip(current(cache), 40)
    verify(cache, repair=True)
    with pytest.raises(CorruptCacheError, match="Name one"):
        rollback(cache)
    assert "undo" not in cli("rollback", cache, ids[1]).stdout
    assert (verify(cache).ok, verify(cache).snapshot) == (True, ids[1])


@pytest.mark.parametrize("unknown", [{"branch": "main"}, {"earlier": ["../prebake"]}])
def test_a_cache_with_something_unknown_is_left_alone(cache, ids, unknown):
    edit(cache, ids[0], **unknown)
    before = files(cache)
    with pytest.raises(InputError, match="Upgrade prebake"):
        rollback(cache)
    assert files(cache) == before


def test_it_waits_for_another_writer(cache, ids):
    waiting = threading.Thread(target=rollback, args=(cache,))
    with alone(storage_at(cache)):
        waiting.start()
        waiting.join(0.3)
        assert prebake.open(cache).snapshot == ids[2]
    waiting.join()
    assert prebake.open(cache).snapshot == ids[1]


def test_snapshots_with_no_way_back_go_by_their_dates(cache, ids):
    for id in ids:
        body = description(cache, id)
        body.pop("earlier", None)
        sign(cache / "snapshots" / f"{id}.json", body)
    rollback(cache)
    version(cache, 3)
    assert way_back(cache) == [ids[1], ids[0]]


def test_release_1_reads_verifies_and_collects_after_a_rollback(cache, ids, release_1):
    rollback(cache)
    code = """
import json, sys, prebake
from prebake.cli import app
for command in ("verify", "gc"):
    assert not app([command, sys.argv[1]], standalone_mode=False)
print(json.dumps(prebake.open(sys.argv[1]).to_dict()["x"][:, 0].tolist()))
"""
    assert json.loads(release_1(code, cache).splitlines()[-1]) == [10, 11, 12]
    assert way_back(cache) == [ids[0]]


@pytest.mark.parametrize("mode", ["crash", "torn write", "full disk"])
def test_stopped_at_every_step(cache, ids, tmp_path, mode):
    collect(cache)  # so that there are indexes to write
    start, contents = shutil.copytree(cache, tmp_path / "start"), {id: content(cache, snapshot=id) for id in ids}
    outcomes = set()
    for at in count():
        shutil.rmtree(cache)
        shutil.copytree(start, cache)
        with failing(at, mode) as struck:
            rollback(cache)
        verdict = verify(cache)
        outcomes.add(verdict.snapshot)
        assert (verdict.ok, verdict.older) == (True, {})
        assert_same(content(cache), contents[verdict.snapshot])
        assert rollback(cache).snapshot == ids[ids.index(verdict.snapshot) - 1]
        if not struck:
            break
    assert (outcomes, at > 10) == ({ids[1], ids[2]}, True)
