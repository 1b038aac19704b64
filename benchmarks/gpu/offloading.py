"""A text encoder that is larger than the memory which the process may have."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from gpu.bench import Bench, captions
from gpu.comparing import agreement, warnings_logged, was_said
from gpu.runner import Finding
from prebake.encoders.models import fitting


def check(bench: Bench) -> Iterator[Finding]:
    expected, room = bench.plain_text(), bench.sizes.room
    cap = _capped(room) if bench.on_gpu else mock.patch.object(fitting, "free_memory", return_value=room)
    with cap, warnings_logged() as records:
        found = bench.build(captions(bench.sizes.few), "offloaded", bench.text())
    yield was_said("so it is offloaded", records)
    yield agreement("its text", found, expected, "text", limit=0)
    if bench.on_gpu:
        yield Finding(f"the peak was {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
    else:
        yield Finding("the build was only told that memory is short, and no weight had to travel")


@contextmanager
def _capped(room: int) -> Iterator[None]:
    """The card still seems free, so loading runs into a real error."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
