"""A batch that is too large for what is left of the card."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import AutoencoderKL

from gpu.bench import Bench
from gpu.comparing import agreement, warnings_logged, was_said
from gpu.runner import Finding
from gpu.values import LIMITS
from prebake import encoders


def check(bench: Bench) -> Iterator[Finding]:
    rows, vae = bench.sizes.few // 2, AutoencoderKL.from_pretrained(bench.sdxl / "vae")
    photos, encoder = bench.first_photos(rows), encoders.Latents(vae, precision="bf16")
    expected = bench.build(photos, "roomy", encoder, size=bench.sizes.side, batch_size=1)
    with _full_card(bench.sizes.room) if bench.on_gpu else _greedy(vae), warnings_logged() as records:
        found = bench.build(photos, "cramped", encoder, size=bench.sizes.side, batch_size=rows)
    yield was_said("ran out of memory", records)
    yield agreement("its latents", found, expected, "latents", LIMITS["bf16"])
    if not bench.on_gpu:
        yield Finding("the error is the allocator's own, but for an absurd request: memory was never short")


@contextmanager
def _full_card(room: int) -> Iterator[None]:
    torch.cuda.empty_cache()
    ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - room, 0), dtype=torch.uint8, device="cuda")
    yield
    del ballast


@contextmanager
def _greedy(vae: AutoencoderKL) -> Iterator[None]:
    """A machine cannot be filled safely, so batches of more than one ask for more than any has."""

    def allocate(_: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
        if len(inputs[0]) > 1:
            torch.empty(1 << 60, dtype=torch.uint8)

    with vae.encoder.register_forward_pre_hook(allocate):
        yield
