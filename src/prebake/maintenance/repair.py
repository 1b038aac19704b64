"""Keeping all that is good of a damaged cache, so that the next build encodes only the rest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from prebake.errors import CorruptCacheError, counted
from prebake.maintenance.inventory import Inventory, encoders_of, rewrite_indexes
from prebake.maintenance.verify import Findings, Verdict, examine
from prebake.store.claim import claim
from prebake.store.format.documents import write_document
from prebake.store.format.index import index_path, key_bytes, read_index
from prebake.store.format.parts import part_path, write_problems
from prebake.store.format.recognition import require_cache
from prebake.store.format.schema import EncoderRecord
from prebake.store.format.shard import SHARD_PATH, FieldTable, Shard
from prebake.store.format.snapshot import Snapshot, cache_format, save_snapshot
from prebake.store.format.writer import good_entries, rewrite
from prebake.store.storage.base import BUILD_RECORD, MANIFEST, PathLike, Storage
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import alone


def verify(cache: PathLike, repair: bool = False) -> Verdict:
    storage = storage_at(cache)
    storage.require_listing("verify it")
    storage.distrust_copies()
    require_cache(storage)
    if not repair:
        # Checking takes no lock, so that a read-only cache can be checked. A gc may move files meanwhile.
        with suppress(FileNotFoundError):  # which a dropped snapshot is too
            before = storage.changes()
            verdict = examine(storage).verdict
            if verdict.ok or storage.changes() == before:
                return verdict
    with alone(storage):
        findings = examine(storage)
        if not repair or not (findings.inventory.faults or findings.verdict.rows):
            return findings.verdict
        done, busy = _repair(storage, findings)
        return replace(examine(storage).verdict, repaired=sorted(done.items()), busy=busy)


def _repair(storage: Storage, findings: Findings) -> tuple[dict[str, str], list[str]]:
    """Only a file that fails its checksum is replaced or deleted, and what is good of it is written first.

    Returns what was done to each file, and the files that were too busy to delete.
    """
    inventory, done = findings.inventory, {}
    proven = {path for path, fault in inventory.faults.items() if fault._kind == "damaged"}
    indexes = {path for path in inventory.faults if path.startswith("index/")}  # which the shards can disprove
    shards = [shard for shard in inventory.shards if shard.path not in proven]
    for path in filter(SHARD_PATH.fullmatch, sorted(proven)):
        saved = [shard for view in _views(storage, path, findings) for shard in _salvage(storage, view)]
        done[path] = f"kept {counted(sum(len(shard.keys) for shard in saved), 'good entry', 'good entries')}"
        shards += saved
    rewritten = {shard.path for shard in shards} | {MANIFEST, BUILD_RECORD}
    rewrite_indexes(storage, _indexed_encoders(storage, inventory), shards, (proven - rewritten) | indexes)
    done |= dict.fromkeys(indexes, "made again from the shards")
    for snapshot in inventory.snapshots:
        if (path := part_path(snapshot.notes.problems)) in proven:
            notes = replace(snapshot.notes, problems=write_problems(storage, []))
            save_snapshot(replace(snapshot, notes=notes))
            rewritten.add(part_path(notes.problems))
            done[path] = "the list of problems is lost until the next build"
    if BUILD_RECORD in proven:
        claim(storage, {}, {})
        done[BUILD_RECORD] = "written anew"
    # A link to a file that is out of reach reads as missing too.
    absent = MANIFEST in inventory.faults and MANIFEST not in storage.names()
    if MANIFEST in proven or absent:
        done[MANIFEST] = _repair_manifest(storage, inventory)
    busy = []
    for path in sorted(proven - rewritten - indexes):
        if storage.delete_unless_busy(path):
            done.setdefault(path, "removed")
        else:
            busy.append(path)
            done.pop(path, None)
    return done, busy


def _indexed_encoders(storage: Storage, inventory: Inventory) -> list[tuple[Snapshot, EncoderRecord]]:
    """The newest snapshot's, and those that have an index still: one that gc has dropped stays away."""
    newest = {record.keys for _, record in encoders_of(inventory.history[:1])}
    return [
        (snapshot, record)
        for snapshot, record in encoders_of(inventory.snapshots)
        if record.keys in newest or storage.exists(index_path(record.keys))
    ]


def _repair_manifest(storage: Storage, inventory: Inventory) -> str:
    format = cache_format(storage)
    # If a snapshot is unreadable, it may be the newest, and an older one would serve stale rows.
    if not inventory.history or any(path.endswith(".json") and "/" in path for path in inventory.faults):
        write_document(storage, MANIFEST, {"snapshot": "0" * 32}, format)
        return "it is not known which snapshot was current"
    last = inventory.history[0]
    write_document(storage, MANIFEST, {"snapshot": last.id}, format)
    which = "the snapshot of the last rollback" if last.restored else "the newest snapshot"
    return f"now names {which}, {last.id[:12]}"


def _salvage(storage: Storage, shard: Shard) -> list[Shard]:
    good = good_entries(storage, shard)
    if not good.all():  # bytes can be spoilt on their way here
        good |= good_entries(storage, shard)
    return rewrite(storage, shard, ((shard, number) for number in np.flatnonzero(good).tolist()), shard.rejected)


def _views(storage: Storage, path: str, findings: Findings) -> Iterator[Shard]:
    """The shard's own table or, if that is what is damaged, as much of it as the indexes know."""
    if whole := [shard for shard in findings.inventory.shards if shard.path == path]:
        yield from whole
        return
    seen: set[bytes] = set()
    for snapshot in findings.inventory.snapshots:
        yield from _indexed(storage, path, snapshot, seen)


def _indexed(storage: Storage, path: str, snapshot: Snapshot, seen: set[bytes]) -> Iterator[Shard]:
    for record in snapshot.content.encoders:
        with suppress(CorruptCacheError):
            index = read_index(storage, record.keys, record.slots)
            numbers = [number for number, (listed, _) in enumerate(index.shards) if listed == path]
            keys = np.frombuffer(key_bytes(snapshot.keys(record)), np.uint8).reshape(-1, 16)
            found = {keys[slot].tobytes(): slot for slot in np.flatnonzero(np.isin(index.shard_ids, numbers))}
            slots = [slot for key, slot in found.items() if key not in seen]
            seen |= found.keys()
            fields = {
                name: FieldTable(
                    dtype=field.dtype,
                    shapes=field.shapes[field.shape_ids[slots]],
                    offsets=field.offsets[slots],
                    checksums=field.checksums[slots],
                )
                for name, field in index.fields.items()
            }
            yield Shard(
                path=path,
                size=0,
                fingerprint=record.fingerprint,
                about={},
                keys=keys[slots],
                notes=np.full(len(slots), "", object),
                fields=fields,
                rejected={},
            )
