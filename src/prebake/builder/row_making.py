"""From a source's items to rows, a batch at a time."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from prebake._problems import Kind
from prebake._progress import Progress
from prebake._threads import ahead
from prebake.builder.captions import Captioner
from prebake.builder.controls import follow, mismatch
from prebake.builder.hashing import Hasher
from prebake.builder.placing import IS_VIDEO, Placements, Placer, RowInput, borrowed_turn, is_still, row_traits
from prebake.builder.recipe import Options, check_size
from prebake.builder.references import ReferencePlacer, references_by_item
from prebake.builder.report import check_rejections, log_problems
from prebake.builder.resolutions import Resolutions
from prebake.builder.rows import RowPart, Rows
from prebake.encoders.base import InputSpec, PreparedEncoder
from prebake.errors import InputError, counted, listed, printable
from prebake.media.clips import Clip, Timing
from prebake.media.limits import Unusable
from prebake.media.records import Records
from prebake.media.sizing import Size
from prebake.media.traits import Trait
from prebake.sources.base import ItemBatch, Items, Scan, Source, derived_stamp
from prebake.sources.captions.fixes import with_fixes
from prebake.sources.exclusion import excluding
from prebake.sources.inputs import Input, InputColumn, Inputs, VideoFile, input_label
from prebake.store.keys import digests_of, is_set, keys_of
from prebake.store.memo import Memo
from prebake.store.tensor import Array

_log = logging.getLogger("prebake")
_HINTS = {
    "mask": " Give the source masks: --masks for a folder, and otherwise as its layout names them.",
    "control": " Give the source controls: --control for a folder, and otherwise as its layout names them.",
}
_WARNINGS = {
    Trait.HDR: "is HDR, which is not tone-mapped and will look pale",
    Trait.ODD_COLOURS: "states colours that are not converted, so they will be off. Convert it to sRGB or BT.709",
    Trait.RESHAPED: "changes shape part of the way, so later frames are cropped to the first one's shape",
}


def list_items(source: Source, scan: Scan, options: Options) -> Items:
    items = Items(source._scan(scan), scan.cache)
    if options.caption_fixes and items.count:
        items = with_fixes(items, options.caption_fixes, scan)
    _log.info("%s: %s", printable(str(source)), counted(items.count + len(scan.rejected), "item"))
    for note in scan.notes:
        _log.info("  %s", printable(note))
    if options.exclude:
        items = excluding(items, options.exclude, scan)
        _log.info("  %s excluded", f"{scan.excluded:,}")
    if scan.excluded and not items.count:
        raise InputError(f"Every item of {source} is excluded. Nothing was committed.")
    if not items.count and not scan.rejected:
        log_problems("warning:", sorted(scan.warnings))
        raise InputError(f"{source} holds nothing to cache. Check the path, and the kinds of file in it.")
    if not items.count:
        check_rejections(scan.rejected, options.max_rejected, 0)
    return items


def wanted_inputs(items: Items, encoders: Sequence[PreparedEncoder]) -> dict[str, InputSpec]:
    """The inputs to hash. The first is the picture that all the others follow."""
    wanted = [(encoder, spec) for encoder in encoders for spec in encoder.reads if spec.from_source]
    # A tensor may merely have this name.
    is_tensor = any(spec.input == "image" for _, spec in wanted) and not any(spec.framed for _, spec in wanted)
    specs = {"image": InputSpec("image", "picture")} if "image" in items.input_names and not is_tensor else {}
    for encoder, spec in sorted(wanted, key=lambda pair: ("picture", "mask", "tensor").index(pair[1].form)):
        if spec.input not in items.input_names:
            have = listed(list(items.input_names)) or "text"
            if encoder.kind == "module":
                columns = [own.column(field) for own in encoders if own is not encoder for field in own.columns]
                have += f", and the other columns are {listed(columns, 20)}" if columns else ""
            raise InputError(
                f"{encoder.name} reads {spec.input!r}, but the items have only {have}.{_HINTS.get(spec.input, '')}"
            )
        if spec.sizing and "image" not in specs:
            raise InputError("The items have references, but no picture that those are for. Name its column.")
        specs.setdefault(spec.input, spec)
    return specs


def make_rows(
    items: Items,
    encoders: Sequence[PreparedEncoder],
    options: Options,
    resolutions: Resolutions | None,
    scan: Scan,
    hasher: Hasher,
) -> Rows:
    """Items that cannot be used go to `scan.rejected`."""
    specs = wanted_inputs(items, encoders)
    maker = _RowMaker(specs, encoders, options, resolutions, scan)

    def parts(progress: Progress) -> Iterator[tuple[RowPart, Mapping[str, InputColumn]]]:
        takes_only_stills = resolutions and not resolutions.first.clips
        batches = _without_videos(items, scan) if takes_only_stills else iter(items)
        for batch in batches:
            records, sources = {}, {}
            for name in specs:
                column = batch.inputs[name] if name in batch.inputs else Inputs([None] * len(batch))
                records[name], sources[name] = hasher.records(column, progress.advance)
            part, sources_of_rows = maker.rows_of(replace(batch, inputs=sources), records, references_by_item(batch))
            if len(part):
                yield part, sources_of_rows

    with Progress(f"reading {', '.join(specs)}", items.count * len(specs)) as progress:
        rows = Rows(parts(progress), scan.cache, maker.captioner.dropout_caption)
    maker.captioner.finish()
    warn_of_bare_rows(rows, encoders, scan)
    return rows


def warn_of_bare_rows(rows: Rows, encoders: Sequence[PreparedEncoder], scan: Scan) -> None:
    bare = np.flatnonzero(rows.caption_counts == 0)
    if len(bare) < len(rows) or any(spec.form == "caption" for encoder in encoders for spec in encoder.reads):
        scan.warn_all(rows.ids(bare), "it has no caption, so the empty one is used", Kind.MISSING_CAPTION)


def _without_videos(items: Items, scan: Scan) -> Iterator[ItemBatch]:
    """Phones keep a short video beside many a photo, which should not count as half the items rejected."""
    ignored: list[str] = []
    for batch in items:
        videos = np.flatnonzero(batch.inputs["image"].videos()) if "image" in batch.inputs else np.zeros(0, np.int64)
        if len(videos):
            videos = videos[~_are_pictures(batch.inputs["image"].take(videos), scan.memo)]
        ignored += batch.ids.take(videos).to_pylist()
        if len(videos) < len(batch):
            yield batch.without(videos)
    if len(ignored) == items.count:
        raise InputError(f"{printable(ignored[0])}: {IS_VIDEO}.")
    scan.warn_all(ignored, f"ignored: {IS_VIDEO}")


def _are_pictures(named_as_videos: InputColumn, memo: Memo) -> Array:
    def look(source: Input | None) -> bytes | None:
        with suppress(OSError):
            return b"picture" if isinstance(source, VideoFile) and source.is_picture() else b"video"
        return None

    sources = named_as_videos.inputs()
    keys = [derived_stamp(source.stamped() if source else None, "picture or video") for source in sources]
    kinds = memo.get_many(keys_of(keys)).to_pylist()
    unknown = [row for row, kind in enumerate(kinds) if kind is None]
    for row, kind in zip(unknown, ahead(look, [sources[row] for row in unknown], 16), strict=True):
        kinds[row] = kind
        if kind and (key := keys[row]):
            memo.put_many([(key, kind)])
    return np.array([kind == b"picture" for kind in kinds], bool)


class _Faults:
    """Why some items cannot be used, by their place in a batch. An item's first fault is the one that is told."""

    def __init__(self) -> None:
        self.reasons: dict[int, str] = {}
        self._kinds: dict[int, Kind] = {}

    def add(self, reasons: Mapping[int, str], kind: Kind) -> None:
        self.reasons = {**reasons, **self.reasons}
        self._kinds = dict.fromkeys(reasons, kind) | self._kinds

    def reject(self, batch: ItemBatch, scan: Scan) -> None:
        for item, reason in self.reasons.items():
            scan.reject(batch.ids[item].as_py(), reason, self._kinds[item])
        self.reasons, self._kinds = {}, {}


class _RowMaker:
    def __init__(
        self,
        specs: Mapping[str, InputSpec],
        encoders: Sequence[PreparedEncoder],
        options: Options,
        resolutions: Resolutions | None,
        scan: Scan,
    ) -> None:
        self._specs, self._encoders, self._resolutions, self._scan = specs, encoders, resolutions, scan
        self._framed = [name for name, spec in specs.items() if spec.framed and not spec.sizing]
        reads = [spec for encoder in encoders for spec in encoder.reads]
        self._masks = sorted({spec.input for spec in reads if spec.form == "mask"})
        self._needed_references = {spec.input for spec in reads if spec.sizing and not spec.sizing.optional}
        self.captioner = Captioner(options.caption_rules, options.seed, encoders, scan)
        if resolutions:
            self._framing = resolutions.first
            self._placer = Placer(resolutions.framings)
            self._references = ReferencePlacer(encoders, resolutions, options.reference_size, scan)
        self._first: tuple[str, Size] | None = None  # the first row's id and size
        self._clip_ids: set[str] = set()

    def rows_of(
        self, given: ItemBatch, records: Mapping[str, Records], reference_counts: Array
    ) -> tuple[RowPart, Mapping[str, InputColumn]]:
        faults = _Faults()
        faults.add(self._faults(given, records), Kind.REJECTED)
        batch, dropout_captions, miswritten = self.captioner.apply(given)
        faults.add(miswritten, Kind.BADLY_DESCRIBED)
        if self._resolutions:
            faults.add(self._references.faults(reference_counts, records), Kind.BADLY_DESCRIBED)
            batch, items, inputs = self._placed(self._resolutions, batch, records, faults)
        else:
            items = np.delete(np.arange(len(batch)), list(faults.reasons))
            faults.reject(batch, self._scan)
            batch = batch if len(items) == len(batch) else batch.take(items)
            inputs = {name: _unplaced(own.values[items]) for name, own in records.items()}
        for name in self._masks:
            lacking = batch.ids.filter(~batch.inputs[name].present()).to_pylist()
            self._scan.warn_all(lacking, f"its {name} is missing, so zeros are used", Kind.MISSING_MASK)
        # By the captions as they were given, so that other rules move no row to another split.
        identities = input_identities(inputs, self._framed) if inputs else caption_identities(given)[items]
        if dropout_captions is not None:
            dropout_captions = dropout_captions.take(items)
        has_sizes = self._resolutions is not None and self._resolutions.named
        return RowPart(replace(batch, inputs={}), inputs, identities, has_sizes, dropout_captions), batch.inputs

    def _placed(
        self, resolutions: Resolutions, batch: ItemBatch, records: Mapping[str, Records], faults: _Faults
    ) -> tuple[ItemBatch, Array, dict[str, RowInput]]:
        """The rows, the place of each one's item in `batch`, and their inputs."""
        picture = self._framed[0]
        turns = {name: np.zeros(len(batch), np.uint8) for name in self._framed}
        for name in self._framed[1:]:
            misshapen = dict(faults.reasons)
            turns[name] = self._turns(batch, name, records, misshapen)
            faults.add(misshapen, Kind.MISSHAPEN)
        items = np.arange(len(batch))
        framings = np.zeros(len(batch), np.int64)
        if resolutions.named:
            faulty = set(faults.reasons)
            faults.reject(batch, self._scan)  # once, under the id that has no size
            batch, items, framings = resolutions.spread(batch, records[picture], faulty)
            records = {name: own.take(items) for name, own in records.items()}
            turns = {name: own[items] for name, own in turns.items()}
            if not len(batch):
                return batch, items, {}
        unplaceable = dict(faults.reasons)
        owners, placements = self._placer.place(records[picture], framings, unplaceable)
        owners, placements, references = self._with_references(
            batch, records, owners, placements, framings, unplaceable
        )
        faults.add(unplaceable, Kind.UNPLACEABLE)
        faults.reject(batch, self._scan)
        if unplaceable or len(owners) != len(batch):
            batch = batch.take(owners)
        if len(owners):
            if placements.clips is not None:
                batch = self._as_clips(batch, owners, placements.clips, records[picture])
            self._check_sizes(batch, placements)
        framed = {name: self._row_input(name, batch, records, owners, turns[name], placements) for name in self._framed}
        placed = framed | references
        inputs = {name: placed.get(name) or _unplaced(own.values[owners]) for name, own in records.items()}
        return batch, items[owners], inputs

    def _with_references(
        self,
        batch: ItemBatch,
        records: Mapping[str, Records],
        owners: Array,
        placements: Placements,
        framings: Array,
        faults: dict[int, str],
    ) -> tuple[Array, Placements, dict[str, RowInput]]:
        """Without the rows of an item whose reference cannot be placed. That is added to `faults`."""
        treatments = batch.treatment_numbers()[owners]
        of_rows: dict[int, str] = {}
        references = {
            name: self._references.place(
                name, records[name].values[owners], placements, framings[owners], treatments, of_rows
            )
            for name in self._references.sizings
        }
        if not of_rows:
            return owners, placements, references
        faults.update({int(owners[row]): reason for row, reason in of_rows.items()})
        kept = np.flatnonzero(~np.isin(owners, list(faults)))
        return owners[kept], placements.take(kept), {name: own.take(kept) for name, own in references.items()}

    def _row_input(
        self,
        name: str,
        batch: ItemBatch,
        records: Mapping[str, Records],
        owners: Array,
        turns: Array,
        placements: Placements,
    ) -> RowInput:
        """`batch` and `placements` have a row for each of `owners`, which number the records and the turns."""
        values = records[name].values[owners]
        paired = np.zeros(len(owners), bool)
        is_mask = self._specs[name].form == "mask"
        if name != self._framed[0] and placements.clips is not None:
            own, target = records[name], records[self._framed[0]]
            for row in np.flatnonzero(values["frames"]).tolist():
                timings = own.timing(owners[row]), target.timing(owners[row])
                if reason := mismatch(name, *timings, placements.clips["rate"][row], is_mask):
                    self._scan.warn(batch.ids[row].as_py(), reason)
            if not is_mask:
                placements, paired = follow(placements, owners, own, target)
        traits = row_traits(values, placements.clips)
        traits[paired] |= np.uint16(Trait.PAIRED)
        if not is_mask and traits.any():
            subject = "it" if name == self._framed[0] else f"its {name}"
            for trait, words in _WARNINGS.items():
                self._scan.warn_all(batch.ids.filter(traits & int(trait) != 0).to_pylist(), f"{subject} {words}")
        return RowInput(values["digest"].copy(), turns[owners], traits, placements)

    def _faults(self, batch: ItemBatch, records: Mapping[str, Records]) -> dict[int, str]:
        """Why some items cannot be used, by their place in the batch."""
        faults: dict[int, str] = {}
        for number, (name, spec) in enumerate(self._specs.items()):
            present = batch.inputs[name].present()
            reasons = records[name].reasons
            # That something is no picture does not matter for a tensor.
            unloaded = np.flatnonzero(present & ~is_set(records[name].values["digest"])).tolist()
            faulty = list(reasons) if spec.framed else unloaded
            for item in faulty:
                reason = reasons[item]
                if number:
                    (source,) = batch.inputs[name].take(np.array([item])).inputs()
                    reason = f"its {input_label(spec, source)}: {reason}"
                faults.setdefault(item, reason)
            may_lack = spec.form == "mask" or (spec.sizing and name not in self._needed_references)
            if not number or not may_lack:
                for item in np.flatnonzero(~present).tolist():
                    faults.setdefault(item, f"it has no {name}")
        return faults

    def _turns(self, batch: ItemBatch, name: str, records: Mapping[str, Records], faults: dict[int, str]) -> Array:
        own, picture = records[name].values, records[self._framed[0]].values
        turns = np.zeros(len(batch), np.uint8)
        for item in np.flatnonzero(batch.inputs[name].present() & (own["size"] != picture["size"]).any(1)).tolist():
            if item in faults:
                continue
            headers = [(values["size"][item].tolist(), int(values["orientation"][item])) for values in (own, picture)]
            try:
                turns[item] = borrowed_turn(name, *headers) or 0
            except Unusable as error:
                faults[item] = str(error)
            if turns[item]:
                self._scan.warn(batch.ids[item].as_py(), f"its {name} fits only when turned as the picture is")
        return turns

    def _as_clips(self, batch: ItemBatch, owners: Array, clips: Array, records: Records) -> ItemBatch:
        """`batch` has a video once for each of its clips."""
        assert self._framing.clips
        in_chunks = self._framing.clips.take == "chunks"
        ids, metadata = batch.id_list(), batch.metadata()
        numbers = np.arange(len(owners)) - np.searchsorted(owners, owners)
        stills = is_still(clips)
        for row, clip in enumerate(map(Clip._make, clips.tolist())):
            timing = Timing() if stills[row] else records.timing(owners[row])
            if in_chunks and timing.frames:
                ids[row] += f"#{numbers[row]}"
            metadata[row] = (metadata[row] or {}) | {
                "clip_frames": clip.frames,
                "clip_fps": clip.rate if timing.frames else 0.0,
                "clip_start": clip.start / clip.rate,
            }
            if timing.frames and timing.rate < 0.95 * clip.rate:
                reason = f"it has {timing.rate:.3g} frames a second, so some are repeated to make {clip.rate:.3g}"
                self._scan.warn(ids[row], reason, Kind.REPEATED_FRAMES)
            elif timing.steady and abs(timing.average / timing.steady - 1) > 0.1:
                reason = f"its frames are unevenly spaced, so some are repeated or left out to make {clip.rate:.3g} fps"
                self._scan.warn(ids[row], reason, Kind.REPEATED_FRAMES)
        if in_chunks:
            expected = len(self._clip_ids) + len(ids)
            self._clip_ids.update(ids)
            if len(self._clip_ids) < expected:
                raise InputError("A clip's id, such as a.mp4#0, is also another item's. Rename that item.")
        return replace(batch, ids=pa.array(ids, pa.large_string())).with_metadata(metadata)

    def _check_sizes(self, batch: ItemBatch, placements: Placements) -> None:
        sizes, resized = placements.original, placements.resized
        if self._framing.size is None:
            self._first = first_id, first = self._first or (batch.ids[0].as_py(), tuple(sizes[0].tolist()))
            if len(others := np.flatnonzero((sizes != first).any(axis=1))):
                width, height = sizes[others[0]]
                raise InputError(
                    f"The pictures differ in size: {printable(first_id)} is {first[0]}x{first[1]} and "
                    f"{printable(batch.ids[others[0]].as_py())} is {width}x{height}. "
                    "Give a size (--size), with or without buckets."
                )
            check_size(first, self._encoders)
        small = np.flatnonzero((resized > sizes).any(axis=1))
        for id, size, larger in zip(batch.ids.take(small).to_pylist(), sizes[small], resized[small], strict=True):
            self._scan.warn(id, "it is upscaled from {}x{} to {}x{}".format(*size, *larger), Kind.UPSCALED)


def input_identities(inputs: Mapping[str, RowInput], pictures: Sequence[str]) -> Array:
    """The first picture's digest or, of rows that have none, one of all their tensors."""
    if pictures:
        return inputs[pictures[0]].digests
    joined = np.column_stack([inputs[name].digests for name in sorted(inputs)])
    return digests_of(joined.view(f"V{16 * len(inputs)}").ravel().tolist())


def caption_identities(batch: ItemBatch) -> Array:
    return digests_of(repr(captions).encode() for captions in batch.caption_lists())


def _unplaced(records: Array) -> RowInput:
    """For a tensor."""
    return RowInput(records["digest"].copy(), np.zeros(len(records), np.uint8), np.zeros(len(records), np.uint16), None)
