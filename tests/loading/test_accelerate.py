"""The real accelerate, whose private list of running DataLoaders the loader joins. These fail if that goes."""

from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from support.files import python
from torch.utils.data import DataLoader

from prebake import InputError, Loader

accelerate = pytest.importorskip("accelerate")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def train(accelerator, loops, each_step=lambda: None):
    """Whether the weight moved at each batch, and where it ended."""
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    model, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), 0.001))
    accelerator.step, moved = 0, []
    for loop in loops:
        for batch in loop:
            before = layer.weight.item()
            each_step()
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["row"][:, None] + 1.0).square().mean())
                optimizer.step()
                optimizer.zero_grad()
            moved.append(layer.weight.item() != before)
    return moved, layer.weight.item()


@pytest.mark.parametrize(("rows", "steps"), [(12, 8), (10, 8), (16, 8), (4, 4)])
def test_accumulation_steps_where_a_prepared_dataloader_does(numbered, accelerator, rows, steps):
    cache = numbered(16).select(slice(rows))
    expected = train(accelerator, [accelerator.prepare(DataLoader(cache, 4))] * 4)
    assert sum(expected[0]) == steps
    loader = Loader(cache, 4, shuffle=False, accelerator=accelerator)
    assert train(accelerator, [loader] * 4) == expected
    assert train(accelerator, [islice(loader.forever(), 4 * len(loader))]) == expected
    assert not accelerator.gradient_state.in_dataloader


def test_peeks_and_validation_inside_the_loop_do_not_move_the_steps(numbered, accelerator):
    loader, validation = (Loader(numbered(16).select(slice(12)), 4, accelerator=accelerator) for _ in range(2))
    held = iter(validation)

    def look():
        next(iter(loader))
        list(validation)

    assert train(accelerator, [loader] * 2, look)[0] == [False, True, True] * 2
    one_batch = islice(held, 1)  # the first step takes it, which leaves that loop open
    assert train(accelerator, [loader], lambda: next(one_batch, None))[0] == [False, True, True]
    held.close()


def test_a_resumed_loop_steps_at_its_epochs_end(numbered, accelerator):
    loader = Loader(numbered(16), 4, accelerator=accelerator)
    loader.load_state_dict(loader.state_dict() | {"batch": 3})
    assert train(accelerator, [loader] * 2)[0] == [True, False, True, False, True]


def test_batches_go_to_the_accelerators_device_unless_another_is_named(numbered, accelerator):
    elsewhere = SimpleNamespace(gradient_state=accelerator.gradient_state, device=torch.device("meta"))
    assert next(iter(Loader(numbered(16), 4, accelerator=elsewhere)))["row"].is_meta
    assert next(iter(Loader(numbered(16), 4, accelerator=elsewhere, device="cpu")))["row"].is_cpu


def test_what_is_no_accelerator_or_has_lost_the_hook_is_refused(numbered):
    with pytest.raises(InputError, match=r"must be an accelerate\.Accelerator, not str"):
        Loader(numbered(16), 4, accelerator="gpu")
    with pytest.raises(InputError, match="cannot be told where an epoch ends"):
        Loader(numbered(16), 4, accelerator=SimpleNamespace(gradient_state=object()))


def test_a_program_ends_quietly_in_mid_loop(numbered):
    code = """
import os, sys, accelerate, prebake
os.dup2(1, 2)
def same(batch, random):
    return batch
options = {"transforms": [same], "accelerator": accelerate.Accelerator(cpu=True)}
batches = prebake.Loader(prebake.open(sys.argv[1]), 4, **options).forever()
next(batches)
print("ending", flush=True)
"""
    assert python(code, numbered(16)._snapshot.storage.label).endswith("ending\n")
