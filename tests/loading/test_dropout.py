"""Caption dropout replaces the text, or says that it does not."""

import pytest
import torch
from support.functions import letters, spelled

import prebake
from prebake import InputError, Loader, sources


@pytest.fixture
def stored(cache):
    """Makes a cache of eight rows through `sources.Dataset`. A function gives a value from the row's number."""

    def make(encoders=(), **values):
        rows = [{name: each(row) if callable(each) else each for name, each in values.items()} for row in range(8)]
        prebake.build(sources.Dataset(rows), cache, encoders=encoders)
        return prebake.open(cache)

    return make


def batch_of(cache, **options):
    (batch,) = Loader(cache, 8, caption_dropout=0.5, shuffle=False, **options)
    assert 0 < batch["dropped"].sum() < 8
    return batch


ONES = torch.ones(3, 2)


@pytest.mark.parametrize("name", ["text", "prompt_embeds", "input_ids", "t5_states", "emb"])
@pytest.mark.parametrize("caption", [{}, {"caption": "a cat"}], ids=["alone", "captioned"])
def test_stored_text_that_stays_is_named(stored, caplog, name, caption):
    assert batch_of(stored(latents=ONES, **{name: ONES}, **caption))[name].all()
    (message,) = caplog.messages
    assert f"leaves {name} unchanged" in message
    assert f"dropout_values={{'{name}': 0}}" in message


def test_stored_text_is_named_beside_text_that_is_replaced(stored, caplog):
    cache = stored([letters()], caption="a cat", text_pooled=torch.ones(2), pose=ONES, prompt_2="a dog")
    batch_of(cache, columns=["text", "text_pooled", "pose", "prompt_2"])
    assert "leaves text_pooled, prompt_2 unchanged" in caplog.text


def test_zeros_reach_stored_text_and_nothing_else(stored, caplog):
    cache = stored(latents=ONES, text=ONES, pooled_prompt_embeds=torch.ones(2), text_mask=torch.ones(3), pose=ONES)
    batch = batch_of(cache, unconditional="zeros")
    for name in ("text", "pooled_prompt_embeds"):
        assert batch[name].flatten(1).mean(1).tolist() == (~batch["dropped"]).float().tolist()
    assert all(batch[name].all() for name in ("latents", "text_mask", "pose"))
    assert not caplog.messages


@pytest.mark.parametrize("preload", [False, True])
def test_dropped_rows_get_the_given_values(stored, caplog, preload):
    cache, empty = stored(emb=ONES, label=lambda row: row % 2, pose=ONES), torch.arange(6.0).view(3, 2).double()
    loader = Loader(cache, 8, caption_dropout=0.5, dropout_values={"emb": empty, "label": 2}, preload=preload)
    for batch in [*loader, *loader]:
        assert 0 < batch["dropped"].sum() < 8
        for id, dropped, emb, label in zip(batch["id"], batch["dropped"], batch["emb"], batch["label"], strict=True):
            assert emb.tolist() == (empty if dropped else ONES).tolist()
            assert label == (2 if dropped else int(id) % 2)
    assert not caplog.messages


@pytest.mark.parametrize("length", [1, 12])
def test_a_ragged_columns_value_brings_its_own_length(stored, length):
    cache, empty = stored(text=lambda row: torch.ones(row + 2, 2)), torch.full((length, 2), 5.0)
    batch = batch_of(cache, dropout_values={"text": empty})
    for row, (text, mask) in enumerate(zip(batch["text"], batch["text_mask"], strict=True)):
        assert text[mask].tolist() == (empty if batch["dropped"][row] else torch.ones(row + 2, 2)).tolist()
        assert not text[~mask].any()


def test_dropout_with_nothing_to_replace_says_so(stored, caplog):
    batch_of(stored(latents=ONES))
    assert "replaces nothing, since the cache has no captions" in caplog.messages[-1]
    batch_of(stored([letters()], latents=ONES, caption="a cat"), columns=["latents"])
    assert "replaces nothing, since columns has neither caption nor a text column" in caplog.messages[-1]


def test_programs_that_were_right_hear_nothing(stored, caplog):
    cache = stored([letters()], latents=ONES, caption="a cat", pose=ONES)
    live = batch_of(cache, columns=["latents", "caption"])
    assert live["caption"] == ["" if dropped else "a cat" for dropped in live["dropped"]]
    whole = batch_of(cache)
    assert list(map(spelled, whole["text"], whole["text_mask"])) == live["caption"]
    batch_of(cache, columns=["latents", "dropped"])
    assert batch_of(cache, columns=["caption", "pose"], dropout_values={"pose": None})["pose"].all()
    Loader(cache, 8, columns=["latents"])
    assert not caplog.messages


def test_a_value_stands_in_for_a_missing_empty_caption(stored):
    picky = prebake.encoders.Function("text", lambda texts: torch.tensor([ord(text[0]) for text in texts]), "caption")
    batch = batch_of(stored([picky], caption="a"), dropout_values={"text": -1})
    assert batch["text"].tolist() == [-1 if dropped else ord("a") for dropped in batch["dropped"]]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["emb"], "must be a dict"),
        ({"other": 0}, "not among the columns"),
        ({"emb": "zeros"}, "a number, a tensor or None"),
        ({"emb": torch.ones(1, 3, 2)}, r"one row, of shape \(3, 2\), not \(1, 3, 2\)"),
        ({"id": 0}, "in a transform"),
        ({"text": None}, "cannot spare text"),
    ],
)
def test_wrong_values_are_refused(stored, values, words):
    with pytest.raises(InputError, match=words):
        Loader(stored([letters()], emb=ONES, caption="a"), 8, caption_dropout=0.5, dropout_values=values)
