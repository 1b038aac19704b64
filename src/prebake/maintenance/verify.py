"""Checking every byte of a cache, and naming the rows that damage touches."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from prebake._progress import Progress
from prebake.errors import EncoderError, counted
from prebake.maintenance.inventory import Inventory, take_inventory
from prebake.store.format.documents import damaged
from prebake.store.format.index import Index, KeyIndex, index_path, key_array, make_index, positions, read_index
from prebake.store.format.parts import part_path, read_part
from prebake.store.format.schema import EncoderRecord, prompt_id
from prebake.store.format.shard import Shard
from prebake.store.format.snapshot import Snapshot, read_build_record
from prebake.store.format.writer import good_entries
from prebake.store.storage.base import BUILD_RECORD, Storage
from prebake.store.tensor import Array

EMPTY_CAPTION = "(the empty caption)"


@dataclass
class Verdict:
    ok: bool
    snapshot: str | None  # the current one, if it can be read
    shards: int
    entries: int
    bytes: int
    damaged: list[tuple[str, str]]  # (file, cause)
    rows: list[tuple[str, str]]  # (id, encoder): entries of the current snapshot that are damaged or lost
    older: dict[str, int]  # the number of such entries in other snapshots
    repaired: list[tuple[str, str]] = field(default_factory=list)  # (file, what was done)
    busy: list[str] = field(default_factory=list)  # damaged files that a repair left, since another program holds them


@dataclass(frozen=True)
class Findings:
    inventory: Inventory
    good: Mapping[str, Array]  # by shard: whether each entry passes
    verdict: Verdict


def examine(storage: Storage) -> Findings:
    inventory = take_inventory(storage)
    good = _check_shards(storage, inventory)
    _check_small_files(storage, inventory)
    keys = key_array(b"".join(shard.keys[good[shard.path]].tobytes() for shard in inventory.shards))
    bad = key_array(b"".join(shard.keys[~good[shard.path]].tobytes() for shard in inventory.shards))
    rows, older, current = [], {}, None
    for snapshot in inventory.snapshots:
        lost = []
        for record in snapshot.content.encoders:
            wanted = snapshot.keys(record)
            lost.append((record, (positions(wanted, keys) < 0) | (positions(wanted, bad) >= 0)))
        if snapshot.id == inventory.current:
            current = snapshot.id
            rows = [(id, record.name) for record, slots in lost for id in _owners(snapshot, record, slots)]
        elif count := sum(int(slots.sum()) for _, slots in lost):
            older[snapshot.id] = count
    for snapshot in inventory.history:
        if snapshot.id in inventory.incomplete and snapshot.id != inventory.current:
            older[snapshot.id] = sum(record.slots for record in snapshot.content.encoders)
    damage = sorted((path, fault.cause) for path, fault in inventory.faults.items())
    verdict = Verdict(
        ok=bool(current) and not damage and not rows,
        snapshot=current,
        shards=len(inventory.shards),
        entries=sum(len(shard.keys) for shard in inventory.shards),
        bytes=sum(shard.size for shard in inventory.shards),
        damaged=damage,
        rows=sorted(rows),
        older=older,
    )
    return Findings(inventory, good, verdict)


def _check_shards(storage: Storage, inventory: Inventory) -> dict[str, Array]:
    good = {}
    pool = ThreadPoolExecutor(4)
    try:
        with Progress("megabytes checked", sum(shard.size >> 20 for shard in inventory.shards)) as progress:
            results = pool.map(partial(_check_shard, storage), inventory.shards)
            for shard, (passed, fault) in zip(inventory.shards, results, strict=True):
                good[shard.path] = passed
                if fault:
                    inventory.add_fault(damaged(storage, shard.path, fault))
                progress.advance(shard.size >> 20)
    finally:
        pool.shutdown(cancel_futures=True)
    return good


def _check_shard(storage: Storage, shard: Shard) -> tuple[Array, str | None]:
    good, size = good_entries(storage, shard), storage.size(shard.path)
    faults = []
    if size != shard.size:
        faults.append(f"it has {size:,} bytes and should have {shard.size:,}")
    if not good.all():
        faults.append(f"{int((~good).sum()):,} of its {counted(len(good), 'entry', 'entries')} fail")
    return good, "; ".join(faults) or None


def _check_small_files(storage: Storage, inventory: Inventory) -> None:
    """An index, the build's record or an older snapshot's list of problems may be absent, but not wrong."""
    checks: dict[str, Callable[[], object]] = {}
    if storage.exists(BUILD_RECORD):
        checks[BUILD_RECORD] = partial(read_build_record, storage)
    for snapshot in inventory.snapshots:
        problems = part_path(snapshot.notes.problems)
        if snapshot.id == inventory.current or storage.exists(problems):
            checks[problems] = partial(read_part, storage, snapshot.notes.problems)
        for record in snapshot.content.encoders:
            if storage.exists(index_path(record.keys)):
                checks[index_path(record.keys)] = partial(_check_index, snapshot, record, inventory.shards)
    for check in checks.values():
        inventory.attempt(check)


def _check_index(snapshot: Snapshot, record: EncoderRecord, shards: list[Shard]) -> None:
    """Against the shards' own tables. One that names a shard that is gone is only out of date."""
    stored = read_index(snapshot.storage, record.keys, record.slots)
    listed = dict(stored.shards)
    key_index = KeyIndex(shard for shard in shards if shard.path in listed)
    if len(key_index.shards) == len(listed):
        entries = key_index.find(snapshot.keys(record))
        with suppress(EncoderError):
            if entries.min() >= 0 and _contents(make_index(record.name, key_index, entries)) == _contents(stored):
                return
        raise damaged(snapshot.storage, index_path(record.keys), "it disagrees with the shards")


def _contents(index: Index) -> object:
    fields = {
        name: [np.asarray(value).tobytes() for value in vars(table).values()] for name, table in index.fields.items()
    }
    return index.shards, index.shard_ids.tobytes(), fields


def _owners(snapshot: Snapshot, record: EncoderRecord, lost: Array) -> list[str]:
    count = snapshot.rows.slots.count(record.varies)
    rows = np.unique(snapshot.rows.slots.locate(record.varies, np.flatnonzero(lost[:count]))[0])
    ids = snapshot.rows.take("id", rows)
    ids += map(prompt_id, np.flatnonzero(lost[count:][: len(record.prompt_keys)]).tolist())
    if record.empty_key and lost[-1]:
        ids.append(EMPTY_CAPTION)
    return ids
