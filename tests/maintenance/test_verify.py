import json
import shutil

import pytest
from support.damage import bake, content, current, flip
from support.files import assert_same, cli, fill, shards, tree
from support.functions import colour

import prebake
from prebake.maintenance.repair import verify


def test_a_whole_cache_passes_untouched(cache):
    bake(cache, range(12))
    before = tree(cache)
    for flags in ([], ["--repair"]):
        result = cli("verify", cache, *flags)
        assert (result.exit_code, "25 entries" in result.stdout, "All is well" in result.stdout) == (0, True, True)
    assert tree(cache) == before


def test_one_changed_byte_is_named_and_only_it_is_encoded_again(cache):
    bake(cache, range(12), shard_bytes=1 << 20)
    expected = content(cache)
    flip(shards(cache, "x")[0], -70)
    with pytest.raises(prebake.CorruptCacheError, match=r"entry of 10 .*verify --repair"):
        content(cache)
    result = cli("verify", cache)
    assert result.exit_code == 1
    assert "x cannot be read for 1 row: 10" in result.stdout
    repaired = json.loads(cli("verify", cache, "--repair", "--json").stdout)
    assert (repaired["damaged"], repaired["rows"]) == ([], [["10", "x"]])
    assert repaired["repaired"][0][1] == "kept 11 good entries"
    assert prebake.open(cache)[11]["x"][0] == 11
    assert bake(cache, range(12)).encoded == {"text": 0, "x": 1}
    assert_same(content(cache), expected)
    assert verify(cache).ok


def test_a_shared_entry_names_every_row(src, cache):
    for path in fill(src, 3)[1:]:
        shutil.copy(src / "000.png", path)
    prebake.build(src, cache, encoders=colour())
    flip(shards(cache)[0], -1)
    assert [id for id, _ in verify(cache).rows] == ["000.png", "001.png", "002.png"]


@pytest.mark.parametrize(
    ("harm", "lost"),
    [
        (lambda path: flip(path, 3), 0),
        (lambda path: flip(path, 60), 0),
        (lambda path: flip(path, -12 * 64 - 20), 0),
        (lambda path: path.write_bytes(path.read_bytes() + b"x"), 0),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), 2),
        (lambda path: path.write_bytes(b""), 12),
        (lambda path: path.unlink(), 12),
    ],
    ids=["length", "header", "table", "longer", "cut", "empty", "gone"],
)
def test_repair_keeps_whatever_is_good_of_a_shard(cache, harm, lost):
    bake(cache, range(12), shard_bytes=1 << 20)
    expected = content(cache)
    harm(shards(cache, "x")[0])
    assert not verify(cache).ok
    assert verify(cache, repair=True).ok == (not lost)
    report = bake(cache, range(12))
    assert (report.encoded, report.warnings) == ({"text": 0, "x": lost}, [])
    assert_same(content(cache), expected)
    assert verify(cache).ok


@pytest.mark.parametrize("repair", [False, True])
@pytest.mark.parametrize("harm", [lambda path: flip(path, 40), lambda path: path.unlink()], ids=["damaged", "missing"])
@pytest.mark.parametrize(
    "pattern", ["prebake.json", "snapshots/*.json", "snapshots/parts/*", "index/*", "*-build.json"]
)
def test_a_lost_description_loses_no_encoded_work(cache, pattern, harm, repair):
    first = bake(cache, range(6))
    for path in list(cache.glob(pattern)):
        harm(path)
    if repair:
        assert verify(cache, repair=True).ok == (not pattern.startswith("snapshots"))
    again = bake(cache, range(6))
    assert (again.snapshot, again.encoded) == (first.snapshot, {"text": 0, "x": 0})
    assert verify(cache).ok


def test_a_lost_manifest_is_restored_to_the_newest_snapshot_and_never_to_a_stale_one(cache):
    for values in (range(3), range(5), range(3)):
        last = bake(cache, values)
    newest = current(cache)
    (cache / "prebake.json").unlink()
    assert verify(cache, repair=True).snapshot == last.snapshot
    (cache / "prebake.json").unlink()
    flip(newest, 40)
    for _ in range(2):
        assert not verify(cache, repair=True).ok
        with pytest.raises(prebake.CorruptCacheError):
            prebake.open(cache)


def test_damage_to_an_older_snapshot_alone_is_said_and_can_be_cleared(cache):
    old = bake(cache, range(3), shard_bytes=1 << 20)
    (shard,) = shards(cache, "x")
    bake(cache, range(10, 13))
    flip(shard, -1)
    assert (verify(cache).ok, verify(cache).rows) == (False, [])
    repaired = verify(cache, repair=True)
    assert (repaired.ok, repaired.older) == (True, {old.snapshot: 1})


def test_what_is_not_a_cache_is_left_alone(src):
    for command in (["verify", "--repair"], ["gc"], ["report"]):
        assert "not a prebake cache" in cli(command[0], src, *command[1:]).stderr
    assert not list(src.iterdir())
