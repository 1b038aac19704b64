"""The LoRA example's steps on SDXL, and how much of them the loader takes."""

import time
from collections.abc import Iterator
from functools import partial

import torch
from accelerate import Accelerator
from harness import interleave, rate, ratio
from lora import train
from lora.objective import Batch

from gpu.bench import Bench
from gpu.runner import Finding
from prebake import encoders

_LESSONS = 3  # steps on one batch
_ROUNDS = 2


def check(bench: Bench) -> Iterator[Finding]:
    trainer = _trainer(bench)
    batches = trainer.loader.forever()
    batch = next(batches)
    before = _loss(trainer, batch)
    for _ in range(_LESSONS):
        trainer.learn([batch])
    after = _loss(trainer, batch)
    yield Finding(f"{_LESSONS} steps took a batch's loss from {before:.5f} to {after:.5f}", after < before)
    yield from _loader_share(trainer, batches, batch, bench.sizes.steps)
    if not bench.on_gpu:
        yield Finding("those times say nothing of a GPU")


def _trainer(bench: Bench) -> train.Trainer:
    photos = bench.first_photos(bench.sizes.few)
    bench.build(photos, "lora", encoders.from_pipeline(bench.sdxl), size=bench.sizes.side)
    precision = "bf16" if bench.on_gpu else "fp32"
    arguments = [bench.work / "caches/lora", bench.work / "run", "--model", bench.sdxl, "--precision", precision]
    arguments += ["--batch-size", 2, "--sample-steps", 0, "--gradient-checkpointing"]
    accelerator = Accelerator(cpu=not bench.on_gpu, mixed_precision=precision if bench.on_gpu else "no")
    return train.Trainer(train.parse(list(map(str, arguments))), accelerator)


@torch.no_grad()
def _loss(trainer: train.Trainer, batch: Batch) -> float:
    return trainer.losses(batch).mean().item()


def _loader_share(trainer: train.Trainer, batches: Iterator[Batch], held: Batch, steps: int) -> Iterator[Finding]:
    """Waiting is not all of it, since the loader's threads also take the GIL from the step."""
    waits = []

    def fetch() -> Batch:
        began = time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - began)
        return batch

    def learn(loaded: bool) -> None:
        for _ in range(steps):
            trainer.learn([fetch() if loaded else held])

    seconds = interleave({"loaded": partial(learn, True), "held": partial(learn, False)}, _ROUNDS, warm=False)
    share = sum(waits) / sum(seconds["loaded"])
    yield Finding(f"{rate(steps, seconds['loaded']):.2f} steps a second, {share:.2%} of each waiting for the loader")
    yield Finding(f"that is {ratio(seconds['loaded'], seconds['held'])} of the rate with a batch that is held")
