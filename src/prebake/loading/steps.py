"""One rank's batch for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from prebake.errors import InputError
from prebake.loading.combine import Combiner
from prebake.loading.dropout import Replacer
from prebake.loading.gather import Draws
from prebake.loading.order import Epoch
from prebake.loading.prefetch import Mover
from prebake.loading.readahead import ReadAhead
from prebake.store.tensor import Array
from prebake.transforms.base import Batch, BatchFunction
from prebake.transforms.random import Random, words


@dataclass(frozen=True)
class Steps:
    combiner: Combiner
    epoch: Epoch
    seed: int
    batch_size: int
    rank: int
    world_size: int
    dropout: float
    replacer: Replacer | None
    reports_dropped: bool
    transforms: Sequence[BatchFunction]
    casts: dict[str, torch.dtype]
    device: torch.device | None
    mover: Mover
    read_ahead: ReadAhead | None

    def make(self, step: int) -> tuple[Batch, Any]:
        """The batch, and what its consumer must wait for on CUDA."""
        if self.read_ahead:
            self.read_ahead.reach(step)
        rows = self.epoch.rows(step)
        draws = self._draw(rows, step) if self.dropout or self.combiner.has_variants else Draws(rows)
        valid = len(rows)
        # Padding follows the global batch, so that it is the same at any number of ranks.
        lengths = self.combiner.lengths(draws)
        if self.replacer:
            lengths = self.replacer.lengths(lengths)
        first = self.rank * self.batch_size
        if self.world_size > 1:
            # A short batch wraps round. A lone process keeps it short, having nobody to keep in step with.
            draws = draws.part(np.arange(first, first + self.batch_size) % valid)
        if self.device is None and not self.transforms and not self.casts:
            return self._gather(draws, lengths, valid - first, valid), None
        # With preload the gather is the device's work too, so it must be on the stream that reads its result.
        with self.mover.making():
            batch = self._gather(draws, lengths, valid - first, valid)
            self.mover.move(batch)
            random = Random((self.seed, self.epoch.number, step), first, len(draws.rows), self.device)
            return self._transform(batch, random), self.mover.mark()

    def _draw(self, rows: Array, step: int) -> Draws:
        bits = words((self.seed, self.epoch.number, step, "draws"), 0, 3 * len(rows)).reshape(-1, 3)
        uniform = (bits >> np.uint64(11)) * 2.0**-53
        captions, variants = self.combiner.choose(rows, uniform[:, :2]) if self.combiner.has_variants else (None, None)
        return Draws(rows, captions, variants, uniform[:, 2] < self.dropout if self.dropout else None)

    def _gather(self, draws: Draws, lengths: Mapping[str, int], own_valid: int, all_valid: int) -> Batch:
        batch = self.combiner.batch(draws, lengths)
        if self.replacer and draws.dropped is not None:
            self.replacer.apply(batch, draws.dropped)
        count = len(draws.rows)
        valid, weight = np.zeros(count, bool), np.zeros(count, np.float32)
        if own_valid > 0:
            valid[:own_valid], weight[:own_valid] = True, self.world_size / all_valid
        batch["valid"], batch["weight"] = torch.from_numpy(valid), torch.from_numpy(weight)
        if self.reports_dropped:
            batch["dropped"] = torch.from_numpy(
                np.zeros(count, bool) if draws.dropped is None else draws.dropped.copy()
            )
        return batch

    def _transform(self, batch: Batch, random: Random) -> Batch:
        for transform in self.transforms:
            batch = transform(batch, random)
            if not isinstance(batch, dict):
                raise InputError(
                    f"The transform {transform!r} returned {type(batch).__name__}. It must return the batch."
                )
        for name, dtype in self.casts.items():
            if isinstance(value := batch.get(name), torch.Tensor) and value.is_floating_point():
                batch[name] = value.to(dtype)
        return batch
