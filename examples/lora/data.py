"""Which of a cache's rows are trained on and checked, and their loaders."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import prebake
from prebake import transforms

from .objective import Batch, draw_noise, gives_first_frame

_LEAST_CHECKED = 16  # so that a validation loss covers several levels of noise


class Data:
    def __init__(self, path: str, snapshot: str | None) -> None:
        """A resumed run gives its `snapshot`, and so keeps its rows."""
        self.notes: list[str] = []
        self.cache = prebake.open(path, split=None)
        if snapshot not in (None, self.cache.snapshot):
            try:
                self.cache = prebake.open(path, None, snapshot)
            except prebake.InputError as error:
                message = f"This run began on another cache, or on rows that {path} no longer has. Give another RUN."
                raise prebake.InputError(message) from error
            self.notes.append(
                f"{path} has changed. This run keeps the rows that it began with; a new RUN takes the new."
            )
        if "target_size" not in self.cache.columns:
            raise prebake.InputError(
                f"{path} was not built from pictures. Build it with --model, and do not import it."
            )

        table = self.cache.table
        splits, is_reg, usable = table["split"].to_numpy(), _is_reg(table), np.ones(len(table), bool)
        if gives_first_frame(self.cache[0]):
            usable = table["clip_frames"].to_numpy() > 1
            if not usable.all():
                self.notes.append(f"Stills left out, since this model is given each first frame: {(~usable).sum()}.")
        self.subject = self.cache.select(usable & (splits == "train") & ~is_reg)
        self.prior = self.cache.select(usable & (splits == "train") & is_reg)
        self.held_out = self.cache.select(usable & (splits == "val") & ~is_reg)
        if not len(self.subject):
            lack = f"{path} has no training rows, apart from any regularisation pictures."
            raise prebake.InputError(" ".join([lack, *self.notes]))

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


def _is_reg(table: Any) -> NDArray[np.bool_]:
    marks = table["is_reg"].to_pylist() if "is_reg" in table.column_names else [False] * len(table)
    if unclear := [mark for mark in marks if mark not in (True, False, None)]:
        raise prebake.InputError(f"is_reg must be true or false, and a row has {unclear[0]!r}. Correct it and update.")
    return np.array(marks, bool)


def row_weights(batch: Batch, prior_weight: float) -> torch.Tensor:
    """Not the batch's own `weight`, by which a picture that is alone in its bucket counts as a whole batch."""
    weights: torch.Tensor = batch["valid"].float()
    if "source" in batch:
        weights[batch["source"] == 1] *= prior_weight
    return weights
