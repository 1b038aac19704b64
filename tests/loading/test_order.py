import json
import math
import random
import time
from collections import Counter
from itertools import chain, islice, permutations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.files import assert_same, tree
from support.functions import letters, spelled

import prebake
from prebake import InputError, Loader, encoders, sources, transforms


def noise(batch, random):
    return batch | {"uniform": random.uniform(), "normal": random.normal(3)}


DRAWS = {"caption_dropout": 0.5, "transforms": [noise]}


def order(batches):
    return [batch["row"].tolist() for batch in batches]


def column(batches, name):
    return [value for batch in batches for value in torch.as_tensor(batch[name]).tolist()]


def take(loader, count):
    return list(islice(loader.forever(), count))


def ranks(cache, size, world, **options):
    return [Loader(cache, size, rank=rank, world_size=world, **options) for rank in range(world)]


def saved_state(loader):
    return json.loads(json.dumps(loader.state_dict()))


def global_batches(by_rank):
    """Each step's valid rows, rank after rank. `weight` is left out, since it scales with the ranks."""
    joined = []
    for parts in zip(*by_rank, strict=True):
        valid, batch = torch.cat([part["valid"] for part in parts]), {}
        for name in parts[0].keys() - {"weight"}:
            pieces = [part[name] for part in parts]
            if isinstance(pieces[0], list):
                batch[name] = [value for value, kept in zip(chain(*pieces), valid, strict=True) if kept]
            else:
                batch[name] = torch.cat(pieces)[valid]
        joined.append(batch)
    return joined


class TestShuffle:
    def test_a_seed_gives_these_very_batches_in_every_release(self, numbered):
        """Users' runs and saved states depend on these values. If this fails, mend the code."""
        loader = Loader(numbered(7, 3, 1), 3, seed=1, **DRAWS)
        first, second = list(loader), list(loader)
        assert order(first) == [[10], [6, 0, 5], [4, 3, 2], [9, 8, 7], [1]]
        assert order(second) == [[7, 9, 8], [10], [2, 5, 4], [1], [6, 3, 0]]
        assert [batch["caption"] for batch in first] == [
            ["10"],
            ["xxxxxxx", "", "5"],
            ["4", "", ""],
            ["xxx", "8", "x"],
            ["xx"],
        ]
        assert [int(value * 2**24) for value in column(first, "uniform")[:4]] == [1260537, 1616198, 621020, 2444392]
        assert first[0]["normal"][0].tolist() == pytest.approx([-1.4312, 0.6986, -1.3173], abs=1e-3)

    def test_rows_mix_across_shards_and_buckets_interleave(self, numbered):
        rows = column(Loader(numbered(64), 8), "row")
        assert abs(np.corrcoef(rows, range(64))[0, 1]) < 0.35
        assert np.abs(np.diff(rows)).mean() > 16  # 21.7 is expected of a uniform shuffle
        buckets = [batch["grid"].shape[1] for batch in Loader(numbered(12, 12, 12, 12), 2)]
        assert np.count_nonzero(np.diff(buckets)) > 12

    def test_every_order_is_equally_likely(self, numbered):
        loader = Loader(numbered(64).select([0, 1, 2]), 3, columns=["row"], prefetch=0)
        seen = Counter(map(tuple, order(take(loader, 600))))
        assert seen == pytest.approx(dict.fromkeys(permutations(range(3)), 100), abs=30)

    def test_no_two_pairs_of_seed_and_epoch_share_an_order(self, numbered):
        loaders = [Loader(numbered(64), 64, seed=seed) for seed in range(4)]
        assert len({tuple(rows) for loader in loaders for rows in order(take(loader, 4))}) == 16

    def test_without_shuffle_rows_keep_their_order_and_draws_still_change(self, numbered):
        loader = Loader(numbered(7, 3, 1), 3, shuffle=False, **DRAWS)
        first, second = list(loader), list(loader)
        assert order(first) == order(second) == [[0, 1, 2], [3, 4, 5], [6], [7, 8, 9], [10]]
        assert column(first, "dropped") != column(second, "dropped")
        assert len(set(column(first + second, "uniform"))) == 22

    def test_without_shuffle_a_view_keeps_its_own_order_across_buckets(self, numbered):
        view = numbered(7, 3, 1).select([8, 2, 1, 7, 0])
        assert column(Loader(view, 1, shuffle=False), "row") == [8, 2, 1, 7, 0]
        assert order(Loader(view, 2, shuffle=False)) == [[8, 7], [2, 1], [0]]

    def test_global_random_state_is_neither_read_nor_advanced(self, flippable):
        def seed_all(seed):
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(seed)

        def draw_all():
            return random.random(), np.random.rand(), torch.rand(1).item()

        epochs = []
        for seed in (1, 2):
            seed_all(seed)
            epochs.append(list(Loader(flippable, 4, caption_dropout=0.5, transforms=[noise, transforms.Dequantize()])))
            after = draw_all()
            seed_all(seed)
            assert after == draw_all()
        assert_same(*epochs)

    def test_each_loop_is_the_next_epoch_from_its_start(self, numbered):
        steady, loader = Loader(numbered(64), 16), Loader(numbered(64), 16)
        epochs = [order(steady) for _ in range(3)]
        iter(loader)  # never used, as when a framework checks that it is iterable
        assert order(islice(loader, 1)) == epochs[0][:1]
        assert order(loader) == epochs[1]
        loader.set_epoch(0)
        assert order(take(loader, 12)) == list(chain(*epochs))
        loader.set_epoch(2)
        assert order(loader) == epochs[2]


class TestRanks:
    @pytest.mark.parametrize("world", [2, 8])
    def test_global_batches_are_those_of_one_rank(self, flippable, world):
        options = {"caption_dropout": 0.3, "columns": [*flippable.columns, "flipped"]}
        options["transforms"] = [noise, transforms.RandomFlip(), transforms.Dequantize()]
        alone, together = (
            global_batches([take(loader, 8) for loader in ranks(flippable, 8 // count, count, **options)])
            for count in (1, world)
        )
        assert_same(together, alone)
        assert set(column(alone, "flipped")) == set(column(alone, "dropped")) == {False, True}

    def test_uneven_buckets_give_equal_steps_and_every_row_once(self, numbered):
        loaders = ranks(numbered(7, 3, 1), 2, 2)
        left, right = map(list, loaders)
        assert [len(each) for each in (*loaders, left, right)] == [4] * 4
        assert sorted(column(global_batches([left, right]), "row")) == list(range(11))
        found = {
            (one["grid"].shape, two["grid"].shape, tuple(column([one, two], "valid")))
            for one, two in zip(left, right, strict=True)
        }
        expected = [(1, 4), (1, 3), (2, 3), (3, 1)]
        assert found == {
            ((2, side, side), (2, side, side), (True,) * valid + (False,) * (4 - valid)) for side, valid in expected
        }

    def test_weighted_sums_average_to_the_mean_of_the_valid_rows(self, numbered):
        for parts in zip(*ranks(numbered(7, 3, 1), 2, 3), strict=True):
            (whole,) = global_batches([[part] for part in parts])
            losses = [((part["row"] + 1) * part["weight"]).sum().item() for part in parts]
            assert np.mean(losses) == pytest.approx((whole["row"] + 1.0).mean().item())
            assert not any(part["weight"][~part["valid"]].any() for part in parts)

    def test_ranks_with_other_global_seeds_partition_the_rows_and_draw_apart(self, numbered):
        by_rank = []
        for rank, loader in enumerate(ranks(numbered(64), 8, 2, caption_dropout=0.5)):
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(rank)
            by_rank.append([list(loader), list(loader)])
        dropped = []
        for left, right in zip(*by_rank, strict=True):
            assert sorted(column(left + right, "row")) == list(range(64))
            assert column(left, "dropped") != column(right, "dropped")
            dropped.append({row for batch in left + right for row in batch["row"][batch["dropped"]].tolist()})
            assert 20 < len(dropped[-1]) < 44
        assert dropped[0] != dropped[1]
        assert set(column(by_rank[0][0], "row")) != set(column(by_rank[0][1], "row"))

    @pytest.mark.parametrize(
        ("options", "words"), [({"world_size": 2}, "needs a rank"), ({"world_size": 2, "rank": 2}, "below world_size")]
    )
    def test_a_missing_or_impossible_rank_is_refused(self, numbered, options, words):
        with pytest.raises(InputError, match=words):
            Loader(numbered(64), 2, **options)


class TestDropLast:
    @pytest.mark.parametrize("world", [1, 2])
    def test_what_is_dropped_changes_by_epoch(self, numbered, caplog, world):
        loaders, left_out = ranks(numbered(64), 10 // world, world, drop_last=True), set()
        for _ in range(5):
            batches = list(chain(*loaders))
            assert column(batches, "valid") == [True] * 60
            left_out.add(frozenset(range(64)) - set(column(batches, "row")))
        assert [len(rows) for rows in left_out] == [4] * 5
        assert not caplog.messages

    def test_buckets_too_small_for_a_global_batch_get_one_warning(self, numbered, caplog):
        list(Loader(numbered(7, 3, 1), 4))
        assert not caplog.messages
        loader = Loader(numbered(7, 3, 1), 2, drop_last=True, rank=0, world_size=2)
        assert caplog.messages == ["drop_last leaves out 4 row(s) in 2 bucket(s) too small for a batch of 4."]
        assert max(column(take(loader, 3), "row")) < 7
        assert len(caplog.messages) == 1

    def test_forever_with_no_batches_is_an_error(self, numbered):
        cache = numbered(7, 3, 1)
        for loader in (Loader(cache, 8, drop_last=True), Loader(cache.select([]), 2), Loader(cache.repeat(0), 2)):
            assert (len(loader), list(loader)) == (0, [])
            with pytest.raises(InputError, match="no batches"):
                loader.forever()


class TestResume:
    @pytest.mark.parametrize("prefetch", [0, 4])
    def test_resuming_twice_gives_the_uninterrupted_sequence(self, flippable, prefetch):
        loaders = [Loader(flippable, 2, prefetch=prefetch, **DRAWS) for _ in range(4)]
        total = 3 * len(loaders[0])
        found = take(loaders[1], 7)
        loaders[2].load_state_dict(saved_state(loaders[1]))
        found += take(loaders[2], 7)
        loaders[3].load_state_dict(saved_state(loaders[2]))
        assert_same(found + take(loaders[3], total - 14), take(loaders[0], total))

    def test_state_counts_batches_consumed_and_not_those_prefetched(self, numbered):
        made = []
        loader = Loader(numbered(64), 2, transforms=[lambda batch, _: made.append(1) or batch])
        batches, deadline = iter(loader), time.monotonic() + 10
        list(islice(batches, 7))
        while len(made) < 9 and time.monotonic() < deadline:
            time.sleep(0.001)
        assert len(made) >= 9
        assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (0, 7)

    def test_state_is_a_few_plain_values_and_the_same_on_every_rank(self, numbered):
        view = numbered(64).select(slice(1, None)).repeat(2)
        loaders = ranks(view, np.int64(2), 2, seed=np.int64(3), caption_dropout=np.float64(0.5))
        for loader in loaders:
            take(loader, 3)
        assert saved_state(loaders[0]) == loaders[1].state_dict()
        assert len(json.dumps(loaders[0].state_dict())) < 400

    def test_nothing_before_the_saved_batch_is_made_again(self, numbered):
        first, made = Loader(numbered(64), 4), []
        take(first, 13)
        second = Loader(numbered(64), 4, transforms=[lambda batch, _: made.append(batch) or batch])
        second.load_state_dict(saved_state(first))
        assert len(list(second)) == len(made) == 3
        assert len(list(second)) == 16

    def test_a_state_from_the_end_of_an_epoch_goes_on_with_the_next(self, numbered):
        first = Loader(numbered(64), 16)
        for _ in first:
            inside_loop = saved_state(first)
        after_loop = saved_state(first)
        expected = order(first)
        for state in (inside_loop, after_loop):
            second = Loader(numbered(64), 16)
            second.load_state_dict(state)
            assert order(second) == expected

    @pytest.mark.parametrize("consumed", [1, 4])
    def test_a_trainer_that_calls_set_epoch_keeps_its_place(self, numbered, consumed):
        steady, first, second = (Loader(numbered(64), 16) for _ in range(3))
        found = take(first, 4 + consumed)
        second.load_state_dict(saved_state(first))
        for epoch in (1, 2):
            second.set_epoch(epoch)
            found += second
        assert order(found) == order(take(steady, 12))

    @pytest.mark.parametrize(
        ("change", "line"),
        [
            ({"seed": 1}, "seed: saved 0, now 1"),
            ({"batch_size": 8}, "global_batch_size: saved 4, now 8"),
            ({"rank": 0, "world_size": 3}, "global_batch_size: saved 4, now 12"),
            ({"shuffle": False}, "shuffle: saved True, now False"),
            ({"drop_last": True}, "drop_last: saved False, now True"),
            ({"caption_dropout": 0.1}, "caption_dropout: saved 0.0, now 0.1"),
            ({"unconditional": "zeros"}, "unconditional: saved 'auto', now 'zeros'"),
        ],
        ids=str,
    )
    def test_other_settings_are_refused_and_both_are_shown(self, numbered, change, line):
        with pytest.raises(InputError) as caught:
            Loader(numbered(64), **{"batch_size": 4} | change).load_state_dict(saved_state(Loader(numbered(64), 4)))
        assert [each.strip() for each in str(caught.value).splitlines() if ": saved " in each] == [line]

    def test_another_view_of_the_same_rows_is_refused(self, numbered):
        cache = numbered(64)
        for name, one, other in [
            ("selection", *map(cache.select, ([0, 1], [1, 0]))),
            ("repeats", cache, cache.repeat(2)),
        ]:
            with pytest.raises(InputError, match=f"{name}: saved"):
                Loader(other, 2).load_state_dict(saved_state(Loader(one, 2)))

    def test_another_snapshot_or_split_is_refused_and_the_saved_one_still_resumes(self, cache):
        prebake.build(sources.Tensors({"row": torch.arange(8)}), cache)
        first = Loader(prebake.open(cache), 2)
        batches = iter(first)
        next(batches)
        state = saved_state(first)
        with pytest.raises(InputError, match="split: saved 'train', now None"):
            Loader(prebake.open(cache, None), 2).load_state_dict(state)
        now = prebake.build(sources.Tensors({"row": torch.arange(8) + 1}), cache).snapshot
        with pytest.raises(InputError, match=f"snapshot: saved '{first.cache.snapshot}', now '{now}'"):
            Loader(prebake.open(cache), 2).load_state_dict(state)
        second = Loader(prebake.open(cache, snapshot=state["snapshot"]), 2)
        second.load_state_dict(state)
        assert order(second) == order(batches)

    def test_a_damaged_state_is_refused(self, numbered):
        loader = Loader(numbered(64), 16)
        state = loader.state_dict()
        for wrong, words in [
            (None, "not a loader's state"),
            ({"loader": state}, "not a loader's state"),
            (state | {"batch": 5}, "at batch 5, in an epoch of 4"),
            (state | {"epoch": -1}, "epoch must be"),
        ]:
            with pytest.raises(InputError, match=words):
                loader.load_state_dict(wrong)


class TestText:
    def test_dropout_of_1_serves_the_empty_caption_and_encodes_nothing(self, cache):
        calls = []

        def lengths(captions):
            calls.append(captions)
            return torch.tensor([[len(caption) + 1.0] for caption in captions])

        wanted = [letters(), encoders.Function("length", lengths, "caption")]
        prebake.build(sources.Tensors({"caption": ["a", "bb", "ccc"]}), cache, encoders=wanted)
        before = tree(cache), len(calls)
        kept, dropped = (next(iter(Loader(prebake.open(cache), 3, caption_dropout=chance))) for chance in (0, 1))
        assert sorted(kept["length"].tolist()) == [[2], [3], [4]]
        assert (dropped["caption"], dropped["length"].tolist()) == ([""] * 3, [[1]] * 3)
        assert dropped["text"].tolist() == [[[ord("^"), 1]]] * 3
        assert (tree(cache), len(calls)) == before

    def test_dropout_has_its_rate_and_is_independent_of_the_variants(self, flippable):
        columns = ["caption", "flipped"]
        batches = take(Loader(flippable.repeat(50), 600, caption_dropout=0.2, columns=columns), 4)
        kinds = [caption[:1] for batch in batches for caption in batch["caption"]]
        assert column(batches, "dropped") == [not kind for kind in kinds]
        seen = Counter(zip(kinds, column(batches, "flipped"), strict=True))
        shares = {"": 0.1, "a": 0.2, "d": 0.2}
        expected = {(kind, flip): share for kind, share in shares.items() for flip in (False, True)}
        assert {key: count / len(kinds) for key, count in seen.items()} == pytest.approx(expected, abs=0.04)

    def test_ragged_rows_are_padded_with_zeros_to_the_longest_drawn(self, numbered):
        for batch in Loader(numbered(64), 4, caption_dropout=0.3):
            lengths = [len(caption) + 1 for caption in batch["caption"]]
            assert batch["text_mask"].tolist() == [[at < length for at in range(max(lengths))] for length in lengths]
            assert list(map(spelled, batch["text"], batch["text_mask"])) == batch["caption"]
            assert not batch["text"][~batch["text_mask"]].any()


class TestBatchSizeByBucket:
    def test_the_function_is_given_each_buckets_sides_once(self, flippable):
        given = []

        def fitting(bucket):
            given.append((bucket.width, bucket.height, bucket.frames, bucket.pixels, bucket.shapes["pixels"]))
            return 128 // bucket.width

        batches = list(Loader(flippable, fitting, drop_last=True))
        assert sorted(given) == [(32, 32, 1, 1024, (3, 32, 32)), (64, 16, 1, 1024, (3, 16, 64))]
        assert Counter(tuple(batch["pixels"].shape) for batch in batches) == {(4, 3, 32, 32): 2, (2, 3, 16, 64): 5}

    def test_one_size_for_all_resumes_a_numbers_state_and_other_sizes_are_refused(self, numbered):
        cache = numbered(7, 3, 1)
        state, same = saved_state(Loader(cache, 2)), Loader(cache, lambda bucket: 2)
        same.load_state_dict(state)
        assert order(same) == order(Loader(cache, 2))
        with pytest.raises(InputError, match=r"global_batch_size: saved 2, now \[1, 2, 3\]"):
            Loader(cache, lambda bucket: bucket.shapes["grid"][0]).load_state_dict(state)

    def test_a_wrong_result_names_its_bucket(self, flippable):
        with pytest.raises(InputError, match=r"bucket 64x16x1 must be a whole number, 1 or more, not 0"):
            Loader(flippable, lambda bucket: 32 // bucket.width)


def test_dtype_spares_the_tensors_that_a_source_supplied(numbered):
    batch = next(iter(Loader(numbered(64), 4, dtype=torch.float64)))
    assert (batch["text"].dtype, batch["grid"].dtype) == (torch.float64, torch.float32)


@given(
    sizes=st.lists(st.integers(0, 12), min_size=1, max_size=4),
    size=st.integers(1, 4) | st.lists(st.integers(1, 4), min_size=4, max_size=4),
    world=st.integers(1, 4),
    shuffle=st.sampled_from([False, True, "blocks"]),
    drop_last=st.booleans(),
    seed=st.integers(0, 2**64),
    data=st.data(),
)
def test_order_partition_and_resume(numbered, sizes, size, world, shuffle, drop_last, seed, data):
    rows = [12 * bucket + row for bucket, count in enumerate(sizes) for row in range(count)]
    cache = numbered(12, 12, 12, 12).select(rows)
    wholes = [own * world for own in (size if isinstance(size, list) else [size] * 4)]

    def for_each_of(count):
        if isinstance(size, list):
            return lambda bucket: wholes[bucket.shapes["grid"][0] - 1] // count
        return wholes[0] // count

    options = {"shuffle": shuffle, "drop_last": drop_last, "seed": seed, "prefetch": 0, "block_bytes": 500, **DRAWS}
    lengths = []
    for count, whole in zip(sizes, wholes, strict=False):
        lengths += [whole] * (count // whole) + ([count % whole] if count % whole and not drop_last else [])
    lengths.sort()
    steps, loaders = len(lengths), ranks(cache, for_each_of(world), world, **options)
    assert [len(loader) for loader in loaders] == [steps] * world

    by_rank = [[*loader, *loader] for loader in loaders]
    joined = global_batches(by_rank)
    for epoch in (order(joined[:steps]), order(joined[steps:])):
        assert sorted(map(len, epoch)) == lengths
        assert Counter(chain(*epoch)) <= Counter(rows)
    for parts in zip(*by_rank, strict=True):
        (bucket,) = {row // 12 for row in column(parts, "row")}
        assert world == 1 or all(len(part["row"]) == wholes[bucket] // world for part in parts)
    alone = Loader(cache, for_each_of(1), **options)
    assert_same(joined, global_batches([[*alone, *alone]]))
    if not steps:
        return

    stop = data.draw(st.integers(0, 2 * steps - 1), "stop")
    later = data.draw(
        st.sampled_from([count for count in range(1, 9) if not math.gcd(*wholes) % count]), "later world size"
    )
    loaders[-1].set_epoch(0)
    take(loaders[-1], stop)
    resumed = ranks(cache, for_each_of(later), later, **options)
    for loader in resumed:
        loader.load_state_dict(saved_state(loaders[-1]))
    assert_same(global_batches([take(loader, 2 * steps - stop) for loader in resumed]), joined[stop:])
