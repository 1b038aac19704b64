"""What the shards hold: the one source of truth for resuming, reusing and re-indexing."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake.errors import CorruptCacheError
from prebake.store.shard import Shard, read_shard, shard_paths
from prebake.store.storage import Storage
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


class Catalog:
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


def read_catalogs(
    storage: Storage, fingerprints: Collection[str], known: dict[str, Shard | None] | None = None
) -> tuple[dict[str, Catalog], dict[str, CorruptCacheError]]:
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
    return {fingerprint: Catalog(shards) for fingerprint, shards in found.items()}, unreadable
