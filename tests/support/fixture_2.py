"""The recipe of the committed format 2 cache. Never make it again once a release has written this format.

PYTHONPATH=src:tests python -m support.fixture_2
"""

import json
import shutil
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

import prebake
from prebake import encoders
from support import models
from support.files import ROOT, put

FOLDER = ROOT / "tests" / "fixtures" / "format-2"
CAPTIONS = {"a": "a cat\nthe big red cat", "b": "dog", "c": "a cat"}


def _reseeded(model):
    """From PCG64's raw output, which stays the same between releases, as a library's initial weights do not."""
    with torch.no_grad():
        for weights in model.parameters():
            bits = np.random.PCG64(zlib.crc32(str(tuple(weights.shape)).encode())).random_raw(weights.numel())
            weights.copy_(torch.from_numpy((bits % 255) / 256 - 0.5).view(weights.shape))
    return model


def build(source, cache, codec="int8"):
    """Ragged text of 40 values and features of 36, so that each vector ends in a short block."""
    from transformers import Dinov2Config, Dinov2Model

    for number, (name, caption) in enumerate(CAPTIONS.items()):
        pixels = ((np.arange(16 * 16 * 3) * (number + 3)) % 251).astype(np.uint8).reshape(16, 16, 3)
        put(source / f"{name}.bmp", pixels, caption=caption)
    config = Dinov2Config(hidden_size=36, num_hidden_layers=1, num_attention_heads=2, image_size=16, patch_size=8)
    t5, dino = _reseeded(models.t5(width=40)), _reseeded(Dinov2Model(config).eval())
    wanted = [
        encoders.Text(t5, models.word_tokenizer(), dtype="bf16", precision="fp32", codec=codec),
        encoders.Features(dino, 16, dtype="fp16", precision="fp32", codec=codec),
    ]
    return prebake.build(source, cache, encoders=wanted, size=16, device="cpu", shard_bytes=600)


def describe(cache):
    opened = prebake.open(cache, None)
    loader = prebake.Loader(opened, 2, caption_dropout=0.3)
    batches = [
        {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
        for _ in range(2)
        for batch in loader
    ]
    return {"snapshot": opened.snapshot, "table": opened.table.to_pylist(), "batches": batches}


def make():
    with tempfile.TemporaryDirectory() as folder:
        source, cache = Path(folder, "src"), Path(folder, "cache")
        build(source, cache)
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(cache, FOLDER / "cache", ignore=shutil.ignore_patterns("memo", "tmp", "prebake.lock"))
    (FOLDER / "expected.json").write_text(json.dumps(describe(FOLDER / "cache")) + "\n")


if __name__ == "__main__":
    make()
