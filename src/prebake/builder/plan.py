"""Which entries the rows need, and which of those the shards lack."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from prebake._problems import Kind, Problem
from prebake.builder.decode import EMPTY_CAPTION, NO_ROW, Wanted, Work
from prebake.builder.derived import parents_first
from prebake.builder.placing import RowInput
from prebake.builder.rows import SOURCE_NEEDED, RowPart, Rows
from prebake.encoders.base import PreparedEncoder
from prebake.encoders.models.loading import LARGE_MODEL
from prebake.encoders.simple import EMPTY_MASK
from prebake.errors import InputError, listed
from prebake.media.traits import KEYED, Trait
from prebake.sources.base import Scan
from prebake.store.format.index import KeyIndex, key_values, read_key_indexes
from prebake.store.format.schema import prompt_id
from prebake.store.format.shard import Shard
from prebake.store.format.writer import StoredTensor
from prebake.store.keys import KEY, digests_of, first_places, is_set, keys_of
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

BEHAVIOURS = 100  # that one model may have in one cache
_AT_ONCE = 1 << 16  # keys as Python objects
Missing: TypeAlias = Mapping["EncoderPlan", Array]  # slots, in order


def entry_keys(encoder: PreparedEncoder, part: RowPart) -> Array:
    """One for each slot: the fingerprint, the inputs' digests, the placement and the caption, hashed in that order.

    An input's turn and corrections, if it has any, follow its digest.
    """
    heads = [bytes.fromhex(encoder.fingerprint)] * len(part)
    for spec in encoder.reads:
        if spec.from_source and not spec.sizing:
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
    framed = [spec.input for spec in encoder.reads if spec.framed and not spec.sizing]
    shared = part.inputs[framed[0]].placements if framed else None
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


def _chained(columns: Sequence[Array]) -> Array:
    """The digest of each slot's keys, joined."""
    joined = np.column_stack(columns).view(f"V{16 * len(columns)}").ravel()
    pieces = np.array_split(joined, len(joined) // _AT_ONCE + 1)
    return np.concatenate([digests_of(piece.tolist()) for piece in pieces])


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
    parents: Mapping[str, "EncoderPlan"] = field(default_factory=dict)  # by the column that it reads
    plain: "EncoderPlan | None" = None  # the same encoder without its codec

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

    def convertible(self, slots: Array) -> Array:
        """A mask of those whose entry is stored without the codec."""
        return self.plain.entries[slots] >= 0 if self.plain else np.zeros(len(slots), bool)

    def refusals(self, first: int = 0) -> dict[int, str]:
        """Why some slots, from `first` on, have no entry for good."""
        found = self.plain.refusals(first) if self.plain else {}
        found |= {first + place: why for place, why in self.stored.rejections(self.keys[first:]).items()}
        if self.encoder.encodes_empty:  # a row is dropped for its parent's sake, but these slots have none
            for parent in self.parents.values():
                found |= parent.refusals(max(first, int(self.starts[-1])))
        return {slot: why for slot, why in found.items() if self.entries[slot] < 0}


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
        self.prompts = list(prompts)
        self._rowless_texts = [*prompts, ""]
        self.rows, self.scan, self._storage, self._retry = rows, scan, storage, retry
        self.alive = np.ones(len(rows), bool)
        self._dropped: list[Problem] = []
        self.shards: dict[str, Shard | None] = {}  # every one that has been read
        fingerprints = set()
        for encoder in [*encoders, *(encoder.plain() for encoder in encoders if encoder.codec != "raw")]:
            fingerprints.add(encoder.fingerprint)
            if encoder.models:
                fingerprints |= {encoder.behaving(number).fingerprint for number in range(BEHAVIOURS)}
        self.stored, unreadable = read_key_indexes(storage, fingerprints, self.shards)
        scan.warn_all(
            unreadable, "this shard is damaged and not used. `prebake verify --repair` saves its good entries"
        )
        self._names = [encoder.name for encoder in encoders]
        self._planned: dict[str, EncoderPlan] = {}  # each after its parents
        for encoder in parents_first(encoders):
            self._planned[encoder.name] = self.plan_for(encoder)
        self._drop_remembered()

    @property
    def encoders(self) -> list[EncoderPlan]:
        return [self._planned[name] for name in self._names]

    @property
    def rejected(self) -> list[Problem]:
        return self.scan.rejected + self._dropped

    @property
    def living(self) -> int:
        return int(np.count_nonzero(self.alive))

    def plan_for(self, encoder: PreparedEncoder) -> EncoderPlan:
        """A key with a codec is made of the key without it, so that converting a column needs none of its inputs."""
        starts = self.rows.slots.starts(encoder.varies)
        parents = {spec.input: self._planned[spec.parent.encoder] for spec in encoder.reads if spec.parent}
        plain = None
        # Those of a merge of several precisions follow from no input either.
        if (self.is_sourceless(encoder) or "merged" in encoder.settings) and self._holds(encoder, parents.values()):
            keys = self._stored_keys(encoder)
        elif self.is_sourceless(encoder) and encoder.codec == "raw":
            inputs = listed([spec.input for spec in encoder.reads if spec.from_source])
            raise InputError(f"{encoder.name} would have to be encoded from each row's {inputs}. {SOURCE_NEEDED}")
        elif encoder.codec == "raw":
            keys = self._keys(encoder, starts, list(parents.values()))
        else:
            plain = self.plan_for(encoder.plain())
            keys = _chained([np.full(len(plain.keys), bytes.fromhex(encoder.fingerprint), KEY), plain.keys])
        return EncoderPlan(encoder, keys, starts, self.stored[encoder.fingerprint], parents=parents, plain=plain)

    def is_sourceless(self, encoder: PreparedEncoder) -> bool:
        """Whether it reads inputs that cannot be loaded."""
        return self.rows.stored is not None and any(spec.from_source for spec in encoder.reads)

    def _holds(self, encoder: PreparedEncoder, parents: Iterable[EncoderPlan]) -> bool:
        """Whether the keys that a snapshot's own rows have for it are still right."""
        record = (self.rows.stored or {}).get(encoder.name)
        is_same = record is not None and record.fingerprint == encoder.fingerprint
        return is_same and all(self._holds(parent.encoder, parent.parents.values()) for parent in parents)

    def _stored_keys(self, encoder: PreparedEncoder) -> Array:
        assert self.rows.stored is not None
        of_rows = self.rows.column(lambda part: key_values(part.stored[f"keys:{encoder.name}"].flatten()))
        return np.append(of_rows, keys_of(map(bytes.fromhex, self.rows.stored[encoder.name].rowless_keys)))

    def _keys(self, encoder: PreparedEncoder, starts: Array, parents: Sequence[EncoderPlan]) -> Array:
        rowless = self._rowless_texts if encoder.encodes_empty else []
        keys = np.empty(starts[-1] + len(rowless), KEY)
        for rows, part in self.rows:
            keys[starts[rows.start] : starts[rows.stop]] = entry_keys(encoder, part)
        keys[starts[-1] :] = digests_of([bytes.fromhex(encoder.fingerprint) + text.encode() for text in rowless])
        if not parents:
            return keys
        slots = np.arange(len(keys))
        return _chained([keys, *(parent.keys[self._slots_in(parent, encoder, slots)] for parent in parents)])

    def _slots_in(self, parent: EncoderPlan, reader: PreparedEncoder, slots: Array) -> Array:
        """The slot of `parent` that each of the reader's slots is made from."""
        if parent.encoder.varies == reader.varies:
            return slots
        return self.rows.slots.slot(parent.encoder.varies, *self.rows.slots.locate(reader.varies, slots))

    def replace(self, old: EncoderPlan, new: EncoderPlan) -> None:
        """What the old one rejected lives again, and what is made from it gets other keys."""
        self._planned[old.encoder.name] = new
        for name, own in self._planned.items():
            if any(parent is not self._planned[parent.encoder.name] for parent in own.parents.values()):
                self._planned[name] = self.plan_for(own.encoder)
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
        for own in [*self.encoders, *(own.plain for own in self.encoders if own.plain)]:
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
            rows = own.owners(np.array(list(refusals), np.int64)).tolist()
            found = list(zip(rows, refusals.values(), strict=True))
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
            wanted[list(own.refusals(int(own.starts[-1])))] = False
        slots = np.flatnonzero(wanted)
        return np.compress(first_places(own.keys[slots]) == np.arange(len(slots), dtype=np.int64), slots)

    def ready(self, own: EncoderPlan, slots: Array) -> Array:
        """Those whose parents' entries are stored. Another builder may still be making the others."""
        for parent in own.parents.values():
            slots = slots[parent.entries[self._slots_in(parent, own.encoder, slots)] >= 0]
        return slots

    def needs_model(self, own: EncoderPlan) -> Array:
        """The missing slots that no conversion can fill."""
        slots = self.missing(own)
        return slots[~own.convertible(slots)] if own.plain else slots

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
        each finds what the others stored. Captions go last, so that a broken picture's is not encoded,
        but for what is made from stored columns.
        """
        groups: list[list[EncoderPlan]] = []
        direct = [own for own in self.encoders if not own.parents]
        loading = [own for own in direct if not own.encoder.encodes_empty and not own.encoder.references]
        for own in sorted(loading, key=lambda own: -own.encoder.model_bytes):
            if own.encoder.model_bytes >= LARGE_MODEL or not groups:
                groups.append([])
            groups[-1].append(own)
        later = sorted((own for own in direct if own not in loading), key=lambda own: own.encoder.varies != "picture")
        later += [own for own in self._planned.values() if own.parents]
        return groups + [[own] for own in later]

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
        keys = own.keys[own.starts[-1] + numbers]
        places = np.arange(len(numbers))
        columns = self._columns(own, own.starts[-1] + numbers)
        wanted = Wanted(own.encoder.reads, keys, places, np.zeros_like(places), texts, columns)
        storage = self._storage if columns else None
        return Work(np.full(len(numbers), NO_ROW), ids, {}, {}, {own.encoder.name: wanted}, storage)

    def _columns(self, own: EncoderPlan, slots: Array) -> dict[str, list[StoredTensor]]:
        """Where the stored values are that these slots are made from."""
        columns = {}
        for spec in own.encoder.reads:
            if spec.parent:
                parent = own.parents[spec.input]
                places = parent.stored.places(parent.entries[self._slots_in(parent, own.encoder, slots)])
                if spec.parent.field not in (fields := places[0][0].fields):
                    names = listed([parent.encoder.column(field) for field in fields])
                    raise InputError(
                        f"{own.encoder.name} reads {spec.input}, which is not stored. "
                        f"The entries of {parent.encoder.name} hold only {names}."
                    )
                columns[spec.input] = [StoredTensor.of(shard, spec.parent.field, number) for shard, number in places]
        return columns

    def _work_of_part(self, number: int, missing: Missing) -> Work:
        part = self.rows.part(number)
        first = self.rows.starts[number]
        located = {own: self.rows.slots.locate(own.encoder.varies, slots) for own, slots in missing.items()}
        rows = np.unique(np.concatenate([owners for owners, _, _ in located.values()]))
        wanted = {}
        for own, (owners, caption_numbers, variants) in located.items():
            texts = None
            if own.encoder.varies in ("caption", "both"):
                captions = part.captions()
                texts = captions.values.take(captions.offsets.to_numpy()[owners - first] + caption_numbers).to_pylist()
            keys = own.keys[missing[own]]
            places = np.searchsorted(rows, owners)
            columns = self._columns(own, missing[own])
            wanted[own.encoder.name] = Wanted(own.encoder.reads, keys, places, variants, texts, columns)
        names = {spec.input for own in missing for spec in own.encoder.reads if spec.from_source}
        sources = self.rows.sources(number) if names else {}
        return Work(
            rows=rows,
            ids=part.items.ids.take(rows - first).to_pylist(),
            inputs={name: part.inputs[name].take(rows - first) for name in names},
            sources={name: sources[name].take(rows - first) for name in names},
            wanted=wanted,
            storage=self._storage if any(own.parents for own in missing) else None,
        )

    def notes(self, own: EncoderPlan) -> list[Problem]:
        """What the encoder remarked on the living rows' entries, whenever they were made."""
        if not (notes := own.stored.notes()):
            return []
        slots = np.flatnonzero((own.slots_of(self.alive) & np.isin(own.entries, list(notes)))[: own.starts[-1]])
        names = [spec.input for spec in own.encoder.reads if spec.from_source and not spec.sizing]

        def ids_of_complete_rows(part: RowPart, rows: Array) -> list[str | None]:
            """A missing mask has its own warning, and is not called empty as well."""
            complete = np.ones(len(rows), bool)
            for name in names:
                complete &= is_set(part.inputs[name].digests[rows])
            ids = part.items.ids.take(rows).to_pylist()
            return [id if whole else None for id, whole in zip(ids, complete, strict=True)]

        ids = self.rows.pick(own.owners(slots), ids_of_complete_rows)
        found = list(zip(ids, own.entries[slots].tolist(), strict=True))
        of_prompts = enumerate(own.entries[own.starts[-1] : -1].tolist())
        found += [(prompt_id(number), entry) for number, entry in of_prompts if entry in notes]
        return [Problem(id, notes[entry], _kind(own.encoder, notes[entry])) for id, entry in found if id is not None]


def _kind(encoder: PreparedEncoder, note: str) -> Kind:
    """Shards keep a note's words alone, so its kind follows from what the encoder reads."""
    if any(spec.form == "mask" for spec in encoder.reads):
        return Kind.EMPTY_MASK if note == EMPTY_MASK else Kind.FAINT_MASK
    return Kind.TRUNCATED_CAPTION if encoder.encodes_empty else Kind.OTHER
