"""Real processes, over gloo on loopback."""

import inspect

import pytest
import torch
from support import models
from support.files import ROOT
from support.ranks import run_ranks

import prebake
from prebake import sources


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            ((model(batch["x"]) - 3 * batch["x"]).square().mean(1) * batch["weight"]).sum().backward()
            optimizer.step()


TRAIN = f"""
import sys, torch, prebake
from torch import distributed
{inspect.getsource(train)}
loader = prebake.Loader(prebake.open(sys.argv[1]), 2)  # before the group, as frameworks have it
torch.manual_seed(0)
layer = torch.nn.Linear(1, 1)
distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(layer)
train(model, loader)
print(layer.weight.item())
distributed.destroy_process_group()
"""
# Lightning joins the group that accelerate made. In test_lightning.py it makes its own.
FRAMEWORKS = """
import runpy, sys, torch
# In torch 2.6, destroying a gloo group just after a gather can deadlock with the group's own thread.
torch.distributed.destroy_process_group = lambda: None
script, folder = sys.argv[1:]
for framework in ("accelerate", "lightning"):
    sys.argv = [script, framework, f"{folder}/{framework}"]
    runpy.run_path(script, run_name="__main__")
"""
# gloo's threads can abort an interpreter that is shutting down.
LEAVE = "\nimport os, sys; sys.stdout.flush(); os._exit(0)"


def test_two_processes_train_to_the_weights_of_one(cache):
    grids = [torch.zeros(side, side) for side in [1] * 7 + [2] * 3 + [3]]
    prebake.build(sources.Tensors({"x": torch.linspace(-1, 1, 11)[:, None], "grid": grids}), cache)
    alone = models.seeded(lambda: torch.nn.Linear(1, 1))
    train(alone, prebake.Loader(prebake.open(cache), 4))
    assert alone.weight.item() == pytest.approx(3, abs=0.1)
    for output in run_ranks("-c", TRAIN + LEAVE, cache):
        assert float(output.split()[-1]) == pytest.approx(alone.weight.item(), abs=1e-5)


def test_frameworks_shard_once_and_resume(tmp_path):
    output, _ = run_ranks("-c", FRAMEWORKS + LEAVE, ROOT / "examples" / "frameworks.py", tmp_path)
    assert output.count("2 ranks saw each row between 2 and 2 times") == 2
