"""The contract between sources and the builder: a source yields batches of items."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake._cores import Cores
from prebake._problems import Kind, Problem
from prebake._spool import Spool
from prebake.media.caption_rules import CaptionRules, Marks
from prebake.media.references import ReferenceSize
from prebake.media.sizing import Buckets, Size
from prebake.media.text import storable
from prebake.sources.inputs import Home, Input, InputColumn, Inputs
from prebake.sources.paths import Place
from prebake.store.format.request import Call
from prebake.store.format.schema import SPLITS
from prebake.store.memo import Memo
from prebake.store.tensor import Array

BATCH_ITEMS = 4096
NO_LABEL = -1


class References(IntEnum):
    """Which of a source's second pictures are references, and not controls."""

    NONE = 0
    NAMED = 1  # those whose names say so
    ALL = 2


class Treatment(NamedTuple):
    """What a trainer's config asks for some of its items. The build's own options win."""

    sizes: tuple[Size | Buckets, ...] = ()
    caption_rules: CaptionRules | None = None
    marks: Marks = Marks()
    reference_size: ReferenceSize = "auto"


@dataclass(slots=True)
class Item:
    """For a source that finds its items one at a time. `batched` takes them from there."""

    id: str
    inputs: dict[str, Input]
    captions: tuple[str, ...] = ()
    split: str = "train"
    label: int | None = None  # an index into the scan's classes
    repeats: int = 1
    metadata: dict[str, Any] | None = None
    treatment: int = 0  # an index into the scan's, if it has any


@dataclass(frozen=True)
class ItemBatch:
    """Some items, as columns."""

    ids: Any  # Arrow text
    inputs: Mapping[str, InputColumn]
    captions: Any  # Arrow lists of text, which may be empty
    splits: Array  # indexes into SPLITS
    labels: Array
    repeats: Array
    packed_metadata: bytes | None = None  # most steps pass it on unread
    treatments: Array | None = None

    @classmethod
    def plain(cls, ids: Any, inputs: Mapping[str, InputColumn]) -> "ItemBatch":
        """Training items with no captions, labels or metadata."""
        count = len(ids)
        return cls(
            ids=ids,
            inputs=inputs,
            captions=pa.LargeListArray.from_arrays(np.zeros(count + 1, np.int64), pa.array([], pa.large_string())),
            splits=np.zeros(count, np.uint8),
            labels=np.full(count, NO_LABEL, np.int64),
            repeats=np.ones(count, np.int64),
        )

    @classmethod
    def of(cls, items: Sequence[Item]) -> "ItemBatch":
        names = dict.fromkeys(name for item in items for name in item.inputs)
        batch = cls(
            ids=pa.array([storable(item.id) for item in items], pa.large_string()),
            inputs={name: Inputs([item.inputs.get(name) for item in items]) for name in names},
            captions=caption_column([item.captions for item in items]),
            splits=np.array([SPLITS.index(item.split) for item in items], np.uint8),
            labels=np.array([NO_LABEL if item.label is None else item.label for item in items], np.int64),
            repeats=np.array([item.repeats for item in items], np.int64),
            treatments=np.array([item.treatment for item in items]) if any(item.treatment for item in items) else None,
        )
        return batch.with_metadata([item.metadata for item in items])

    def __len__(self) -> int:
        return len(self.ids)

    def id_list(self) -> list[str]:
        return list(self.ids.to_numpy(zero_copy_only=False))

    def folders(self) -> list[str]:
        """Each item's. It ends in a slash, or is empty."""
        return [id[: id.rfind("/") + 1] for id in self.id_list()]

    def treatment_numbers(self) -> Array:
        return np.zeros(len(self), np.int64) if self.treatments is None else self.treatments

    def caption_counts(self) -> Array:
        counts: Array = pc.list_value_length(self.captions).to_numpy()
        return counts

    def caption_lists(self) -> list[tuple[str, ...]]:
        if not len(self.captions.values):
            return [()] * len(self)
        texts = iter(self.captions.flatten().to_numpy(zero_copy_only=False))
        return [tuple(islice(texts, count)) for count in self.caption_counts().tolist()]

    def with_captions(self, captions: Sequence[Sequence[str]]) -> "ItemBatch":
        return replace(self, captions=caption_column(captions))

    def metadata(self) -> list[dict[str, Any] | None]:
        return [None] * len(self) if self.packed_metadata is None else pickle.loads(self.packed_metadata)

    def may_have_metadata(self, name: str) -> bool:
        """False if no item has this name, in any case. It unpacks nothing."""
        return self.packed_metadata is not None and name.encode() in self.packed_metadata.lower()

    def with_metadata(self, metadata: list[dict[str, Any] | None]) -> "ItemBatch":
        return replace(self, packed_metadata=pickle.dumps(metadata) if any(metadata) else None)

    def take(self, rows: Array) -> "ItemBatch":
        taken = ItemBatch(
            ids=self.ids.take(rows),
            inputs={name: column.take(rows) for name, column in self.inputs.items()},
            captions=self.captions.take(rows),
            splits=self.splits[rows],
            labels=self.labels[rows],
            repeats=self.repeats[rows],
            treatments=None if self.treatments is None else self.treatments[rows],
        )
        if self.packed_metadata is None:
            return taken
        metadata = self.metadata()
        return taken.with_metadata([metadata[row] for row in rows.tolist()])

    def without(self, rows: Sequence[int] | Array) -> "ItemBatch":
        return self.take(np.delete(np.arange(len(self)), rows)) if len(rows) else self

    def items(self) -> list[Item]:
        columns = {name: column.inputs() for name, column in self.inputs.items()}
        facts = zip(self.id_list(), self.caption_lists(), self.labels.tolist(), self.metadata(), strict=True)
        return [
            Item(
                id=id,
                inputs={name: source for name, column in columns.items() if (source := column[row]) is not None},
                captions=captions,
                split=SPLITS[self.splits[row]],
                label=None if label == NO_LABEL else label,
                repeats=int(self.repeats[row]),
                metadata=metadata,
            )
            for row, (id, captions, label, metadata) in enumerate(facts)
        ]


def caption_column(captions: Sequence[Sequence[str]]) -> Any:
    starts = np.cumsum([0, *map(len, captions)])
    return pa.LargeListArray.from_arrays(starts, pa.array(list(chain.from_iterable(captions)), pa.large_string()))


def batched(items: Iterable[Item]) -> Iterator[ItemBatch]:
    remaining = iter(items)
    while some := list(islice(remaining, BATCH_ITEMS)):
        yield ItemBatch.of(some)


def batch_ranges(count: int) -> Iterator[Array]:
    """The numbers of each batch's items."""
    for start in range(0, count, BATCH_ITEMS):
        yield np.arange(start, min(start + BATCH_ITEMS, count))


class Items:
    """Batches that wait on disk, for whatever must see them all before it can go on."""

    def __init__(self, batches: Iterable[ItemBatch], cache: Path | None) -> None:
        self.count = 0
        self.input_names: dict[str, None] = {}  # that any item has, in order
        self._batches: Spool[ItemBatch] = Spool(cache)
        self._inputs: Spool[Mapping[str, InputColumn]] = Spool(cache)
        for batch in filter(len, batches):
            self.count += len(batch)
            self.input_names |= dict.fromkeys(name for name, column in batch.inputs.items() if column.present().any())
            self._batches.append(replace(batch, inputs={}))
            self._inputs.append(batch.inputs, resident=is_resident(batch.inputs))

    def __iter__(self) -> Iterator[ItemBatch]:
        return (replace(batch, inputs=inputs) for batch, inputs in zip(self._batches, self._inputs, strict=True))

    def without_inputs(self) -> Iterator[ItemBatch]:
        """Quicker than the whole batches, for a reader that needs no inputs."""
        return iter(self._batches)

    def ids(self) -> Iterator[str]:
        return (id for batch in self._batches for id in batch.id_list())


def is_resident(columns: Mapping[str, InputColumn]) -> bool:
    return any(column.home > Home.ADDRESS for column in columns.values())


@dataclass
class Scan:
    """What a source is lent, and what it has to say besides its items. That is complete when they have ended.

    Each thing that a source finds is yielded or rejected.
    """

    memo: Memo = field(default_factory=Memo)
    cache: Path | None = None  # if it is local, since it must never be read as data
    cores: Cores = field(default_factory=lambda: Cores(1))
    resources: ExitStack = field(default_factory=ExitStack)  # closed when the build ends
    wants_clips: bool = False  # by the build's own options, whatever its models take
    has_size: bool = False  # whether those options state a size
    references: References = References.NONE  # that the build's models take unasked
    # For a source that makes its inputs' records itself:
    checks_jpegs: bool = False  # look for JPEGs whose data stops early
    keeps_masks: bool = False  # guess at no mask's meaning, since an encoder states it

    rejected: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the layout was understood
    classes: list[str] = field(default_factory=list)
    root: Place | None = None  # the folder that ids are relative to, if they are
    pixels_by_default: bool = False  # with no encoder named, store the pictures themselves
    stored: dict[str, str] = field(default_factory=dict)  # inputs to store as they are, and their roles
    views: tuple[int, ...] | None = None  # the shape of `color`, if all of `stored` have an axis of views first
    viewless: set[str] = field(default_factory=set)  # the exceptions to that
    imported: str = ""  # the tool that made `stored`, if it was another
    has_own_names: bool = False  # so that an input which is called reference_0 is none
    treatments: list[Treatment] = field(default_factory=list)
    reference_places: list[Place] = field(default_factory=list)  # the folders and files that the user named
    exclude: Sequence[str] = ()  # the patterns, as they were matched
    excluded: int = 0  # items

    def reject(self, id: str, reason: str, kind: Kind = Kind.REJECTED) -> None:
        self.rejected.append(Problem(id, reason, kind))

    def warn(self, id: str, reason: str, kind: Kind = Kind.OTHER) -> None:
        self.warnings.append(Problem(id, reason, kind))

    def warn_all(self, ids: Iterable[str], reason: str, kind: Kind = Kind.OTHER) -> None:
        self.warnings += [Problem(id, reason, kind) for id in ids]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Source(ABC):
    _made_by: Call | None = None  # what a cache remembers of it, where its fields do not tell

    def _remember(self, call: Call) -> None:
        object.__setattr__(self, "_made_by", call)  # most sources are frozen

    @abstractmethod
    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        """The items, in the order that the rows will have."""

    @abstractmethod
    def __str__(self) -> str:
        """What messages call it."""


def all_items(source: Source, scan: Scan) -> list[Item]:
    """For sources that are small enough to hold."""
    return [item for batch in source._scan(scan) for item in batch.items()]


class UniqueIds:
    """Names as ids. One that is taken is put under its container's name, and then numbered."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, name: str, container: str) -> str:
        id = name if name not in self._counts else f"{container}/{name}"
        while id in self._counts:
            self._counts[id] += 1
            id = f"{id} ({self._counts[id]})"
        self._counts[id] = 1
        return id


def as_list(given: Any) -> list[Any]:
    """For an argument that may be one value or several."""
    return list(given) if isinstance(given, list | tuple) else [given]


def derived_stamp(stamp: bytes | None, *parts: object) -> bytes | None:
    """The stamp of something that is made from, or lies in, a stamped file."""
    return stamp and xxhash.xxh3_128_digest(stamp + repr(parts).encode())
