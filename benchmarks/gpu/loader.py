"""Batches on the device while one stream lags far behind the other, against the CPU's, bit for bit."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import prebake
from gpu.bench import Bench
from gpu.comparing import equal_batches
from gpu.runner import Finding
from prebake import sources
from prebake.transforms import Random

Batch = dict[str, Any]
_WAYS = {"prefetched": {}, "preloaded": {"preload": True}, "with no prefetch": {"prefetch": 0}}
_PRODUCTS = 10  # for each batch


def check(bench: Bench) -> Iterator[Finding]:
    cache = bench.build(_tensors(bench), "loader", (), device="cpu")
    load = partial(prebake.Loader, cache, 2, caption_dropout=0.3, dropout_values={"text": 0})
    matrix = torch.randn(bench.sizes.busy_side, bench.sizes.busy_side, device=bench.device)
    expected = list(load(transforms=[partial(_noised, None)]))
    for way, options in _WAYS.items():
        # Shows work on the wrong stream, and memory that is used again before the loop has read it.
        found, while_busy = [], 0
        for batch in load(device=bench.device, transforms=[partial(_noised, None)], **options):
            while_busy += bench.on_gpu and not torch.cuda.current_stream().query()
            _keep_busy(matrix)
            found.append(_copied(batch))
        yield equal_batches(f"{way}, under a busy default stream", found, expected)
        if bench.on_gpu and not options:
            yield Finding(f"{while_busy} of them came while that stream was busy", while_busy > 0)

        # Shows a batch that is read before it has been made.
        slow = load(device=bench.device, transforms=[partial(_noised, matrix)], **options)
        yield equal_batches(f"{way}, with a slow transform", [_copied(batch) for batch in slow], expected)
    if not bench.on_gpu:
        yield Finding("a CPU has no streams, so no race could show")


def _tensors(bench: Bench) -> sources.Tensors:
    """Of the sizes of Flux's latents and text."""
    torch.manual_seed(0)
    rows, side, width = bench.sizes.few, bench.sizes.side // 8, bench.sizes.t5["d_model"]
    text = [torch.randn(20 + row, width).bfloat16() for row in range(rows)]
    return sources.Tensors({"latents": torch.randn(rows, 16, side, side).half(), "text": text})


def _noised(matrix: torch.Tensor | None, batch: Batch, random: Random) -> Batch:
    """One addition, which every device rounds alike."""
    noise = random.uniform(batch["latents"].shape[1:])
    if matrix is not None:
        _keep_busy(matrix)
    return batch | {"latents": batch["latents"].float() + noise}


def _keep_busy(matrix: torch.Tensor) -> None:
    for _ in range(_PRODUCTS):
        torch.mm(matrix, matrix)


def _copied(batch: Batch) -> Batch:
    """On the device, so that nothing waits for it."""
    return {name: value.clone() for name, value in batch.items() if isinstance(value, torch.Tensor)}
