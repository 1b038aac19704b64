"""From an epoch's steps to one rank's batches: draw the variants, gather from the snapshots, move and transform.

Only copying a batch's tensors lets go of the GIL for long, and each small numpy call may hand it to another thread.
So all the rest is prepared for many steps at once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from prebake._int8 import unpack
from prebake.errors import InputError
from prebake.loading.columns import Draws, Lengths, Reading, default_names, gatherers, in_spans
from prebake.loading.dropout import Replacer
from prebake.loading.labels import LabelDropout
from prebake.loading.metadata import JoinedMetadata, is_sparse, metadata_names
from prebake.loading.order import Epoch, row_offsets
from prebake.loading.precisions import common_dtypes, widened
from prebake.loading.prefetch import Mover, ReadAhead
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.entries import Fetch
from prebake.store.tensor import Array
from prebake.transforms.base import Batch, BatchFunction
from prebake.transforms.random import Random, words

# The most that is prepared at once, which a loop's first batch waits for.
_PREPARED_STEPS = 128
_PREPARED_ROWS = 1 << 15


@dataclass(frozen=True)
class Steps:
    """One rank's batches in one epoch. Each is a function of its step alone."""

    combiner: "Combiner"
    epoch: Epoch
    seed: int
    rank: int
    world_size: int
    dropout: float
    replacer: Replacer | None
    reports_dropped: bool
    label_dropout: LabelDropout | None
    transforms: Sequence[BatchFunction]
    packed: Mapping[str, torch.dtype]  # the columns that `combiner` leaves in int8, and what they decode to
    casts: dict[str, torch.dtype]
    device: torch.device | None
    mover: Mover
    read_ahead: ReadAhead | None
    threads: int  # that take the steps in turn. Each prepares its own, and so never waits for another
    _prepared: dict[int, Callable[[], Batch]] = field(default_factory=dict, init=False)

    def make(self, step: int) -> tuple[Batch, Any]:
        """The batch, and what its consumer must wait for on CUDA."""
        gather = self._gather_of(step)
        if self.device is None and not self.transforms and not self.casts:
            return self._decoded(gather()), None
        # With preload the gather is the device's work too, so it must be on the stream that reads its result.
        with self.mover.making():
            return self.finish(gather(), step), self.mover.mark()

    def read(self, step: int) -> Batch:
        """The first half of `make`, which leaves the device alone unless the columns are preloaded."""
        return self._gather_of(step)()

    def finish(self, batch: Batch, step: int) -> Batch:
        """The second half."""
        self.mover.move(self._decoded(batch))
        return self._transform(batch, step)

    def _decoded(self, batch: Batch) -> Batch:
        # After the copy, which is then half the size, and before dropout's values, which 8 bits would round.
        for name, dtype in self.packed.items():
            if name in batch:  # or else it is a reference that these rows lack
                batch[name] = unpack(self.mover.moved(batch[name]), dtype)
        if self.replacer:
            self.replacer.apply(batch, batch["dropped"].numpy())
        return batch

    def _gather_of(self, step: int) -> Callable[[], Batch]:
        if self.read_ahead:
            self.read_ahead.reach(step)
        if step not in self._prepared:
            count = min(_PREPARED_STEPS, max(_PREPARED_ROWS // max(self.epoch.sizes), 1))
            self._prepared.update(self._prepare(range(step, len(self.epoch), self.threads)[:count]))
        return self._prepared.pop(step)

    def close(self) -> None:
        """What is prepared refers back to this, and would hold the shards until the collector came."""
        self._prepared.clear()

    def _prepare(self, steps: range) -> dict[int, Callable[[], Batch]]:
        """For each step, a function that gathers its batch."""
        rows = [self.epoch.rows(step) for step in steps]
        sizes = np.array([len(of_step) for of_step in rows])  # of the global batches
        starts = np.cumsum(sizes) - sizes
        draws = self._draw(np.concatenate(rows), steps, sizes)
        # Padding follows the global batch, so that it is the same at any number of ranks.
        lengths = self.combiner.lengths(draws, starts)
        if self.replacer:
            lengths = [self.replacer.lengths(of_step) for of_step in lengths]
        label_draws = self._draw_labels(steps, sizes)

        if self.world_size == 1:
            # With nobody to keep in step with, a short batch stays short.
            own_sizes = sizes
            valid = np.ones(len(draws.rows), bool)
        else:
            # A short batch wraps round.
            own_sizes = np.array([self._own_size(step) for step in steps])
            places = np.concatenate([np.arange(self.rank * size, (self.rank + 1) * size) for size in own_sizes])
            global_sizes = np.repeat(sizes, own_sizes)
            own = np.repeat(starts, own_sizes) + places % global_sizes
            draws = draws.part(own)
            label_draws = None if label_draws is None else label_draws[own]
            valid = places < global_sizes
        weight = valid * np.repeat((self.world_size / sizes).astype(np.float32), own_sizes)
        added = {"valid": in_spans(valid), "weight": in_spans(weight)}
        if self.reports_dropped:
            added["dropped"] = in_spans(np.zeros_like(valid) if draws.dropped is None else draws.dropped.copy())
        gather_columns = self.combiner.prepare(draws)

        def gather(span: slice, lengths: Lengths) -> Batch:
            batch = gather_columns(span, lengths)
            if self.label_dropout and label_draws is not None:
                self.label_dropout.apply(batch, label_draws[span])
            for name, values in added.items():
                batch[name] = values(span)
            return batch

        spans = [slice(start, stop) for start, stop in pairwise(accumulate(own_sizes.tolist(), initial=0))]
        return {step: partial(gather, spans[number], lengths[number]) for number, step in enumerate(steps)}

    def _own_size(self, step: int) -> int:
        return self.epoch.size(step) // self.world_size

    def _draw(self, rows: Array, steps: range, sizes: Array) -> Draws:
        """Three numbers for each row choose its caption, its picture variant, and whether its text is dropped."""
        if not self.dropout and not self.combiner.has_variants:
            return Draws(rows)
        uniform = self._uniform("draws", steps, 3 * sizes).reshape(-1, 3)
        dropped = uniform[:, 2] < self.dropout if self.dropout else None
        if not self.combiner.has_variants:
            return Draws(rows, dropped=dropped)
        captions, variants = self.combiner.choose(rows, uniform[:, :2])
        return Draws(rows, captions, variants, dropped)

    def _draw_labels(self, steps: range, sizes: Array) -> Array | None:
        """From a stream of their own, so that label dropout changes no other draw."""
        return self._uniform("labels", steps, sizes) if self.label_dropout else None

    def _uniform(self, stream: str, steps: range, counts: Array) -> Array:
        bits = [
            words((self.seed, self.epoch.number, step, stream), 0, count)
            for step, count in zip(steps, counts.tolist(), strict=True)
        ]
        uniform: Array = (np.concatenate(bits) >> np.uint64(11)) * 2.0**-53
        return uniform

    def _transform(self, batch: Batch, step: int) -> Batch:
        random = Random(
            key=(self.seed, self.epoch.number, step),
            first=self.rank * self._own_size(step),
            rows=len(batch["valid"]),
            device=self.device,
        )
        for transform in self.transforms:
            batch = transform(batch, random)
            if not isinstance(batch, dict):
                raise InputError(
                    f"The transform {transform!r} returned {type(batch).__name__}. It must return the batch."
                )
        for name, dtype in self.casts.items():
            value = batch.get(name)
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                batch[name] = value.to(dtype)
        return batch


class Combiner:
    """Gathers batches from a cache's snapshot or from a mix's, whose rows are numbered through them in turn."""

    def __init__(self, snapshots: Sequence[Snapshot], names: Sequence[str], reading: Reading, mixed: bool) -> None:
        self._snapshots = snapshots
        self._offsets = row_offsets(snapshots)
        self._mixed = mixed
        self._metadata = {name: JoinedMetadata(snapshots, name) for name in _shared(snapshots, names)} if mixed else {}
        self._gatherers = gatherers(snapshots, [name for name in names if name not in self._metadata], reading)
        # The caches of a mix may differ in how many references they have.
        self.columns = list({column.name: column for own in self._gatherers for column in own.columns}.values())
        self._dtypes = common_dtypes([snapshot.content for snapshot in snapshots])
        self.columns = [replace(column, dtype=self._dtypes.get(column.name, column.dtype)) for column in self.columns]
        self._longest: dict[str, int] = {}
        for gatherer in self._gatherers:
            for column in gatherer.columns:
                if column.padding:
                    self._longest[column.name] = max(self._longest.get(column.name, 0), column.padding.length)
        self.has_variants = any(
            len(snapshot.content.flips) > 1 or snapshot.content.drawn_captions > len(snapshot.rows)
            for snapshot in snapshots
        )

    def preload(self, rows: Array, device: torch.device) -> None:
        for number, _, draws in self._parts(Draws(rows)):
            self._gatherers[number].preload(draws.rows, device)

    @property
    def remote(self) -> list[str]:
        """How each snapshot that is not at hand is read."""
        return [gatherer.method for gatherer in self._gatherers if gatherer.remote]

    def expect(self, rows: Array, dropout: bool) -> list[Fetch]:
        fetches = []
        for number, _, draws in self._parts(Draws(rows)):
            fetches += self._gatherers[number].expect(draws.rows, dropout)
        return fetches

    def choose(self, rows: Array, uniform: Array) -> tuple[Array, Array]:
        """Each row's caption and picture variant, from two uniform numbers a row."""
        counts = np.empty((len(rows), 2), np.int64)
        for number, places, draws in self._parts(Draws(rows)):
            snapshot = self._snapshots[number]
            counts[places, 0] = snapshot.rows.slots.caption_counts(draws.rows)
            if snapshot.content.dropout_caption:
                counts[places, 0] -= 1
            counts[places, 1] = snapshot.rows.slots.variants
        chosen = (uniform * counts).astype(np.int64)
        return chosen[:, 0], chosen[:, 1]

    def lengths(self, draws: Draws, starts: Array) -> list[Lengths]:
        """What to pad each ragged column to, in each of the batches that begin at `starts`."""
        batches = [dict(self._longest) for _ in starts]
        for column in self.columns:
            if column.padding and not column.padding.exact:
                of_rows = np.empty(len(draws.rows), np.int64)
                for number, places, part in self._parts(draws):
                    of_rows[places] = self._gatherers[number].lengths(column, part)
                for lengths, longest in zip(batches, np.maximum.reduceat(of_rows, starts).tolist(), strict=True):
                    lengths[column.name] = longest
        return list(batches)

    def first_variants(self, rows: Array) -> Batch:
        """One batch, with each ragged column padded to its longest in the snapshots."""
        return self.prepare(Draws(rows))(slice(0, len(rows)), self._longest)

    def prepare(self, draws: Draws) -> Callable[[slice, Lengths], Batch]:
        """As `Gatherer.prepare`."""
        if not self._mixed:
            return self._gatherers[0].prepare(draws)
        parts = [(places, self._gatherers[number].prepare(part)) for number, places, part in self._parts(draws)]
        added = {name: in_spans(metadata.read(draws.rows)) for name, metadata in self._metadata.items()}
        added["source"] = in_spans(self._sources(draws.rows))

        def gather(span: slice, lengths: Lengths) -> Batch:
            pieces, places_in_batch = [], []
            for places, gather_part in parts:
                start, stop = places.searchsorted([span.start, span.stop]).tolist()
                if start < stop:
                    pieces.append(widened(gather_part(slice(start, stop), lengths), self._dtypes))
                    places_in_batch.append(places[start:stop] - span.start)
            batch = pieces[0] if len(pieces) == 1 else _merge(pieces, places_in_batch)
            for name, values in added.items():
                batch[name] = values(span)
            return batch

        return gather

    def _sources(self, rows: Array) -> Array:
        return np.searchsorted(self._offsets, rows, "right") - 1

    def _parts(self, draws: Draws) -> Iterator[tuple[int, Array, Draws]]:
        """Each snapshot that has some of the rows, their places, and their draws in its own numbering."""
        if len(self._snapshots) == 1:
            yield 0, np.arange(len(draws.rows)), draws
            return
        sources = self._sources(draws.rows)
        for number in np.unique(sources).tolist():
            places = np.flatnonzero(sources == number)
            part = draws.part(places)
            yield number, places, part._replace(rows=part.rows - self._offsets[number])


def _shared(snapshots: Sequence[Snapshot], names: Sequence[str]) -> list[str]:
    """Those that are metadata, which some caches of a mix may lack."""
    contents = [snapshot.content for snapshot in snapshots]
    with_columns, usual = metadata_names(contents), default_names(contents)
    return [name for name in names if name in with_columns or (name not in usual and is_sparse(snapshots, name))]


def _merge(batches: list[Batch], places: list[Array]) -> Batch:
    """One batch, in which the rows of each of `batches` stand at its `places`."""
    merged: Batch = {}
    order = np.argsort(np.concatenate(places)).tolist()
    for name, first in batches[0].items():
        pieces = [batch[name] for batch in batches]
        if isinstance(first, torch.Tensor):
            merged[name] = first.new_empty((len(order), *first.shape[1:]))
            for piece, which in zip(pieces, places, strict=True):
                merged[name][torch.from_numpy(which)] = piece
        else:
            values = [value for piece in pieces for value in piece]
            merged[name] = [values[place] for place in order]
    return merged
