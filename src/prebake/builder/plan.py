"""Which entries the rows need, and which of those the shards lack."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from prebake._problems import Kind, Problem
from prebake.builder.decode import EMPTY_CAPTION, NO_ROW, Wanted, Work
from prebake.builder.placing import RowInput
from prebake.builder.rows import RowPart, Rows
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.loading import LARGE_MODEL
from prebake.encoders.simple import EMPTY_MASK
from prebake.media.traits import KEYED, Trait
from prebake.sources.base import Scan
from prebake.store.format.index import KeyIndex, read_key_indexes
from prebake.store.format.schema import prompt_id
from prebake.store.format.shard import Shard
from prebake.store.keys import KEY, digests_of, first_places, is_set
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

BEHAVIOURS = 100  # that one model may have in one cache
Missing: TypeAlias = Mapping["EncoderPlan", Array]  # slots, in order


def entry_keys(encoder: PreparedEncoder, part: RowPart) -> Array:
    """One for each slot: the fingerprint, the inputs' digests, the placement and the caption, hashed in that order.

    An input's turn and corrections, if it has any, follow its digest.
    """
    heads = [bytes.fromhex(encoder.fingerprint)] * len(part)
    for spec in encoder.reads:
        if spec.form != "caption" and not spec.sizing:
            known = part.inputs[spec.input]
            heads = list(map(bytes.__add__, heads, known.digests.tolist()))
            for row in np.flatnonzero(known.turns).tolist():
                heads[row] += bytes([known.turns[row]])
            if spec.form == "picture":
                for row in np.flatnonzero(known.traits & KEYED).tolist():
                    heads[row] += _corrections(known, row)
    if encoder.varies == "row":
        return digests_of(heads)
    if encoder.varies == "caption":
        return digests_of([heads[row] + text for row, text in _captions(part)])
    codes = _codes(encoder, part)
    if encoder.varies == "picture":
        return digests_of([head + code for head, own in zip(heads, codes, strict=True) for code in own])
    return digests_of([heads[row] + code + text for row, text in _captions(part) for code in codes[row]])


def _codes(encoder: PreparedEncoder, part: RowPart) -> list[list[bytes]]:
    """Of each row's variants. References come first, with their number, and those that a row lacks play no part."""
    shared = next(
        (part.inputs[spec.input].placements for spec in encoder.reads if spec.framed and not spec.sizing), None
    )
    if shared and not encoder.references:
        return shared.codes()
    assert part.placements is not None
    codes = shared.codes() if shared else [[b""] * len(part.placements.flips) for _ in range(len(part))]
    counts = [0] * len(part)
    for spec in reversed(encoder.references):
        known = part.inputs[spec.input].under(spec.sizing)
        assert known.placements is not None
        placed = known.placements.codes()
        for row in np.flatnonzero(is_set(known.digests)).tolist():
            head = bytes(known.digests[row]) + _corrections(known, row)
            codes[row] = [head + own + later for own, later in zip(placed[row], codes[row], strict=True)]
            counts[row] += 1
    return [[bytes([count]) + code for code in own] for count, own in zip(counts, codes, strict=True)]


def _corrections(known: RowInput, row: int) -> bytes:
    traits = int(known.traits[row]) & KEYED
    code = b"\0" + traits.to_bytes(2, "little")  # no turn is 0
    if traits & Trait.PAIRED:  # its clip is not that of the row's other inputs
        assert known.placements is not None
        assert known.placements.clips is not None
        code += known.placements.clips[row].tobytes()
    return code


def _captions(part: RowPart) -> Iterator[tuple[int, bytes]]:
    captions = part.captions()
    rows = np.repeat(np.arange(len(part)), np.diff(captions.offsets.to_numpy()))
    return zip(rows.tolist(), captions.flatten().cast("large_binary").to_numpy(zero_copy_only=False), strict=True)


@dataclass(eq=False)
class EncoderPlan:
    """One encoder's part of a plan."""

    encoder: PreparedEncoder
    keys: Array  # by slot
    starts: Array  # each row's first slot; the prompts' and then the empty caption's follow the last row's
    stored: KeyIndex
    # By id and not by key, since a duplicate's file may be readable. It holds for this build only.
    failed: dict[str, str] = field(default_factory=dict)
    encoded: int = 0
    retries: bool = False  # whether what earlier builds rejected is tried again

    def __post_init__(self) -> None:
        self.look_up(self.stored)

    def look_up(self, stored: KeyIndex) -> None:
        self.stored = stored
        self.entries = stored.table().find(self.keys)  # by slot; -1 where there is none

    def owners(self, slots: Array) -> Array:
        """The row of each slot. That of a prompt or the empty caption is one past the last."""
        return np.searchsorted(self.starts, slots, "right") - 1

    def slots_of(self, rows: Array) -> Array:
        """A mask over the slots, from one over the rows."""
        return np.append(np.repeat(rows, np.diff(self.starts)), np.ones(len(self.keys) - self.starts[-1], bool))

    def real_slots(self, slots: Array) -> Array:
        """Without those of the entry of no values, which stands where a row lacks the one reference that is read."""
        if len(self.encoder.references) != len(self.encoder.reads):
            return slots
        return np.compress(self.keys[slots] != digests_of([bytes.fromhex(self.encoder.fingerprint) + b"\0"]), slots)

    def refusals(self) -> dict[int, str]:
        """Why some slots have no entry for good."""
        return {slot: why for slot, why in self.stored.rejections(self.keys).items() if self.entries[slot] < 0}


class Plan:
    """A row lives until one of its entries is rejected."""

    def __init__(
        self,
        rows: Rows,
        encoders: Sequence[PreparedEncoder],
        storage: Storage,
        scan: Scan,
        retry: bool,
        prompts: Sequence[str] = (),
    ) -> None:
        self.prompts, self._rowless_texts = list(prompts), [*prompts, ""]
        self.rows, self.scan, self._storage, self._retry = rows, scan, storage, retry
        self.alive = np.ones(len(rows), bool)
        self._dropped: list[Problem] = []
        self.shards: dict[str, Shard | None] = {}  # every one that has been read
        fingerprints = {encoder.fingerprint for encoder in encoders}
        for encoder in encoders:
            if encoder.models:
                fingerprints |= {encoder.behaving(number).fingerprint for number in range(BEHAVIOURS)}
        self.stored, unreadable = read_key_indexes(storage, fingerprints, self.shards)
        scan.warn_all(
            unreadable, "this shard is damaged and not used. `prebake verify --repair` saves its good entries"
        )
        self.encoders = [self.plan_for(encoder) for encoder in encoders]
        self._drop_remembered()

    @property
    def rejected(self) -> list[Problem]:
        return self.scan.rejected + self._dropped

    @property
    def living(self) -> int:
        return int(np.count_nonzero(self.alive))

    def plan_for(self, encoder: PreparedEncoder) -> EncoderPlan:
        starts = self.rows.slots.starts(encoder.varies)
        rowless = self._rowless_texts if encoder.encodes_empty else []
        keys = np.empty(starts[-1] + len(rowless), KEY)
        for rows, part in self.rows:
            keys[starts[rows.start] : starts[rows.stop]] = entry_keys(encoder, part)
        keys[starts[-1] :] = digests_of([bytes.fromhex(encoder.fingerprint) + text.encode() for text in rowless])
        return EncoderPlan(encoder, keys, starts, self.stored[encoder.fingerprint])

    def replace(self, old: EncoderPlan, new: EncoderPlan) -> None:
        """What the old one rejected lives again."""
        self.encoders[self.encoders.index(old)] = new
        self._revive()
        self._drop_remembered()

    def absorb(self, own: EncoderPlan, sealed: Sequence[Shard]) -> None:
        self.shards |= {shard.path: shard for shard in sealed}
        for other in self.encoders:
            if other is own or self.share_entries(own, other):
                other.look_up(KeyIndex([*other.stored.shards, *sealed]))

    @staticmethod
    def share_entries(own: EncoderPlan, other: EncoderPlan) -> bool:
        """One row's first reference may be another's second."""
        is_alike = own.encoder.fingerprint == other.encoder.fingerprint
        return is_alike and bool(own.encoder.references and other.encoder.references)

    def reread(self) -> None:
        """Take in the shards that have come or gone since the plan was made."""
        self.stored, _ = read_key_indexes(self._storage, self.stored.keys(), self.shards)
        for own in self.encoders:
            own.look_up(self.stored[own.encoder.fingerprint])

    def refresh(self) -> None:
        self.reread()
        self._drop_remembered()

    def settle(self) -> None:
        """Once all builders are done. A row that this one dropped lives if another could encode it."""
        self._retry = False
        for own in self.encoders:
            own.retries = False
        self._revive()
        self.refresh()

    def _revive(self) -> None:
        self.alive[:] = True
        self._dropped = []

    def _drop_remembered(self) -> None:
        if not self._retry:
            self.drop_rejected(own for own in self.encoders if not own.retries)

    def drop_rejected(self, encoders: Iterable[EncoderPlan]) -> None:
        for own in encoders:
            refusals = own.refusals()
            found = list(zip(own.owners(np.array(list(refusals), np.int64)).tolist(), refusals.values(), strict=True))
            if own.failed:
                lacking = np.unique(own.owners(np.flatnonzero(own.entries[: own.starts[-1]] < 0)))
                pairs = zip(lacking.tolist(), self.rows.ids(lacking), strict=True)
                found += [(row, own.failed[id]) for row, id in pairs if id in own.failed]
            reasons = {row: why for row, why in reversed(found) if row < len(self.alive) and self.alive[row]}
            self.alive[list(reasons)] = False
            for id, reason in zip(self.rows.ids(list(reasons)), reasons.values(), strict=True):
                self._dropped.append(Problem(id, reason, Kind.REJECTED))

    def missing(self, own: EncoderPlan) -> Array:
        """The first slot of each key that a living row needs and no shard holds."""
        wanted = own.slots_of(self.alive) & (own.entries < 0)
        if own.encoder.encodes_empty and not (self._retry or own.retries):
            rowless = own.starts[-1]
            wanted[[rowless + place for place in own.stored.rejections(own.keys[rowless:])]] = False
        slots = np.flatnonzero(wanted)
        return np.compress(first_places(own.keys[slots]) == np.arange(len(slots), dtype=np.int64), slots)

    def present(self, own: EncoderPlan) -> int:
        """How many distinct entries the living rows already have."""
        used = np.zeros(int(own.entries.max()) + 2, bool)
        wanted = own.slots_of(self.alive)
        if own.encoder.references:  # the others keep the mask, which takes far less memory
            wanted = own.real_slots(np.flatnonzero(wanted))
        used[own.entries[wanted]] = True
        return int(np.count_nonzero(used[:-1]))

    def passes(self) -> list[list[EncoderPlan]]:
        """Picture encoders share a pass, and so a decode, but a pass never holds two large models.

        A source's own tensors join them, since loading one may make all. References go one after another, so that
        each finds what the others stored. Captions go last, so that a broken picture's is not encoded.
        """
        groups: list[list[EncoderPlan]] = []
        loading = [own for own in self.encoders if not own.encoder.encodes_empty and not own.encoder.references]
        for own in sorted(loading, key=lambda own: -own.encoder.model_bytes):
            if own.encoder.model_bytes >= LARGE_MODEL or not groups:
                groups.append([])
            groups[-1].append(own)
        later = [own for own in self.encoders if own not in loading]
        return groups + [[own] for own in sorted(later, key=lambda own: own.encoder.varies != "picture")]

    def pass_number(self, encoder: str) -> int:
        names = ({own.encoder.name for own in together} for together in self.passes())
        return next(number for number, together in enumerate(names) if encoder in together)

    def work(self, missing: Missing) -> Iterator[Work]:
        """What it takes to make these entries, a part of the rows at a time."""
        edges = {own: np.searchsorted(slots, own.starts[self.rows.starts]) for own, slots in missing.items()}
        for number in range(len(self.rows.starts) - 1):
            in_part = {own: slots[edges[own][number] : edges[own][number + 1]] for own, slots in missing.items()}
            if some := {own: slots for own, slots in in_part.items() if len(slots)}:
                yield self._work_of_part(number, some)
        for own, slots in missing.items():
            numbers = slots[slots >= own.starts[-1]] - own.starts[-1]
            # Apart, since a function may fail on the empty caption.
            for some in (numbers[numbers < len(self.prompts)], numbers[numbers == len(self.prompts)]):
                if len(some):
                    yield self._rowless_work(own, some)

    def _rowless_work(self, own: EncoderPlan, numbers: Array) -> Work:
        texts = [self._rowless_texts[number] for number in numbers.tolist()]
        ids = [prompt_id(number) if number < len(self.prompts) else EMPTY_CAPTION for number in numbers.tolist()]
        keys, places = own.keys[own.starts[-1] + numbers], np.arange(len(numbers))
        wanted = Wanted(own.encoder.reads, keys, places, np.zeros_like(places), texts)
        return Work(np.full(len(numbers), NO_ROW), ids, {}, {}, {own.encoder.name: wanted})

    def _work_of_part(self, number: int, missing: Missing) -> Work:
        part, first = self.rows.part(number), self.rows.starts[number]
        located = {own: self.rows.slots.locate(own.encoder.varies, slots) for own, slots in missing.items()}
        rows = np.unique(np.concatenate([owners for owners, _, _ in located.values()]))
        wanted = {}
        for own, (owners, caption_numbers, variants) in located.items():
            texts = None
            if own.encoder.varies in ("caption", "both"):
                captions = part.captions()
                texts = captions.values.take(captions.offsets.to_numpy()[owners - first] + caption_numbers).to_pylist()
            keys = own.keys[missing[own]]
            wanted[own.encoder.name] = Wanted(own.encoder.reads, keys, np.searchsorted(rows, owners), variants, texts)
        names = {spec.input for own in missing for spec in own.encoder.reads if spec.form != "caption"}
        sources = self.rows.sources(number) if names else {}
        return Work(
            rows=rows,
            ids=part.items.ids.take(rows - first).to_pylist(),
            inputs={name: part.inputs[name].take(rows - first) for name in names},
            sources={name: sources[name].take(rows - first) for name in names},
            wanted=wanted,
        )

    def notes(self, own: EncoderPlan) -> list[Problem]:
        """What the encoder remarked on the living rows' entries, whenever they were made."""
        if not (notes := own.stored.notes()):
            return []
        slots = np.flatnonzero((own.slots_of(self.alive) & np.isin(own.entries, list(notes)))[: own.starts[-1]])
        names = [spec.input for spec in own.encoder.reads if spec.form != "caption" and not spec.sizing]

        def ids_of_complete_rows(part: RowPart, rows: Array) -> list[str | None]:
            """A missing mask has its own warning, and is not called empty as well."""
            complete = np.ones(len(rows), bool)
            for name in names:
                complete &= is_set(part.inputs[name].digests[rows])
            return [
                id if whole else None for id, whole in zip(part.items.ids.take(rows).to_pylist(), complete, strict=True)
            ]

        found = [
            *zip(self.rows.pick(own.owners(slots), ids_of_complete_rows), own.entries[slots].tolist(), strict=True)
        ]
        of_prompts = enumerate(own.entries[own.starts[-1] : -1].tolist())
        found += [(prompt_id(number), entry) for number, entry in of_prompts if entry in notes]
        return [Problem(id, notes[entry], _kind(own.encoder, notes[entry])) for id, entry in found if id is not None]


def _kind(encoder: PreparedEncoder, note: str) -> Kind:
    """Shards keep a note's words alone, so its kind follows from what the encoder reads."""
    if any(spec.form == "mask" for spec in encoder.reads):
        return Kind.EMPTY_MASK if note == EMPTY_MASK else Kind.FAINT_MASK
    return Kind.TRUNCATED_CAPTION if encoder.encodes_empty else Kind.OTHER
