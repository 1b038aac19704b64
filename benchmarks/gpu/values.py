"""What the device stores, against what the CPU does in fp32."""

from collections.abc import Iterator
from functools import partial

from gpu.bench import Bench, captions
from gpu.comparing import agreement
from gpu.runner import Finding
from prebake import encoders

LIMITS = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.08}  # a card multiplies fp32 convolutions as TF32
_ROWS = 3


def check(bench: Bench) -> Iterator[Finding]:
    photos = bench.first_photos(_ROWS)
    # The VAE at half the side, since the CPU takes a quarter of a minute for a whole picture.
    cases = {
        "latents": (partial(encoders.Latents, bench.sdxl), bench.sizes.side // 2),
        "features": (partial(encoders.Features, bench.dino), bench.sizes.side // 32 * 14),
    }
    for column, (encoder, size) in cases.items():
        expected = bench.build(photos, f"{column}-cpu", encoder(precision="fp32"), size=size, device="cpu")
        for precision, limit in LIMITS.items():
            found = bench.build(photos, f"{column}-{precision}", encoder(precision=precision), size=size)
            yield agreement(f"{column} in {precision}", found, expected, column, limit)

    found = bench.plain_text(copy_as="text-cpu")
    expected = bench.build(captions(_ROWS), "text-cpu", bench.text(precision="fp32"), device="cpu")
    yield agreement("text in bf16", found, expected, "text", LIMITS["bf16"])
    if not bench.on_gpu:
        yield Finding("both sides ran on the CPU, so only the precisions differ")
