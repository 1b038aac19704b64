"""How a plan differs from the last snapshot: what is lost, which rows moved, and why entries are missing."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc

from prebake._problems import Kind, Problem
from prebake.builder.plan import EncoderPlan, Plan, entry_keys
from prebake.builder.rows import RowPart, id_hashes
from prebake.builder.splits import TRAIN
from prebake.encoders.base import InputSpec
from prebake.errors import CorruptCacheError, IncompleteCacheError, NotFoundError, counted, listed, printable
from prebake.media.traits import CORRECTIONS, KEYED, Trait
from prebake.store.format.differences import changed_settings, input_word
from prebake.store.format.index import key_values
from prebake.store.format.schema import SPLITS, Column, Content
from prebake.store.format.snapshot import Snapshot, open_snapshot
from prebake.store.keys import KEY, KeyTable, digests_of, narrowest_index, search
from prebake.store.storage.base import MANIFEST, Storage
from prebake.store.storage.locks import despite_writers
from prebake.store.tensor import Array

_SAMPLED_ROWS = 256
_log = logging.getLogger("prebake")


class LastSnapshot:
    """With the few bytes of each row that a comparison always needs. The rest is read a part at a time."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.content = snapshot, snapshot.content
        count = len(snapshot.rows)
        self.id_hashes = np.empty(count, np.uint64)
        self.splits = np.empty(count, np.uint8)
        self.labelled, self.captioned = np.zeros(count, bool), np.zeros(count, bool)
        for first, part in snapshot.rows.in_parts():
            rows = slice(first, first + len(part))
            self.id_hashes[rows] = id_hashes(part["id"])
            self.splits[rows] = part["split"].to_numpy()
            if self.content.classes:
                self.labelled[rows] = part["label"].to_numpy() >= 0
            captions = part["captions"]
            self.captioned[rows] = pc.binary_length(captions.values).to_numpy()[captions.offsets.to_numpy()[:-1]] > 0

    def take(self, rows: Array) -> Iterator[tuple[Array, Any]]:
        """For each part that has some of `rows`: their places in `rows`, and a table of them."""
        if not len(rows):
            return
        for first, part in self.snapshot.rows.in_parts():
            if len(places := np.flatnonzero((rows >= first) & (rows < first + len(part)))):
                yield places, part.take(rows[places] - first)

    def ids(self, rows: Array) -> list[str]:
        """`rows` must be in order."""
        return [id for _, table in self.take(rows) for id in table["id"].to_pylist()]


def last_snapshot(storage: Storage) -> LastSnapshot | None:
    try:
        return despite_writers(lambda: LastSnapshot(open_snapshot(storage))) if storage.exists(MANIFEST) else None
    except (NotFoundError, IncompleteCacheError):
        return None
    except CorruptCacheError:
        _log.warning("%s: the last snapshot is damaged. This build makes it anew.", printable(storage.label))
        return None


@dataclass(frozen=True)
class Losses:
    """What the last snapshot has, and the next one will not."""

    columns: list[str] = field(default_factory=list)
    rows: list[str] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


class Changes:
    def __init__(self, plan: Plan, last: LastSnapshot | None) -> None:
        self._plan, self._last = plan, last

    @property
    def last_content(self) -> Content | None:
        return self._last.content if self._last else None

    @cached_property
    def _predecessors(self) -> Array:
        """The last snapshot's row of each row's id, or -1."""
        assert self._last is not None
        old = self._last.id_hashes
        new = self._plan.rows.column(lambda part: id_hashes(part.items.ids))
        if np.array_equal(old, new):
            return np.arange(len(new), dtype=narrowest_index(len(new)))
        order = np.argsort(old).astype(narrowest_index(len(old)))
        places = search(old[order], new)
        return np.where(places < 0, -1, order[places])

    def _continuing(self) -> Array:
        """A mask of the living rows that the last snapshot has too."""
        return self._plan.alive & (self._predecessors >= 0)

    def losses(self) -> Losses:
        if (last := self._last) is None:
            return Losses()
        warnings = []

        def warn(about: str, reason: str) -> None:
            warnings.append(Problem(about, reason, Kind.LOSS))

        kept = f"The last snapshot, {last.snapshot.id[:12]}, stays whole until `gc --keep` drops it"
        if columns := self._dropped_columns(last):
            warn("columns", f"this build drops {listed(columns, len(columns))}. {kept}")
        classes = set(self._plan.scan.classes)
        if lost := [name for name in last.content.classes if name not in classes]:
            warn("label", f"this build loses {counted(len(lost), 'class', 'classes')}: {listed(lost)}")
        rows = []
        # A dry run holds no lock, so a gc may drop the last snapshot meanwhile.
        with suppress(NotFoundError):
            if rows := last.ids(self._removed_rows(last)):
                total = counted(len(last.splits), "row")
                warn("rows", f"this build removes {len(rows):,} of {total}: {listed(rows)}. {kept}")
        for name, had, has in (
            ("label", last.labelled, self._plan.rows.labelled),
            ("caption", last.captioned, lambda: self._plan.rows.caption_counts > 0),
        ):
            if had.any() and len(bare := np.flatnonzero(self._continuing() & had[self._predecessors] & ~has())):
                ids = listed(self._plan.rows.ids(bare))
                warn(name, f"this build leaves {counted(len(bare), 'row')} without the {name}: {ids}")
        return Losses(columns, rows, warnings)

    def _dropped_columns(self, last: LastSnapshot) -> list[str]:
        content = last.content
        encoders = {own.encoder.name: own for own in self._plan.encoders}
        names = [column.name for column in content.columns if not _survives(column, encoders.get(column.encoder))]
        if content.classes and not self._plan.scan.classes:
            names.append("label")
        # A name that a column had taken was stored under a prefix.
        metadata = self._plan.rows.metadata_names.keys()
        return names + [name for name in content.metadata if not {name, name.removeprefix("meta_")} & metadata]

    def _removed_rows(self, last: LastSnapshot) -> Array:
        """A row whose input has turned up under a new id was only renamed."""
        is_gone = np.ones(len(last.splits), bool)
        is_gone[self._predecessors[self._continuing()]] = False
        gone = np.flatnonzero(is_gone)
        rows = self._plan.rows
        arrivals: KeyTable | None = None
        for places, table in last.take(gone):
            name = next((name for name in rows.part(0).inputs if f"digest:{name}" in table.schema.names), None)
            if name is None:
                break
            arrivals = arrivals or KeyTable(self._digests(name)[self._plan.alive & (self._predecessors < 0)])
            is_gone[gone[places]] = arrivals.find(key_values(table[f"digest:{name}"])) < 0
        return np.flatnonzero(is_gone)

    def _digests(self, name: str) -> Array:
        return self._plan.rows.column(lambda part: part.inputs[name].digests)

    def shares(self) -> tuple[float, float]:
        """Of the last snapshot's rows, the share that is gone; and of a sample of the rest, the share that differs."""
        assert self._last is not None
        gone = len(self._removed_rows(self._last)) / len(self._last.splits)
        continuing = np.flatnonzero(self._continuing())
        sample = continuing[:: len(continuing) // _SAMPLED_ROWS + 1]

        def described(part: RowPart, rows: Array) -> list[tuple[list[str], int, int]]:
            numbers = part.items.repeats[rows].tolist(), part.items.splits[rows].tolist()
            return list(zip(part.captions().take(rows).to_pylist(), *numbers, strict=True))

        now = self._plan.rows.pick(sample, described)
        differing = 0
        for places, table in self._last.take(self._predecessors[sample]):
            before = table.select(["captions", "repeats", "split"]).to_pylist()
            for place, row in zip(places.tolist(), before, strict=True):
                captions, repeats, split = now[place]
                is_trained_otherwise = row["split"] == TRAIN and (repeats, split) != (row["repeats"], TRAIN)
                differing += captions != row["captions"] or is_trained_otherwise
        return gone, differing / max(len(sample), 1)

    def warnings(self, splits: Array) -> list[Problem]:
        """Of rows that moved to another split, and classes that have other numbers."""
        if (last := self._last) is None:
            return []
        before = last.splits[self._predecessors]
        moved = np.flatnonzero(self._continuing() & (before != splits))
        found = [
            Problem(id, f"it moved from {SPLITS[before[row]]} to {SPLITS[splits[row]]}", Kind.MOVED_SPLIT)
            for row, id in zip(moved, self._plan.rows.ids(moved), strict=True)
        ]
        old, new = last.content.classes, self._plan.scan.classes
        if new and new[: len(old)] != old:
            found.append(Problem("label", "the classes are numbered differently from the last build's"))
        return found

    def why_missing(self, own: EncoderPlan, slots: Array) -> dict[str, int]:
        if not len(slots):
            return {}
        if self._last is None:
            return {"new": len(slots)}
        encoder = own.encoder
        before = next((record for record in self._last.content.encoders if record.name == encoder.name), None)
        if before is None:
            return {"new encoder": len(slots)}
        if before.fingerprint != encoder.fingerprint:
            changed = changed_settings(before.identity, encoder.identity)
            return {f"{' and '.join(changed) or 'settings'} changed": len(slots)}
        with suppress(CorruptCacheError, NotFoundError):
            return dict(Counter(self._reasons(own, slots, self._last)).most_common())
        return {"not in the cache": len(slots)}

    def _reasons(self, own: EncoderPlan, slots: Array, last: LastSnapshot) -> Array:
        reasons = np.empty(len(slots), object)
        reasons[:] = "size, crop, flip or clip changed"
        rows = np.minimum(own.owners(slots), len(self._plan.rows) - 1)
        olds = self._predecessors[rows]
        self._name_new_timing(reasons, own, rows, last)
        if own.parents:
            reasons[:] = f"{' or '.join(own.parents)} changed"
        for spec in reversed([spec for spec in own.encoder.reads if not spec.parent]):
            now = self._contents(spec, rows)
            before = np.zeros(len(rows), KEY)
            for places, table in last.take(olds):
                if spec.form == "caption":
                    before[places] = _caption_digests(table["captions"])
                elif f"digest:{spec.input}" in table.schema.names:
                    before[places] = key_values(table[f"digest:{spec.input}"])
            reasons[now != before] = f"{input_word(spec.input)} changed"
        reasons[olds < 0] = "new"
        reasons[slots >= own.starts[-1]] = "lost or damaged"
        new_prompts = [number for number, text in enumerate(self._plan.prompts) if text not in last.content.prompts]
        reasons[np.isin(slots - own.starts[-1], new_prompts)] = "new prompt"
        wanted = KeyTable(own.keys[slots])
        places, former_keys, words = self._corrected(own, slots, rows)
        former = KeyTable(former_keys)
        for _, part in last.snapshot.rows.in_parts():
            keys = key_values(part[f"keys:{own.encoder.name}"].flatten())
            had = former.find(keys)
            reasons[places[had[had >= 0]]] = words[had[had >= 0]]
            had = wanted.find(keys)
            reasons[had[had >= 0]] = "lost or damaged"
        return reasons

    def _traits(self, own: EncoderPlan, rows: Array) -> Array:
        """Of all the pictures that an encoder reads of each of these rows, which are in order."""
        traits = np.zeros(len(rows), np.uint16)
        for name in {spec.input for spec in own.encoder.reads if spec.form == "picture"}:
            traits |= np.concatenate([part.inputs[name].traits[some] for part, some in self._plan.rows.in_parts(rows)])
        return traits

    def _corrected(self, own: EncoderPlan, slots: Array, rows: Array) -> tuple[Array, Array, Array]:
        """The places among `slots` of those with a correction, their keys without it, and what it is."""
        traits = self._traits(own, rows) & KEYED
        places = np.flatnonzero((traits != 0) & (slots < own.starts[-1]))
        keys = np.zeros(len(places), KEY)
        if len(places):
            for span, part in self._plan.rows:
                here = (rows[places] >= span.start) & (rows[places] < span.stop)
                if here.any():
                    former = entry_keys(own.encoder, _uncorrected(part))
                    keys[here] = former[slots[places[here]] - own.starts[span.start]]
        return places, keys, np.array([_correction_words(row) for row in traits[places].tolist()], object)

    def _name_new_timing(self, reasons: Array, own: EncoderPlan, rows: Array, last: LastSnapshot) -> None:
        """Corrections that change a row's clip, and so show in its rate."""
        clips = last.content.recipe.get("clips")
        if (
            not clips
            or self._plan.rows.stored is not None
            or not own.encoder.framed
            or "clip_fps" not in last.content.metadata
        ):
            return
        pieces = []
        for part, some in self._plan.rows.in_parts(rows):
            target = next(iter(part.inputs.values()))
            if target.placements is None or target.placements.clips is None:
                return
            pieces.append((target.traits[some], target.placements.clips["rate"][some]))
        traits, rates = map(np.concatenate, zip(*pieces, strict=True))
        former = rates.copy()
        for places, table in last.take(self._predecessors[rows]):
            former[places] = table["meta:clip_fps"].to_numpy()
        reasons[traits & int(Trait.RETIMED | Trait.REORDERED) != 0] = "frame timing, size, crop, flip or clip changed"
        if not clips["fps"]:
            reasons[(traits & int(Trait.RETIMED) != 0) & (rates != former)] = "frame rate changed"
        reasons[(traits & int(Trait.ANIMATED) != 0) & (former == 0)] = CORRECTIONS[Trait.ANIMATED]

    def _contents(self, spec: InputSpec, rows: Array) -> Array:
        """A digest of what an encoder reads of each of these rows, which are in order."""

        def of_part(part: RowPart, some: Array) -> Array:
            if spec.form == "caption":
                return _caption_digests(part.captions().take(some))
            digests: Array = part.inputs[spec.input].digests[some]
            return digests

        return np.concatenate([of_part(part, some) for part, some in self._plan.rows.in_parts(rows)])


def _uncorrected(part: RowPart) -> RowPart:
    """As release 1 saw it."""
    inputs = {
        name: replace(own, traits=np.zeros_like(own.traits), placements=own.placements and part.placements)
        for name, own in part.inputs.items()
    }
    return replace(part, inputs=inputs)


def _correction_words(traits: int) -> str:
    return " and ".join(words for trait, words in CORRECTIONS.items() if traits & trait)


def _caption_digests(captions: Any) -> Array:
    return digests_of(repr(texts).encode() for texts in captions.to_pylist())


def _survives(column: Column, own: EncoderPlan | None) -> bool:
    if own is None:
        return False
    if own.entries.max() >= 0:
        return column.field in own.stored.place(int(own.entries.max()))[0].fields
    # What a function returns is not known until it has run.
    return column.field in own.encoder.columns or not own.encoder.models or own.encoder.kind == "module"
