"""Turning a finished plan into a snapshot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake.builder.columns import Indexed, assign_buckets, describe_columns
from prebake.builder.plan import Plan, Task
from prebake.builder.recipe import check_names
from prebake.builder.rows import row_table
from prebake.media.text import storable
from prebake.store.format.index import key_bytes, make_index, write_index
from prebake.store.format.parts import write_problems, write_rows
from prebake.store.format.schema import RESERVED, Content, EncoderRecord, Notes
from prebake.store.format.snapshot import Snapshot, commit
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

Problems = Sequence[tuple[str, str]]


def publish(
    plan: Plan, splits: Array, recipe: dict[str, Any], warnings: Problems, storage: Storage, previous: Snapshot | None
) -> str:
    """Write the indexes, the rows and the description, and then commit. Unchanged files are left alone."""
    survey, sizes, flips = plan.survey, None, [False]
    if survey.frames:
        targets = np.array([(*frame.placements[0].target[::-1], frame.length) for frame in survey.frames])
        sizes = targets[np.array(survey.frame_ids)[plan.alive]]
        flips = [placement.flip for placement in survey.frames[0].placements]
    indexed, records = zip(*(_index(plan, task) for task in plan.tasks), strict=True)
    columns = describe_columns(indexed, sizes)
    names = [column.name for column in columns] + ["label"] * bool(plan.scan.classes)
    names += [column.padding.mask for column in columns if column.padding and column.padding.mask]
    check_names([*RESERVED, *names])
    buckets, bucket_ids = assign_buckets(indexed, columns, sizes, bool(recipe["clips"]))
    rows = row_table(plan, splits, {*RESERVED, *names}).append_column("bucket", pa.array(bucket_ids))
    for each, record in zip(indexed, records, strict=True):
        write_index(storage, record.keys, each.index)
    captions = pc.list_flatten(rows["captions"])
    content = Content(
        recipe=recipe,
        encoders=list(records),
        columns=columns,
        buckets=buckets,
        flips=flips,
        classes=plan.scan.classes,
        metadata=[name.removeprefix("meta:") for name in rows.schema.names if name.startswith("meta:")],
        captions=len(captions),
        captioned=pc.max(pc.binary_length(captions)).as_py() > 0,
        repeated=bool((rows["repeats"].to_numpy() != 1).any()),
        parts=write_rows(storage, rows),
    )
    problems = ([(storable(id), storable(why)) for id, why in some] for some in (sorted(plan.scan.rejected), warnings))
    origins = {task.encoder.name: task.encoder.origin for task in plan.tasks if task.encoder.origin}
    notes = Notes(origins, len(plan.scan.rejected), len(warnings), write_problems(storage, *problems))
    return commit(storage, content, notes, previous)


def _index(plan: Plan, task: Task) -> tuple[Indexed, EncoderRecord]:
    encoder = task.encoder
    slots = np.flatnonzero(task.slots_of(plan.alive))
    if encoder.encodes_empty and task.entries[-1] < 0:
        slots = slots[:-1]
    if (task.entries[slots] < 0).any():
        raise AssertionError(f"{encoder.name}: an entry was neither stored nor rejected")
    starts = np.concatenate([[0], np.cumsum(np.diff(task.starts)[plan.alive])])
    indexed = Indexed(encoder, make_index(encoder.name, task.catalog, task.entries[slots]), starts)
    record = EncoderRecord(
        name=encoder.name,
        kind=encoder.kind,
        fingerprint=encoder.fingerprint,
        identity=encoder.identity,
        inputs=[read.input for read in encoder.reads],
        varies=encoder.varies,
        keys=xxhash.xxh3_128_hexdigest(key_bytes(task.keys.take(slots))),
        slots=len(slots),
        empty_key=task.keys[-1].as_py().hex() if indexed.has_empty else None,
    )
    return indexed, record
