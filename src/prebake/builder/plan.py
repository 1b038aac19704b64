"""Which entries the rows need, and which of those the shards lack."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from prebake.builder.keys import encoder_keys
from prebake.builder.survey import Survey
from prebake.encoders.base import PreparedEncoder
from prebake.sources.base import Scan
from prebake.store.format.index import KeyIndex, Keys, positions, read_key_indexes
from prebake.store.format.schema import Slots
from prebake.store.format.shard import Shard
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

BEHAVIOURS = 100  # that one model may have in one cache


@dataclass(eq=False)
class Task:
    """One encoder's part of a plan."""

    encoder: PreparedEncoder
    keys: Keys
    starts: Array  # each row's first slot; the empty caption's follows the last row's
    catalog: KeyIndex
    # By row and not by key, since a duplicate's file may be readable. It holds for this build only.
    failed: dict[str, str] = field(default_factory=dict)
    encoded: int = 0
    retries: bool = False  # whether what earlier builds rejected is tried again

    def __post_init__(self) -> None:
        self.entries = self.catalog.find(self.keys)  # by slot; -1 where there is none

    def absorb(self, shards: Iterable[Shard]) -> None:
        self.catalog = KeyIndex([*self.catalog.shards, *shards])
        self.entries = self.catalog.find(self.keys)

    def owners(self, slots: Array) -> Array:
        """The row of each slot. The empty caption's is one past the last."""
        return np.searchsorted(self.starts, slots, "right") - 1

    def slots_of(self, rows: Array) -> Array:
        """A mask over the slots, from one over the rows."""
        return np.append(np.repeat(rows, np.diff(self.starts)), np.ones(len(self.keys) - self.starts[-1], bool))


class Plan:
    def __init__(
        self,
        scan: Scan,
        survey: Survey,
        encoders: Sequence[PreparedEncoder],
        catalogs: Mapping[str, KeyIndex],
        retry: bool,
        shards: dict[str, Shard | None] | None = None,
    ) -> None:
        self.scan, self.survey, self.catalogs, self._retry = scan, survey, catalogs, retry
        self.shards, self._rejected_at_first = shards or {}, len(scan.rejected)  # every shard that has been read
        self.alive = np.ones(len(survey.items), bool)
        self.tasks = [self.task(encoder) for encoder in encoders]
        self._drop_remembered()

    def task(self, encoder: PreparedEncoder) -> Task:
        keys, starts = encoder_keys(encoder, self.survey), self.slots.starts(encoder.varies)
        return Task(encoder, keys, starts, self.catalogs[encoder.fingerprint])

    def replace(self, old: Task, new: Task) -> None:
        """What the old one rejected lives again."""
        self.tasks[self.tasks.index(old)] = new
        self._revive()
        self._drop_remembered()

    @cached_property
    def slots(self) -> Slots:
        counts = np.array([len(item.captions) or 1 for item in self.survey.items])
        return Slots.of(counts, len(self.survey.frames[0].codes) if self.survey.frames else 1)

    def reread(self, storage: Storage) -> None:
        """Take in the shards that have come or gone since the plan was made."""
        self.catalogs, _ = read_key_indexes(storage, self.catalogs.keys(), self.shards)
        for task in self.tasks:
            task.catalog = KeyIndex()
            task.absorb(self.catalogs[task.encoder.fingerprint].shards)

    def refresh(self, storage: Storage) -> None:
        self.reread(storage)
        self._drop_remembered()

    def settle(self, storage: Storage) -> None:
        """Once all builders are done. A row that this one dropped lives if another could encode it."""
        self._retry = False
        for task in self.tasks:
            task.retries = False
        self._revive()
        self.refresh(storage)

    def _revive(self) -> None:
        self.alive[:] = True
        del self.scan.rejected[self._rejected_at_first :]

    def _drop_remembered(self) -> None:
        if not self._retry:
            self.drop_rejected(task for task in self.tasks if not task.retries)

    def drop_rejected(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            for row, reason in self._rejections(task):
                if row < len(self.alive) and self.alive[row]:
                    self.alive[row] = False
                    self.scan.rejected.append((self.survey.items[row].id, reason))

    def _rejections(self, task: Task) -> list[tuple[int, str]]:
        lasting = task.catalog.rejections(task.keys)
        rows = task.owners(np.array(list(lasting), np.int64)).tolist()
        found = list(zip(rows, lasting.values(), strict=True))
        if task.failed:
            lacking = np.unique(task.owners(np.flatnonzero(task.entries[: task.starts[-1]] < 0))).tolist()
            found += [(row, task.failed[id]) for row in lacking if (id := self.survey.items[row].id) in task.failed]
        return found

    def missing(self, task: Task) -> Array:
        """The first slot of each key that a living row needs and no shard holds."""
        wanted = task.slots_of(self.alive) & (task.entries < 0)
        if task.encoder.encodes_empty and not (self._retry or task.retries) and task.catalog.rejections(task.keys[-1:]):
            wanted[-1] = False
        slots = np.flatnonzero(wanted)
        keys = task.keys.take(slots)
        return np.compress(positions(keys, keys) == np.arange(len(slots)), slots)

    def present(self, task: Task) -> int:
        """How many distinct entries the living rows already have."""
        entries = task.entries[task.slots_of(self.alive)]
        return int(np.count_nonzero(np.bincount(entries[entries >= 0])))

    def notes(self, task: Task) -> list[tuple[str, str]]:
        """What the encoder remarked on the living rows' entries, whenever they were made."""
        remarks = task.catalog.notes
        slots = np.flatnonzero(task.slots_of(self.alive) & np.append(remarks != "", False)[task.entries])
        inputs = {read.input for read in task.encoder.reads if read.form != "caption"}
        found: dict[tuple[str, str], None] = {}
        for row, entry in zip(task.owners(slots).tolist(), task.entries[slots].tolist(), strict=True):
            # A missing mask has its own warning, and is not called empty as well.
            if row < len(self.alive) and inputs <= self.survey.items[row].inputs.keys():
                found[self.survey.items[row].id, remarks[entry]] = None
        return list(found)
