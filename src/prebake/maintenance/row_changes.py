"""How the rows of two snapshots differ. The work is done a column at a time, and the results stay in Arrow."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake._problems import REJECTIONS
from prebake.errors import CorruptCacheError
from prebake.maintenance.comparing import pair_equals, unequal, unequal_metadata
from prebake.store.format.differences import input_word
from prebake.store.format.documents import understanding
from prebake.store.format.index import distinct_rows, positions
from prebake.store.format.parts import read_problems
from prebake.store.format.schema import SPLITS, Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array

_CLIP_METADATA = ("clip_start", "clip_fps", "clip_frames")


@dataclass(frozen=True)
class RowChanges:
    """Arrow tables. A row may have changed for several reasons, and been renamed too; it then goes by its new id."""

    added: Any  # id
    removed: Any  # id; rejected, which is the newer build's reason or null
    renamed: Any  # old, new
    changed: dict[str, Any]  # by reason: id, and for some reasons old and new
    changed_count: int
    reordered: bool  # whether the rows that both have are in another order


def stored_inputs(content: Content) -> dict[str, str]:
    """The columns that other encoders read, each with the encoder that makes it."""
    inputs = {record.name: record.inputs for record in content.encoders}
    read = {name for names in inputs.values() for name in names}
    # A source's own tensor is stored under its own name, and is no such column.
    columns = [column for column in content.columns if column.name not in inputs[column.encoder]]
    return {column.name: column.encoder for column in columns if column.name in read}


class _Side:
    """Some of a snapshot's rows."""

    def __init__(self, snapshot: Snapshot, rows: Array) -> None:
        self.snapshot = snapshot
        self.content = snapshot.content
        self.rows = rows
        self._table = snapshot.rows.table()
        self.schema = self._table.schema

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: Array) -> "_Side":
        return _Side(self.snapshot, self.rows[places])

    def column(self, name: str) -> Any:
        return self._table[name].take(self.rows).combine_chunks()

    def input_names(self) -> list[str]:
        """Of those that came from the source."""
        names = [name.removeprefix("digest:") for name in self.schema.names if name.startswith("digest:")]
        return [name for name in names if name not in stored_inputs(self.content)]

    def captions(self) -> Any:
        """Without the one for caption dropout, which comes and goes with the text encoder."""
        captions = self.column("captions")
        if not self.content.dropout_caption:
            return captions
        ends = np.cumsum(pc.list_value_length(captions).to_numpy())
        drawn = np.ones(len(captions.flatten()), bool)
        drawn[ends - 1] = False
        starts = np.concatenate([[0], ends - np.arange(1, len(ends) + 1)])
        return pa.LargeListArray.from_arrays(starts, captions.flatten().filter(drawn))

    def labels(self) -> Any:
        numbers = self.column("label").to_numpy()
        classes = self.content.classes
        return _named(classes, pa.array(numbers, mask=(numbers < 0) | (numbers >= len(classes))))

    def splits(self) -> Any:
        return _named(list(SPLITS), self.column("split"))

    def sizes(self) -> Any:
        names = [f"{bucket.size[1]}x{bucket.size[0]}" if bucket.size else "" for bucket in self.content.buckets]
        return _named(names, self.column("bucket"))

    def crops(self) -> Array:
        """The resized size, and then the corner of each variant that is not mirrored."""
        flips = np.array(self.content.flips)
        corners = self.snapshot.rows.numbers("crop_top_left")[self.rows][:, np.repeat(~flips, 2)]
        return np.column_stack([self.snapshot.rows.numbers("resized_size")[self.rows], corners])

    def frames(self) -> Array:
        counts = np.array([bucket.frames or 1 for bucket in self.content.buckets])
        frames: Array = counts[self.column("bucket").to_numpy()]
        return frames


def _named(names: list[str], numbers: Any) -> Any:
    return pa.array(names, pa.large_string()).take(numbers)


def row_changes(old: Snapshot, new: Snapshot) -> RowChanges:
    before, after = _Side(old, np.arange(len(old.rows))), _Side(new, np.arange(len(new.rows)))
    old_ids, new_ids = before.column("id"), after.column("id")
    by_id = positions(new_ids, old_ids)
    predecessors = _with_renames(before, after, by_id)
    kept = np.flatnonzero(predecessors >= 0)
    renamed = np.flatnonzero(predecessors != by_id)
    removed = old_ids.take(np.delete(before.rows, predecessors[kept]))
    comparison = _Comparison(before.take(predecessors[kept]), after.take(kept))
    return RowChanges(
        added=pa.table({"id": new_ids.filter(predecessors < 0)}),
        removed=pa.table({"id": removed, "rejected": _rejections(removed, old, new)}),
        renamed=pa.table({"old": old_ids.take(predecessors[renamed]), "new": new_ids.take(renamed)}),
        changed=comparison.changed,
        changed_count=int(comparison.differs.sum()),
        reordered=bool((np.diff(by_id[by_id >= 0]) < 0).any()),
    )


def _with_renames(before: _Side, after: _Side, by_id: Array) -> Array:
    """The old row of each new one, or -1. As in a build, a row whose input turns up under a new id was renamed."""
    predecessors = by_id.astype(np.int64)
    names = [name for name in before.input_names() if name in after.input_names()]
    if "image" in names:
        names = ["image"]
    if not names:
        return predecessors
    # Copies of a picture, and its several sizes, are told apart first.
    for is_strict in (True, False):
        gone = before.take(np.delete(before.rows, predecessors[predecessors >= 0]))
        arrived = after.take(np.flatnonzero(predecessors < 0))
        if not len(gone) or not len(arrived):
            break
        codes = _codes(list(_marks(gone, names, is_strict)), list(_marks(arrived, names, is_strict)))
        places = pair_equals(codes[: len(gone)], codes[len(gone) :])
        predecessors[arrived.rows[places >= 0]] = gone.rows[places[places >= 0]]
    return predecessors


def _marks(side: _Side, inputs: list[str], is_strict: bool) -> Iterator[Any]:
    """What a row is known by, apart from its id."""
    for name in inputs:
        yield side.column(f"digest:{name}")
    if is_strict:
        yield side.sizes()
        yield pc.list_element(side.column("captions"), 0)


def _codes(old_marks: list[Any], new_marks: list[Any]) -> Array:
    """A number for each old row and then each new one, which rows with equal marks share."""
    joined = [pa.concat_arrays(pair) for pair in zip(old_marks, new_marks, strict=True)]
    return distinct_rows(np.column_stack([positions(values, values) for values in joined]))[1]


def _rejections(ids: Any, old: Snapshot, new: Snapshot) -> Any:
    """Why the newer build rejected each of these rows, or the whole picture or video that it was made of."""
    reasons: dict[str, str] = {}
    if len(ids) and new.notes.rejected:
        with suppress(CorruptCacheError):  # an older snapshot need not have its list of problems
            tables = read_problems(new.storage, new.notes.problems)
            for table in (tables[kind] for kind in REJECTIONS if kind in tables):
                reasons.update(zip(table["id"].to_pylist(), table["reason"].to_pylist(), strict=True))
    if not reasons:
        return pa.nulls(len(ids), pa.large_string())
    by_picture = {new.content.picture_id(id): reason for id, reason in reasons.items()}
    found = [reasons.get(id) or by_picture.get(old.content.picture_id(id)) for id in ids.to_pylist()]
    return pa.array(found, pa.large_string())


class _Comparison:
    """Of rows that are paired. What only one snapshot has a column for is a change of columns, and not of rows."""

    def __init__(self, old: _Side, new: _Side) -> None:
        self._old, self._new = old, new
        self._ids = new.column("id")
        self.changed: dict[str, Any] = {}
        self.differs = np.zeros(len(new), bool)
        if not len(new):
            return
        replaced = self._compare_inputs()
        self._compare("caption", _Side.captions)
        if old.content.buckets[0].size and new.content.buckets[0].size:
            self._compare_framing(replaced)
        self._compare_keys(explained=self.differs.copy())
        if old.content.classes and new.content.classes:
            self._compare("label", _Side.labels)
        self._compare("split", _Side.splits)
        self._compare("repeats", lambda side: side.column("repeats"))
        for name in self._shared_metadata():
            if name not in self._clip_metadata():
                self._note(f"metadata {name}", self._unequal_metadata(name))

    def _note(self, reason: str, differs: Array, **values: Any) -> None:
        if differs.any():
            self.changed[reason] = pa.table({"id": self._ids, **values}).filter(differs)
            self.differs |= differs

    def _compare(self, reason: str, read: Callable[[_Side], Any]) -> Array:
        """For values that are worth showing."""
        old, new = read(self._old), read(self._new)
        differs = unequal(old, new)
        self._note(reason, differs, old=old, new=new)
        return differs

    def _unequal(self, column: str) -> Array:
        return unequal(self._old.column(column), self._new.column(column))

    def _compare_inputs(self) -> Array:
        """Returns the rows that have another picture."""
        replaced = np.zeros(len(self._new), bool)
        for name in self._new.input_names():
            if name not in self._old.input_names():
                continue
            differs = self._unequal(f"digest:{name}")
            self._note(input_word(name), differs)
            if name == "image":
                replaced = differs
            placement = f"placement:{name}"
            if placement in self._old.schema.names and placement in self._new.schema.names:
                self._note(f"size or crop of {name}", self._unequal(placement) & ~differs)
        return replaced

    def _compare_framing(self, replaced: Array) -> None:
        old, new = self._old, self._new
        resized = self._compare("size", _Side.sizes)
        old_crops, new_crops = old.crops(), new.crops()
        moved = np.ones(len(new), bool)
        if old_crops.shape == new_crops.shape:
            moved = (old_crops != new_crops).any(axis=1)
        # It goes without saying that another picture, or another size, has another crop.
        self._note("crop", moved & ~replaced & ~resized)
        self._note("flip", np.full(len(new), any(old.content.flips) != any(new.content.flips)))
        retimed = old.frames() != new.frames()
        for name in self._clip_metadata():
            retimed |= self._unequal_metadata(name)
        self._note("clip", retimed)

    def _compare_keys(self, explained: Array) -> None:
        """An encoder that is the same may have been given other pixels for a reason that no column records."""
        old, new = self._old.content, self._new.content
        earlier = {record.name: (record.fingerprint, record.inputs) for record in old.encoders}
        stored = stored_inputs(new).keys()
        differs = np.zeros(len(explained), bool)
        for record in new.encoders:
            is_same = earlier.get(record.name) == (record.fingerprint, record.inputs)
            has_same_slots = record.varies == "picture" or old.dropout_caption == new.dropout_caption
            if is_same and has_same_slots and record.varies != "caption" and stored.isdisjoint(record.inputs):
                differs |= self._unequal(f"keys:{record.name}")
        reason = "decoding" if old.recipe.get("background") == new.recipe.get("background") else "background"
        self._note(reason, differs & ~explained)

    def _shared_metadata(self) -> list[str]:
        return [name for name in self._new.content.metadata if name in self._old.content.metadata]

    def _clip_metadata(self) -> list[str]:
        if not self._new.content.recipe.get("clips"):
            return []
        return [name for name in _CLIP_METADATA if name in self._shared_metadata()]

    def _unequal_metadata(self, name: str) -> Array:
        old = self._old
        new = self._new
        column = f"meta:{name}"
        with understanding(new.snapshot.storage.label):  # a value may have a tag that is newer than this prebake
            return unequal_metadata(
                old.column(column), old.schema.field(column), new.column(column), new.schema.field(column)
            )
