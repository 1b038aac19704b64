"""`prebake verify --encode`: the spot check on request, on as many entries as are asked for."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

from prebake._devices import resolve_device
from prebake._progress import Progress
from prebake.builder.executors.local import InProcess
from prebake.builder.plan import Plan
from prebake.builder.planning import make_plan
from prebake.builder.recipe import Recipe
from prebake.builder.samples import sample
from prebake.encoders.base import Environment, PreparedEncoder
from prebake.errors import InputError, counted
from prebake.maintenance.remembered import ModelChanged, Remembered
from prebake.sources.base import Item, Scan
from prebake.sources.detect import detect_source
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
    remembered, inputs = Remembered(snapshot, setup, models), _Inputs(snapshot, setup.memo, source)

    def check(record: EncoderRecord) -> Reencoded:
        try:
            return _compare(inputs.plan(remembered.encoder(record)), snapshot, count)
        except InputError as error:
            result: Literal["differs", "not checked"] = "differs" if isinstance(error, ModelChanged) else "not checked"
            return Reencoded(record.name, result, 0, str(error).rstrip("."))

    with inputs.resources:
        return [check(record) for record in snapshot.content.encoders if record.kind not in _UNCHANGING]


def _compare(plan: Plan, snapshot: Snapshot, count: int) -> Reencoded:
    (task,) = plan.tasks
    cases, done, worst = sample(plan, task, snapshot.storage, count), 0, None
    with closing(InProcess(task.encoder.device)) as here, Progress(task.encoder.name, count) as progress:
        while batch := list(islice(cases, _AT_ONCE)):
            comparison, done = here.check(plan, task.encoder, batch, 1), done + len(batch)
            if not comparison.agrees:
                return Reencoded(task.encoder.name, "differs", done, str(comparison))
            worst = max(worst or 0.0, comparison.difference)
            progress.advance(len(batch))
    if worst is None:
        raise InputError("none of the inputs that it encoded is in the source. Give the right one with --source")
    reason = f"{counted(done, 'entry', 'entries')} encoded again, at most {worst:.1%} off"
    return Reencoded(task.encoder.name, "agrees", done, reason)


class _Inputs:
    """Captions come from the snapshot, and pictures from the source."""

    def __init__(self, snapshot: Snapshot, memo: Memo, source: str | None) -> None:
        self._snapshot, self._scan = snapshot, Scan(memo, snapshot.storage.root)
        self.resources = self._scan.resources
        self._scanned = source is not None
        if source is not None:  # at once, so that a mistyped path is an error
            detect_source(source)._scan(self._scan)

    def plan(self, encoder: PreparedEncoder) -> Plan:
        if encoder.encodes_empty:
            rows = self._snapshot.rows.table().select(["id", "captions"]).to_pylist()
            items, recipe = [Item(row["id"], {}, tuple(row["captions"])) for row in rows], Recipe()
        else:
            items, recipe = self._items, Recipe.described(self._snapshot.content.recipe)
        scan = Scan(self._scan.memo, items=items)
        return make_plan(scan, [encoder], recipe.framing([encoder]), recipe, self._snapshot.storage)

    @cached_property
    def _items(self) -> list[Item]:
        folder = Hints(self._snapshot.storage).place("")
        if not self._scanned and folder and folder.is_dir():
            detect_source(folder)._scan(self._scan)
        if not self._scan.items:
            raise InputError("its pictures are not at hand. Say where they are with --source")
        return self._scan.items
