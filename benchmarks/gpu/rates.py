"""A build's rate, against the model's bare forward passes over batches of the same shapes that lie on the device."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import AutoencoderKL
from harness import timed
from support.models import word_tokenizer
from transformers import T5EncoderModel

from gpu.bench import Bench, captions
from gpu.runner import Finding
from prebake import encoders
from prebake.encoders.models.loading import quiet

_GOAL = 0.95


def check(bench: Bench) -> Iterator[Finding]:
    sizes = bench.sizes
    vae = AutoencoderKL.from_pretrained(bench.sdxl / "vae")
    torch.nn.Module.to(vae, bench.device, torch.bfloat16, memory_format=torch.channels_last)
    latents = encoders.Latents(vae)
    bench.build(bench.first_photos(sizes.few // 8), "warm-up", latents, size=sizes.side)
    yield _compare("VAE", vae.encoder, sizes.photos, lambda: bench.build(bench.photos, "vae", latents, size=sizes.side))

    with quiet("transformers"):
        t5 = T5EncoderModel.from_pretrained(bench.t5, dtype=torch.bfloat16).to(bench.device)
    with torch.no_grad():
        t5(torch.ones(8, 64, dtype=torch.long, device=bench.device))  # a build to warm up would hash the weights
    text, source = encoders.Text(t5, word_tokenizer(512)), captions(sizes.captions)
    yield _compare("T5", t5.encoder, sizes.captions, lambda: bench.build(source, "t5", text))
    if not bench.on_gpu:
        yield Finding("those rates say nothing of a GPU")


class _Calls:
    """A hook that notes a model's calls, and keeps one batch of each shape so as to make them again."""

    def __init__(self) -> None:
        self.began: float | None = None
        self._shapes: list[torch.Size] = []
        self._arguments: dict[torch.Size, tuple[tuple[Any, ...], dict[str, Any]]] = {}

    def __call__(self, _: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.began = self.began or time.perf_counter()
        self._shapes.append(shape := (arguments[0] if arguments else options["input_ids"]).shape)
        self._arguments.setdefault(shape, (arguments, options))

    @torch.no_grad()
    def repeat(self, model: torch.nn.Module) -> None:
        for shape in self._shapes:
            arguments, options = self._arguments[shape]
            model(*arguments, **options)


def _compare(name: str, model: torch.nn.Module, rows: int, build: Callable[[], object]) -> Finding:
    calls = _Calls()
    with model.register_forward_pre_hook(calls, with_kwargs=True):
        whole = timed(build)
    assert calls.began is not None
    encoding = time.perf_counter() - calls.began
    bare = timed(lambda: calls.repeat(model))
    verdict = "meets" if bare / encoding >= _GOAL else "MISSES"
    return Finding(
        f"{name}: {rows / encoding:.1f} rows a second from the first batch to the commit, which is "
        f"{bare / encoding:.2f} of the bare pass and {verdict} the goal of {_GOAL}. "
        f"With the {whole - encoding:.1f} s of hashing and planning before that, it is {bare / whole:.2f}"
    )
