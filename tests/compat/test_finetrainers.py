import numpy as np
import pytest
import torch
from support.damage import bake
from support.files import shards, tree
from support.foreign import LAYOUTS, precompute

from prebake.compat.finetrainers import determine_batch_size, should_perform_precomputation


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_pairs_need_no_precomputation(src, layout):
    assert should_perform_precomputation(src)
    assert should_perform_precomputation(src / "absent")
    precompute(src, layout, 3)
    assert not should_perform_precomputation(str(src))


@pytest.mark.parametrize("harm", ["remove", "empty", "cut", "renumber"])
def test_a_fault_is_logged_and_nothing_is_deleted(src, caplog, harm):
    precompute(src, "0.0.1", 3)
    victim = src / "latents/latents-0-1.pt"
    content = victim.read_bytes()
    victim.unlink()
    if harm != "remove":
        victim = victim.with_stem("latents-0-7") if harm == "renumber" else victim
        victim.write_bytes(content[: {"empty": 0, "cut": 200}.get(harm)])
    before = tree(src)
    assert should_perform_precomputation(src)
    assert "-0-1.pt" in caplog.text
    assert tree(src) == before


def test_it_answers_for_a_prebake_cache(cache):
    bake(cache, range(3))
    assert not should_perform_precomputation(cache)
    shards(cache)[0].unlink()
    assert should_perform_precomputation(cache)
    (cache / "prebake.json").unlink()
    assert should_perform_precomputation(cache)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([1, 2, 3], 3),
        ((1, 2), 2),
        ([], 0),
        (torch.zeros(4, 2), 4),
        (np.zeros((5, 1)), 5),
        ({}, 1),
        ({"a": "text", "b": None}, 1),
        ({"a": torch.tensor(1.0), "b": {"c": 3}, "d": torch.zeros(6), "e": [1]}, 6),
        ({"a": {"b": [1, 2]}}, 2),
    ],
)
def test_batch_sizes(batch, size):
    assert determine_batch_size(batch) == size


@pytest.mark.parametrize("batch", ["text", 3, None, torch.tensor(1.0)])
def test_anything_else_is_a_value_error(batch):
    with pytest.raises(ValueError, match="A batch is"):
        determine_batch_size(batch)
