"""Real processes, over gloo on loopback."""

import subprocess
import sys

import pytest
import torch
from support.files import ROOT
from support.ranks import run_ranks

import prebake
from prebake import sources

TRAIN = """
import os, sys, torch, prebake
from torch import distributed
loader = prebake.Loader(prebake.open(sys.argv[1]), int(sys.argv[2]))  # before the group, as frameworks have it
torch.manual_seed(0)
model = layer = torch.nn.Linear(1, 1)
if "RANK" in os.environ:
    distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), 0.2)
for _ in range(20):
    for batch in loader:
        optimizer.zero_grad()
        ((model(batch["x"]) - 3 * batch["x"]).square().mean(1) * batch["weight"]).sum().backward()
        optimizer.step()
print(layer.weight.item())
if "RANK" in os.environ:
    distributed.destroy_process_group()
"""
# gloo's threads can abort an interpreter that is shutting down.
LEAVE = "\nimport os, sys; sys.stdout.flush(); os._exit(0)"


def test_two_processes_train_to_the_weights_of_one(cache):
    grids = [torch.zeros(side, side) for side in [1] * 7 + [2] * 3 + [3]]
    prebake.build(sources.Tensors({"x": torch.linspace(-1, 1, 11)[:, None], "grid": grids}), cache)
    alone = subprocess.run([sys.executable, "-c", TRAIN, cache, "4"], capture_output=True, text=True, check=True)
    assert float(alone.stdout) == pytest.approx(3, abs=0.1)
    for output in run_ranks("-c", TRAIN + LEAVE, cache, 2):
        assert float(output.split()[-1]) == pytest.approx(float(alone.stdout), abs=1e-5)


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_frameworks_shard_once_and_resume(tmp_path, framework):
    script = tmp_path / "frameworks.py"
    # In torch 2.6, destroying a gloo group just after a gather can deadlock with the group's own thread.
    source = (ROOT / "examples" / script.name).read_text().replace("distributed.destroy_process_group()", "pass")
    script.write_text(source + LEAVE)
    output, _ = run_ranks(script, framework, tmp_path)
    assert "2 ranks saw each row between 2 and 2 times" in output
