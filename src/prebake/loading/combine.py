"""Assembling a batch whose rows may come from several snapshots."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from prebake.loading.gather import Draws, Reading, gatherers
from prebake.loading.metadata import MixedMetadata, metadata_names
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.entries import Fetch
from prebake.store.tensor import Array
from prebake.transforms.base import Batch


def row_offsets(snapshots: Sequence[Snapshot]) -> Array:
    return np.cumsum([0, *(len(snapshot.rows) for snapshot in snapshots)])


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
