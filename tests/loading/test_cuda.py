"""Streams and devices: against stand-ins for CUDA everywhere, and against the real thing where there is one."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support.files import assert_same, python

from prebake import Loader
from prebake.loading.prefetch import Mover, prefetched


def test_a_preloaded_gather_is_on_the_stream_that_reads_it(numbered, monkeypatch):
    local, seen, select = threading.local(), set(), torch.Tensor.index_select

    @contextmanager
    def making(_):
        local.side = True
        yield
        local.side = False

    def watched(tensor, *arguments):
        seen.add(("gather", getattr(local, "side", False)))
        return select(tensor, *arguments)

    def transform(batch, _):
        seen.add(("transform", getattr(local, "side", False)))
        return batch

    monkeypatch.setattr(Mover, "making", making)
    monkeypatch.setattr(torch.Tensor, "index_select", watched)
    list(Loader(numbered(16), 4, device="meta", preload=True, transforms=[transform]))
    assert seen == {("gather", True), ("transform", True)}


@pytest.mark.parametrize("side_stream", [True, False])
def test_a_thread_works_on_its_loaders_gpu_and_never_selects_another(monkeypatch, side_stream):
    """torch's own stream context, over a model of CUDA in which each new thread starts on device 0."""
    local, selected = threading.local(), set()

    def current(*_, **__):
        return getattr(local, "device", 0)

    def stream(device=None):
        return SimpleNamespace(device=device or torch.device("cuda", current()), wait_stream=lambda _: None)

    def set_stream(stream):
        local.device = stream.device.index
        selected.add(local.device)

    @contextmanager
    def guard(device):
        """As torch's does, it goes back to a device without making a context there."""
        before, local.device = current(), device.index
        yield
        local.device = before

    stand_ins = {"Stream": stream, "current_stream": stream, "set_stream": set_stream, "device": guard}
    for name, value in (stand_ins | {"_get_device_index": current}).items():
        monkeypatch.setattr(torch.cuda, name, value)
    mover = Mover(torch.device("cuda:3"), side_stream)

    def make(_):
        with mover.making():
            return current()

    assert list(prefetched(make, range(4), 4 if side_stream else 0, 2)) == [3] * 4
    assert selected == ({3} if side_stream else set())


@pytest.mark.cuda
def test_preloaded_batches_are_right_on_a_busy_gpu(numbered):
    def plus(batch, _):
        return batch | {"row": batch["row"] + 1}

    options = {"columns": ["row", "text"], "transforms": [plus], "caption_dropout": 0.3}
    busy, found = torch.randn(4096, 4096, device="cuda"), []
    for batch in Loader(numbered(64), 1, device="cuda", preload=True, **options):
        for _ in range(20):
            busy @ busy
        found.append(batch)
    assert_same(found, list(Loader(numbered(64), 1, **options)), check_device=False)


@pytest.mark.cuda
def test_a_loader_on_another_gpu_makes_no_context_on_the_first(numbered):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    code = """
import sys, torch, prebake
torch.cuda.set_device(1)
for options in ({}, {"preload": True}, {"prefetch": 0}):
    list(prebake.Loader(prebake.open(sys.argv[1]), 4, device="cuda:1", **options))
print(torch._C._cuda_hasPrimaryContext(0), torch._C._cuda_hasPrimaryContext(1))
"""
    assert python(code, numbered(16)._snapshot.storage.label).split() == ["False", "True"]


@pytest.mark.cuda
def test_torch_tells_whether_a_gpu_has_a_context():
    assert torch._C._cuda_hasPrimaryContext(torch.ones(1, device="cuda").device.index) is True
