import json
from collections import Counter
from itertools import islice, permutations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.files import assert_same, put, shards
from support.functions import colour, letters, spelled

import prebake
from prebake import InputError, Loader, encoders, mix, sources
from prebake.store.read import entries as access


@pytest.fixture(scope="module")
def pair(numbered):
    return [numbered(10), numbered(4, first=100)]


@pytest.fixture(scope="module")
def bucketed(numbered):
    return [numbered(7, 3, 1), numbered(2, 5, first=100)]


def counted(batches, name="row"):
    return Counter(value for batch in batches for value in batch[name][batch["valid"]].tolist())


def test_a_row_is_drawn_as_often_as_it_repeats(numbered):
    view = numbered(7, 3, 1).select([10, 0, 8, 3]).repeat([3, 1, 0, 2])
    loader = Loader(view, 2)
    assert (len(view), len(loader), view.table["repeats"].to_pylist()) == (4, 4, [3, 1, 0, 2])
    assert counted(loader) == counted(loader) == {10: 3, 0: 1, 3: 2}
    assert counted(Loader(view.select([3, 0]), 2)) == {3: 2, 10: 3}


@pytest.mark.parametrize("counts", [-1, 1.5, [1, 2]], ids=str)
def test_wrong_repeats_are_refused(numbered, counts):
    with pytest.raises(InputError, match="counts must be"):
        numbered(10).repeat(counts)


def test_repeats_of_a_row_draw_separately(flippable):
    options = {"caption_dropout": 0.5, "transforms": [lambda batch, random: batch | {"noise": random.uniform()}]}
    (batch,) = Loader(flippable.select([1]).repeat(64), 64, columns=["caption", "flipped"], **options)
    assert set(batch["caption"]) == {"", "a cat", "dog"}
    assert 20 < batch["dropped"].sum() < 44
    assert 20 < batch["flipped"].sum() < 44
    assert len(batch["noise"].unique()) == 64


def test_by_default_a_mix_draws_every_row_as_its_cache_would(pair):
    mixed = mix([pair[0], pair[1].repeat(2)])
    loader = Loader(mixed, 4)
    assert (len(mixed), len(loader)) == (18, 5)
    assert counted(loader) == counted(loader) == Counter([*range(10), *range(100, 104), *range(100, 104)])


@pytest.mark.parametrize(
    ("weights", "expected"), [([0.3, 0.7], {0: 6, 1: 14}), ([1.5, 0.5], {0: 15, 1: 5}), ([0, 2], {1: 20})], ids=str
)
def test_weights_are_shares_of_the_draws(pair, weights, expected):
    loader = Loader(mix(pair, weights, length=20), 8)
    assert counted(loader, "source") == counted(loader, "source") == expected


def test_a_share_below_one_draw_an_epoch_gets_its_turn(pair):
    loader = Loader(mix(pair, [0.98, 0.02], length=10), 10)
    assert counted(islice(loader.forever(), 20), "source") == {0: 196, 1: 4}


def test_the_seed_chooses_which_rows_a_short_epoch_draws(pair):
    chosen = {frozenset(counted(Loader(mix(pair, length=7), 7, seed=seed))) for seed in range(4)}
    assert len(chosen) == 4


@given(weights=st.lists(st.integers(0, 50), min_size=3, max_size=3).filter(any), length=st.integers(1, 25))
def test_shares_hold_across_epochs_and_no_row_repeats_before_its_cache_is_through(pair, weights, length):
    caches = [pair[0].select(slice(7)), pair[0].select(slice(7, None)), pair[1]]
    loader, seen = Loader(mix(caches, [each / 7 for each in weights], length), 25, prefetch=0), Counter()
    for epochs in range(1, 5):
        seen += counted(loader)
        assert seen.total() == epochs * length
        for rows, weight in zip([range(7), range(7, 10), range(100, 104)], weights, strict=True):
            counts = [seen[row] for row in rows]
            assert max(counts) - min(counts) <= 1
            assert sum(counts) == pytest.approx(seen.total() * weight / sum(weights), abs=1 if weight else 0)


@pytest.mark.parametrize("preload", [False, True])
def test_caches_share_batches_and_every_row_keeps_its_own_values(bucketed, preload):
    batches = list(islice(Loader(mix(bucketed, length=12), 4, preload=preload).forever(), 16))
    sides = {row["row"].item(): len(row["grid"]) for cache in bucketed for row in cache}
    assert counted(batches).keys() == sides.keys()
    assert any(len(batch["source"].unique()) == 2 for batch in batches)
    for batch in batches:
        for place, row in enumerate(batch["row"].tolist()):
            assert (batch["source"][place], len(batch["grid"][place])) == (row // 100, sides[row])
            assert batch["caption"][place] in (str(row), "x" * (row % 7 + 1))
            assert spelled(batch["text"][place], batch["text_mask"][place]) == batch["caption"][place]


def test_pictures_of_other_sizes_and_variants_mix(flippable, src, cache):
    put(src / "lone.png", 0, (32, 32), "plain")
    prebake.build(src, cache, encoders=[encoders.Pixels(), letters()])
    mixed = mix([flippable, prebake.open(cache)], [1, 1], length=200)
    batches = list(Loader(mixed, 50, columns=["pixels", "flipped"]))
    seen = {
        (source, tuple(batch["pixels"].shape[2:]), flipped)
        for batch in batches
        for source, flipped in zip(batch["source"].tolist(), batch["flipped"].tolist(), strict=True)
    }
    assert seen == {(0, size, flip) for size in [(16, 64), (32, 32)] for flip in (False, True)} | {(1, (32, 32), False)}
    assert any(len(batch["source"].unique()) == 2 for batch in batches)


@pytest.mark.parametrize("stop", [2, 7])
def test_a_mix_resumes_exactly_at_another_world_size(bucketed, stop):
    def make(size, **options):
        return Loader(mix(bucketed, [0.35, 0.65], length=13), size, caption_dropout=0.3, **options)

    first, ranks = make(4), [make(2, rank=rank, world_size=2) for rank in range(2)]
    batches = first.forever()
    list(islice(batches, stop))
    for loader in ranks:
        loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for expected, left, right in islice(zip(batches, *(loader.forever() for loader in ranks), strict=True), 12):
        valid = torch.cat([left["valid"], right["valid"]])
        for name in ("row", "source", "text", "dropped"):
            assert_same(torch.cat([left[name], right[name]])[valid], expected[name])


def test_the_state_of_another_mix_is_refused(pair):
    state = Loader(mix(pair, [1, 1]), 2).state_dict()
    for other, words in [
        (mix(pair, [1, 3]), r"weights: saved \[0.5, 0.5\], now \[0.25, 0.75\]"),
        (mix(pair, [1, 1], length=5), "length: saved 14, now 5"),
        (mix(pair[::-1], [1, 1]), "snapshot: saved"),
        (pair[0], "snapshot: saved"),
    ]:
        with pytest.raises(InputError, match=words):
            Loader(other, 2).load_state_dict(state)


def test_a_mix_goes_wherever_a_cache_goes(pair):
    mixed = mix(pair)
    assert (mixed[-1]["row"], mixed[-1]["source"]) == (103, 1)
    assert mixed.to_dict()["row"].tolist() == [*range(10), *range(100, 104)]
    assert mixed.table["source"].to_pylist() == [0] * 10 + [1] * 4
    assert counted(Loader(mixed.select([11, 2]), 2)) == {2: 1, 101: 1}


def test_caches_whose_columns_or_encoders_differ_are_refused(src, tmp_path):
    put(src / "a.png", 0)
    caches = []
    for number, encoder in enumerate([colour(), colour(version="2"), colour("tint")]):
        prebake.build(src, tmp_path / str(number), encoders=encoder)
        caches.append(prebake.open(tmp_path / str(number)))
    with pytest.raises(InputError, match="0 and 1 cannot be mixed: they differ in colour's version"):
        mix(caches[:2])
    with pytest.raises(InputError, match=r"0 and 2 cannot be mixed: they differ in columns .*colour.*tint"):
        mix([caches[0], caches[0], caches[2]])


def test_ragged_columns_must_agree_in_width_though_there_are_buckets(tmp_path):
    for width in (2, 3):
        columns = {"grid": [torch.zeros(1, 1), torch.zeros(2, 2)], "x": [torch.zeros(1, width), torch.zeros(2, width)]}
        prebake.build(sources.Tensors(columns), tmp_path / str(width))
    with pytest.raises(InputError, match="differ in x's shape"):
        mix([prebake.open(tmp_path / width) for width in "23"])


def test_caches_whose_tensors_would_not_stack_are_refused(tmp_path):
    for width in (2, 3):
        prebake.build(sources.Tensors({"x": torch.zeros(1, width)}), tmp_path / str(width))
    with pytest.raises(InputError, match="differ in x's shape"):
        mix([prebake.open(tmp_path / width) for width in "23"])


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, float("nan")], [1, "1"]], ids=str)
def test_wrong_weights_are_refused(pair, weights):
    with pytest.raises(InputError, match="weights must be 2 numbers"):
        mix(pair, weights)


def test_wrong_caches_are_refused(pair):
    for wrong in ([], pair[0], [mix(pair)]):
        with pytest.raises(InputError, match="list of caches"):
            mix(wrong)
    with pytest.raises(InputError, match="no rows cannot have a share"):
        mix([pair[0], pair[1].select([])], [1, 1])


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    """Three caches of two rows, whose metadata differs in its names and its types."""
    extras = [
        {"score": 1, "tag": 7, "kept": True},
        {"score": 0.5, "tag": "x", "kept": 2, "is_reg": True},
        {"score": 2, "kept": False, "artist": "ann", "year": 1990},
    ]
    caches = []
    for number, extra in enumerate(extras):
        path = tmp_path_factory.mktemp("annotated")
        prebake.build(sources.Dataset([{"row": torch.tensor(2 * number + at), **extra} for at in range(2)]), path)
        caches.append(prebake.open(path))
    return caches


@pytest.mark.parametrize("places", list(permutations(range(3))), ids=str)
def test_a_mix_keeps_every_caches_metadata_with_one_type(annotated, places):
    mixed = mix([annotated[place] for place in places])
    by_cache = {
        "is_reg": (torch.bool, [False, True, False]),
        "score": (torch.float32, [1, 0.5, 2]),
        "kept": (list, [True, 2, False]),
        "artist": (list, [None, None, "ann"]),
        "year": (list, [None, None, 1990]),
        "tag": (list, [7, "x", None]),
    }
    for name, (kind, values) in by_cache.items():
        for batch in [*Loader(mixed, 1, columns=["row", name]), *Loader(mixed, 6, columns=["row", name])]:
            assert getattr(batch[name], "dtype", list) == kind
            assert list(batch[name]) == [values[row // 2] for row in batch["row"]]
        assert mixed.table[name].to_pylist() == [values[place] for place in places for _ in range(2)]

    flags = [place == 1 for place in places for _ in range(2)]
    assert set(mixed.columns) == mixed[0].keys() == {"id", "caption", "row", "is_reg", "source"}
    assert [row["is_reg"].item() for row in mixed] == mixed.to_dict()["is_reg"].tolist() == flags
    assert next(iter(Loader(mixed, 6, shuffle=False)))["is_reg"].tolist() == flags
    assert mixed.select([5, 0]).table["is_reg"].to_pylist() == [flags[0], flags[5]]


def methods(cache):
    return [gatherer.method for gatherer in Loader(cache, 2)._combiner._gatherers]


def test_a_mix_shares_one_memory_budget(pair, monkeypatch):
    sizes = [sum(path.stat().st_size for path in shards(cache._snapshot.storage.root)) for cache in pair]
    expected = list(Loader(mix(pair), 4))
    monkeypatch.setattr(access, "total_memory", lambda: 2 * sum(sizes))
    assert methods(mix(pair)) == ["mmap", "mmap"]
    monkeypatch.setattr(access, "total_memory", lambda: 2 * max(sizes))
    assert [methods(cache) for cache in pair] == [["mmap"], ["mmap"]]
    assert methods(mix(pair)) == ["pread", "pread"]
    assert methods(mix([pair[0], pair[0].select([0])])) == ["mmap", "mmap"]  # whose pages are the same
    assert_same(list(Loader(mix(pair), 4)), expected)


def test_a_mix_shares_one_limit_of_maps(pair, monkeypatch):
    monkeypatch.setattr(access, "_MOST_MAPS", len(shards(pair[0]._snapshot.storage.root)))
    assert methods(pair[0]) == ["mmap"]
    assert methods(mix(pair)) == methods(mix([pair[0], pair[0]])) == ["pread", "pread"]
