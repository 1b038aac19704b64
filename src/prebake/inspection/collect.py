"""`prebake gc`: compacting shards, and deleting what no snapshot needs."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import xxhash

from prebake.errors import CorruptCacheError, whole_number
from prebake.inspection.inventory import Inventory, rewrite_indexes, take_inventory
from prebake.inspection.sweep import Sweep, plan_sweep, snapshot_keys
from prebake.store.beacons import NOTE, alone
from prebake.store.catalog import key_array
from prebake.store.copying import read_entry, rewrite
from prebake.store.destination import require_cache
from prebake.store.documents import DIGEST, damaged
from prebake.store.index import checked_body, index_path
from prebake.store.locate import storage_at
from prebake.store.parts import part_path
from prebake.store.snapshot import Snapshot, snapshot_path
from prebake.store.storage import TEMPORARY, PathLike, Storage

# Without this list, what a dropped snapshot leaves in a shard would pass for an unfinished build's work.
DROPPED = "snapshots/dropped.bin"
_SIDE_FILES = {"index": "safetensors", "snapshots/parts": "arrow", TEMPORARY: "partial"}


@dataclass(frozen=True)
class Collection:
    dry_run: bool
    freed_bytes: int
    shards_rewritten: int
    snapshots_dropped: list[str]
    snapshots_kept: list[str]
    old_snapshot_bytes: int  # that --keep 1 would free besides
    unfinished_bytes: int  # that --unfinished would


def collect(cache: PathLike, keep: int | None = None, unfinished: bool = False, dry_run: bool = False) -> Collection:
    storage = storage_at(cache)
    storage.require_listing("collect its garbage")
    storage.distrust_copies()
    require_cache(storage)
    keep = None if keep is None else whole_number("--keep", keep)
    with nullcontext() if dry_run else alone(storage):
        inventory = take_inventory(storage)
        for shard in inventory.shards:
            if storage.size(shard.path) != shard.size:
                inventory.damage[shard.path] = "it has the wrong size"
        # What a damaged snapshot needs is unknown, and a damaged shard may hold the only other copy.
        for path, cause in inventory.damage.items():
            raise damaged(storage, path, f"{cause}, so nothing was collected")
        sweep, files, freed = _plan(storage, inventory, keep, unfinished)
        further = [_plan(storage, inventory, *more)[2] - freed for more in ((1, unfinished), (keep, True))]
        kept = inventory.snapshots[:keep]
        if not dry_run:
            _carry_out(storage, inventory, kept, sweep, files)
    ids = [snapshot.id for snapshot in inventory.snapshots]
    rewritten = sum(len(group.shards) for group in sweep.groups)
    return Collection(
        dry_run, freed, rewritten, ids[len(kept) :], ids[: len(kept)], *(max(each, 0) for each in further)
    )


def _plan(storage: Storage, inventory: Inventory, keep: int | None, unfinished: bool) -> tuple[Sweep, list[str], int]:
    kept = inventory.snapshots[:keep]
    going = inventory.snapshots[len(kept) :]
    dropped = None if unfinished else key_array(_read_dropped(storage) + snapshot_keys(going))
    sweep = plan_sweep(inventory.shards, key_array(snapshot_keys(kept)), dropped)
    files = [snapshot_path(snapshot.id) for snapshot in going] + _unused(storage, kept)
    return sweep, files, sweep.freed + sum(map(storage.size, files))


def _unused(storage: Storage, kept: Sequence[Snapshot]) -> list[str]:
    used = {part_path(snapshot.notes.problems) for snapshot in kept}
    used |= {part_path(part.digest) for snapshot in kept for part in snapshot.content.parts}
    used |= {index_path(record.keys) for snapshot in kept for record in snapshot.content.encoders}
    return [
        path
        for folder, extension in _SIDE_FILES.items()
        for name in storage.names(folder)
        if re.fullmatch(rf"{DIGEST}\.{extension}", name) or (name.startswith("committed") and NOTE.fullmatch(name))
        if (path := f"{folder}/{name}") not in used and storage.is_file(path)
    ]


def _read_dropped(storage: Storage) -> bytes:
    with suppress(FileNotFoundError, CorruptCacheError, ValueError):
        keys = bytes(checked_body(storage.read(DROPPED)))
        return keys[: len(keys) // 16 * 16]
    return b""


def _carry_out(storage: Storage, inventory: Inventory, kept: list[Snapshot], sweep: Sweep, files: list[str]) -> None:
    """In an order that leaves every remaining snapshot whole at every moment."""
    for place in sweep.originals:
        read_entry(storage, *place)
    old = {shard.path for group in sweep.groups for shard in group.shards}
    new = [shard for group in sweep.groups for shard in rewrite(storage, group.shards[0], group.places, group.rejected)]
    if sweep.dead:
        storage.ensure(DROPPED, sweep.dead + xxhash.xxh3_128_digest(sweep.dead))
    for path in files:
        storage.delete(path)
    remaining = [shard for shard in inventory.shards if shard.path not in old] + new
    rewrite_indexes(storage, kept, remaining)
    for path in sorted(old - {shard.path for shard in new}):
        storage.delete(path)
    left = plan_sweep(remaining, key_array(snapshot_keys(kept)), key_array(sweep.dead)).dead
    if left:
        storage.ensure(DROPPED, left + xxhash.xxh3_128_digest(left))
    else:
        storage.delete(DROPPED)
