"""A cache's description, from its snapshots and file sizes alone."""

from contextlib import suppress
from dataclasses import asdict
from typing import Any

from prebake.errors import CorruptCacheError
from prebake.store.documents import FORMAT
from prebake.store.locate import storage_at
from prebake.store.shard import shard_paths
from prebake.store.snapshot import open_snapshot, snapshot_ids
from prebake.store.storage import PathLike, Storage


def describe(cache: PathLike) -> dict[str, Any]:
    storage = storage_at(cache)
    snapshot = open_snapshot(storage)
    content, notes = snapshot.content, snapshot.notes
    sizes, encoders = dict[str, int](), []
    for record in content.encoders:
        shards = dict(snapshot.index(record).shards)
        sizes |= shards
        described = {"name": record.name, "model": notes.origins.get(record.name), "fingerprint": record.fingerprint}
        encoders.append(described | {"settings": record.identity, "shards": len(shards), "bytes": sum(shards.values())})
    for path in set(shard_paths(storage)) - sizes.keys():
        with suppress(FileNotFoundError):
            sizes[path] = storage.size(path)
    tools = {record.name: record.identity.get("imported") for record in content.encoders}
    return {
        "format": FORMAT,
        "snapshot": snapshot.id,
        "rows": len(snapshot.rows),
        "splits": content.split_sizes(),
        "captions": content.captions if content.captioned else 0,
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
        "snapshots": _history(storage, snapshot.id),
    }


def _history(storage: Storage, current: str) -> list[dict[str, Any]]:
    """Newest first. A damaged one has no date."""
    found: list[dict[str, Any]] = []
    for id in snapshot_ids(storage) or [current]:
        try:
            snapshot = open_snapshot(storage, id)
            found.append({"id": id, "committed": snapshot.committed, "rows": len(snapshot.rows)})
        except CorruptCacheError:
            found.append({"id": id, "committed": None, "rows": None})
    return sorted(found, key=lambda each: each["committed"] or "", reverse=True)
