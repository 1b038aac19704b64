"""What the last snapshot has, and the next one will not."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from prebake.builder.plan import Plan, Task
from prebake.builder.report import Problem
from prebake.errors import counted, listed
from prebake.store.format.index import key_array, positions
from prebake.store.format.schema import Column
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array


@dataclass(frozen=True)
class Losses:
    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


def find_losses(plan: Plan, previous: Snapshot | None) -> Losses:
    if previous is None:
        return Losses()
    old_ids, living = previous.rows.table()["id"].combine_chunks(), np.flatnonzero(plan.alive)
    places = positions(old_ids, plan.survey.ids.take(living))
    successors = np.where(places < 0, -1, living[places])  # each old row's number in the plan
    columns = _dropped_columns(plan, previous)
    rows = old_ids.take(_removed_rows(plan, previous, successors)).to_pylist()
    kept, warnings = f"The last snapshot, {previous.id[:12]}, stays whole until `gc --keep` drops it", []
    if columns:
        warnings.append(("columns", f"this build drops {listed(columns, len(columns))}. {kept}"))
    if rows:
        reason = f"this build removes {len(rows):,} of {counted(len(old_ids), 'row')}: {listed(rows)}"
        warnings.append(("rows", f"{reason}. {kept}"))
    if classes := [name for name in previous.content.classes if name not in set(plan.scan.classes)]:
        warnings.append(("label", f"this build loses {counted(len(classes), 'class', 'classes')}: {listed(classes)}"))
    for name, lost in (("label", _lost_labels), ("caption", _lost_captions)):
        if ids := old_ids.take(lost(plan, previous, successors)).to_pylist():
            warnings.append((name, f"this build leaves {counted(len(ids), 'row')} without the {name}: {listed(ids)}"))
    return Losses(columns, rows, warnings)


def _dropped_columns(plan: Plan, previous: Snapshot) -> list[str]:
    content, tasks = previous.content, {task.encoder.name: task for task in plan.tasks}
    names = [column.name for column in content.columns if not _survives(column, tasks.get(column.encoder))]
    if content.classes and not plan.scan.classes:
        names.append("label")
    if content.metadata:
        metadata = {name for item in plan.survey.items if item.metadata for name in item.metadata}
        # A name that a column had taken was stored under a prefix.
        names += [name for name in content.metadata if not {name, name.removeprefix("meta_")} & metadata]
    return names


def _survives(column: Column, task: Task | None) -> bool:
    if task is None:
        return False
    if task.entries.max() >= 0:
        return column.field in task.catalog.place(int(task.entries.max()))[0].fields
    # What a function returns is not known until it has run.
    return column.field in task.encoder.traits or not task.encoder.models


def _removed_rows(plan: Plan, previous: Snapshot, successors: Array) -> Array:
    """A row whose input has turned up under a new id was only renamed."""
    gone, old = np.flatnonzero(successors < 0), previous.rows.table()
    name = next((name for name in plan.survey.digests if f"digest:{name}" in old.column_names), None)
    if name is None or not len(gone):
        return gone
    is_new = plan.alive.copy()
    is_new[successors[successors >= 0]] = False
    arrivals = key_array(b"".join(plan.survey.digests[name])).filter(is_new)
    return np.compress(positions(old[f"digest:{name}"].take(gone).combine_chunks(), arrivals) < 0, gone)


def _lost_labels(plan: Plan, previous: Snapshot, successors: Array) -> Array:
    if not previous.content.classes:
        return np.zeros(0, np.int64)
    bare = np.array([item.label is None for item in plan.survey.items])
    return np.flatnonzero((previous.rows.numbers("label") >= 0) & (successors >= 0) & bare[successors])


def _lost_captions(plan: Plan, previous: Snapshot, successors: Array) -> Array:
    if not previous.content.captioned:
        return np.zeros(0, np.int64)
    lengths = pc.binary_length(pc.list_element(previous.rows.table()["captions"], 0)).to_numpy()
    bare = np.array([not item.captions for item in plan.survey.items])
    return np.flatnonzero((lengths > 0) & (successors >= 0) & bare[successors])
