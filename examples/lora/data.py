"""Which of a cache's rows are trained on and checked, and their loaders."""

import math
from typing import Any

import numpy as np

import prebake
from prebake import transforms

from .objective import Batch, draw_noise

_LEAST_CHECKED = 16  # so that a validation loss covers several levels of noise


class Data:
    def __init__(self, path: str, snapshot: str | None) -> None:
        self.cache = prebake.open(path, snapshot=snapshot)
        self.subject, self.prior = _by_is_reg(self.cache)
        if not len(self.subject):
            raise prebake.InputError(f"{path} has no training rows, apart from any regularisation pictures.")
        every_row = _by_is_reg(prebake.open(path, None, self.cache.snapshot))[0]
        self.held_out = every_row.select(every_row.table["split"].to_numpy() == "val")

    def training(self, batch_size: int, **options: Any) -> prebake.Loader:
        """With regularisation pictures, half of the draws are theirs, and have `source` 1."""
        if not len(self.prior):
            return self._loader(self.subject, batch_size, **options)
        draws = int(self.subject.table["repeats"].to_numpy().sum())
        return self._loader(prebake.mix([self.subject, self.prior], [1, 1], 2 * draws), batch_size, **options)

    def validation(self, batch_size: int, **options: Any) -> prebake.Loader:
        rows = self.held_out if len(self.held_out) else self.subject.select(slice(_LEAST_CHECKED))
        return self._loader(rows.repeat(math.ceil(_LEAST_CHECKED / len(rows))), batch_size, shuffle=False, **options)

    def _loader(self, rows: Any, batch_size: int, **options: Any) -> prebake.Loader:
        posterior = [transforms.SamplePosterior()] if "latents_std" in rows.columns else []
        return prebake.Loader(rows, batch_size, transforms=[*posterior, draw_noise], **options)


def _by_is_reg(cache: prebake.Cache) -> tuple[prebake.Cache, prebake.Cache]:
    marks = cache.table["is_reg"].to_pylist() if "is_reg" in cache.columns else [False] * len(cache)
    if unclear := [mark for mark in marks if mark not in (True, False, None)]:
        raise prebake.InputError(f"is_reg must be true or false, and a row has {unclear[0]!r}. Correct it and update.")
    is_reg = np.array(marks, bool)
    return cache.select(~is_reg), cache.select(is_reg)


def pieces(batch: Batch, size: int) -> list[Batch]:
    count = len(batch["text"])
    return [{name: values[start : start + size] for name, values in batch.items()} for start in range(0, count, size)]
