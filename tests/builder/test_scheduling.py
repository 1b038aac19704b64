"""What the fast path promises, shown by what the encoders are given and when."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from support.files import fill, put

import prebake
from prebake import encoders
from prebake.builder import decode
from prebake.builder.devices import Uploader
from prebake.encoders.base import ColumnSpec, Encoder, InputSpec, Output, PreparedEncoder
from prebake.media.images import decode_picture


class Spy(Encoder):
    def __init__(self, name, log, gigabytes, read=("image", "picture")):
        self.name, self.log, self.size, self.read = name, log, gigabytes << 30, InputSpec(*read)

    @contextmanager
    def open(self):
        self.log.append(f"+{self.name}")
        yield lambda batch: Output({"value": torch.zeros(len(batch))})
        self.log.append(f"-{self.name}")

    def _prepare(self, setup):
        columns = {"value": ColumnSpec("tensor")}
        return PreparedEncoder(self.name, self.name, {}, (self.read,), self.open, columns, model_bytes=self.size)


def test_only_one_large_model_is_open_at_a_time(src, cache):
    fill(src, 2)
    log = []
    prebake.build(src, cache, encoders=[Spy("t", log, 9, ("caption",) * 2), Spy("a", log, 3), Spy("b", log, 2)])
    assert log == ["+a", "-a", "+b", "-b", "+t", "-t"]


def test_picture_encoders_and_flips_share_one_decode(src, cache, monkeypatch):
    fill(src, 3)
    calls = []
    monkeypatch.setattr(decode, "decode_picture", lambda *given: calls.append(1) or decode_picture(*given))
    prebake.build(src, cache, encoders=[encoders.Pixels(), Spy("a", [], 2)], flip=True)
    assert len(calls) == 3


def test_batches_are_formed_by_bucket_and_by_caption_length(src, cache):
    for number in range(8):
        put(src / f"{number}.png", number, [(128, 64), (64, 128)][number % 2], str(number) * [1, 50][number % 2])
    shapes, lengths = [], []
    wanted = [
        encoders.Function("a", lambda image: shapes.append(image.shape[0]) or torch.zeros(len(image))),
        encoders.Function("b", lambda texts: lengths.append({*map(len, texts)}) or torch.zeros(len(texts)), "caption"),
    ]
    prebake.build(src, cache, encoders=wanted, size=prebake.Buckets(64), batch_size=4)
    assert shapes == [4, 4]
    assert lengths == [{1}, {50}, {0}]


def test_models_get_channels_last_pictures(src, cache):
    fill(src, 2)
    spy, layouts = Spy("a", [], 1), []

    def encode(batch):
        layouts.append(batch.is_contiguous(memory_format=torch.channels_last))
        return Output({"value": torch.zeros(len(batch))})

    spy.open = lambda: nullcontext(encode)
    prebake.build(src, cache, encoders=spy)
    assert layouts == [True]


def test_a_build_on_another_gpu_does_all_its_device_work_there(src, cache, monkeypatch):
    """Leaving a stream selects the device that was current, which makes a context on it."""
    current, seen, gpu = [0], [], torch.device("cuda:3")

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: seen.append(current[-1]))
    monkeypatch.setattr(Uploader, "_upload", lambda self, host: seen.append(current[-1]) or host)
    monkeypatch.setattr("prebake.builder.executors.resolve_devices", lambda _: [gpu])
    spy = Spy("a", [], 1)
    prepare = spy._prepare
    spy._prepare = lambda setup: replace(prepare(setup), device=setup.device)
    fill(src, 2)
    prebake.build(src, cache, encoders=spy)
    assert seen == [3, 3]
