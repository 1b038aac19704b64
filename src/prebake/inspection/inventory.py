"""Everything that a cache holds, as far as it can be read."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from prebake.errors import CorruptCacheError, IncompleteCacheError
from prebake.store.catalog import Catalog
from prebake.store.index import index_path, make_index, write_index
from prebake.store.shard import Shard, read_shard, shard_paths
from prebake.store.snapshot import Snapshot, current_id, open_snapshot, snapshot_ids, snapshot_path
from prebake.store.storage import MANIFEST, Storage


@dataclass
class Inventory:
    current: str | None = None
    snapshots: list[Snapshot] = field(default_factory=list)  # whole ones: the current, and then newest first
    shards: list[Shard] = field(default_factory=list)  # whose tables are whole
    damage: dict[str, str] = field(default_factory=dict)  # by file


def take_inventory(storage: Storage) -> Inventory:
    found = Inventory()
    try:
        found.current = current_id(storage)
    except IncompleteCacheError:
        if snapshot_ids(storage):
            found.damage[MANIFEST] = "the file is missing"
    except CorruptCacheError as error:
        found.damage[MANIFEST] = error.cause
    for id in sorted({*snapshot_ids(storage), *filter(None, [found.current])}):
        try:
            snapshot = open_snapshot(storage, id) if id != found.current else open_snapshot(storage)
            snapshot.rows.table()
            found.snapshots.append(snapshot)
        except CorruptCacheError as error:
            found.damage[error.file or snapshot_path(id)] = error.cause
            found.damage.setdefault(snapshot_path(id), "a part of its rows is damaged")
    found.snapshots.sort(key=lambda each: (each.id == found.current, each.committed), reverse=True)

    def read(path: str) -> Shard | None:
        try:
            return read_shard(storage, path, None, whole=False)
        except CorruptCacheError as error:
            found.damage[path] = error.cause
            return None

    found.shards += filter(None, storage.each(read, shard_paths(storage)))
    return found


def rewrite_indexes(storage: Storage, snapshots: Iterable[Snapshot], shards: list[Shard]) -> None:
    """Point the snapshots at these shards. One that has lost entries is left to find the rest for itself."""
    records = {record.keys: (snapshot, record) for snapshot in snapshots for record in snapshot.content.encoders}
    catalogs = {
        fingerprint: Catalog(shard for shard in shards if shard.fingerprint == fingerprint)
        for fingerprint in {record.fingerprint for _, record in records.values()}
    }
    for snapshot, record in records.values():
        entries = catalogs[record.fingerprint].find(snapshot.keys(record))
        if entries.min() < 0:
            storage.delete(index_path(record.keys))
        else:
            write_index(storage, record.keys, make_index(record.name, catalogs[record.fingerprint], entries))
