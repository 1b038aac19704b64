"""Tables stored as content-addressed Arrow files."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake._problems import REJECTIONS, Kind, Problem
from prebake._threads import ahead
from prebake.errors import CorruptCacheError
from prebake.store.format.checks import check_rows
from prebake.store.format.documents import MismatchError, parsing, require_known, understanding
from prebake.store.format.index import Keys, key_array, key_bytes
from prebake.store.format.schema import SPLITS, Content, EncoderRecord, Part, Slots
from prebake.store.format.values import JSON, SPARSE, encoding_of, python_values
from prebake.store.storage.base import Storage, mapped
from prebake.store.tensor import Array

PART_ROWS = 1 << 16  # on average
_FEW_ROWS = 1 << 20


def part_path(digest: str) -> str:
    return f"snapshots/parts/{digest}.arrow"


def arrow_bytes(batch: Any) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, batch.schema) as file:
        file.write_batch(batch)
    return bytes(sink.getvalue().to_pybytes())


def parse_arrow(content: Any) -> Any:
    try:
        batch = pa.ipc.open_file(pa.py_buffer(content)).get_batch(0)
        batch.validate(full=True)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from error
    return batch


def write_part(storage: Storage, batch: Any) -> str:
    content = arrow_bytes(batch)
    digest = xxhash.xxh3_128_hexdigest(content)
    storage.ensure(part_path(digest), content)
    return digest


def read_part(storage: Storage, digest: str) -> Any:
    def checked(path: str) -> Any:
        if xxhash.xxh3_128_hexdigest(content := mapped(path)) != digest:
            raise MismatchError("wrong checksum")
        return content

    with parsing(storage, part_path(digest)):
        content = storage.load(part_path(digest), checked)
    with understanding(storage.describe(part_path(digest))):
        batch = parse_arrow(content)
        require_known("encoding", filter(None, map(encoding_of, batch.schema)), (JSON, SPARSE))
    return batch


def write_problems(storage: Storage, problems: Sequence[Problem]) -> str:
    """They lie kind by kind, and the schema's metadata counts each kind. Release 1 would refuse a fourth column."""
    counts = Counter(problem.kind for problem in problems)
    ordered = sorted(problems, key=lambda problem: problem.kind)
    columns = {
        "id": pa.array([problem.id for problem in ordered], pa.large_string()),
        "reason": pa.array([problem.reason for problem in ordered], pa.large_string()),
        "rejected": pa.array([problem.kind in REJECTIONS for problem in ordered], pa.bool_()),
    }
    return write_part(storage, pa.record_batch(columns, metadata={"kinds": json.dumps(counts, sort_keys=True)}))


def read_problems(storage: Storage, digest: str) -> dict[str, Any]:
    """A table of ids and reasons for each kind. The warnings that release 1 listed are all of the kind OTHER."""
    with parsing(storage, part_path(digest)):
        part = read_part(storage, digest)
        schema = pa.schema({"id": pa.large_string(), "reason": pa.large_string(), "rejected": pa.bool_()})
        table = pa.table(part).cast(schema)
        counts = json.loads((part.schema.metadata or {}).get(b"kinds", "{}"))
        if not counts:
            rejected = table["rejected"]
            return {Kind.REJECTED: table.filter(rejected), Kind.OTHER: table.filter(pc.invert(rejected))}
        tables, start = {}, 0
        for kind, count in counts.items():
            tables[kind] = table.slice(start, count)
            start += count
        return tables


def write_rows(storage: Storage, batches: Iterable[Any]) -> list[Part]:
    """Cut where an id's hash says so: then an added or edited row rewrites one part, not all after it."""
    least = PART_ROWS // 2
    parts: list[Part] = []
    waiting: list[Any] = []
    for batch in batches:
        ids = batch["id"].cast(pa.large_binary()).to_numpy(zero_copy_only=False)
        hashes = np.fromiter(map(xxhash.xxh32_intdigest, ids), np.uint32, len(ids))
        start = 0
        for cut in np.flatnonzero(hashes % least == 0).tolist():
            if sum(map(len, waiting)) + cut - start >= least:
                parts.append(_write_joined(storage, [*waiting, batch[start:cut]]))
                waiting, start = [], cut
        waiting.append(batch[start:])
    return [*parts, _write_joined(storage, waiting)]


def _write_joined(storage: Storage, batches: list[Any]) -> Part:
    joined = pa.Table.from_batches(batches).combine_chunks().to_batches()[0]
    # A copy, since a slice would write some of its neighbours' bytes as padding.
    rows = joined.take(np.arange(len(joined)))
    splits = np.bincount(rows["split"].to_numpy(), minlength=len(SPLITS))
    return Part(write_part(storage, rows), splits.tolist())


class Rows:
    """A snapshot's rows. Parts are mapped and checked on first use."""

    def __init__(self, storage: Storage, content: Content, require: Callable[[], None]) -> None:
        """`require` raises if the snapshot is gone, which is a better reason than that a part is."""
        self._storage, self._content, self._require = storage, content, require
        require()
        list(storage.each(self._check_size, content.parts))
        self._starts = np.cumsum([0, *(sum(part.splits) for part in content.parts)])
        self._parts: dict[int, Any] = {}
        self._numbers: dict[str, Array] = {}
        self._views: dict[str, list[Array]] = {}

    def _check_size(self, part: Part) -> None:
        with self._reading(part):
            if sum(part.splits) > self._storage.size(part_path(part.digest)):
                read_part(self._storage, part.digest)  # which tells a file that was cut from a count that is wrong
                raise ValueError("it is too small for its rows")

    @contextmanager
    def _reading(self, part: Part) -> Iterator[None]:
        try:
            with parsing(self._storage, part_path(part.digest)):
                yield
        except CorruptCacheError:
            self._require()  # a gc may have dropped the snapshot just now
            raise

    def __len__(self) -> int:
        return int(self._starts[-1])

    def part(self, number: int) -> Any:
        if number not in self._parts:
            self._parts[number] = self._read(number)
        return self._parts[number]

    def in_parts(self) -> Iterator[tuple[int, Any]]:
        """Each part with the number of its first row. None is kept, so a walk takes the memory of one."""
        for number, first in enumerate(self._starts[:-1].tolist()):
            yield first, self._read(number)

    def _read(self, number: int) -> Any:
        self._require()
        part = self._content.parts[number]
        with self._reading(part):
            batch = read_part(self._storage, part.digest)
            check_rows(batch, part, self._content)
        return batch

    def table(self) -> Any:
        self._load(range(len(self._content.parts)))
        return pa.Table.from_batches([self._parts[number] for number in range(len(self._content.parts))])

    def _load(self, numbers: Iterable[int]) -> None:
        if absent := [number for number in numbers if number not in self._parts]:
            threaded = self._storage.root and len(absent) > 2  # checking a part is mostly hashing
            list(ahead(self.part, absent, 8) if threaded else self._storage.each(self.part, absent))

    def numbers(self, name: str) -> Array:
        """A whole numeric column; lists of fixed length become a second axis."""
        if name not in self._numbers:
            pieces = self._pieces(name)
            # Every rank holds its own copy of this one.
            narrow = np.min_scalar_type(-len(self._content.buckets) - 1) if name == "bucket" else None
            self._numbers[name] = np.concatenate(pieces, dtype=narrow)
        return self._numbers[name]

    def pick(self, name: str, rows: Array) -> Array:
        """`numbers(name)[rows]`. A large table is read where it is mapped, so that ranks share it."""
        if len(self) <= _FEW_ROWS or not len(rows):
            return self.numbers(name).take(rows, axis=0)
        pieces = self._pieces(name)
        values = np.empty((len(rows), *pieces[0].shape[1:]), pieces[0].dtype)
        for number, places in self._by_part(rows).items():
            values[places] = pieces[number][rows[places] - self._starts[number]]
        return values

    def _by_part(self, rows: Array) -> dict[int, Array]:
        """For each part that has some of `rows`, their places among them."""
        homes = np.searchsorted(self._starts, rows, "right") - 1
        return {int(homes[places[0]]): places for places in group(np.arange(len(rows)), homes)}

    def _pieces(self, name: str) -> list[Array]:
        if name not in self._views:
            self._views[name] = [
                chunk.flatten().to_numpy().reshape(len(chunk), -1)
                if pa.types.is_fixed_size_list(chunk.type)
                else chunk.to_numpy(zero_copy_only=False)
                for chunk in self.table()[name].chunks
            ]
        return self._views[name]

    def take(self, name: str, rows: Array, elements: Array | None = None) -> list[Any]:
        """Python values of some rows or, given `elements`, that element of each row's list."""
        return python_values(self.select(name, rows, elements))

    def select(self, name: str, rows: Array, elements: Array | None = None) -> Any:
        """`take`, as an Arrow array."""
        if not len(rows):
            return pa.nulls(0)
        if len(self._content.parts) == 1:
            return self._select(0, name, rows, elements)
        # Part by part, because a take across chunks joins them first.
        by_part, pieces = self._by_part(rows), []
        self._load(by_part)
        for number, places in by_part.items():
            chosen = None if elements is None else elements[places]
            pieces.append(self._select(number, name, rows[places] - self._starts[number], chosen))
        order = np.empty(len(rows), np.int64)
        order[np.concatenate(list(by_part.values()))] = np.arange(len(rows))
        return pa.concat_arrays(pieces).take(order)

    def _select(self, number: int, name: str, rows: Array, elements: Array | None) -> Any:
        column = self.part(number)[name]
        if elements is None:
            return column.take(rows)
        return column.values.take(column.offsets.to_numpy()[rows] + elements)

    def keys(self, encoder: EncoderRecord) -> Keys:
        """One for each slot."""
        chunks = pc.list_flatten(self.table()[f"keys:{encoder.name}"]).chunks
        return key_array(b"".join(map(key_bytes, chunks)) + bytes.fromhex("".join(encoder.rowless_keys)))

    @cached_property
    def slots(self) -> Slots:
        variants = len(self._content.flips)
        if self._content.captions == len(self):
            return Slots(len(self), variants, None)
        return Slots.of(pc.list_value_length(self.table()["captions"]).to_numpy(), variants)


def group(rows: Array, labels: Array) -> list[Array]:
    """`rows` by their `labels`, such as buckets or parts, keeping their order. No group is empty."""
    if not len(rows) or labels.min() == labels.max():
        return [rows] if len(rows) else []
    narrow = labels.astype(np.uint16) if labels.max() < 1 << 16 else labels  # which numpy radix-sorts
    pieces = np.split(rows[np.argsort(narrow, kind="stable")], np.cumsum(np.bincount(labels))[:-1])
    return [piece for piece in pieces if len(piece)]
