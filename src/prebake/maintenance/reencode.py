"""`prebake verify --encode`: the spot check on request, on as many entries as are asked for."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Literal

from prebake._cores import Cores
from prebake._devices import resolve_device
from prebake._progress import Progress
from prebake.builder.cases import stored_cases, stored_slots
from prebake.builder.executors.local import InProcess
from prebake.builder.hashing import Hasher
from prebake.builder.plan import Plan
from prebake.builder.recipe import Options
from prebake.builder.report import check_rejections
from prebake.builder.row_making import make_rows
from prebake.encoders.base import Environment, PreparedEncoder
from prebake.errors import InputError, counted
from prebake.maintenance.remembered import ModelChanged, Remembered
from prebake.maintenance.rescan import rescan
from prebake.sources.base import ItemBatch, Items, Scan, batch_ranges
from prebake.store.format.schema import EncoderRecord
from prebake.store.format.snapshot import Snapshot, open_snapshot
from prebake.store.memo import Hints, Memo
from prebake.store.storage.base import PathLike
from prebake.store.storage.locate import storage_at

_UNCHANGING = ("supplied", "mask", "pyramid")  # their keys cover all that decides their values
_AT_ONCE = 4  # decoded inputs in memory


@dataclass(frozen=True)
class Reencoded:
    encoder: str
    result: Literal["agrees", "differs", "not checked"]
    entries: int
    reason: str


def reencode(
    cache: PathLike, count: int, source: str | None = None, models: Sequence[str] = (), device: str = "auto"
) -> list[Reencoded]:
    """One result for each model, function and `pixels` of the current snapshot."""
    snapshot = open_snapshot(storage_at(cache))
    setup = Environment(resolve_device(device), Memo.load(snapshot.storage))
    remembered = Remembered(snapshot, setup, models)
    inputs = _Inputs(snapshot, setup.memo, source)

    def check(record: EncoderRecord) -> Reencoded:
        try:
            return _compare(inputs.plan(remembered.encoder(record, inputs.has_entries)), snapshot, count)
        except InputError as error:
            result: Literal["differs", "not checked"] = "differs" if isinstance(error, ModelChanged) else "not checked"
            return Reencoded(record.name, result, 0, str(error).rstrip("."))

    with inputs.resources:
        return [check(record) for record in snapshot.content.encoders if record.kind not in _UNCHANGING]


def _compare(plan: Plan, snapshot: Snapshot, count: int) -> Reencoded:
    (own,) = plan.encoders
    cases = stored_cases(plan, own, snapshot.storage, count)
    done = 0
    worst = None
    with closing(InProcess(own.encoder.device)) as here, Progress(own.encoder.name, count) as progress:
        while batch := list(islice(cases, _AT_ONCE)):
            comparison = here.check(plan, own.encoder, batch, 1)
            done += len(batch)
            if not comparison.agrees:
                return Reencoded(own.encoder.name, "differs", done, str(comparison))
            worst = max(worst or 0.0, comparison.difference)
            progress.advance(len(batch))
    if worst is None:
        raise InputError("none of the inputs that it encoded is in the source. Give the right one with --source")
    reason = f"{counted(done, 'entry', 'entries')} encoded again, at most {worst:.1%} off"
    return Reencoded(own.encoder.name, "agrees", done, reason)


class _Inputs:
    """Captions come from the snapshot, and pictures from the source."""

    def __init__(self, snapshot: Snapshot, memo: Memo, source: str | None) -> None:
        self._snapshot = snapshot
        self._scan = Scan(memo, snapshot.storage.root, Cores())
        self.resources = self._scan.resources
        self.resources.callback(self._scan.cores.close)
        # At once, so that a mistyped path is an error.
        self._given = None if source is None else Items(rescan(snapshot, source, self._scan), None)

    def plan(self, encoder: PreparedEncoder) -> Plan:
        if encoder.encodes_empty:
            items = Items(self._captions(), None)
            options = Options()
            treatments = []
        else:
            items = self._pictures
            options = Options.described(self._snapshot.content.recipe)
            treatments = self._scan.treatments
        scan = Scan(self._scan.memo, treatments=treatments)
        hasher = Hasher(scan.memo, self._scan.cores, items.count, keeps=False, thorough=False)
        rows = make_rows(items, [encoder], options, options.resolutions([encoder], treatments), scan, hasher)
        check_rejections(scan.rejected, 1, len(rows))
        return Plan(rows, [encoder], self._snapshot.storage, scan, retry=False)

    def has_entries(self, encoder: PreparedEncoder) -> bool:
        return bool(stored_slots(self.plan(encoder).encoders[0]))

    def _captions(self) -> Iterator[ItemBatch]:
        for _, part in self._snapshot.rows.in_parts():
            for rows in batch_ranges(len(part)):
                yield replace(ItemBatch.plain(part["id"].take(rows), {}), captions=part["captions"].take(rows))

    @cached_property
    def _pictures(self) -> Items:
        items = self._given
        folder = Hints(self._snapshot.storage).place("")
        if items is None and folder and folder.is_dir():
            items = Items(rescan(self._snapshot, folder, self._scan), None)
        if items is None or not items.count:
            raise InputError("its pictures are not at hand. Say where they are with --source")
        return items
