"""Loading and decoding the inputs of missing entries. It runs on threads or in other processes, and needs no torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from prebake.builder.placing import RowInput, is_still
from prebake.errors import EncoderError, printable
from prebake.media.animations import decode_animation
from prebake.media.coverage import faintness
from prebake.media.images import Content, check_picture, decode_picture
from prebake.media.limits import Unavailable, Unusable
from prebake.media.masks import mask_cells, mask_shares
from prebake.media.records import content_digest
from prebake.media.traits import Trait
from prebake.media.video import Video, as_video, decode_clip
from prebake.sources.inputs import Home, Input, InputColumn, InputSpec, Promised, failure, input_label, preloaded
from prebake.sources.paths import stamp_of
from prebake.store.format.writer import StoredTensor
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array, RawTensor

NO_ROW = -1  # of the entries of prompts and the empty caption
EMPTY_CAPTION = "the empty caption"
Arguments: TypeAlias = tuple[RawTensor | list[str], ...]  # an encoder's inputs, each with the batch axis first


@dataclass(frozen=True)
class Wanted:
    """One encoder's missing entries, in the order of their rows."""

    specs: tuple[InputSpec, ...]
    keys: Array
    rows: Array  # numbered within the work
    variants: Array
    captions: list[str] | None  # if it reads them
    columns: Mapping[str, list[StoredTensor]] = field(default_factory=dict)  # the stored ones that it reads

    def take(self, entries: Array) -> "Wanted":
        captions = self.captions and [self.captions[entry] for entry in entries.tolist()]
        columns = {name: [own[entry] for entry in entries.tolist()] for name, own in self.columns.items()}
        return Wanted(self.specs, self.keys[entries], self.rows[entries], self.variants[entries], captions, columns)


@dataclass(frozen=True)
class Work:
    """Some rows' missing entries, with all that it takes to make them anywhere. Encoders share each decode."""

    rows: Array  # as the plan numbers them
    ids: list[str]
    inputs: Mapping[str, RowInput]
    sources: Mapping[str, InputColumn]
    wanted: Mapping[str, Wanted]  # by encoder
    storage: Storage | None = None  # if stored columns are read

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def entries(self) -> int:
        return sum(len(wanted.keys) for wanted in self.wanted.values())

    def cut(self, start: int, stop: int) -> "Work":
        if start == 0 and stop >= len(self):
            return self
        rows = np.arange(start, min(stop, len(self)))
        wanted = {}
        for name, whole in self.wanted.items():
            if len(entries := np.arange(*np.searchsorted(whole.rows, [start, stop]))):
                part = whole.take(entries)
                wanted[name] = replace(part, rows=part.rows - start)
        inputs = {name: own.take(rows) for name, own in self.inputs.items()}
        sources = {name: column.take(rows) for name, column in self.sources.items()}
        return Work(self.rows[rows], self.ids[start:stop], inputs, sources, wanted, self.storage)

    def end_of_picture(self, row: int) -> int:
        """`row`, or the first after it that is not another size of the picture before it."""
        known = self.inputs.get("image")
        while known and 0 < row < len(self) and _is_other_size(known, row - 1, row):
            row += 1
        return row

    def loading_here(self, homes: Sequence[Home]) -> "Work":
        """For a process that cannot reach inputs in these homes."""
        return replace(self, sources=preloaded(self.sources, homes))


def _is_other_size(known: RowInput, row: int, other: int) -> bool:
    """Whether two rows are of one still, and so can share its decoding."""
    placements = known.placements
    if placements is None or known.digests[row] != known.digests[other] or known.turns[row] != known.turns[other]:
        return False
    if placements.clips is not None and not is_still(placements.clips[[row, other]]).all():
        return False
    return bool((placements.target[row] != placements.target[other]).any())


@dataclass(frozen=True)
class Batch:
    """Entries of one encoder whose inputs stack."""

    rows: list[int]  # as the plan numbers them
    ids: list[str]
    keys: Array
    notes: list[str]  # on the inputs
    arguments: Arguments
    pixels: int  # of each picture or clip

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, some: slice) -> "Batch":
        arguments = tuple(own[some] if isinstance(own, list) else own.take(some) for own in self.arguments)
        return Batch(self.rows[some], self.ids[some], self.keys[some], self.notes[some], arguments, self.pixels)

    @property
    def nbytes(self) -> int:
        """Captions are too small to count."""
        return sum(len(own.data) for own in self.arguments if isinstance(own, RawTensor))


class Fault(NamedTuple):
    """An entry whose input could not be had."""

    row: int
    id: str
    key: bytes
    reason: str
    lasting: bool  # it is the content's fault, and so holds for every build


@dataclass
class Decoded:
    """By encoder."""

    first_row: int
    batches: dict[str, list[Batch]] = field(default_factory=dict)
    faults: dict[str, list[Fault]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        arguments = [own for batches in self.batches.values() for batch in batches for own in batch.arguments]
        return sum({id(own): len(own.data) for own in arguments if isinstance(own, RawTensor)}.values())


def batch_shape(arguments: Arguments) -> object:
    """Equal for batches that can be joined."""
    return tuple((own.shape[1:], own.dtype) for own in arguments if isinstance(own, RawTensor))


def decode(work: Work) -> Decoded:
    loaded = _Loaded(work)
    decoded = Decoded(int(work.rows[0]))
    for name, wanted in work.wanted.items():
        groups, decoded.faults[name] = loaded.sort(wanted)
        decoded.batches[name] = [loaded.batch(wanted.take(entries)) for entries in groups]
    return decoded


class _Loaded:
    """Every input that some work needs, by its spec and row."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._whole: dict[InputSpec, RawTensor] = {}  # those that needed no loading row by row
        self._values: dict[InputSpec, dict[tuple[int, int], Any]] = {}  # by row and variant
        self._faults: dict[tuple[InputSpec, int], tuple[str, bool]] = {}
        self._notes: dict[tuple[InputSpec, int], str] = {}
        self._stacks: dict[object, RawTensor] = {}
        variants: dict[tuple[int, InputSpec], set[int]] = defaultdict(set)
        for wanted in work.wanted.values():
            for spec in wanted.specs:
                if spec.from_source and not self._take_whole(spec):
                    self._values.setdefault(spec, {})
                    for row, variant in zip(wanted.rows.tolist(), _variants(spec, wanted), strict=True):
                        variants[row, spec].add(variant)
        sources = {spec: work.sources[spec.input].inputs() for spec in self._values}
        # Row by row, since a scene or a data set's sample comes with all of its inputs at once.
        for row, spec in sorted(variants, key=lambda pair: pair[0]):
            if (row, spec) not in variants:
                continue
            known = work.inputs[spec.input].under(spec.sizing)
            places = {row: list(variants.pop((row, spec)))}
            other = row + 1
            while (other, spec) in variants and spec.form == "picture" and _is_other_size(known, other - 1, other):
                places[other] = list(variants.pop((other, spec)))
                other += 1
            self._load(spec, known, sources[spec][row], places)

    def _take_whole(self, spec: InputSpec) -> bool:
        if spec not in self._whole and not spec.framed:
            tensor = self._work.sources[spec.input].stacked()
            if tensor is not None and tensor.row_digests() == self._work.inputs[spec.input].digests.tobytes():
                self._whole[spec] = tensor
        return spec in self._whole

    def _load(self, spec: InputSpec, known: RowInput, source: Input | None, places: Mapping[int, list[int]]) -> None:
        """`places` has the variants of some rows that all have this content."""
        row = next(iter(places))
        try:
            values, note = load_input(source, spec, known, places)
        except (OSError, Unusable) as error:
            reason = failure(error) if spec.input == "image" else f"its {input_label(spec, source)}: {failure(error)}"
            is_lasting = not isinstance(error, OSError | Unavailable)
            self._faults |= {(spec, row): (reason, is_lasting) for row in places}
        except MemoryError as error:
            id = printable(self._work.ids[row])
            raise EncoderError(f"{id}: memory ran out while decoding it. Scale it down, or free memory.") from error
        else:
            pairs = [(row, variant) for row, variants in places.items() for variant in variants]
            self._values[spec].update(zip(pairs, values, strict=True))
            if note:
                self._notes[spec, row] = note

    def sort(self, wanted: Wanted) -> tuple[list[Array], list[Fault]]:
        """The entries in groups whose inputs stack, and those whose inputs could not be had."""
        specs = [spec for spec in wanted.specs if spec in self._values]
        if not specs and not wanted.columns:
            return [np.arange(len(wanted.keys))], []
        groups = defaultdict(list)
        faults = []
        for entry, (row, variant) in enumerate(zip(wanted.rows.tolist(), wanted.variants.tolist(), strict=True)):
            fault = _first(self._faults, specs, row) if self._faults else None
            for name, stored in wanted.columns.items():
                if not stored[entry].size:  # a reference that the row lacks
                    fault = f"it has no {name}", True
            if fault:
                faults.append(Fault(int(self._work.rows[row]), self._work.ids[row], bytes(wanted.keys[entry]), *fault))
                continue
            values = [self._values[spec][row, variant if spec.framed else 0] for spec in specs]
            values += [stored[entry] for stored in wanted.columns.values()]
            groups[tuple([(value.shape, value.dtype) for value in values])].append(entry)
        return [np.array(entries) for entries in groups.values()], faults

    def batch(self, wanted: Wanted) -> Batch:
        work = self._work
        rows = wanted.rows.tolist()
        framed = (work.inputs[spec.input].under(spec.sizing) for spec in wanted.specs if spec.framed)
        placements = next((known.placements for known in framed), None)
        return Batch(
            rows=work.rows[wanted.rows].tolist(),
            ids=list(map(work.ids.__getitem__, rows)),
            keys=wanted.keys,
            notes=[_first(self._notes, wanted.specs, row) or "" for row in rows] if self._notes else [""] * len(rows),
            arguments=tuple(self._argument(spec, wanted) for spec in wanted.specs),
            pixels=int(placements.pixels[rows[0]]) if placements else 1,
        )

    def _argument(self, spec: InputSpec, wanted: Wanted) -> RawTensor | list[str]:
        if spec.form == "caption":
            return wanted.captions or []
        if spec.form == "column":
            assert self._work.storage is not None
            return _stacked([stored.read(self._work.storage) for stored in wanted.columns[spec.input]])
        if spec in self._whole:
            return self._whole[spec].take(wanted.rows)
        places = tuple(zip(wanted.rows.tolist(), _variants(spec, wanted), strict=True))
        if (spec, places) not in self._stacks:  # encoders that want the same share one stack
            self._stacks[spec, places] = _stacked([self._values[spec][place] for place in places])
        return self._stacks[spec, places]


def _variants(spec: InputSpec, wanted: Wanted) -> list[int]:
    return wanted.variants.tolist() if spec.framed else [0] * len(wanted.rows)


def _first(by_input: Mapping[tuple[InputSpec, int], Any], specs: Sequence[InputSpec], row: int) -> Any:
    return next((by_input[spec, row] for spec in specs if (spec, row) in by_input), None)


def _stacked(values: list[Any]) -> RawTensor:
    """One alone is not copied, since it may be a long clip."""
    if isinstance(values[0], RawTensor):
        return values[0].as_batch() if len(values) == 1 else RawTensor.joined([value.as_batch() for value in values])
    return RawTensor.of(values[0][None] if len(values) == 1 else np.stack(values))


def load_input(
    source: Input | None, spec: InputSpec, known: RowInput, places: Mapping[int, list[int]]
) -> tuple[list[Any], str]:
    """A value for each variant of each row in `places`, and a note on the input. Raises OSError or Unusable."""
    row = next(iter(places))
    try:
        content = None if source is None else source.load()
    except Unusable as error:  # it loaded when it was hashed
        raise Unavailable(str(error)) from error
    try:
        if spec.framed:
            return _decode(content, spec, known, places, judged=source is not None and not source.is_exact)
        if not isinstance(content, RawTensor):
            raise Unavailable("it is a file, where a tensor is needed")
        return [content], ""
    finally:
        # Without this, a file saved during the build would be stored, or rejected, under its old content's key.
        if source and content is not None and _changed(source, content, bytes(known.digests[row])):
            raise Unavailable("it changed during the build. The next build picks it up")


def _changed(source: Input, content: Content | Video, digest: bytes) -> bool:
    if isinstance(content, Video) and isinstance(content.source, str) and (stamp := source.stamped()):
        return stamp_of(content.source) != stamp  # a long video is not hashed again for every clip
    return not isinstance(source, Promised) and content_digest(content) != digest


def _decode(
    content: Content | Video | None, spec: InputSpec, known: RowInput, places: Mapping[int, list[int]], judged: bool
) -> tuple[list[Array], str]:
    assert known.placements is not None
    placements = [own for row, variants in places.items() for own in known.placements.of_row(row, variants)]
    row = next(iter(places))
    turn = int(known.turns[row]) or None
    if content is None and spec.sizing:
        return [np.zeros((1, 0, 0, 3) if placements[0].clip else (0, 0, 3), np.uint8)] * len(placements), ""
    background = known.placements.background
    traits = Trait(int(known.traits[row]))
    if isinstance(content := as_video(content) or content, Video):
        if spec.form == "mask" or placements[0].clip is None:
            raise Unusable("it is a video, where a still is needed")
        of_rows = (known.placements.of_row(row, variants) for row, variants in places.items())
        return [clip for own in of_rows for clip in decode_clip(content, own, background, traits)], ""
    if content is None or spec.form == "mask":
        if isinstance(content, bytes):
            check_picture(content)
        shares = None if content is None else mask_shares(content, spec.meaning)
        # Only the pixels tell, since a thin shape gives faint cells too.
        note = faintness(shares) if shares is not None and judged and spec.meaning is None else ""
        return mask_cells(shares, placements, spec.stride, turn), note
    if Trait.ANIMATED in traits and isinstance(content, bytes):
        return decode_animation(content, placements, background, turn), ""
    pictures = decode_picture(content, placements, background, turn)
    if placements[0].clip:
        pictures = [picture[None] for picture in pictures]
    return pictures, ""
