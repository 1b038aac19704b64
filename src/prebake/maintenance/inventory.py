"""Everything that a cache holds, as far as it can be read."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from prebake.errors import CorruptCacheError, IncompleteCacheError
from prebake.store.format.documents import damaged, to_keep
from prebake.store.format.index import KeyIndex, index_path, make_index, read_index, write_index
from prebake.store.format.schema import EncoderRecord
from prebake.store.format.shard import Shard, read_shard, shard_paths
from prebake.store.format.snapshot import Snapshot, current_id, read_build_record, read_snapshot, snapshot_ids
from prebake.store.storage.base import MANIFEST, Storage

_Out = TypeVar("_Out")


@dataclass
class Inventory:
    current: str | None = None
    history: list[Snapshot] = field(default_factory=list)  # the current one, and then those that were so most lately
    incomplete: dict[str, CorruptCacheError] = field(default_factory=dict)  # why a snapshot's rows cannot be read
    shards: list[Shard] = field(default_factory=list)  # whose tables are whole
    faults: dict[str, CorruptCacheError] = field(default_factory=dict)  # by file

    @property
    def snapshots(self) -> list[Snapshot]:
        """Those whose rows can be read."""
        return [snapshot for snapshot in self.history if snapshot.id not in self.incomplete]

    def add_fault(self, error: CorruptCacheError) -> None:
        self.faults[str(error.file)] = to_keep(error)

    def attempt(self, read: Callable[[], _Out]) -> _Out | None:
        """What `read` returns, or None with its fault noted."""
        try:
            return _confirmed(read)
        except CorruptCacheError as error:
            self.add_fault(error)
            return None


def take_inventory(storage: Storage) -> Inventory:
    """Raises if anything is a newer prebake's, so that no caller goes on to change such a cache."""
    found = Inventory()
    with suppress(CorruptCacheError):
        read_build_record(storage)
    try:
        found.current = found.attempt(partial(current_id, storage))
    except IncompleteCacheError:
        if snapshot_ids(storage):
            found.add_fault(damaged(storage, MANIFEST, "the file is missing", "missing"))
    for id in sorted({*snapshot_ids(storage), *filter(None, [found.current])}):
        if snapshot := found.attempt(partial(read_snapshot, storage, id)):
            found.history.append(snapshot)
            _read_rows(snapshot, found)
    found.history.sort(key=lambda snapshot: (snapshot.id == found.current, snapshot.made_current), reverse=True)

    def read(path: str) -> Shard | None:
        return found.attempt(partial(read_shard, storage, path, None, whole=False))

    found.shards += filter(None, storage.each(read, shard_paths(storage)))
    return found


def _read_rows(snapshot: Snapshot, found: Inventory) -> None:
    try:
        _confirmed(lambda: snapshot.rows.table())
    except CorruptCacheError as error:
        found.incomplete[snapshot.id] = to_keep(error)
        # No build brings back what an older snapshot lacks, and the cache is whole without it.
        if error._kind != "missing" or snapshot.id == found.current:
            found.add_fault(error)


def _confirmed(read: Callable[[], _Out]) -> _Out:
    """Bytes can be spoilt on their way here, so one failed checksum does not condemn a file."""
    with suppress(CorruptCacheError):
        return read()
    return read()


def encoders_of(snapshots: Iterable[Snapshot]) -> list[tuple[Snapshot, EncoderRecord]]:
    """One for each index, which snapshots with the same keys share."""
    by_keys = {record.keys: (snapshot, record) for snapshot in snapshots for record in snapshot.content.encoders}
    return list(by_keys.values())


def rewrite_indexes(
    storage: Storage, encoders: Sequence[tuple[Snapshot, EncoderRecord]], shards: list[Shard], going: Collection[str]
) -> None:
    """Point these encoders' indexes at these shards. `going` are the files that are about to be deleted.

    A snapshot that lacks entries keeps its index, since they may yet arrive, unless that names such a file.
    """
    key_indexes = {
        fingerprint: KeyIndex(shard for shard in shards if shard.fingerprint == fingerprint)
        for fingerprint in {record.fingerprint for _, record in encoders}
    }
    for snapshot, record in encoders:
        entries = key_indexes[record.fingerprint].find(snapshot.keys(record))
        if entries.min() >= 0:
            write_index(storage, record.keys, make_index(record.name, key_indexes[record.fingerprint], entries))
        elif index_path(record.keys) in going or any(path in going for path in _indexed_shards(storage, record)):
            storage.delete_unless_busy(index_path(record.keys))


def _indexed_shards(storage: Storage, record: EncoderRecord) -> list[str]:
    with suppress(CorruptCacheError):
        return [path for path, _ in read_index(storage, record.keys, record.slots).shards]
    return []
