"""Which entries the rows need, and which of those the shards lack."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from prebake.builder.keys import encoder_keys
from prebake.builder.survey import Survey
from prebake.encoders.base import Prepared
from prebake.sources.base import Scan
from prebake.store.catalog import Catalog, Keys, key_array, positions, read_catalogs
from prebake.store.shard import Shard
from prebake.store.slots import Slots
from prebake.store.storage import Storage
from prebake.store.tensor import Array


@dataclass(eq=False)
class Task:
    """One encoder's part of a plan."""

    encoder: Prepared
    keys: Keys
    starts: Array  # each row's first slot; the empty caption's follows the last row's
    catalog: Catalog
    failed: dict[bytes, str] = field(default_factory=dict)  # for this build only, as after an I/O error
    encoded: int = 0

    def __post_init__(self) -> None:
        self.entries = self.catalog.find(self.keys)  # by slot; -1 where there is none

    def absorb(self, shards: Iterable[Shard]) -> None:
        self.catalog = Catalog([*self.catalog.shards, *shards])
        self.entries = self.catalog.find(self.keys)

    def owners(self, slots: Array) -> Array:
        """The row of each slot. The empty caption's is one past the last."""
        return np.searchsorted(self.starts, slots, "right") - 1

    def slots_of(self, rows: Array) -> Array:
        """A mask over the slots, from one over the rows."""
        return np.append(np.repeat(rows, np.diff(self.starts)), np.ones(len(self.keys) - self.starts[-1], bool))

    def rejections(self) -> dict[int, str]:
        found = self.catalog.rejections(self.keys)
        if self.failed:
            places = positions(self.keys, key_array(b"".join(self.failed)))
            reasons = list(self.failed.values())
            unmet = np.flatnonzero((places >= 0) & (self.entries < 0))
            found |= {slot: reasons[places[slot]] for slot in unmet.tolist()}
        return found


class Plan:
    def __init__(
        self,
        scan: Scan,
        survey: Survey,
        encoders: Sequence[Prepared],
        catalogs: Mapping[str, Catalog],
        retry: bool,
        shards: dict[str, Shard | None] | None = None,
    ) -> None:
        self.scan, self.survey, self._retry = scan, survey, retry
        self.shards, self._rejected_at_first = shards or {}, len(scan.rejected)  # every shard that has been read
        self.alive = np.ones(len(survey.items), bool)
        self.tasks = [
            Task(each, encoder_keys(each, survey), self.slots.starts(each.varies), catalogs[each.fingerprint])
            for each in encoders
        ]
        if not retry:
            self.drop_rejected(self.tasks)

    @cached_property
    def slots(self) -> Slots:
        counts = np.array([len(item.captions) or 1 for item in self.survey.items])
        return Slots.of(counts, len(self.survey.frames[0].codes) if self.survey.frames else 1)

    def reread(self, storage: Storage) -> None:
        """Take in the shards that have come or gone since the plan was made."""
        catalogs, _ = read_catalogs(storage, {task.encoder.fingerprint for task in self.tasks}, self.shards)
        for task in self.tasks:
            task.catalog = Catalog()
            task.absorb(catalogs[task.encoder.fingerprint].shards)

    def refresh(self, storage: Storage) -> None:
        self.reread(storage)
        if not self._retry:
            self.drop_rejected(self.tasks)

    def settle(self, storage: Storage) -> None:
        """Once all builders are done. A row that this one dropped lives if another could encode it."""
        self.alive[:], self._retry = True, False
        del self.scan.rejected[self._rejected_at_first :]
        self.refresh(storage)

    def drop_rejected(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            rejections = task.rejections()
            rows = task.owners(np.array(list(rejections), np.int64)).tolist()
            for row, reason in zip(rows, rejections.values(), strict=True):
                if row < len(self.alive) and self.alive[row]:
                    self.alive[row] = False
                    self.scan.rejected.append((self.survey.items[row].id, reason))

    def missing(self, task: Task) -> Array:
        """The first slot of each key that a living row needs and no shard holds."""
        wanted = task.slots_of(self.alive) & (task.entries < 0)
        if task.encoder.encodes_empty and not self._retry and task.catalog.rejections(task.keys[-1:]):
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
