"""A cache's description, from its snapshots and file sizes alone."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prebake.errors import CorruptCacheError
from prebake.store.format.shard import shard_paths
from prebake.store.format.snapshot import (
    current_id,
    open_snapshot,
    read_manifest,
    read_snapshot,
    snapshot_ids,
    snapshot_path,
)
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import despite_writers


def describe(cache: PathLike, snapshot: str | None = None) -> dict[str, Any]:
    """Of the current snapshot, or of the one whose id starts with `snapshot`."""
    storage = storage_at(cache)
    return despite_writers(lambda: _describe(storage, snapshot))


def _describe(storage: Storage, prefix: str | None) -> dict[str, Any]:
    snapshot = open_snapshot(storage, prefix)
    current = snapshot.id if prefix is None else current_id(storage)
    content = snapshot.content
    notes = snapshot.notes
    sizes: dict[str, int] = {}
    encoders = []
    for record in content.encoders:
        shards = dict(snapshot.index(record).shards)
        sizes |= shards
        described = {"name": record.name, "model": notes.origins.get(record.name), "fingerprint": record.fingerprint}
        encoders.append(described | {"settings": record.identity, "shards": len(shards), "bytes": sum(shards.values())})
    if storage.lists:  # an index may name shards that a gc has replaced
        sizes = _shard_sizes(storage, sizes)
    tools = {record.name: record.identity.get("imported") for record in content.encoders}
    return {
        "format": read_manifest(storage).format,
        "snapshot": snapshot.id,
        "current": current,
        "rows": len(snapshot.rows),
        "splits": content.split_sizes(),
        "captions": content.drawn_captions if content.captioned else 0,
        "prompts": content.prompts,
        "recipe": content.recipe,
        "encoders": encoders,
        "columns": [asdict(column) | {"imported": tools[column.encoder]} for column in content.columns],
        "buckets": [asdict(bucket) for bucket in content.buckets],
        "classes": content.classes,
        "metadata": content.metadata,
        "rejected": notes.rejected,
        "warnings": notes.warnings,
        "shards": len(sizes),
        "bytes": sum(sizes.values()),
        "snapshots": _history(storage, {snapshot.id, current}),
    }


def _shard_sizes(storage: Storage, known: dict[str, int]) -> dict[str, int]:
    sizes = {}
    for path in shard_paths(storage):
        with suppress(FileNotFoundError):
            sizes[path] = known.get(path) or storage.size(path)
    return sizes


def _history(storage: Storage, known: set[str]) -> list[dict[str, Any]]:
    """Newest first. A damaged one has no date. A web server lists none, so there it has only those that are `known`."""
    found: list[dict[str, Any]] = []
    for id in snapshot_ids(storage) or known:
        try:
            snapshot = read_snapshot(storage, id)
            found.append({"id": id, "committed": snapshot.committed, "rows": len(snapshot.rows)})
        except CorruptCacheError:
            if storage.exists(snapshot_path(id)):  # or else a gc has just dropped it
                found.append({"id": id, "committed": None, "rows": None})
    return sorted(found, key=lambda described: described["committed"] or "", reverse=True)
