"""Where each slot of one encoder lies. Derived from the shards, so it may be replaced or lost."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake.errors import CorruptCacheError, EncoderError
from prebake.store.format.container import entry_bytes, make_header, parse_header
from prebake.store.format.documents import MismatchError, parsing
from prebake.store.format.shard import SHARD_PATH, FieldTable, Shard, read_shard, shard_paths
from prebake.store.storage.base import Storage, mapped
from prebake.store.tensor import Array

Keys: TypeAlias = Any  # a pyarrow array of KEY
KEY = pa.binary(16)


def key_array(joined: bytes) -> Keys:
    return pa.Array.from_buffers(KEY, len(joined) // 16, [None, pa.py_buffer(joined)])


def key_bytes(keys: Keys) -> bytes:
    return bytes(keys.buffers()[1][keys.offset * 16 : (keys.offset + len(keys)) * 16]) if len(keys) else b""


def positions(keys: Keys, among: Keys) -> Array:
    """Where each key first stands in `among`, or -1."""
    found: Array = pc.index_in(keys, value_set=among).fill_null(-1).to_numpy()
    return found


class KeyIndex:
    """The entries of one fingerprint, numbered through its shards in order of path."""

    def __init__(self, shards: Iterable[Shard] = ()) -> None:
        self.shards = sorted({shard.path: shard for shard in shards}.values(), key=lambda shard: shard.path)

    def find(self, keys: Keys) -> Array:
        return positions(keys, self._keys)

    def place(self, entry: int) -> tuple[Shard, int]:
        """An entry's shard, and its number there."""
        for shard in self.shards:
            if entry < len(shard.keys):
                return shard, entry
            entry -= len(shard.keys)
        raise IndexError(entry)

    def rejections(self, keys: Keys) -> dict[int, str]:
        """Why some of these keys have no entry, by position."""
        reasons = {key: reason for shard in self.shards for key, reason in shard.rejected.items()}
        if not reasons:
            return {}
        listed = np.flatnonzero(positions(keys, key_array(b"".join(reasons))) >= 0)
        unmet = listed[self.find(keys.take(listed)) < 0]
        return {position: reasons[keys[position].as_py()] for position in unmet.tolist()}

    @cached_property
    def notes(self) -> Array:
        return np.array([note for shard in self.shards for note in shard.notes], object)

    @cached_property
    def _keys(self) -> Keys:
        return key_array(b"".join(shard.keys.tobytes() for shard in self.shards))


def read_key_indexes(
    storage: Storage, fingerprints: Collection[str], known: dict[str, Shard | None] | None = None
) -> tuple[dict[str, KeyIndex], dict[str, CorruptCacheError]]:
    """A catalog for each fingerprint, and the shards that could not be read.

    `known` has what earlier calls read, and is added to. A shard never changes, so it is not read twice.
    """
    found: dict[str, list[Shard]] = {fingerprint: [] for fingerprint in fingerprints}
    known = {} if known is None else known
    unreadable: dict[str, CorruptCacheError] = {}
    gone: set[str] = set()

    def read(path: str) -> None:
        try:
            known[path] = read_shard(storage, path, found)
        except CorruptCacheError as error:
            if error.kind == "missing":
                gone.add(path)
            else:
                unreadable[path] = error

    while True:
        paths = list(shard_paths(storage))
        new = [path for path in paths if path not in known and path not in unreadable and path not in gone]
        list(storage.each(read, new))
        # A gc writes entries to their new shard before it deletes the old one, so another listing finds them.
        if gone.isdisjoint(new):
            break
    for shard in filter(None, map(known.get, paths)):
        found[shard.fingerprint].append(shard)
    return {fingerprint: KeyIndex(shards) for fingerprint, shards in found.items()}, unreadable


@dataclass(frozen=True)
class FieldIndex:
    dtype: str
    shapes: Array  # each distinct shape, sorted
    shape_ids: Array
    offsets: Array
    checksums: Array

    def sizes(self) -> Array:
        """The bytes of each distinct shape."""
        return entry_bytes(self.shapes, self.dtype)


@dataclass(frozen=True)
class Index:
    shards: list[tuple[str, int]]  # path and size
    shard_ids: Array  # -1 for an entry that is lost
    fields: dict[str, FieldIndex]


def index_path(digest: str) -> str:
    return f"index/{digest}.safetensors"


def make_index(name: str, catalog: KeyIndex, entries: Array) -> Index:
    """The index of these entries of the catalog, one a slot. At least one must not be -1."""
    counts = np.array([len(shard.keys) for shard in catalog.shards])
    lost = entries < 0
    entries = np.where(lost, entries.max(), entries)
    homes = np.repeat(np.arange(len(counts)), counts)[entries]
    used = np.bincount(homes, minlength=len(counts)) > 0
    shards = [shard for shard, wanted in zip(catalog.shards, used, strict=True) if wanted]
    layouts = [{key: (t.dtype, t.shapes.shape[1]) for key, t in shard.fields.items()} for shard in shards]
    if other := next((layout for layout in layouts if layout != layouts[0]), None):
        raise EncoderError(
            f"{name}: stored entries differ in their tensors, dtypes or numbers of axes: {layouts[0]} and "
            f"{other}. If the function changed, give it a new version."
        )
    entries = entries - np.cumsum(counts * ~used)[homes]
    return Index(
        shards=[(shard.path, shard.size) for shard in shards],
        shard_ids=np.where(lost, -1, (np.cumsum(used) - 1)[homes]).astype(np.int32),
        fields={key: _field([shard.fields[key] for shard in shards], entries) for key in shards[0].fields},
    )


def _field(tables: list[FieldTable], entries: Array) -> FieldIndex:
    shapes = np.concatenate([table.shapes for table in tables])[entries]
    firsts, shape_ids = distinct_rows(shapes)
    return FieldIndex(
        dtype=tables[0].dtype,
        shapes=shapes[firsts],
        shape_ids=shape_ids.astype(np.int32),
        offsets=np.concatenate([table.offsets for table in tables])[entries],
        checksums=np.concatenate([table.checksums for table in tables])[entries],
    )


def distinct_rows(matrix: Array) -> tuple[Array, Array]:
    """Like `np.unique(axis=0)` with index and inverse, which sorts records and is 30 times slower."""
    firsts, codes = np.zeros(1, np.int64), np.zeros(len(matrix), np.int64)
    for column in matrix.T:
        if column.min() != column.max():
            merged = codes * (int(column.max()) + 1) + column
            _, firsts, codes = np.unique(merged, return_index=True, return_inverse=True)
    return firsts, codes


def write_index(storage: Storage, digest: str, index: Index) -> None:
    tensors = {"shard_ids": index.shard_ids}
    for name, field in index.fields.items():
        for part in ("shapes", "shape_ids", "offsets", "checksums"):
            tensors[f"{name}.{part}"] = getattr(field, part)
    tensors = dict(sorted(tensors.items(), key=lambda pair: -pair[1].itemsize))
    described = {name: (array.dtype.name, array.shape) for name, array in tensors.items()}
    metadata = {
        "keys": digest,
        "shards": json.dumps(index.shards),
        "fields": json.dumps({name: field.dtype for name, field in index.fields.items()}),
    }
    body = make_header(described | {"checksum": ("uint8", (16,))}, metadata)
    body += b"".join(array.tobytes() for array in tensors.values())
    storage.ensure(index_path(digest), body + xxhash.xxh3_128_digest(body))


def read_index(storage: Storage, digest: str, slots: int) -> Index:
    """The index as views of the mapped file, which the ranks of one machine share."""
    with parsing(storage, index_path(digest)):
        content = storage.load(index_path(digest), lambda path: checked_body(mapped(path)))
        header = parse_header(content)
        if header.metadata["keys"] != digest:
            raise ValueError("it indexes other keys")

        def column(name: str, dtype: str, below: int | None = None) -> Array:
            span = header.spans[name]
            if (span.dtype, span.shape) != (dtype, (slots,)):
                raise ValueError(f"{name} has the wrong type or length")
            values = span.view(content)
            if below is not None and not 0 <= values.min() <= values.max() < below:
                raise ValueError(f"{name} is out of range")
            return values

        shards = [(path, int(size)) for path, size in json.loads(header.metadata["shards"])]
        if not all(SHARD_PATH.fullmatch(path) for path, _ in shards):
            raise ValueError("it names a file that is not a shard")
        fields = {}
        for name, dtype in json.loads(header.metadata["fields"]).items():
            shapes = header.spans[f"{name}.shapes"].view(content).astype(np.int64)
            entry_bytes(shapes, dtype)
            fields[name] = FieldIndex(
                dtype,
                shapes,
                column(f"{name}.shape_ids", "int32", len(shapes)),
                column(f"{name}.offsets", "int64", 2**62),
                column(f"{name}.checksums", "uint64"),
            )
        return Index(shards, column("shard_ids", "int32", len(shards)), fields)


def checked_body(buffer: Any) -> memoryview:
    """A file's content without its last 16 bytes, which must be the digest of the rest."""
    content = memoryview(pa.py_buffer(buffer)).cast("B")
    if len(content) < 16 or xxhash.xxh3_128_digest(content[:-16]) != content[-16:]:
        raise MismatchError("wrong checksum")
    return content[:-16]
