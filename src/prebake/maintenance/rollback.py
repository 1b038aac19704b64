"""`prebake rollback`: making another snapshot current. Nothing is deleted."""

import logging
from dataclasses import dataclass, replace

from prebake.errors import CorruptCacheError, NotFoundError, counted, printable
from prebake.maintenance.inventory import encoders_of, rewrite_indexes
from prebake.store.format.index import read_key_indexes
from prebake.store.format.parts import read_part, write_problems
from prebake.store.format.recognition import require_cache
from prebake.store.format.shard import Shard
from prebake.store.format.snapshot import (
    Snapshot,
    current_id,
    earlier_ids,
    make_current,
    now,
    open_snapshot,
    read_snapshot,
    require_understood,
    snapshot_path,
)
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import alone

_REMEDY = (
    "If the cache is being copied, let the copy finish. "
    "If not, name another snapshot (`prebake info` lists them), or run that snapshot's build again."
)
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Rollback:
    snapshot: str  # that is current now
    was: str  # that was current. The same, if there was nothing to do
    committed: str
    rows: int
    can_undo: bool  # false if the snapshot that was current is lost


def rollback(cache: PathLike, snapshot: str | None = None) -> Rollback:
    """Make the snapshot whose id starts with `snapshot` current, or else the one before the current one."""
    storage = storage_at(cache)
    storage.require_listing("roll it back")
    storage.distrust_copies()
    require_cache(storage)
    with alone(storage):
        require_understood(storage)
        was = current_id(storage)
        target = _one_back(storage, was) if snapshot is None else open_snapshot(storage, snapshot)
        _require_rows(target)
        rewrite_indexes(storage, encoders_of([target]), _shards_of(target), going=())
        if target.id != was:
            make_current(replace(_with_problems(target), restored=now()))
        return Rollback(target.id, was, target.committed, len(target.rows), storage.exists(snapshot_path(was)))


def _one_back(storage: Storage, current: str) -> Snapshot:
    """With the rest of the way back, so that the next rollback goes on from there."""
    try:
        way_back = earlier_ids(read_snapshot(storage, current))
    except CorruptCacheError as error:
        raise CorruptCacheError(
            f"{storage.label}: the current snapshot cannot be read, so the one before it is not known. "
            "Name one of those in its folder snapshots/, or run `prebake verify --repair` and then the build."
        ) from error
    if not way_back:
        raise NotFoundError(
            f"{storage.label}: there is no snapshot before {current[:12]}: it is the first, or `gc --keep` has "
            "dropped the earlier ones. `prebake info` lists those that can be named."
        )
    return replace(read_snapshot(storage, way_back[0]), earlier=way_back[1:])


def _require_rows(target: Snapshot) -> None:
    try:
        target.rows.table()
    except CorruptCacheError as error:
        raise _refusal(target, f"its rows ({error.file}: {error.cause})") from error


def _shards_of(target: Snapshot) -> list[Shard]:
    """Of its encoders. Raises unless their tables list all its entries; checking every byte is `verify`'s job."""
    records = target.content.encoders
    key_indexes, _ = read_key_indexes(target.storage, {record.fingerprint for record in records})
    for record in records:
        entries = key_indexes[record.fingerprint].find(target.keys(record))
        if lost := int((entries < 0).sum()):
            raise _refusal(target, f"{counted(lost, 'entry', 'entries')} of {record.name}")
    return [shard for key_index in key_indexes.values() for shard in key_index.shards]


def _refusal(target: Snapshot, lacked: str) -> CorruptCacheError:
    return CorruptCacheError(
        f"{target.storage.label}: the snapshot {target.id[:12]} lacks {lacked}, so nothing was changed. {_REMEDY}"
    )


def _with_problems(target: Snapshot) -> Snapshot:
    """An older snapshot may lack its list of problems, but the current one must have one."""
    storage = target.storage
    try:
        read_part(storage, target.notes.problems)
    except CorruptCacheError:
        _log.warning("%s: this snapshot's list of problems is lost until the next build.", printable(storage.label))
        return replace(target, notes=replace(target.notes, problems=write_problems(storage, [])))
    return target
