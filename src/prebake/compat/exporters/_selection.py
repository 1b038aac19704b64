"""The rows and columns that an export takes from a cache, and their tensors, one row at a time."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash

from prebake.errors import InputError, listed
from prebake.loading.cache import Cache
from prebake.loading.columns import Draws, Gatherer, Reading
from prebake.loading.mix import Mix
from prebake.store.format.schema import Column, reference_latents
from prebake.store.format.snapshot import open_snapshot
from prebake.store.storage.base import PathLike
from prebake.store.storage.locate import storage_at

Tensors: TypeAlias = dict[str, torch.Tensor]

_STEM_LENGTH = 48


@dataclass(frozen=True, slots=True)
class Row:
    number: int  # in the snapshot
    id: str
    caption: str  # its first
    repeats: int
    size: tuple[int, int]  # width and height
    frames: int
    references: tuple[str, ...]  # the columns of those that it has

    @property
    def stem(self) -> str:
        """A name that any disk takes. The digest tells apart ids that differ in case, in script or only at length."""
        readable = re.sub(r"[^A-Za-z0-9_]+", "-", self.id)[-_STEM_LENGTH:].strip("-")
        return f"{readable or 'row'}-{xxhash.xxh3_64_hexdigest(self.id.encode())}"


class Selection:
    """A view's distinct rows that an epoch draws, and the columns that the caller has not left out."""

    def __init__(self, cache: Cache | PathLike, leave_out: Iterable[str]) -> None:
        if isinstance(cache, Mix):
            raise InputError(
                "A mix cannot be exported, since neither trainer takes shares of the draws. "
                "Weight its caches with `repeat`, merge them with `prebake.copy`, and export that."
            )
        # Not by `open`, which would warn of a cache with no training rows before this refuses it.
        self.view = cache if isinstance(cache, Cache) else Cache(open_snapshot(storage_at(cache)), "train")
        self.view._require_split()
        self.snapshot = self.view._snapshot
        self.content = self.snapshot.content
        self.storage = self.snapshot.storage
        self.left_out = self._named([leave_out] if isinstance(leave_out, str) else list(leave_out))
        self.columns = {column.name: column for column in self.content.columns if column.name not in self.left_out}
        self.numbers, self._repeats = np.unique(self.view._draws(0, 0).astype(np.int64), return_counts=True)
        if not len(self.numbers):
            raise InputError("Nothing to export: the view has no rows, or they all repeat 0 times.")
        self._encoders = {record.name: record for record in self.content.encoders}
        self._keys: dict[str, Any] = {}  # Arrow arrays, by encoder
        self._gatherers: dict[tuple[str, ...], Gatherer] = {}

    def _named(self, names: Sequence[str]) -> list[str]:
        columns = self.content.columns
        known = {name for column in columns for name in (column.name, column.encoder)}
        if unknown := [str(name) for name in names if name not in known]:
            have = listed([column.name for column in columns], 40)
            raise InputError(f"The cache has no column {listed(unknown)} to leave out. It has {have}.")
        return [column.name for column in columns if column.name in names or column.encoder in names]

    @cached_property
    def references(self) -> list[str]:
        return reference_latents(self.columns)

    @cached_property
    def rows(self) -> list[Row]:
        stored = self.snapshot.rows
        ids = stored.take("id", self.numbers)
        captions = stored.take("captions", self.numbers, np.zeros_like(self.numbers))
        buckets = stored.numbers("bucket")[self.numbers].tolist()
        references = [
            tuple(name for name in self.references if name in bucket.present_shapes())
            for bucket in self.content.buckets
        ]
        rows = []
        for place, number in enumerate(self.numbers.tolist()):
            bucket = self.content.buckets[buckets[place]]
            assert bucket.size is not None  # latents that prebake encoded are of pictures
            height, width = bucket.size
            row = Row(
                number=number,
                id=ids[place],
                caption=captions[place],
                repeats=int(self._repeats[place]),
                size=(width, height),
                frames=bucket.frames or 1,
                references=references[buckets[place]],
            )
            rows.append(row)
        return rows

    def kind(self, column: Column) -> str:
        return self._encoders[column.encoder].kind

    def inputs(self, name: str) -> list[str]:
        return self._encoders[self.columns[name].encoder].inputs

    def setting(self, name: str, key: str) -> Any:
        """Of the encoder that made a column. None if it has no such setting."""
        return self._encoders[self.columns[name].encoder].identity.get(key)

    def width(self, name: str) -> int:
        """The length of a column's last axis."""
        return self.columns[name].shape[-1] or 0

    def keys(self, row: Row, names: Sequence[str], variant: int = 0) -> list[str]:
        """Of the entries that `read` gives."""
        keys = []
        for name in names:
            record = self._encoders[self.columns[name].encoder]
            if record.name not in self._keys:
                self._keys[record.name] = self.snapshot.rows.keys(record)
            slot = self.snapshot.rows.slots.slot(record.varies, np.array([row.number]), None, np.array([variant]))
            keys.append(self._keys[record.name][int(slot[0])].as_py().hex())
        return keys

    def read(self, row: Row, names: Sequence[str], variant: int = 0) -> Tensors:
        """Checked and decoded, for the row's first caption, with no padding."""
        if (wanted := tuple(names)) not in self._gatherers:
            # Maps would keep all that was read in this process's memory.
            self._gatherers[wanted] = Gatherer(self.snapshot, names, Reading(method="pread"))
        gatherer = self._gatherers[wanted]
        draws = Draws(np.array([row.number]), variants=np.array([variant]))
        ragged = [column for column in gatherer.columns if column.padding]
        batch = gatherer.batch(draws, {column.name: int(gatherer.lengths(column, draws)[0]) for column in ragged})
        return {name: batch[name][0] for name in names}
