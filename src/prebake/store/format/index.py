"""Where entries lie: by key, as the shards' tables have it, and by slot, as an index file does."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake.errors import CorruptCacheError, EncoderError
from prebake.store import keys as numpy_keys
from prebake.store.format.container import entry_bytes, make_header, parse_header
from prebake.store.format.documents import MismatchError, parsing, to_keep
from prebake.store.format.shard import SHARD_PATH, FieldTable, Shard, read_shard, shard_paths
from prebake.store.keys import KeyTable, keys_of, narrowest_index
from prebake.store.storage.base import Storage, mapped
from prebake.store.tensor import Array

Keys: TypeAlias = Any  # a pyarrow array of KEY
KEY = pa.binary(16)


def key_array(joined: bytes) -> Keys:
    return pa.Array.from_buffers(KEY, len(joined) // 16, [None, pa.py_buffer(joined)])


def key_bytes(keys: Keys) -> bytes:
    return bytes(keys.buffers()[1][keys.offset * 16 : (keys.offset + len(keys)) * 16]) if len(keys) else b""


def key_values(keys: Keys) -> Array:
    """As `store.keys` takes them."""
    return np.frombuffer(key_bytes(keys), numpy_keys.KEY)


def positions(keys: Keys, among: Keys) -> Array:
    """Where each key first stands in `among`, or -1."""
    found: Array = pc.index_in(keys, value_set=among).fill_null(-1).to_numpy()
    return found


class KeyIndex:
    """The entries of one fingerprint, numbered through its shards in order of path."""

    def __init__(self, shards: Iterable[Shard] = ()) -> None:
        self.shards = sorted({shard.path: shard for shard in shards}.values(), key=lambda shard: shard.path)

    def table(self) -> KeyTable:
        """Made anew each time, since a build would otherwise hold one for each encoder to the end."""
        return KeyTable(np.frombuffer(b"".join(shard.keys.tobytes() for shard in self.shards), numpy_keys.KEY))

    def find(self, keys: Keys) -> Array:
        return self.table().find(key_values(keys))

    def place(self, entry: int) -> tuple[Shard, int]:
        """An entry's shard, and its number there."""
        for shard in self.shards:
            if entry < len(shard.keys):
                return shard, entry
            entry -= len(shard.keys)
        raise IndexError(entry)

    def places(self, entries: Array) -> list[tuple[Shard, int]]:
        """`place`, for many."""
        starts = np.cumsum([0, *(len(shard.keys) for shard in self.shards)])
        homes = np.searchsorted(starts, entries, "right") - 1
        numbers = entries - starts[homes]
        return [(self.shards[home], number) for home, number in zip(homes.tolist(), numbers.tolist(), strict=True)]

    def rejections(self, keys: Array) -> dict[int, str]:
        """Why some of these keys were refused an entry, by position. A later build may have made one."""
        reasons = {key: reason for shard in self.shards for key, reason in shard.rejected.items()}
        listed = np.flatnonzero(KeyTable(keys_of(reasons)).find(keys) >= 0)
        return {position: reasons[keys[position].tobytes()] for position in listed.tolist()}

    def notes(self) -> dict[int, str]:
        """By entry, for those that have one."""
        found: dict[int, str] = {}
        first = 0
        for shard in self.shards:
            if shard.notes.any():
                found |= {first + number: note for number, note in enumerate(shard.notes) if note}
            first += len(shard.keys)
        return found


def read_key_indexes(
    storage: Storage, fingerprints: Collection[str], known: dict[str, Shard | None] | None = None
) -> tuple[dict[str, KeyIndex], dict[str, CorruptCacheError]]:
    """An index for each fingerprint, and the shards that could not be read.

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
            if error._kind == "missing":
                gone.add(path)
            else:
                unreadable[path] = to_keep(error)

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


def make_index(name: str, stored: KeyIndex, entries: Array) -> Index:
    """The index of these stored entries, one a slot. At least one must not be -1."""
    counts = np.array([len(shard.keys) for shard in stored.shards], narrowest_index(int(entries.max()) + 1))
    lost = entries < 0
    entries = np.where(lost, entries.max(), entries)
    homes = np.repeat(np.arange(len(counts), dtype=np.int32), counts)[entries]
    used = np.zeros(len(counts), bool)
    used[homes] = True
    shards = [shard for shard, wanted in zip(stored.shards, used, strict=True) if wanted]
    layouts = [{key: (table.dtype, table.shapes.shape[1]) for key, table in shard.fields.items()} for shard in shards]
    if other := next((layout for layout in layouts if layout != layouts[0]), None):
        raise EncoderError(
            f"{name}: stored entries differ in their tensors, dtypes or numbers of axes: {layouts[0]} and "
            f"{other}. If the function changed, give it a new version."
        )
    # Both are numbered again, through the shards that are used alone.
    entries = entries - np.cumsum(counts * ~used, dtype=counts.dtype)[homes]
    shard_ids = (np.cumsum(used, dtype=np.int32) - 1)[homes]
    shard_ids[lost] = -1
    return Index(
        shards=[(shard.path, shard.size) for shard in shards],
        shard_ids=shard_ids,
        fields={key: _field([shard.fields[key] for shard in shards], entries) for key in shards[0].fields},
    )


def _field(tables: list[FieldTable], entries: Array) -> FieldIndex:
    # Shard by shard, since the shapes of all entries together would outweigh the rest of the index.
    shapes, shape_ids, count = [], [], 0
    for table in tables:
        firsts, ids = distinct_rows(table.shapes)
        shapes.append(table.shapes[firsts])
        shape_ids.append((ids + count).astype(np.int32))
        count += len(firsts)
    by_slot = np.concatenate(shape_ids)[entries]
    used = np.zeros(count, bool)
    used[by_slot] = True
    used_shapes = np.concatenate(shapes)[used]
    firsts, merged = distinct_rows(used_shapes)
    renumbered = np.zeros(count, np.int32)
    renumbered[used] = merged
    return FieldIndex(
        dtype=tables[0].dtype,
        shapes=used_shapes[firsts],
        shape_ids=renumbered[by_slot],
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
    chunks: list[Any] = [make_header(described | {"checksum": ("uint8", (16,))}, metadata)]
    chunks += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in tensors.values()]
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    storage.ensure(index_path(digest), b"".join([*chunks, hasher.digest()]))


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
