import re
from itertools import islice

import numpy as np
import pytest
import torch
from support.files import cli, put

import prebake
from prebake import InputError, Loader, encoders

BLOCKS = {"shuffle": "blocks", "block_bytes": 40_000}


def numbered(path, count, first=0):
    """Rows of 400 bytes, so that a block has 100."""
    values = torch.arange(first, first + count, dtype=torch.int32)[:, None].repeat(1, 100)
    prebake.build(prebake.sources.Tensors({"x": values}), path, shard_bytes=30_000)
    return prebake.open(path)


def order(loader):
    return [batch["x"][batch["valid"], 0].tolist() for batch in loader]


def test_every_row_comes_once_and_blocks_are_drawn_from_all_over_and_change_by_epoch(cache):
    loader = Loader(numbered(cache, 1000), 20, **BLOCKS)
    epochs = [np.concatenate(order(loader)) for _ in range(2)]
    for rows in epochs:
        assert sorted(rows) == list(range(1000))
        assert abs(np.corrcoef(rows, np.arange(1000))[0, 1]) < 0.25
        assert len(set(rows[:100] // 100)) >= 7
    assert len(set(epochs[0][:100]) & set(epochs[1][:100])) < 35


def test_a_block_is_a_few_runs_of_neighbours(cache):
    rows = np.concatenate(order(Loader(numbered(cache, 4000), 50, shuffle="blocks", block_bytes=400_000)))
    assert (np.diff(np.sort(rows[:950])) > 1).sum() < 70 < (np.diff(rows[:950]) != 1).sum()


def test_it_resumes_at_another_world_size_and_after_gc(cache):
    whole = order(Loader(numbered(cache, 1000), 24, seed=3, **BLOCKS))
    first = Loader(prebake.open(cache), 24, seed=3, **BLOCKS)
    running = iter(first)  # held, since a loop that is left ends its epoch
    assert order(islice(running, 17)) == whole[:17]
    assert re.search(r"compacted [1-9]", cli("gc", cache).stdout)
    ranks = [Loader(prebake.open(cache), 8, seed=3, rank=rank, world_size=3, **BLOCKS) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(first.state_dict())
    assert [[row for part in parts for row in part] for parts in zip(*map(order, ranks), strict=True)] == whole[17:]
    with pytest.raises(InputError, match="block_bytes: saved 40000, now 50000"):
        Loader(prebake.open(cache), 24, seed=3, shuffle="blocks", block_bytes=50_000).load_state_dict(
            first.state_dict()
        )


def test_a_mix_keeps_its_shares_through_the_epoch(tmp_path):
    mixed = prebake.mix([numbered(tmp_path / "a", 1800), numbered(tmp_path / "b", 200, 5000)], [1, 1])
    shares = (np.concatenate(order(Loader(mixed, 50, **BLOCKS))) >= 5000).reshape(10, -1).mean(1)
    assert shares == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("drop_last", [False, True])
def test_buckets_lose_no_more_rows_than_under_a_global_shuffle(src, cache, drop_last):
    for number in range(45):
        put(src / f"{number}.png", number, [(64, 64), (128, 32), (32, 128)][number % 7 % 3])
    prebake.build(src, cache, encoders=encoders.Pixels(), size=prebake.Buckets(64, 16))
    loaders = [Loader(prebake.open(cache), 4, drop_last=drop_last, **options) for options in (BLOCKS, {})]
    ids = [[id for batch in loader for id in batch["id"]] for loader in loaders]
    assert len(ids[0]) == len(set(ids[0])) == len(ids[1])


def test_odd_cases(cache):
    opened = numbered(cache, 10)
    assert order(Loader(opened.select([]), 4, **BLOCKS)) == order(Loader(opened, 11, drop_last=True, **BLOCKS)) == []
    assert sorted(order(Loader(opened.select([7, 2]).repeat(2), 4, shuffle="blocks", block_bytes=1))[0]) == [2, 2, 7, 7]
    with pytest.raises(InputError, match="'blocks', not 'block'"):
        Loader(opened, 4, shuffle="block")
