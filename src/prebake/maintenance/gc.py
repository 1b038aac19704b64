"""`prebake gc`: deleting what no snapshot needs, and compacting shards.

`collect` plans from an inventory, with `plan_sweep` choosing the shards, and then carries the plan out.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import xxhash

from prebake.errors import CorruptCacheError, StorageError, listed, printable, whole_number
from prebake.maintenance.inventory import Inventory, encoders_of, rewrite_indexes, take_inventory
from prebake.store.format.documents import DIGEST, MismatchError, damaged, parsing
from prebake.store.format.index import Keys, checked_body, index_path, key_array, key_bytes, positions
from prebake.store.format.parts import Rows, part_path
from prebake.store.format.recognition import PARTIAL, require_cache
from prebake.store.format.shard import Shard, shard_paths
from prebake.store.format.snapshot import Snapshot, read_description, snapshot_path
from prebake.store.format.writer import Place, read_entry, rewrite, shard_entry_bytes
from prebake.store.storage.base import MANIFEST, TEMPORARY, PathLike, Storage, is_full
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import NOTE, alone, despite_writers
from prebake.store.tensor import Array

_SIDE_FILES = {
    "index": re.compile(rf"{DIGEST}\.safetensors"),
    "snapshots/parts": re.compile(rf"{DIGEST}\.arrow"),
    TEMPORARY: PARTIAL,
}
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
    rolled_back: list[str] = field(default_factory=list)  # those of the dropped that are newer than the current one
    busy: list[str] = field(default_factory=list)  # files that another program holds, which the next gc deletes


@dataclass(frozen=True)
class _Plan:
    inventory: Inventory
    kept: list[Snapshot]
    indexed: list[Snapshot]  # those of `kept` that keep their indexes
    going: list[Snapshot]
    sweep: "Sweep"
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
    if dry_run and MANIFEST in inventory.faults and inventory.faults[MANIFEST]._kind == "missing":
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
        rolled_back=[snapshot.id for snapshot in plan.going if snapshot.committed > plan.kept[0].committed],
    )


def _require_whole(storage: Storage, inventory: Inventory, keep: int | None) -> None:
    """What a damaged snapshot needs is unknown, and a damaged shard may hold the only other copy."""
    for path, fault in inventory.faults.items():
        raise damaged(storage, path, f"{fault.cause}, so nothing was collected", fault._kind)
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


def _plan(storage: Storage, inventory: Inventory, dropped: "Dropped", keep: int | None, unfinished: bool) -> _Plan:
    kept = inventory.history[:keep]
    going = inventory.history[len(kept) :]
    live = snapshot_keys([snapshot for snapshot in kept if snapshot.id not in inventory.incomplete])
    dying = snapshot_keys([snapshot for snapshot in going if snapshot.id not in inventory.incomplete])
    sweep = plan_sweep(inventory.shards, key_array(live), None if unfinished else key_array(dropped.keys + dying))
    # An index can be made again from the shards, so an old snapshot keeps its own only if --keep asks for it.
    indexed = kept[:1] if keep is None else kept
    used = _part_files(kept) | {index_path(record.keys) for _, record in encoders_of(indexed)}
    unused = set(_stored_side_files(storage)) - used
    keyed = dropped.files | {gone_path(snapshot.id) for snapshot in going}
    keyed |= {part_path(part.digest) for snapshot in going for part in snapshot.content.parts}
    keyed -= used
    freed = sweep.freed + _size(storage, unused | keyed | {snapshot_path(snapshot.id) for snapshot in going})
    return _Plan(
        inventory=inventory,
        kept=kept,
        indexed=indexed,
        going=going,
        sweep=sweep,
        unused=sorted(unused - keyed),
        keyed=sorted(keyed),
        freed=freed,
    )


def _size(storage: Storage, paths: Iterable[str]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += storage.size(path)
    return total


def _part_files(snapshots: Sequence[Snapshot]) -> set[str]:
    paths = {part_path(snapshot.notes.problems) for snapshot in snapshots}
    return paths | {part_path(part.digest) for snapshot in snapshots for part in snapshot.content.parts}


def _stored_side_files(storage: Storage) -> list[str]:
    paths = []
    for folder, pattern in _SIDE_FILES.items():
        for name in storage.names(folder):
            ours = pattern.fullmatch(name) or (name.startswith("committed") and NOTE.fullmatch(name))
            if ours and storage.is_file(f"{folder}/{name}"):
                paths.append(f"{folder}/{name}")
    return paths


def _carry_out(storage: Storage, plan: _Plan, foreseen: Collection) -> Collection:
    """What needs no room comes first. Every remaining snapshot is whole at every moment."""
    sweep = plan.sweep
    for place in sweep.originals:
        read_entry(storage, *place)
    for snapshot in plan.going:
        snapshot.unmap()
        drop_snapshot(storage, snapshot.id)
    busy = _delete(storage, [*plan.unused, *sorted(sweep.spent)])
    shards = [shard for shard in plan.inventory.shards if shard.path not in sweep.spent]
    undeleted = [shard for shard in plan.inventory.shards if shard.path in busy]
    _list_dropped(storage, plan, shards + undeleted)
    compactor = Compactor(storage, plan.indexed, shards)
    left = compactor.compact(sweep.groups)
    busy |= {shard.path for shard in compactor.busy}
    busy |= _list_dropped(storage, plan, [*compactor.shards.values(), *compactor.busy, *undeleted])
    unfreed = sum(group.freed_bytes for group in left) + _size(storage, {*plan.keyed, *busy})
    return replace(
        foreseen,
        freed_bytes=max(foreseen.freed_bytes - unfreed, 0),
        shards_rewritten=foreseen.shards_rewritten - len(left),
        shards_left=len(left),
        busy=sorted(busy),
    )


def _delete(storage: Storage, paths: Iterable[str]) -> set[str]:
    """Returns those that are busy."""
    return {path for path in paths if not storage.delete_unless_busy(path)}


def _list_dropped(storage: Storage, plan: _Plan, shards: Sequence[Shard]) -> set[str]:
    """Record the dead keys that these shards still hold, if there is room, and delete the files that knew them.

    Returns those that are busy.
    """
    stored = key_array(b"".join(shard.keys.tobytes() for shard in shards))
    dead = stored.filter(positions(stored, key_array(plan.sweep.dead)) >= 0)
    if if_room(partial(write_dropped, storage, key_bytes(dead))):
        return _delete(storage, plan.keyed)
    return set()


SMALL_SHARD = 32 << 20


@dataclass(frozen=True)
class Group:
    """Shards that are replaced together."""

    shards: list[Shard]
    places: list[Place]  # the entries to carry over, in the order of the rows
    rejected: dict[bytes, str]

    @cached_property
    def carried_bytes(self) -> int:
        sizes = {shard.path: shard_entry_bytes(shard).tolist() for shard in self.shards}
        return int(sum(sizes[shard.path][number] for shard, number in self.places))

    @property
    def freed_bytes(self) -> int:
        return sum(shard.size for shard in self.shards) - self.carried_bytes


@dataclass(frozen=True)
class Sweep:
    """What would be rewritten and deleted: a pure function of the shards' tables."""

    groups: list[Group]
    originals: list[Place]  # entries that stay where they are, and whose copies go
    dead: bytes  # every key that is stored and may go, whether or not its shard is worth rewriting now
    spent: set[str]  # the groups' shards that hold only dead entries, and so need only deleting

    @property
    def freed(self) -> int:
        return sum(group.freed_bytes for group in self.groups)


def snapshot_keys(snapshots: Sequence[Snapshot]) -> bytes:
    return b"".join(key_bytes(snapshot.keys(record)) for snapshot, record in encoders_of(snapshots))


def plan_sweep(shards: Sequence[Shard], live: Keys, dropped: Keys | None) -> Sweep:
    """Of the entries that are not `live`, the `dropped` may go; or all, if that is None."""
    shards = sorted(shards, key=lambda shard: (-shard.size, shard.path))
    keys = key_array(b"".join(shard.keys.tobytes() for shard in shards))
    starts = np.cumsum([0, *(len(shard.keys) for shard in shards)])
    order, firsts = positions(keys, live), positions(keys, keys)
    dead = order < 0
    if dropped is not None:
        dead &= positions(keys, dropped) >= 0
    kept = ~dead & (firsts == np.arange(len(keys)))
    spans = {shard.path: np.arange(start, stop) for shard, start, stop in zip(shards, starts, starts[1:], strict=False)}
    in_use = {shard.fingerprint for shard in shards if kept[spans[shard.path]].any()}

    def places(numbers: Array) -> list[Place]:
        homes = np.searchsorted(starts, numbers, "right") - 1
        return [
            (shards[home], number)
            for home, number in zip(homes.tolist(), (numbers - starts[homes]).tolist(), strict=True)
        ]

    groups, moved = [], np.zeros(len(keys), bool)
    for chosen in _worth_rewriting(shards, {path: kept[span] for path, span in spans.items()}, in_use):
        numbers = np.concatenate([spans[shard.path] for shard in chosen])
        moved[numbers] = True
        numbers = numbers[kept[numbers]]
        numbers = numbers[np.argsort(order[numbers].astype(np.uint64), kind="stable")]  # -1 sorts last
        rejected = {key: why for shard in chosen for key, why in shard.rejected.items() if shard.fingerprint in in_use}
        groups.append(Group(chosen, places(numbers), rejected))
    copies = moved & ~dead & ~kept
    spent = {path for path, span in spans.items() if len(span) and dead[span].all()}
    return Sweep(groups, places(np.unique(firsts[copies])), key_bytes(keys.filter(dead)), spent)


def _worth_rewriting(shards: Sequence[Shard], kept: dict[str, Array], in_use: set[str]) -> list[list[Shard]]:
    alike: dict[str, list[tuple[Shard, bool]]] = defaultdict(list)
    for shard in shards:
        sizes = shard_entry_bytes(shard)
        mostly_dead = shard.fingerprint not in in_use or 2 * sizes[~kept[shard.path]].sum() >= max(sizes.sum(), 1)
        if mostly_dead or shard.size < SMALL_SHARD:
            layout = sorted((name, table.dtype, table.shapes.shape[1]) for name, table in shard.fields.items())
            alike[repr((shard.fingerprint, shard.about, layout))].append(
                (shard, mostly_dead or not kept[shard.path].all())
            )
    return [[shard for shard, _ in some] for some in alike.values() if len(some) > 1 or some[0][1]]


def if_room(write: Callable[[], object]) -> bool:
    """Whether `write` went through. Any failure but a full disk is raised."""
    try:
        write()
    except StorageError as error:
        if not is_full(error):
            raise
        return False
    return True


class Compactor:
    """Replaces shards by fewer and smaller ones, as far as the disk has room, and points `snapshots` at them.

    An entry is always written to its new shard before its old one is deleted.
    """

    def __init__(self, storage: Storage, snapshots: Sequence[Snapshot], shards: Sequence[Shard]) -> None:
        self._storage = storage
        self._snapshots = snapshots
        self.shards = {shard.path: shard for shard in shards}  # those on the disk
        self.busy: list[Shard] = []  # and those that were replaced, but could not be deleted

    def compact(self, groups: Sequence[Group]) -> list[Group]:
        """Returns what there was no room to rewrite, one group for each shard."""
        left: list[Group] = []
        going = {shard.path for group in groups for shard in group.shards}
        new = self._write(groups)
        if new is None:
            left = self._one_by_one(groups)
        else:
            shards = {path: shard for path, shard in self.shards.items() if path not in going} | new
            indexed = self._index(list(shards.values()), going)
            self._replace(going, new)
            if indexed:
                return []
        # A reader that finds an index out of date goes to the shards, so this may fail too.
        self._index(list(self.shards.values()), going - self.shards.keys())
        return left

    def _one_by_one(self, groups: Sequence[Group]) -> list[Group]:
        """The one that needs least room goes first, and each makes room for the next."""
        singles = [single for group in groups for single in _singles(group) if single.shards[0].path in self.shards]
        singles.sort(key=lambda single: single.carried_bytes)
        left, full = [], False
        for single in singles:
            (shard,) = single.shards
            frees_nothing = len(single.places) == len(shard.keys)
            new = None if full or frees_nothing else self._write([single])
            if new is None:
                left.append(single)
                full |= not frees_nothing
            else:
                self._replace({shard.path}, new)
        return left

    def _write(self, groups: Sequence[Group]) -> dict[str, Shard] | None:
        """The new shards, or None, with nothing left behind, if they do not all fit."""
        before = set(shard_paths(self._storage))
        new: list[Shard] = []

        def write() -> None:
            for group in groups:
                new.extend(rewrite(self._storage, group.shards[0], group.places, group.rejected))

        if if_room(write):
            return {shard.path: shard for shard in new}
        for path in set(shard_paths(self._storage)) - before:
            self._storage.delete(path)
        return None

    def _index(self, shards: list[Shard], going: set[str]) -> bool:
        return if_room(lambda: rewrite_indexes(self._storage, encoders_of(self._snapshots), shards, going))

    def _replace(self, going: set[str], new: dict[str, Shard]) -> None:
        for path in sorted(going - new.keys()):
            shard = self.shards.pop(path, None)
            if shard and not self._storage.delete_unless_busy(path):
                self.busy.append(shard)
        self.shards |= new


def _singles(group: Group) -> list[Group]:
    places: dict[str, list[Place]] = defaultdict(list)
    for shard, number in group.places:
        places[shard.path].append((shard, number))
    return [
        Group([shard], places[shard.path], {key: why for key, why in shard.rejected.items() if key in group.rejected})
        for shard in group.shards
    ]


DROPPED = "snapshots/dropped.bin"


@dataclass(frozen=True)
class Dropped:
    """What dropped snapshots left in the shards, which would otherwise pass for an unfinished build's work.

    A snapshot is dropped by a rename, which a full disk allows. Its file and rows then stay until there is room to
    write its keys to the list.
    """

    keys: bytes
    files: set[str]  # of snapshots whose keys are not in the list yet


def gone_path(id: str) -> str:
    return f"snapshots/{id}.gone"


def drop_snapshot(storage: Storage, id: str) -> None:
    try:
        storage.rename(snapshot_path(id), gone_path(id))
    except StorageError as error:
        if not is_full(error) and not storage.exists(gone_path(id)):
            raise
        storage.delete(snapshot_path(id))


def read_dropped(storage: Storage) -> Dropped:
    keys, files = b"", set()
    with suppress(FileNotFoundError, MismatchError):
        body = bytes(checked_body(storage.read(DROPPED)))
        keys = body[: len(body) // 16 * 16]
    for id in (name[:32] for name in storage.names("snapshots") if re.fullmatch(rf"{DIGEST}\.gone", name)):
        files.add(gone_path(id))
        with suppress(CorruptCacheError):
            content = read_description(storage, id, gone_path(id)).content
            rows = Rows(storage, content, require=lambda: None)
            keys += b"".join(key_bytes(rows.keys(record)) for record in content.encoders)
            files |= {part_path(part.digest) for part in content.parts}
    return Dropped(keys, files)


def write_dropped(storage: Storage, keys: bytes) -> None:
    if keys:
        storage.ensure(DROPPED, keys + xxhash.xxh3_128_digest(keys))
    else:
        storage.delete(DROPPED)
