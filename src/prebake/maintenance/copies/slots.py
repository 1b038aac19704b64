"""For each encoder of a copy: its record, its columns, and where the entry of each of its slots comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from prebake.errors import CorruptCacheError, InputError
from prebake.loading.precisions import common_dtypes
from prebake.maintenance.copies.views import View
from prebake.store.format.codecs import unpacked_width
from prebake.store.format.documents import REMEDY, digest_of
from prebake.store.format.index import key_values
from prebake.store.format.schema import Column, EncoderRecord, reference_number
from prebake.store.format.snapshot import Snapshot
from prebake.store.keys import KEY, digests_of
from prebake.store.tensor import Array


@dataclass(frozen=True)
class Origin:
    """One encoder of one of the caches."""

    snapshot: Snapshot
    record: EncoderRecord
    number: int  # among the distinct snapshots that are merged
    total: int  # of those


@dataclass(frozen=True)
class Run:
    """Slots of the copy that follow each other, and have one origin."""

    keys: Array  # as the copy has them
    origin: Origin | None  # None for rows whose cache has no such reference
    slots: Array  # of the origin


@dataclass(frozen=True)
class EncoderCopy:
    record: EncoderRecord
    columns: list[Column]
    runs: list[Run]  # one for each view, and then the prompts' and the empty caption's
    counts: list[Array]  # for each view, its rows' numbers of slots

    def keys(self) -> Array:
        return np.concatenate([run.keys for run in self.runs])


def merged_prompts(views: Sequence[View]) -> list[str]:
    prompts = list(views[0].content.prompts)
    for view in views[1:]:
        prompts += [prompt for prompt in dict.fromkeys(view.content.prompts) if prompt not in prompts]
    return prompts


def absent_shape(column: Column) -> list[int]:
    """Of the entry that stands where a row lacks a reference: all its channels, one frame, and no pixels."""
    return [column.shape[0] or 0, *[1] * (len(column.shape) - 3), 0, 0]


def plan_encoders(views: Sequence[View]) -> list[EncoderCopy]:
    """Without the references that none of the rows has."""
    # The cache with most references has the others' encoders too, in the order of a build.
    widest_first = sorted(views, key=lambda view: -len(view.content.encoders))
    names = dict.fromkeys(record.name for view in widest_first for record in view.content.encoders)
    planned = [encoder for name in names if (encoder := _plan(name, views))]
    if not planned:
        raise InputError("Nothing to copy: this cache stores only references, and these rows have none.")
    return planned


def _plan(name: str, views: Sequence[View]) -> EncoderCopy | None:
    origins = _origins(name, views)
    present = list(filter(None, origins))
    record = max((origin.record for origin in present), key=lambda record: len(record.inputs))
    dtypes = common_dtypes([origin.snapshot.content for origin in present])
    described = [column for column in present[0].snapshot.content.columns if column.encoder == name]
    columns = [replace(column, dtype=dtypes.get(column.name, column.dtype)) for column in described]
    if len({origin.record.fingerprint for origin in present}) > 1 or any(column.name in dtypes for column in columns):
        identity = _merged_identity([origin.record for origin in present], columns)
        record = replace(record, identity=identity, fingerprint=digest_of(identity))

    runs, counts = [], []
    for view, origin in zip(views, origins, strict=True):
        slots, per_row = _slots_of(view, record)
        runs.append(_run(origin, slots, record) if origin else _absent_run(slots, record))
        counts.append(per_row)
    prompts = [_run(origin, slot, record) for origin, slot in _prompt_slots(present, merged_prompts(views))]
    with_empty = [origin for origin in present if origin.record.empty_key][:1]
    empty = [_run(origin, np.array([origin.record.slots - 1]), record) for origin in with_empty]
    runs += prompts + empty

    shapes = {column.name: _shapes(column, runs) for column in columns}
    had_values = any(0 not in column.shape for column in described)
    has_values = any(sides.all(axis=1).any() for sides in shapes.values())
    if reference_number(name) is not None and had_values and not has_values:
        return None
    keys = np.concatenate([run.keys for run in runs])
    record = replace(
        record,
        keys=xxhash.xxh3_128_hexdigest(keys.view(np.uint8).data),
        slots=len(keys),
        empty_key=empty[0].keys.tobytes().hex() if empty else None,
        prompt_keys=[run.keys.tobytes().hex() for run in prompts],
    )
    may_lack = len(present) < len(origins) or any(
        column.optional for origin in present for column in origin.snapshot.content.columns if column.encoder == name
    )
    columns = [_fitted(column, shapes[column.name], may_lack) for column in columns]
    return EncoderCopy(record, columns, runs, counts)


def _origins(name: str, views: Sequence[View]) -> list[Origin | None]:
    ids = list(dict.fromkeys(view.snapshot.id for view in views))
    origins: list[Origin | None] = []
    for view in views:
        record = next((record for record in view.content.encoders if record.name == name), None)
        origins.append(Origin(view.snapshot, record, ids.index(view.snapshot.id), len(ids)) if record else None)
    return origins


def _merged_identity(records: Sequence[EncoderRecord], columns: Sequence[Column]) -> dict[str, Any]:
    """One that no build has, so that a build in the copy's folder takes none of these entries for its own."""
    identity = dict(records[0].identity)
    if "precision" in identity:
        precisions = {name for record in records for name in str(record.identity.get("precision")).split("+")}
        identity["precision"] = "+".join(sorted(precisions))
    if len({record.identity.get("dtype") for record in records}) > 1:
        identity["dtype"] = "float64" if any(column.dtype == "float64" for column in columns) else "float32"
    return identity | {"merged": {column.field: column.dtype for column in columns}}


def _slots_of(view: View, record: EncoderRecord) -> tuple[Array, Array]:
    """The slots of the view's rows in their own snapshot, and how many each row has."""
    numbering = view.snapshot.rows.slots
    firsts, ends = (numbering.slot(record.varies, rows, None, None) for rows in (view.rows, view.rows + 1))
    counts = ends - firsts
    return np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum()), counts


def _prompt_slots(origins: Sequence[Origin], prompts: Sequence[str]) -> list[tuple[Origin, Array]]:
    places: dict[str, tuple[Origin, Array]] = {}
    for origin in origins:
        first = origin.record.slots - len(origin.record.rowless_keys)
        for number in range(len(origin.record.prompt_keys)):
            places.setdefault(origin.snapshot.content.prompts[number], (origin, np.array([first + number])))
    return [places[prompt] for prompt in prompts] if places else []


def stored_keys(origin: Origin, slots: Array) -> Array:
    """The keys of some of an origin's slots, which are either all of rows or all of none."""
    rowless = origin.record.rowless_keys
    first = origin.record.slots - len(rowless)
    if len(slots) and slots[0] >= first:  # which spares reading all the rows' keys for each prompt
        keys: Array = np.frombuffer(bytes.fromhex("".join(rowless)), KEY)[slots - first]
    else:
        keys = key_values(origin.snapshot.keys(origin.record))[slots]
    return keys


def _run(origin: Origin, slots: Array, record: EncoderRecord) -> Run:
    keys = stored_keys(origin, slots)
    if origin.record.fingerprint != record.fingerprint:
        # The old key says in which precision the entry was made, and the new one that it has been merged.
        fingerprint = bytes.fromhex(record.fingerprint)
        keys = digests_of(fingerprint + key for key in keys.tolist())
    return Run(keys, origin, slots)


def _absent_run(slots: Array, record: EncoderRecord) -> Run:
    if len(slots) and (record.varies != "picture" or None in map(reference_number, record.inputs)):
        raise InputError(
            f"The caches cannot be merged: only some have {record.name}. Build all with the same encoders."
        )
    # As a build keys the entry of no values.
    return Run(np.repeat(digests_of([bytes.fromhex(record.fingerprint) + b"\0"]), len(slots)), None, slots)


def _shapes(column: Column, runs: Sequence[Run]) -> Array:
    """Those of a column's entries, as a reader gives them. Some may be there twice."""
    found = [np.zeros((0, len(column.shape)), np.int64)]
    indexes = {}
    for run in runs:
        if not len(run.slots):
            continue
        if run.origin is None:
            found.append(np.array([absent_shape(column)]))
            continue
        snapshot = run.origin.snapshot
        if snapshot.id not in indexes:
            indexes[snapshot.id] = snapshot.index(run.origin.record)
        index = indexes[snapshot.id]
        if index.shard_ids[run.slots].min() < 0:
            raise lost_entries(run.origin)
        field = index.fields[column.field]
        shapes = field.shapes[np.unique(field.shape_ids[run.slots])]
        if column.codec == "int8":
            shapes = np.column_stack([shapes[:, :-1], unpacked_width(shapes[:, -1])])
        found.append(shapes)
    return np.concatenate(found)


def lost_entries(origin: Origin) -> CorruptCacheError:
    return CorruptCacheError(
        f"{origin.snapshot.storage.label}: some entries of {origin.record.name} are in no shard "
        f"(was one deleted or damaged?). {REMEDY}"
    )


def _fitted(column: Column, shapes: Array, may_lack: bool) -> Column:
    """A ragged column stays so though the rows that remain agree in length, or it would not mix with its original."""
    shape = [int(sides[0]) if (sides == sides[0]).all() else None for sides in shapes.T]
    padding = column.padding
    if padding:
        shape[0] = None
        if not padding.exact:
            padding = replace(padding, length=int(shapes[:, 0].max()))
    return replace(column, shape=shape, padding=padding, optional=may_lack and not shapes.all())
