"""Turning a finished plan into a snapshot, a part at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake._problems import REJECTIONS, Problem
from prebake.builder.columns import Shapes, Sizes, assign_buckets, describe_column
from prebake.builder.metadata import Metadata
from prebake.builder.plan import EncoderPlan, Plan
from prebake.builder.recipe import check_names
from prebake.builder.rows import RowPart
from prebake.builder.splits import TRAIN
from prebake.errors import EncoderError
from prebake.media.text import storable
from prebake.store.format import snapshot
from prebake.store.format.index import distinct_rows, key_array, make_index, write_index
from prebake.store.format.parts import write_problems, write_rows
from prebake.store.format.request import Request, request_json
from prebake.store.format.schema import RESERVED, Content, EncoderRecord, Notes, prompt_id
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array


def commit(
    plan: Plan,
    metadata: Metadata,
    splits: Array,
    recipe: dict[str, Any],
    problems: Sequence[Problem],
    storage: Storage,
    previous: snapshot.Snapshot | None,
    request: Request,
) -> str:
    """Write the indexes, the rows and the description, and then the manifest. Unchanged files are left alone."""
    records, fields = [], []
    for own in plan.encoders:
        record, shapes = _write_index(plan, own, storage)
        records.append(record)
        fields += shapes
    sizes = _sizes(plan)
    columns = [describe_column(shapes, sizes, bool(plan.rows.dropout_caption)) for shapes in fields]
    names = [*RESERVED, *(column.name for column in columns)]
    if plan.scan.classes:
        names.append("label")
    names += [column.padding.mask for column in columns if column.padding and column.padding.mask]
    check_names(names)
    stacking = {column.name: shapes for column, shapes in zip(columns, fields, strict=True) if not column.padding}
    buckets, bucket_ids = assign_buckets(stacking, sizes, plan.living, bool(recipe["clips"]))
    table = _RowTable(plan, metadata, splits, bucket_ids, names)
    parts = write_rows(storage, table.batches())
    content = Content(
        recipe=recipe,
        encoders=records,
        columns=columns,
        buckets=buckets,
        flips=plan.rows.flips,
        classes=plan.scan.classes,
        metadata=table.metadata_names,
        captions=table.captions,
        captioned=table.captioned,
        repeated=table.repeated,
        parts=parts,
        prompts=plan.prompts,
        dropout_caption=plan.rows.dropout_caption,
    )
    origins = {own.encoder.name: own.encoder.origin for own in plan.encoders if own.encoder.origin}
    rejected = sum(problem.kind in REJECTIONS for problem in problems)
    listing = write_problems(storage, [Problem(storable(id), storable(why), kind) for id, why, kind in problems])
    notes = Notes(origins, rejected, len(problems) - rejected, listing)
    return snapshot.commit(storage, content, notes, previous, request_json(request, storage))


def _write_index(plan: Plan, own: EncoderPlan, storage: Storage) -> tuple[EncoderRecord, list[Shapes]]:
    encoder = own.encoder
    used = own.slots_of(plan.alive)
    has_empty = encoder.encodes_empty and own.entries[-1] >= 0
    if encoder.encodes_empty:
        used[-1] = has_empty
    of_prompts = range(own.starts[-1], len(own.keys) - 1)
    if lost := [slot for slot in of_prompts if own.entries[slot] < 0]:
        prompt = prompt_id(lost[0] - of_prompts.start)
        raise EncoderError(f"{prompt}: {own.refusals()[lost[0]]}. Change or remove it. Nothing was committed.")
    entries = own.entries[used]
    if (entries < 0).any():
        raise AssertionError(f"{encoder.name}: an entry was neither stored nor rejected")
    record = EncoderRecord(
        name=encoder.name,
        kind=encoder.kind,
        fingerprint=encoder.fingerprint,
        identity=encoder.identity,
        inputs=[spec.input for spec in encoder.reads],
        varies=encoder.varies,
        keys=xxhash.xxh3_128_hexdigest(own.keys[used].view(np.uint8).data),
        slots=len(entries),
        empty_key=own.keys[-1].tobytes().hex() if has_empty else None,
        prompt_keys=[own.keys[slot].tobytes().hex() for slot in of_prompts],
    )
    index = make_index(encoder.name, own.stored, entries)
    write_index(storage, record.keys, index)
    starts = own.starts if plan.alive.all() else np.concatenate([[0], np.cumsum(np.diff(own.starts)[plan.alive])])
    return record, [Shapes.of(encoder, name, field, starts) for name, field in index.fields.items()]


def _sizes(plan: Plan) -> Sizes | None:
    found: dict[tuple[int, ...], int] = {}
    pieces = []
    for rows, part in plan.rows:
        if (placements := part.placements) is None:
            return None
        sizes = np.column_stack([placements.target[:, ::-1], placements.frames]).astype(np.int64)[plan.alive[rows]]
        if len(sizes):
            firsts, codes = distinct_rows(sizes)
            numbers = [found.setdefault(tuple(size), len(found)) for size in sizes[firsts].tolist()]
            pieces.append(np.array(numbers, np.int32)[codes])
    distinct = np.array(list(found))
    firsts, ranks = distinct_rows(distinct)
    return Sizes(distinct[firsts], ranks.astype(np.int32)[np.concatenate(pieces)])


class _RowTable:
    """The living rows as a snapshot stores them. The totals are known once the batches have ended."""

    def __init__(
        self, plan: Plan, metadata: Metadata, splits: Array, bucket_ids: Array, taken: Collection[str]
    ) -> None:
        self._plan, self._splits, self._bucket_ids = plan, splits, bucket_ids
        self._metadata = metadata
        self._stored_names = metadata.stored_names(taken)
        self.metadata_names = [self._stored_names[name] for name in metadata.columns]
        self.captions, self.captioned, self.repeated = 0, False, False

    def batches(self) -> Iterator[Any]:
        done = 0
        for rows, part in self._plan.rows:
            columns = self._columns(rows, part)
            fields = [pa.field(name, column.type) for name, column in columns.items()]
            arrays = list(columns.values())
            for field, array in self._metadata.arrays(part, self._stored_names):
                fields.append(field)
                arrays.append(array)
            batch = pa.record_batch(arrays, schema=pa.schema(fields))
            if not (alive := self._plan.alive[rows]).all():
                batch = batch.filter(alive)
            if not len(batch):
                continue
            captions = batch["captions"].flatten()
            self.captions += len(captions)
            self.captioned |= pc.max(pc.binary_length(captions)).as_py() > 0
            self.repeated |= bool((batch["repeats"].to_numpy() != 1).any())
            yield batch.append_column("bucket", pa.array(self._bucket_ids[done : done + len(batch)]))
            done += len(batch)

    def _columns(self, rows: slice, part: RowPart) -> dict[str, Any]:
        splits = self._splits[rows]
        columns = {
            "id": part.items.ids,
            "captions": part.captions(),
            "split": pa.array(splits),
            # Repeats weight the training draw, and would only distort a validation figure.
            "repeats": pa.array(np.where(splits == TRAIN, part.items.repeats, 1).astype(np.int32)),
        }
        if self._plan.scan.classes:
            columns["label"] = pa.array(part.items.labels)
        if placements := part.placements:
            columns["original_size"] = _fixed_lists(placements.original[:, ::-1])
            columns["resized_size"] = _fixed_lists(placements.resized[:, ::-1])
            columns["crop_top_left"] = _fixed_lists(placements.crop_top_left().reshape(len(part), -1))
        for name, known in part.inputs.items():
            columns[f"digest:{name}"] = key_array(known.digests.tobytes())
            if known.sized and known.placements:
                columns[f"placement:{name}"] = _fixed_lists(known.placements.numbers[:, 0, :6])
        for own in self._plan.encoders:
            starts = own.starts[rows.start : rows.stop + 1]
            keys = key_array(own.keys[starts[0] : starts[-1]].tobytes())
            columns[f"keys:{own.encoder.name}"] = pa.LargeListArray.from_arrays(starts - starts[0], keys)
        return columns


def _fixed_lists(matrix: Array) -> Any:
    return pa.FixedSizeListArray.from_arrays(matrix.astype(np.int32).ravel(), matrix.shape[1])
