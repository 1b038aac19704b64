"""What every check is given: the device, the sizes, and where the models and the data lie."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from support.models import WORDS

import prebake
from gpu.sizes import Sizes
from prebake import encoders, sources


def caption(number: int, most_words: int = 100) -> str:
    random = np.random.default_rng(number)
    return " ".join(random.choice(WORDS, random.integers(most_words // 2, most_words)))


def captions(count: int) -> sources.Tensors:
    return sources.Tensors({"caption": [caption(number) for number in range(count)]})


@dataclass(frozen=True)
class Bench:
    device: str
    sizes: Sizes
    work: Path

    @property
    def on_gpu(self) -> bool:
        return self.device == "cuda"

    @property
    def sdxl(self) -> Path:
        return self.work / "sdxl"

    @property
    def t5(self) -> Path:
        return self.work / "t5"

    @property
    def dino(self) -> Path:
        return self.work / "dino"

    @property
    def photos(self) -> Path:
        return self.work / "photos"

    def first_photos(self, count: int) -> Path:
        folder = self.work / f"photos-{count}"
        folder.mkdir(exist_ok=True)
        for number in range(count):
            for path in self.photos.glob(f"{number:04}.*"):
                shutil.copy(path, folder)
        return folder

    def build(self, source: Any, name: str, encoder: Any, **options: Any) -> prebake.Cache:
        """On the device, unless `options` name another. It fails for any row that is rejected."""
        path = self.work / "caches" / name
        prebake.build(source, path, encoders=encoder, max_rejected=0, **{"device": self.device} | options)
        return prebake.open(path)

    def text(self, **options: Any) -> encoders.Text:
        return encoders.Text(self.t5, **{"precision": "bf16"} | options)

    def plain_text(self, copy_as: str | None = None) -> prebake.Cache:
        """T5's cache, built by the first check that asks. A build in a copy need not hash the weights again."""
        cache = self.build(captions(self.sizes.few), "text", self.text())
        if copy_as:
            shutil.copytree(self.work / "caches/text", self.work / "caches" / copy_as)
        return cache
