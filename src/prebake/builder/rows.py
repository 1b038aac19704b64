"""From a source's items to rows, a batch at a time. The rows wait on disk, but for a few bytes each."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake._problems import Kind
from prebake._progress import Progress
from prebake._spool import Spool
from prebake._threads import ahead
from prebake.builder.controls import follow, mismatch
from prebake.builder.hashing import Hasher
from prebake.builder.placing import IS_VIDEO, Placements, Placer, RowInput, borrowed_turn, is_still, row_traits
from prebake.builder.recipe import check_size
from prebake.builder.report import check_rejections, log_problems
from prebake.encoders.base import InputSpec, PreparedEncoder
from prebake.errors import InputError, counted, listed, printable
from prebake.media.clips import Clip, Timing
from prebake.media.limits import Unusable
from prebake.media.records import Records
from prebake.media.sizing import Framing, Size
from prebake.media.traits import Trait
from prebake.sources.base import NO_LABEL, ItemBatch, Items, Scan, Source, derived_stamp, is_resident
from prebake.sources.inputs import Input, InputColumn, Inputs, VideoFile
from prebake.store.format.schema import Slots
from prebake.store.keys import digests_of, is_set, keys_of
from prebake.store.memo import Memo
from prebake.store.tensor import Array

_log = logging.getLogger("prebake")
_WARNINGS = {
    Trait.HDR: "is HDR, which is not tone-mapped and will look pale",
    Trait.ODD_COLOURS: "states colours that are not converted, so they will be off. Convert it to sRGB or BT.709",
    Trait.RESHAPED: "changes shape part of the way, so later frames are cropped to the first one's shape",
}


@dataclass(frozen=True)
class RowPart:
    """Some consecutive rows."""

    items: ItemBatch  # each row's item, without its inputs
    inputs: Mapping[str, RowInput]  # the first is the picture, if there is one
    identities: Array  # equal for duplicates, which must not straddle the split

    def __len__(self) -> int:
        return len(self.items)

    @property
    def placements(self) -> Placements | None:
        """The picture's, which decide a row's bucket."""
        return next((own.placements for own in self.inputs.values()), None)

    def captions(self) -> Any:
        """As a snapshot has them: a row with none has the empty one."""
        counts = self.items.caption_counts()
        if counts.all():
            return self.items.captions
        starts = np.concatenate([[0], np.cumsum(np.maximum(counts, 1))])
        given = np.repeat(counts > 0, np.diff(starts))
        texts = self.items.captions.flatten().take(pa.array(np.cumsum(given) - 1, mask=~given))
        return pa.LargeListArray.from_arrays(starts, texts.fill_null(""))


class Rows:
    """All of a build's rows. Row numbers run through the parts."""

    def __init__(self, parts: Iterator[tuple[RowPart, Mapping[str, InputColumn]]], cache: Path | None) -> None:
        self._parts: Spool[RowPart] = Spool(cache)
        self._sources: Spool[Mapping[str, InputColumn]] = Spool(cache)
        self.starts = [0]  # each part's first row, and then the number of rows
        self.flips = [False]  # of each picture variant
        self.most_pixels = self.most_frames = 1  # of one variant
        self.metadata_names: dict[str, None] = {}
        for part, sources in parts:
            self._parts.append(part)
            self._sources.append(sources, resident=is_resident(sources))
            self.starts.append(self.starts[-1] + len(part))
            if part.items.packed_metadata:
                self.metadata_names |= dict.fromkeys(name for own in part.items.metadata() for name in own or ())
            if placements := part.placements:
                self.flips = placements.flips
                self.most_pixels = max(self.most_pixels, int(placements.pixels.max()))
                self.most_frames = max(self.most_frames, int(placements.frames.max()))
        self.caption_counts = self.column(lambda part: part.items.caption_counts().astype(np.int32))
        self.slots = Slots.of(np.maximum(self.caption_counts, 1), len(self.flips))

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[tuple[slice, RowPart]]:
        """Each part, with its place among the rows."""
        return zip((slice(*ends) for ends in pairwise(self.starts)), self._parts, strict=True)

    def part(self, number: int) -> RowPart:
        return self._parts[number]

    def sources(self, number: int) -> Mapping[str, InputColumn]:
        """What loads a part's inputs."""
        return self._sources[number]

    def column(self, of_part: Callable[[RowPart], Array]) -> Array:
        return np.concatenate([of_part(part) for part in self._parts] or [np.zeros(0)])

    def in_parts(self, rows: Array) -> Iterator[tuple[RowPart, Array]]:
        """Each part that has some of these rows, which are in order, with their numbers within it."""
        for number, (start, stop) in enumerate(pairwise(np.searchsorted(rows, self.starts).tolist())):
            if start < stop:
                yield self.part(number), rows[start:stop] - self.starts[number]

    def pick(self, rows: Array | Sequence[int], of_part: Callable[[RowPart, Array], Sequence[Any]]) -> list[Any]:
        """A value for each of `rows`. `of_part` gives those of some rows of one part."""
        rows = np.asarray(rows, np.int64)
        order = np.argsort(rows, kind="stable")
        values = [value for part, some in self.in_parts(rows[order]) for value in of_part(part, some)]
        return [values[place] for place in np.argsort(order).tolist()]

    def ids(self, rows: Array | Sequence[int]) -> list[str]:
        return self.pick(rows, lambda part, some: part.items.ids.take(some).to_pylist())

    def labelled(self) -> Array:
        return self.column(lambda part: part.items.labels != NO_LABEL)


def list_items(source: Source, scan: Scan, max_rejected: float) -> Items:
    items = Items(source._scan(scan), scan.cache)
    _log.info("%s: %s", printable(str(source)), counted(items.count + len(scan.rejected), "item"))
    for note in scan.notes:
        _log.info("  %s", printable(note))
    if not items.count and not scan.rejected:
        log_problems("warning:", sorted(scan.warnings))
        raise InputError(f"{source} holds nothing to cache. Check the path, and the kinds of file in it.")
    if not items.count:
        check_rejections(scan.rejected, max_rejected, 0)
    return items


def wanted_inputs(items: Items, encoders: Sequence[PreparedEncoder]) -> dict[str, InputSpec]:
    """The inputs to hash. The first is the picture that all the others follow."""
    wanted = [(encoder, spec) for encoder in encoders for spec in encoder.reads if spec.form != "caption"]
    # A tensor may merely have this name.
    is_tensor = any(spec.input == "image" for _, spec in wanted) and not any(spec.framed for _, spec in wanted)
    specs = {"image": InputSpec("image", "picture")} if "image" in items.input_names and not is_tensor else {}
    for encoder, spec in sorted(wanted, key=lambda pair: ("picture", "mask", "tensor").index(pair[1].form)):
        if spec.input not in items.input_names:
            hint = {
                "mask": " Give the source masks: --masks for a folder, and otherwise as its layout names them.",
                "control": " Give the source controls: --control for a folder, and otherwise as its layout names them.",
            }
            have = listed(list(items.input_names)) or "text"
            raise InputError(
                f"{encoder.name} reads {spec.input!r}, but the items have only {have}.{hint.get(spec.input, '')}"
            )
        specs.setdefault(spec.input, spec)
    return specs


def make_rows(
    items: Items, encoders: Sequence[PreparedEncoder], framing: Framing | None, scan: Scan, hasher: Hasher
) -> Rows:
    """Items that cannot be used go to `scan.rejected`."""
    specs = wanted_inputs(items, encoders)
    maker = _RowMaker(specs, encoders, framing, scan)

    def parts(progress: Progress) -> Iterator[tuple[RowPart, Mapping[str, InputColumn]]]:
        for batch in _without_videos(items, scan) if framing and not framing.clips else items:
            records, sources = {}, {}
            for name in specs:
                column = batch.inputs[name] if name in batch.inputs else Inputs([None] * len(batch))
                records[name], sources[name] = hasher.records(column, progress.advance)
            part, sources_of_rows = maker.rows_of(replace(batch, inputs=sources), records)
            if len(part):
                yield part, sources_of_rows

    with Progress(f"reading {', '.join(specs)}", items.count * len(specs)) as progress:
        rows = Rows(parts(progress), scan.cache)
    bare = np.flatnonzero(rows.caption_counts == 0)
    if len(bare) < len(rows) or any(spec.form == "caption" for encoder in encoders for spec in encoder.reads):
        scan.warn_all(rows.ids(bare), "it has no caption, so the empty one is used", Kind.MISSING_CAPTION)
    return rows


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


class _RowMaker:
    def __init__(
        self, specs: Mapping[str, InputSpec], encoders: Sequence[PreparedEncoder], framing: Framing | None, scan: Scan
    ) -> None:
        self._specs, self._encoders, self._framing, self._scan = specs, encoders, framing, scan
        self._framed = [name for name, spec in specs.items() if spec.framed]
        self._masks = sorted({spec.input for encoder in encoders for spec in encoder.reads if spec.form == "mask"})
        self._placer = framing and Placer(framing)
        self._first: tuple[str, Size] | None = None  # the first row's id and size
        self._clip_ids: set[str] = set()

    def rows_of(self, batch: ItemBatch, records: Mapping[str, Records]) -> tuple[RowPart, Mapping[str, InputColumn]]:
        faults = self._faults(batch, records)
        kinds = dict.fromkeys(faults, Kind.REJECTED)
        turns = {name: np.zeros(len(batch), np.uint8) for name in records}
        placements = None
        if self._placer:
            for name in self._framed[1:]:
                turns[name] = self._turns(batch, name, records, faults)
            kinds = dict.fromkeys(faults, Kind.MISSHAPEN) | kinds
            owners, placements = self._placer.place(records[self._framed[0]], faults)
        else:
            owners = np.delete(np.arange(len(batch)), list(faults))
        for item, reason in faults.items():
            self._scan.reject(batch.ids[item].as_py(), reason, kinds.get(item, Kind.UNPLACEABLE))
        if faults or len(owners) != len(batch):
            batch = batch.take(owners)
        if placements and len(owners):
            if placements.clips is not None:
                batch = self._as_clips(batch, owners, placements.clips, records[self._framed[0]])
            self._check_sizes(batch, placements)
        for name in self._masks:
            lacking = batch.ids.filter(~batch.inputs[name].present()).to_pylist()
            self._scan.warn_all(lacking, f"its {name} is missing, so zeros are used", Kind.MISSING_MASK)
        inputs = {name: self._row_input(name, batch, records, owners, turns[name], placements) for name in records}
        return RowPart(replace(batch, inputs={}), inputs, self._identities(batch, inputs)), batch.inputs

    def _row_input(
        self,
        name: str,
        batch: ItemBatch,
        records: Mapping[str, Records],
        owners: Array,
        turns: Array,
        placements: Placements | None,
    ) -> RowInput:
        """`batch` and `placements` have a row for each of `owners`, which number the records and the turns."""
        values = records[name].values[owners]
        if placements is None or name not in self._framed:
            return RowInput(values["digest"].copy(), turns[owners], np.zeros(len(owners), np.uint16), None)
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
            present, reasons = batch.inputs[name].present(), records[name].reasons
            # That something is no picture does not matter for a tensor.
            unloaded = np.flatnonzero(present & ~is_set(records[name].values["digest"])).tolist()
            for item in reasons if spec.framed else unloaded:
                faults.setdefault(item, f"its {name}: {reasons[item]}" if number else reasons[item])
            if not number or spec.form != "mask":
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
        assert self._framing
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
        assert self._framing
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

    def _identities(self, batch: ItemBatch, inputs: Mapping[str, RowInput]) -> Array:
        if self._framed:
            return inputs[self._framed[0]].digests
        if not inputs:
            return digests_of(repr(captions).encode() for captions in batch.caption_lists())
        joined = np.column_stack([inputs[name].digests for name in sorted(inputs)])
        return digests_of(joined.view(f"V{16 * len(inputs)}").ravel().tolist())


def id_hashes(ids: Any) -> Array:
    """Enough to match the rows of two builds, for telling what changed."""
    texts = pc.cast(ids, pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
