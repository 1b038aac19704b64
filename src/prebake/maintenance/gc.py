"""`prebake gc`: deleting what no snapshot needs, and compacting shards."""

import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from prebake.errors import CorruptCacheError, listed, printable, whole_number
from prebake.maintenance.compact import Compactor, if_room
from prebake.maintenance.dropped import Dropped, drop_snapshot, gone_path, read_dropped, write_dropped
from prebake.maintenance.inventory import Inventory, take_inventory
from prebake.maintenance.sweep import Sweep, plan_sweep, snapshot_keys
from prebake.store.format.documents import DIGEST, damaged, parsing
from prebake.store.format.index import index_path, key_array, key_bytes, positions
from prebake.store.format.parts import part_path
from prebake.store.format.recognition import require_cache
from prebake.store.format.shard import Shard
from prebake.store.format.snapshot import Snapshot, snapshot_path
from prebake.store.format.writer import read_entry
from prebake.store.storage.base import MANIFEST, TEMPORARY, PathLike, Storage
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import NOTE, alone, despite_writers

_SIDE_FILES = {"index": "safetensors", "snapshots/parts": "arrow", TEMPORARY: "partial"}
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Collection:
    dry_run: bool
    freed_bytes: int
    shards_rewritten: int
    snapshots_dropped: list[str]
    snapshots_kept: list[str]
    old_snapshot_bytes: int  # that --keep 1 would free besides
    unfinished_bytes: int  # that --unfinished would
    columns_lost: list[str]  # that only the dropped snapshots have
    shards_left: int = 0  # that the disk had no room to compact


@dataclass(frozen=True)
class _Plan:
    inventory: Inventory
    kept: list[Snapshot]
    going: list[Snapshot]
    sweep: Sweep
    unused: list[str]  # side files that can go as soon as the snapshots have
    keyed: list[str]  # files that know the dropped keys, and stay until those are listed
    freed: int


def collect(cache: PathLike, keep: int | None = None, unfinished: bool = False, dry_run: bool = False) -> Collection:
    storage = storage_at(cache)
    storage.require_listing("collect its garbage")
    storage.distrust_copies()
    require_cache(storage)
    keep = None if keep is None else whole_number("--keep", keep)
    if dry_run:
        return despite_writers(lambda: _foresee(storage, keep, unfinished, dry_run=True)[1])
    with alone(storage):
        plan, collection = _foresee(storage, keep, unfinished, dry_run=False)
        if lost := collection.columns_lost:
            names = listed(lost, len(lost))
            _log.warning("%s: about to lose these columns for good: %s", printable(storage.label), names)
        return _carry_out(storage, plan, collection)


def _foresee(storage: Storage, keep: int | None, unfinished: bool, dry_run: bool) -> tuple[_Plan, Collection]:
    inventory = take_inventory(storage)
    if dry_run and MANIFEST in inventory.faults and inventory.faults[MANIFEST].kind == "missing":
        del inventory.faults[MANIFEST]
        _log.warning(
            "%s is missing. Unless a first build is just committing, run `prebake verify --repair`.",
            printable(storage.describe(MANIFEST)),
        )
    _require_whole(storage, inventory, keep)
    plan_for = partial(_plan, storage, inventory, read_dropped(storage))
    plan = plan_for(keep, unfinished)
    return plan, Collection(
        dry_run=dry_run,
        freed_bytes=plan.freed,
        shards_rewritten=sum(len(group.shards) for group in plan.sweep.groups),
        snapshots_dropped=[snapshot.id for snapshot in plan.going],
        snapshots_kept=[snapshot.id for snapshot in plan.kept],
        old_snapshot_bytes=max(plan_for(1, unfinished).freed - plan.freed, 0),
        unfinished_bytes=max(plan_for(keep, True).freed - plan.freed, 0),
        columns_lost=sorted(_columns(plan.going) - _columns(plan.kept)),
    )


def _require_whole(storage: Storage, inventory: Inventory, keep: int | None) -> None:
    """What a damaged snapshot needs is unknown, and a damaged shard may hold the only other copy."""
    for path, fault in inventory.faults.items():
        raise damaged(storage, path, f"{fault.cause}, so nothing was collected", fault.kind)
    for shard in inventory.shards:
        with parsing(storage, shard.path):
            if storage.size(shard.path) != shard.size:
                raise damaged(storage, shard.path, "it has the wrong size, so nothing was collected")
    for newer, snapshot in enumerate(inventory.history[:keep]):
        if snapshot.id in inventory.incomplete:
            raise CorruptCacheError(
                f"{storage.label}: the snapshot {snapshot.id[:12]} lacks {inventory.incomplete[snapshot.id].file}, "
                "so nothing was collected. If the cache is being copied, let the copy finish. "
                f"If not, `gc --keep {max(newer, 1)}` drops that snapshot and all older ones."
            )


def _columns(snapshots: Sequence[Snapshot]) -> set[str]:
    names = {column.name for snapshot in snapshots for column in snapshot.content.columns}
    names |= {name for snapshot in snapshots for name in snapshot.content.metadata}
    if any(snapshot.content.classes for snapshot in snapshots):
        names.add("label")
    return names


def _plan(storage: Storage, inventory: Inventory, dropped: Dropped, keep: int | None, unfinished: bool) -> _Plan:
    kept = inventory.history[:keep]
    going = inventory.history[len(kept) :]
    live, dying = (
        snapshot_keys([snapshot for snapshot in some if snapshot.id not in inventory.incomplete])
        for some in (kept, going)
    )
    sweep = plan_sweep(inventory.shards, key_array(live), None if unfinished else key_array(dropped.keys + dying))
    used = _side_files(kept)
    unused = set(_stored_side_files(storage)) - used
    keyed = dropped.files | {gone_path(snapshot.id) for snapshot in going}
    keyed |= {part_path(part.digest) for snapshot in going for part in snapshot.content.parts}
    keyed -= used
    freed = sweep.freed + _size(storage, unused | keyed | {snapshot_path(snapshot.id) for snapshot in going})
    return _Plan(inventory, kept, going, sweep, sorted(unused - keyed), sorted(keyed), freed)


def _size(storage: Storage, paths: Iterable[str]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += storage.size(path)
    return total


def _side_files(snapshots: Sequence[Snapshot]) -> set[str]:
    paths = {part_path(snapshot.notes.problems) for snapshot in snapshots}
    paths |= {part_path(part.digest) for snapshot in snapshots for part in snapshot.content.parts}
    return paths | {index_path(record.keys) for snapshot in snapshots for record in snapshot.content.encoders}


def _stored_side_files(storage: Storage) -> list[str]:
    return [
        path
        for folder, extension in _SIDE_FILES.items()
        for name in storage.names(folder)
        if re.fullmatch(rf"{DIGEST}\.{extension}", name) or (name.startswith("committed") and NOTE.fullmatch(name))
        if storage.is_file(path := f"{folder}/{name}")
    ]


def _carry_out(storage: Storage, plan: _Plan, foreseen: Collection) -> Collection:
    """What needs no room comes first. Every remaining snapshot is whole at every moment."""
    sweep = plan.sweep
    for place in sweep.originals:
        read_entry(storage, *place)
    for snapshot in plan.going:
        drop_snapshot(storage, snapshot.id)
    for path in [*plan.unused, *sorted(sweep.spent)]:
        storage.delete(path)
    shards = [shard for shard in plan.inventory.shards if shard.path not in sweep.spent]
    _list_dropped(storage, plan, shards)
    compactor = Compactor(storage, plan.kept, shards)
    left = compactor.compact(sweep.groups)
    _list_dropped(storage, plan, list(compactor.shards.values()))
    unfreed = sum(group.freed_bytes for group in left) + _size(storage, plan.keyed)
    return replace(
        foreseen,
        freed_bytes=foreseen.freed_bytes - unfreed,
        shards_rewritten=foreseen.shards_rewritten - len(left),
        shards_left=len(left),
    )


def _list_dropped(storage: Storage, plan: _Plan, shards: Sequence[Shard]) -> None:
    """Record the dead keys that these shards still hold, if there is room."""
    stored = key_array(b"".join(shard.keys.tobytes() for shard in shards))
    dead = stored.filter(positions(stored, key_array(plan.sweep.dead)) >= 0)
    if if_room(partial(write_dropped, storage, key_bytes(dead))):
        for path in plan.keyed:
            storage.delete(path)
