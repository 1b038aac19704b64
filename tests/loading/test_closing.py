"""A closed cache holds no file, whatever was made from it."""

import gc
import pickle
import threading

import pytest
from support.damage import bake
from support.files import assert_same
from support.windows import held

import prebake
from prebake.errors import InputError


@pytest.fixture(autouse=True)
def baked(cache):
    """With no collector, which would hide a file that only a cycle holds."""
    bake(cache, range(12))
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("options", [{"read": "mmap"}, {"read": "pread"}, {"prefetch": 0}, {"preload": True}])
def test_closing_lets_go_of_what_views_and_running_loaders_hold(cache, options):
    threads = threading.active_count()
    with prebake.open(cache) as opened:
        view = opened.select([1, 2]).repeat(2)
        loader = prebake.Loader(opened, 2, **options)
        running = loader.forever()
        kept = [opened[0], view[0], view.to_dict(), next(running), view.stats("x").mean]
        assert held(cache)
    assert held(cache) == []
    assert threading.active_count() == threads
    assert kept[0]["x"].tolist() == [0] * 8


def test_closing_a_mix_closes_its_caches(cache, tmp_path):
    bake(tmp_path / "other", range(20, 24))
    caches = [prebake.open(cache), prebake.open(tmp_path / "other")]
    with prebake.mix(caches) as mixed:
        loader = prebake.Loader(mixed, 4)
        assert len(list(loader)) == 4
        assert mixed[0]["source"] == caches[0][0]["x"][0] == 0
    assert held(tmp_path) == []


@pytest.mark.parametrize(
    "use",
    [
        lambda opened: opened[0],
        lambda opened: opened.table,
        lambda opened: opened.stats("x"),
        lambda opened: opened.select([0])[0],
        lambda opened: opened.__enter__(),
        lambda opened: prebake.Loader(opened, 2),
        lambda opened: pickle.loads(pickle.dumps(opened))[0],
    ],
)
def test_a_closed_cache_refuses_to_be_read(cache, use):
    with prebake.open(cache) as opened:
        opened[0]
    opened.close()
    with pytest.raises(InputError, match="has been closed"):
        use(opened)
    assert held(cache) == []


def test_a_loop_whose_cache_is_closed_raises_and_its_state_resumes(cache):
    opened = prebake.open(cache)
    loader = prebake.Loader(opened, 2)
    batches = iter(loader)
    next(batches)
    opened.close()
    state = loader.state_dict()
    for loop in (batches, iter(loader)):
        with pytest.raises(InputError, match="has been closed"):
            next(loop)
    resumed = prebake.Loader(prebake.open(cache), 2)
    resumed.load_state_dict(state)
    assert_same(list(resumed), list(prebake.Loader(prebake.open(cache), 2))[1:])


def test_closing_while_a_batch_is_being_made_ends_the_loop(cache):
    opened = prebake.open(cache)
    loader = prebake.Loader(opened, 2, prefetch=0, transforms=[lambda batch, _: opened.close() or batch])
    with pytest.raises(InputError, match="has been closed"):
        next(iter(loader))
    assert held(cache) == []


def test_closing_leaves_other_openings_alone(cache):
    first, second = prebake.open(cache), prebake.open(cache)
    copied = pickle.loads(pickle.dumps(first))
    first.close()
    assert second[3]["x"][0] == copied[3]["x"][0] == 3
