"""Rows made from a snapshot's own, for an update whose source is elsewhere."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prebake._problems import REJECTIONS, Kind, Problem
from prebake.builder.captions import Captioner
from prebake.builder.metadata import Metadata
from prebake.builder.placing import Placements, RowInput, still_clips
from prebake.builder.recipe import Options
from prebake.builder.row_making import caption_identities, input_identities, warn_of_bare_rows
from prebake.builder.rows import SOURCE_NEEDED, RowPart, Rows
from prebake.builder.splits import TRAIN, VAL, choose_validation, validation_hashes
from prebake.encoders.base import PreparedEncoder
from prebake.errors import InputError, listed, printable
from prebake.media.colour import WHITE
from prebake.media.references import Sizing
from prebake.sources.base import BATCH_ITEMS, NO_LABEL, ItemBatch, Items, Scan
from prebake.sources.captions.fixes import CaptionFix, fixed_captions
from prebake.sources.exclusion import Exclusion
from prebake.sources.inputs import InputColumn, InputSpec
from prebake.sources.paths import Place
from prebake.store.format.index import key_values
from prebake.store.format.parts import read_problems
from prebake.store.format.request import Request
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints
from prebake.store.tensor import Array

_log = logging.getLogger("prebake")
_BY_CAPTION = ("caption", "both")
_DECIDE_THE_ROWS = ("size", "clips", "flip", "crops", "seed", "background", "reference_size")
# Only reading the source finds these, so they are carried over. The others are found again.
_OF_THE_SOURCE = (*REJECTIONS, Kind.UPSCALED, Kind.REPEATED_FRAMES, Kind.MISSING_MASK, Kind.SECOND_FILE)


@dataclass(frozen=True)
class StoredRows:
    """It stands where a build has its source."""

    snapshot: Snapshot
    request: Request  # whose source the next snapshot remembers
    options: Options  # as the snapshot was built
    root: Place | None  # where the pictures were
    absence: str  # why the source is not read, for a warning. Empty if the user asked for that

    def items(self, scan: Scan) -> Items:
        """An empty list, which has the names of the inputs that the items had."""
        scan.root = self.root
        scan.classes = list(self.snapshot.content.classes)
        scan.reference_places = list(Hints(self.snapshot.storage).reference_places())
        items = Items((), None)
        items.input_names = dict.fromkeys(self.request.inputs)
        return items

    def description(self, options: Options, encoders: Sequence[PreparedEncoder], scan: Scan) -> dict[str, Any]:
        """The snapshot's recipe, with what can change without the pictures."""
        if not set(self.options.exclude) <= set(options.exclude):
            raise InputError(f"Taking back an exclusion needs the pictures. {SOURCE_NEEDED}")
        if not {fix.path for fix in self.options.caption_fixes} <= {fix.path for fix in options.caption_fixes}:
            raise InputError(f"Taking back a fix needs the source's own captions. {SOURCE_NEEDED}")
        plain = options.describe(None, False, scan)
        if not _has_pictures(encoders) and self.snapshot.content.buckets[0].size:
            return plain
        changed = [name for name in _DECIDE_THE_ROWS if getattr(options, name) != getattr(self.options, name)]
        if changed:
            raise InputError(f"A change of {listed(changed)} needs the pictures. {SOURCE_NEEDED}")
        described = {name: value for name, value in self.snapshot.content.recipe.items() if name != "caption_rules"}
        return described | {name: plain[name] for name in ("val", "caption_rules") if name in plain}

    def rows(self, encoders: Sequence[PreparedEncoder], options: Options, scan: Scan) -> Rows:
        return _RowMaker(self, encoders, options, scan).rows()


def _has_pictures(encoders: Sequence[PreparedEncoder]) -> bool:
    return any(encoder.framed for encoder in encoders)


class _RowMaker:
    def __init__(self, stored: StoredRows, encoders: Sequence[PreparedEncoder], options: Options, scan: Scan) -> None:
        self._stored, self._encoders, self._options, self._scan = stored, encoders, options, scan
        self._snapshot, self._content = stored.snapshot, stored.snapshot.content
        self._is_placed = _has_pictures(encoders) and bool(self._content.buckets[0].size)
        if not self._is_placed and ("sizes" in self._content.recipe or self._content.recipe.get("clips")):
            raise InputError(f"These rows are sizes or clips of pictures, and none would be stored. {SOURCE_NEEDED}")
        self._captioner = Captioner(options.caption_rules, options.seed, encoders, scan)
        self._exclusion = Exclusion(options.exclude, stored.root, self._snapshot.picture_ids)
        self._excluded: set[str] = set()
        fixes = self._fixes_to_apply()
        self._replaced = fixed_captions(fixes, self._snapshot.picture_ids(), stored.root, scan) if fixes else {}
        for note in scan.notes:
            _log.info("%s", printable(note))
        self._has_new_rules = options.stated_rules != stored.options.stated_rules
        self._captions_changed = self._captioner.dropout_caption != self._content.dropout_caption
        self._frees_validation = bool(stored.options.val) and self._is_validation_drawn()
        if stored.options.val not in (0, options.val) and not self._frees_validation:
            raise InputError(f"The cache does not tell which held-out rows val chose, so it stays. {SOURCE_NEEDED}")

    def _fixes_to_apply(self) -> list[CaptionFix]:
        """The rows have the remembered ones already, so those are read again only for their edits."""
        fixes: list[CaptionFix] = []
        for fix in self._options.caption_fixes:
            if not fix.is_remembered or (fix.place.exists() and not self._content.recipe.get("as_trainer")):
                fixes.append(fix)
            else:  # the tables before it must not undo what it did
                fixes = [earlier for earlier in fixes if not earlier.is_remembered]
        return fixes

    def _tables(self) -> Iterator[Any]:
        """A batch's worth of rows at a time, with a picture's sizes together."""
        for _, part in self._snapshot.rows.in_parts():
            ids, start = part["id"], 0
            while start < len(part):
                stop = min(start + BATCH_ITEMS, len(part))
                while stop < len(part) and self._are_of_one_picture(ids[stop - 1].as_py(), ids[stop].as_py()):
                    stop += 1
                yield part.take(np.arange(start, stop))
                start = stop

    def _are_of_one_picture(self, id: str, other: str) -> bool:
        return self._content.picture_id(id) == self._content.picture_id(other)

    def _parts(self) -> Iterator[tuple[RowPart, Mapping[str, InputColumn]]]:
        for table in self._tables():
            if self._options.exclude:
                ids = list(map(self._content.picture_id, table["id"].to_pylist()))
                gone = np.array(list(map(self._exclusion.matches, ids)))
                self._excluded.update(np.compress(gone, ids).tolist())
                table = table.filter(~gone)
            if len(table) and (part := self._part(table)):
                yield part, {}

    def rows(self) -> Rows:
        scan = self._scan
        rows = Rows(self._parts(), scan.cache, self._captioner.dropout_caption)
        for kind, table in read_problems(self._snapshot.storage, self._snapshot.notes.problems).items():
            if kind in _OF_THE_SOURCE:
                found = [Problem(row["id"], row["reason"], Kind(kind)) for row in table.to_pylist()]
                kept = [problem for problem in found if self._content.picture_id(problem.id) not in self._excluded]
                (scan.rejected if kind in REJECTIONS else scan.warnings).extend(kept)
        scan.excluded = len(self._excluded)
        self._exclusion.finish(scan, self._stored.options.exclude)
        if not len(rows):
            raise InputError("No row would be left. Nothing was committed.")
        if self._stored.absence:
            scan.warn("source", f"{self._stored.absence}, so the cache's own rows are used (see --source)")
        self._captioner.finish()
        warn_of_bare_rows(rows, self._encoders, scan)
        rows.metadata_names = dict.fromkeys(self._content.metadata)
        rows.is_split = bool(self._stored.options.val) and not self._frees_validation
        has_new_texts = self._captions_changed or list(self._options.prompts) != self._content.prompts
        rows.stored = {}
        for record in self._content.encoders:
            has_new_captions = self._captions_changed and record.varies in _BY_CAPTION
            if not has_new_captions and not (has_new_texts and record.rowless_keys):
                rows.stored[record.name] = record
        return rows

    def _is_validation_drawn(self) -> bool:
        """Whether `val` chose every held-out row, which can then be chosen afresh. Such a row has lost its repeats."""
        if self._content.repeated:
            return False
        pieces = [
            (part.items.splits, validation_hashes(part.identities, self._stored.options.seed), part.first_sizes())
            for part in map(self._as_stored, self._tables())
        ]
        splits, hashes, firsts = map(np.concatenate, zip(*pieces, strict=True))
        drawn = np.isin(splits, (TRAIN, VAL))
        chosen = choose_validation(hashes[drawn], self._stored.options.val, hashes[drawn & firsts])
        return not chosen.all() and np.array_equal(chosen, splits[drawn] == VAL)

    def _part(self, table: Any) -> RowPart | None:
        part = self._as_stored(table)
        if self._frees_validation:
            splits = np.where(part.items.splits == VAL, TRAIN, part.items.splits).astype(np.uint8)
            part = replace(part, items=replace(part.items, splits=splits))
        if not (self._replaced or self._has_new_rules):
            return part
        recaptioned, faults = self._recaptioned(part)
        for row, reason in faults.items():
            self._scan.reject(part.items.ids[row].as_py(), reason, Kind.BADLY_DESCRIBED)
        if faults:
            rest = np.delete(np.arange(len(table)), list(faults))
            return self._part(table.take(rest)) if len(rest) else None
        self._captions_changed |= not recaptioned.captions().equals(table["captions"])
        return recaptioned

    def _recaptioned(self, part: RowPart) -> tuple[RowPart, dict[int, str]]:
        """Rules can go only over captions as they were written: a table's, or those that no rule has touched."""
        ids = list(map(self._content.picture_id, part.items.id_list()))
        captions = part.items.caption_lists()
        are_written = not self._stored.options.stated_rules
        rows = [row for row, id in enumerate(ids) if id in self._replaced or (self._has_new_rules and are_written)]
        if self._content.recipe.get("as_trainer"):
            raise InputError(f"These captions follow the rules of a trainer's config. {SOURCE_NEEDED}")
        if self._has_new_rules and len(rows) < len(ids):
            raise InputError(
                "The cache has its captions only as the last build's rules made them. For other rules, "
                "give all the captions in a table (--captions), or say where the source is (--source)."
            )
        written = [self._replaced.get(ids[row], captions[row]) for row in rows]
        given = part.items.take(np.array(rows, np.int64)).with_captions(written)
        ruled, new_dropouts, faults = self._captioner.apply(given)
        for row, texts in zip(rows, ruled.caption_lists(), strict=True):
            captions[row] = texts
        dropouts = part.dropout_captions
        if new_dropouts is not None:
            texts_by_row = dict(enumerate(dropouts.to_pylist()))
            texts_by_row.update(zip(rows, new_dropouts.to_pylist(), strict=True))
            dropouts = pa.array(list(texts_by_row.values()), pa.large_string())
        identities = part.identities.copy()
        if not part.inputs:
            identities[rows] = caption_identities(given)
        changed = replace(
            part, items=part.items.with_captions(captions), identities=identities, dropout_captions=dropouts
        )
        return changed, {rows[item]: reason for item, reason in faults.items()}

    def _as_stored(self, table: Any) -> RowPart:
        content = self._content
        lists = table["captions"].to_pylist()
        dropouts = [texts.pop() if content.dropout_caption else "" for texts in lists]
        if content.dropout_caption != self._captioner.dropout_caption:
            dropouts = [""] * len(table)
        items = replace(
            ItemBatch.plain(table["id"], {}),
            splits=table["split"].to_numpy(),
            labels=table["label"].to_numpy() if content.classes else np.full(len(table), NO_LABEL, np.int64),
            repeats=table["repeats"].to_numpy().astype(np.int64),
        ).with_captions([() if texts == [""] else texts for texts in lists])
        inputs = self._inputs(table)
        is_tensor = any(InputSpec("image", "tensor") in encoder.reads for encoder in self._encoders)
        pictures = list(inputs) if self._is_placed or ("image" in inputs and not is_tensor) else []
        return RowPart(
            items=items,
            inputs=inputs,
            identities=input_identities(inputs, pictures) if inputs else caption_identities(items),
            has_sizes="sizes" in content.recipe,
            dropout_captions=pa.array(dropouts, pa.large_string()) if self._captioner.dropout_caption else None,
            stored=table.select([name for name in table.schema.names if name.startswith(("keys:", "meta:"))]),
        )

    def _inputs(self, table: Any) -> dict[str, RowInput]:
        """With what a snapshot stores of them, which is too little to make a key of."""
        read = {"image", *(spec.input for encoder in self._encoders for spec in encoder.reads)}
        names = [name.removeprefix("digest:") for name in table.schema.names if name.startswith("digest:")]
        pictures = self._placements(table) if self._is_placed else None
        inputs = {}
        for name in filter(read.__contains__, names):
            placements, sized = pictures, {}
            if pictures and f"placement:{name}" in table.schema.names:
                numbers = np.zeros_like(pictures.numbers)
                numbers[:, :, :6] = _matrix(table[f"placement:{name}"])[:, None]
                placements = sized[Sizing()] = replace(pictures, numbers=numbers)
            turns, traits = np.zeros(len(table), np.uint8), np.zeros(len(table), np.uint16)
            inputs[name] = RowInput(key_values(table[f"digest:{name}"]), turns, traits, placements, sized)
        return inputs

    def _placements(self, table: Any) -> Placements:
        buckets = self._content.buckets
        flips = np.array(self._content.flips)
        of_rows = table["bucket"].to_numpy()
        resized = _matrix(table["resized_size"])[:, ::-1]
        target = np.array([bucket.size for bucket in buckets])[of_rows][:, ::-1]
        tops, lefts = np.moveaxis(_matrix(table["crop_top_left"]).reshape(len(table), -1, 2), 2, 0)

        numbers = np.empty((len(table), len(flips), 7), np.uint32)
        numbers[:, :, 0:2], numbers[:, :, 2:4] = resized[:, None], target[:, None]
        numbers[:, :, 4] = np.where(flips, (resized - target)[:, :1] - lefts, lefts)
        numbers[:, :, 5], numbers[:, :, 6] = tops, flips
        clips = None
        if buckets[0].frames:
            clips = still_clips(len(table))
            clips["frames"] = np.array([bucket.frames for bucket in buckets])[of_rows]
        return Placements(_matrix(table["original_size"])[:, ::-1], numbers, clips, WHITE)


def _matrix(lists: Any) -> Array:
    values: Array = lists.flatten().to_numpy().reshape(len(lists), -1)
    return values


class StoredMetadata(Metadata):
    """The snapshot's columns, passed on as they are."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = self.columns = list(names)

    def arrays(self, part: RowPart, stored_names: Mapping[str, str]) -> Iterator[tuple[Any, Any]]:
        for name in self.columns:
            field = part.stored.schema.field(f"meta:{name}")
            yield field.with_name(f"meta:{stored_names[name]}"), part.stored[field.name]
