"""Eight bits on the device: for stored values, and for a text encoder's weights."""

from collections.abc import Iterator

import torch

import prebake
from gpu.bench import Bench, captions
from gpu.comparing import agreement, equal_batches
from gpu.runner import Finding
from prebake import encoders


def check(bench: Bench) -> Iterator[Finding]:
    yield from _codec(bench)
    yield from _weights(bench)
    if not bench.on_gpu:
        yield Finding("the batches were decoded by the CPU on both sides")


def _codec(bench: Bench) -> Iterator[Finding]:
    photos, size = bench.first_photos(bench.sizes.few), bench.sizes.side // 32 * 14
    whole = bench.build(photos, "raw", encoders.Features(bench.dino), size=size)
    packed = bench.build(photos, "int8", encoders.Features(bench.dino, codec="int8"), size=size)
    yield agreement("features stored as int8", packed, whole, "features", limit=0.02)
    expected = list(prebake.Loader(packed, 4))
    for preload in (False, True):
        found = list(prebake.Loader(packed, 4, device=bench.device, preload=preload))
        yield equal_batches(f"decoded on the device, with preload={preload}", found, expected)


def _weights(bench: Bench) -> Iterator[Finding]:
    expected = bench.plain_text(copy_as="quantised")
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    found = bench.build(captions(bench.sizes.few), "quantised", bench.text(quantize="int8"))
    yield agreement("text from int8 weights", found, expected, "text", limit=0.1)
    yield Finding("it is not the whole weights' text", not torch.equal(found[0]["text"], expected[0]["text"]))
    if bench.on_gpu:
        yield Finding(f"the peak was {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
