"""Label dropout gives the null class, and changes nothing else."""

import json

import pytest
import torch
from support.files import assert_same
from support.functions import letters

import prebake
from prebake import InputError, Loader, sources

ROWS, NULL = 300, 3


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Three classes and two captions a row. The last ten rows have no label."""
    rows = [{"row": torch.tensor([row]), "caption": [f"{row}", "x"]} for row in range(ROWS)]
    for number, row in enumerate(rows[:-10]):
        row["label"] = "abc"[number % 3]
    path = tmp_path_factory.mktemp("labelled")
    prebake.build(sources.Dataset(rows), path, encoders=letters())
    return prebake.open(path)


def joined(batches, name="label"):
    return torch.cat([batch[name] for batch in batches]).flatten()


@pytest.mark.parametrize("mixed", [False, True])
def test_about_that_share_gets_the_null_class_and_so_do_rows_with_no_label(labelled, mixed):
    batches = list(Loader(prebake.mix([labelled, labelled], length=ROWS) if mixed else labelled, 32, label_dropout=0.3))
    labels, rows = joined(batches), joined(batches, "row")
    assert len(labelled.classes) == NULL
    assert labels[rows >= ROWS - 10].unique().tolist() == [NULL]
    assert 0.22 < (labels[rows < ROWS - 10] == NULL).float().mean() < 0.38
    assert_same(labels[labels != NULL], rows[labels != NULL] % 3)


def test_other_rows_are_dropped_in_each_epoch_and_by_each_seed(labelled):
    loader = Loader(labelled, 32, shuffle=False, label_dropout=0.3)
    other = Loader(labelled, 32, shuffle=False, label_dropout=0.3, seed=1)
    assert len({tuple(joined(epoch).tolist()) for epoch in (loader, loader, other)}) == 3
    assert joined(Loader(labelled, 32, shuffle=False)).tolist() == labelled.table["label"].to_pylist()


def test_it_changes_no_other_draw_and_is_independent_of_caption_dropout(labelled):
    def noise(batch, random):
        return batch | {"noise": random.uniform()}

    plain, both = (
        list(Loader(labelled, 32, caption_dropout=0.5, transforms=[noise], label_dropout=chance)) for chance in (0, 0.5)
    )
    assert_same([batch | {"label": None} for batch in both], [batch | {"label": None} for batch in plain])
    assert 0.4 < ((joined(both) == NULL) == joined(both, "dropped")).float().mean() < 0.6


def test_any_number_of_ranks_drops_the_same_labels(labelled):
    alone = list(Loader(labelled, 42, label_dropout=0.5))
    ranks = [Loader(labelled, 14, label_dropout=0.5, rank=rank, world_size=3, prefetch=rank) for rank in range(3)]
    for whole, *parts in zip(alone, *ranks, strict=True):
        assert_same(joined(parts)[joined(parts, "valid")], whole["label"])


def test_it_resumes(labelled):
    loader, resumed = (Loader(labelled, 32, label_dropout=0.5) for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert_same(list(resumed), list(batches))


@pytest.mark.parametrize(("saved_with", "now"), [(0.0, 0.1), (0.1, 0.0), (0.1, 0.2)])
def test_a_state_with_another_chance_is_refused(labelled, saved_with, now):
    state = Loader(labelled, 32, label_dropout=saved_with).state_dict()
    assert ("label_dropout" in state) == bool(saved_with)  # as states were before the option
    with pytest.raises(InputError, match=f"label_dropout: saved {saved_with}, now {now}"):
        Loader(labelled, 32, label_dropout=now).load_state_dict(state)


def test_what_cannot_be_dropped_is_refused_with_a_remedy(labelled, numbered, cache):
    with pytest.raises(InputError, match="label_dropout must be a number from 0 to 1"):
        Loader(labelled, 4, label_dropout=10)
    with pytest.raises(InputError, match="Add 'label' to columns"):
        Loader(labelled, 4, label_dropout=0.1, columns=["row"])
    with pytest.raises(InputError, match=r"there are none.*a source that has labels"):
        Loader(numbered(16), 4, label_dropout=0.1)
    prebake.build(sources.Tensors({"label": torch.arange(4)}), cache)
    with pytest.raises(InputError, match=r"there are none.*dropout_values=\{'label': N\}"):
        Loader(prebake.open(cache), 4, label_dropout=0.1)
    assert joined(Loader(prebake.open(cache), 4, caption_dropout=1, dropout_values={"label": 9})).tolist() == [9] * 4
