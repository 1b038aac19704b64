"""Assembling a batch whose rows may come from several snapshots."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from prebake.errors import InputError
from prebake.loading.columns import Draws, Reading, gatherers
from prebake.loading.dropout import Replacer
from prebake.loading.metadata import MixedMetadata, metadata_names
from prebake.loading.order import Epoch, row_offsets
from prebake.loading.prefetch import Mover, ReadAhead
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.entries import Fetch
from prebake.store.tensor import Array
from prebake.transforms.base import Batch, BatchFunction
from prebake.transforms.random import Random, words


class Combiner:
    def __init__(self, snapshots: Sequence[Snapshot], names: Sequence[str], reading: Reading, mixed: bool) -> None:
        self._snapshots, self._offsets, self._mixed = snapshots, row_offsets(snapshots), mixed
        shared = metadata_names([snapshot.content for snapshot in snapshots]) if mixed else []
        self._metadata = {name: MixedMetadata(snapshots, name) for name in names if name in shared}
        self._gatherers = gatherers(snapshots, [name for name in names if name not in self._metadata], reading)
        self.columns = self._gatherers[0].columns
        self.longest: dict[str, int] = {}
        for column in (column for gatherer in self._gatherers for column in gatherer.columns):
            if column.padding:
                self.longest[column.name] = max(self.longest.get(column.name, 0), column.padding.length)
        self._elastic = [column for column in self.columns if column.padding and not column.padding.exact]
        self.has_variants = any(
            len(each.content.flips) > 1 or each.content.captions > len(each.rows) for each in snapshots
        )

    def preload(self, rows: Array, device: torch.device) -> None:
        for number, _, draws in self._parts(Draws(rows)):
            self._gatherers[number].preload(draws.rows, device)

    @property
    def remote(self) -> list[str]:
        """How each snapshot that is not at hand is read."""
        return [gatherer.method for gatherer in self._gatherers if gatherer.remote]

    def expect(self, rows: Array, dropout: bool) -> list[Fetch]:
        parts = self._parts(Draws(rows))
        return [fetch for at, _, draws in parts for fetch in self._gatherers[at].expect(draws.rows, dropout)]

    def choose(self, rows: Array, uniform: Array) -> tuple[Array, Array]:
        """Each row's caption and picture variant, from two uniform numbers a row."""
        counts = np.empty((len(rows), 2), np.int64)
        for number, which, draws in self._parts(Draws(rows)):
            slots = self._snapshots[number].rows.slots
            counts[which, 0], counts[which, 1] = slots.caption_counts(draws.rows), slots.variants
        chosen = (uniform * counts).astype(np.int64)
        return chosen[:, 0], chosen[:, 1]

    def lengths(self, draws: Draws) -> Mapping[str, int]:
        """What to pad each ragged column to, for these rows."""
        if not self._elastic:
            return self.longest
        parts = [(self._gatherers[number], part) for number, _, part in self._parts(draws)]
        return self.longest | {
            column.name: max(int(gatherer.lengths(column, part).max()) for gatherer, part in parts)
            for column in self._elastic
        }

    def batch(self, draws: Draws, lengths: Mapping[str, int]) -> Batch:
        if not self._mixed:
            return self._gatherers[0].batch(draws, lengths)
        parts = list(self._parts(draws))
        batches = [self._gatherers[number].batch(part, lengths) for number, _, part in parts]
        sources = np.searchsorted(self._offsets, draws.rows, "right") - 1
        merged = batches[0] if len(batches) == 1 else _merge(batches, [which for _, which, _ in parts], len(sources))
        for name, metadata in self._metadata.items():
            merged[name] = metadata.read(draws.rows)
        return merged | {"source": torch.from_numpy(sources)}

    def _parts(self, draws: Draws) -> Iterator[tuple[int, Array, Draws]]:
        """Each snapshot that has some of the rows, their places, and their draws in its own numbering."""
        if len(self._snapshots) == 1:
            yield 0, np.arange(len(draws.rows)), draws
            return
        homes = np.searchsorted(self._offsets, draws.rows, "right") - 1
        for number in np.unique(homes).tolist():
            which = np.flatnonzero(homes == number)
            part = draws.part(which)
            yield number, which, part._replace(rows=part.rows - self._offsets[number])


def _merge(batches: list[Batch], places: list[Array], count: int) -> Batch:
    merged: Batch = {}
    order = np.argsort(np.concatenate(places)).tolist()
    for name, first in batches[0].items():
        pieces = [batch[name] for batch in batches]
        if isinstance(first, torch.Tensor):
            merged[name] = first.new_empty((count, *first.shape[1:]))
            for piece, which in zip(pieces, places, strict=True):
                merged[name][torch.from_numpy(which)] = piece
        else:
            values = [value for piece in pieces for value in piece]
            merged[name] = [values[place] for place in order]
    return merged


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
