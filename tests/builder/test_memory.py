"""What a build holds at once is bounded in bytes, and users' garbage is collected."""

import gc
import threading
import time
import weakref

import pytest
import torch

import prebake
from prebake import encoders, sources
from prebake._threads import ahead_within
from prebake.builder import batcher, encode

MEGABYTE = 1 << 20


@pytest.mark.parametrize("widths", [lambda index: 1 << 18, lambda index: 8 if index < 3 else (1 << 18) + index % 20])
def test_large_tensors_ahead_of_an_encoder_are_bounded_in_bytes(cache, monkeypatch, widths):
    monkeypatch.setattr(encode, "_DECODED_BYTES", 4 * MEGABYTE)
    monkeypatch.setattr(batcher, "_BATCH_BYTES", 3 * MEGABYTE)
    monkeypatch.setattr(batcher, "_WAITING_BYTES", 4 * MEGABYTE)
    monkeypatch.setattr("prebake.sources.dataset._RECENT_BYTES", 2 * MEGABYTE)
    monkeypatch.setattr("prebake._cores.core_count", lambda: 2)
    alive, peaks = [], []

    class Latents:
        def __len__(self):
            return 80

        def __getitem__(self, index):
            tensor = torch.full((widths(index),), float(index))
            alive.append(weakref.ref(tensor.untyped_storage()))
            peaks.append(sum(each() is not None for each in alive))
            return {"x": tensor}

    def mean(x):
        time.sleep(0.01)  # slower than reading, so that whatever can pile up does
        return x.mean(1)

    prebake.build(sources.Dataset(Latents()), cache, encoders=encoders.Function("mean", mean, ("x",)))
    assert 4 < max(peaks) <= 24
    assert prebake.open(cache).table.num_rows == 80
    assert [row["mean"].item() for row in prebake.open(cache)] == list(range(80))


def test_work_ahead_keeps_its_order_and_lets_its_threads_go_when_it_is_abandoned(monkeypatch):
    monkeypatch.setattr("prebake._threads.core_count", lambda: 8)
    made = []
    results = ahead_within(lambda number: made.append(number) or number, range(100), 50, 30, lambda _: 10)
    assert [next(results) for _ in range(5)] == [0, 1, 2, 3, 4]
    time.sleep(0.1)
    assert len(made) <= 5 + 3 + 2
    results.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("prebake-decode")]


@pytest.mark.parametrize("streamed", [False, True])
def test_the_garbage_collector_runs_as_usual_in_users_code(cache, streamed):
    usual, seen = (True, gc.get_threshold()), set()

    def note(value):
        seen.add((gc.isenabled(), gc.get_threshold()))
        return value

    class Samples:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return note({"x": torch.ones(2) * index})

    for _ in range(2):
        samples = (Samples()[index] for index in range(3)) if streamed else Samples()
        prebake.build(sources.Dataset(samples), cache, encoders=encoders.Function("f", note, ("x",)))
    assert seen == {usual}
    assert (gc.isenabled(), gc.get_threshold()) == usual
