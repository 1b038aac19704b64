"""Whatever a kill or a half-done copy leaves is ours to go on from, and someone else's folder is not."""

import multiprocessing
import os
import random
import shutil
import sys

import pytest
from support.damage import bake, content
from support.files import assert_same, tree

import prebake
from prebake.maintenance.repair import verify

HEX = "0123456789abcdef" * 2


def in_transit(name, chance):
    return chance.choice([f".{name}.aZ09xy", f"{name}.k3j2h1g0.partial", f"{name}.6cF0aB1d"])


@pytest.fixture
def original(tmp_path):
    original = tmp_path / "original"
    bake(original, range(4))
    bake(original, range(6))
    for name in (f"tmp/{HEX}.partial", f"tmp/{HEX}.note", "memo/1.bin", "snapshots/dropped.bin"):
        (original / name).parent.mkdir(exist_ok=True)
        (original / name).write_bytes(b"left behind")
    return original


def assert_goes_on(cache, original):
    assert bake(cache, range(6)).snapshot == prebake.open(original).snapshot
    assert_same(content(cache), content(original))
    assert verify(cache, repair=True).ok
    shutil.rmtree(cache)


@pytest.mark.parametrize("state", ["whole", "cut", "empty", "in transit"])
def test_any_one_file_is_recognised(original, cache, state):
    for name, (data, _) in tree(original).items():
        path = cache / name
        path.parent.mkdir(parents=True)
        if state == "in transit":
            path = path.with_name(in_transit(path.name, random.Random(name)))
        path.write_bytes(data[: {"cut": 7, "empty": 0}.get(state)])
        assert_goes_on(cache, original)


def test_any_mixture_of_files_and_empty_folders_is_recognised(original, cache):
    for seed in range(40):
        chance = random.Random(seed)
        share = chance.choice([0, 0.1, 0.3, 0.8])
        for path in sorted(original.rglob("*")):
            target = cache / path.relative_to(original)
            if path.is_dir() and chance.random() < 0.5:
                target.mkdir(parents=True, exist_ok=True)
            elif path.is_file() and chance.random() < share:
                target.parent.mkdir(parents=True, exist_ok=True)
                data = path.read_bytes()
                if chance.random() < 0.2:
                    target = target.with_name(in_transit(path.name, chance))
                target.write_bytes(data[: chance.choice([None, None, chance.randrange(len(data) + 1)])])
        assert_goes_on(cache, original)


@pytest.mark.parametrize(
    "name",
    ["tmp", "index/a.html", "memo/todo.txt", "snapshots/a.json", "shards/a/b/c", ".thesis.tex.aZ09xy", f"{HEX}.json"],
)
def test_someone_elses_file_is_named_even_among_leftovers(cache, name):
    (cache / name).parent.mkdir(parents=True)
    (cache / name).write_text("mine")
    (cache / "prebake.lock").touch()
    before = tree(cache)
    with pytest.raises(prebake.InputError, match=f"holds other files .{name[:9]}"):
        bake(cache, range(2))
    assert tree(cache) == before


def start(cache, rank, barrier):
    barrier.wait()
    bake(cache, range(12), rank=rank, world_size=barrier.parties)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_builders_that_start_together_on_a_new_cache_all_join(tmp_path):
    context = multiprocessing.get_context("fork")
    bake(tmp_path / "alone", range(12))
    for attempt in range(5):
        cache, barrier = tmp_path / str(attempt), context.Barrier(4)
        builders = [context.Process(target=start, args=(cache, rank, barrier), daemon=True) for rank in range(4)]
        for builder in builders:
            builder.start()
        for builder in builders:
            builder.join(120)
        assert [builder.exitcode for builder in builders] == [0] * 4
        assert_same(content(cache), content(tmp_path / "alone"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("team", [{}, {"rank": 0, "world_size": 2, "wait": False}], ids=["alone", "in a team"])
def test_a_first_build_that_is_killed_at_any_step_is_gone_on_from(original, cache, team):
    def die_at(step):
        def counting(real):
            def call(*arguments, **options):
                steps.append(real)
                if len(steps) > step:
                    os._exit(9)
                return real(*arguments, **options)

            return call

        steps = []
        os.mkdir, os.replace = counting(os.mkdir), counting(os.replace)
        bake(cache, range(6), **team)

    for step in range(100):
        builder = multiprocessing.get_context("fork").Process(target=die_at, args=(step,), daemon=True)
        builder.start()
        builder.join(120)
        assert builder.exitcode in (0, 9)
        assert_goes_on(cache, original)
        if not builder.exitcode:
            break
    assert 8 < step < 99
