"""The manifest, the build record and the snapshots' descriptions, and the format that they give a cache."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from prebake.errors import CorruptCacheError
from prebake.store.checks import check_content, parse_as
from prebake.store.documents import (
    DIGEST,
    checked_digest,
    damaged,
    digest_of,
    read_document,
    understanding,
    write_document,
)
from prebake.store.schema import Content, Notes
from prebake.store.storage import BUILD_RECORD, MANIFEST, Storage


@dataclass(frozen=True)
class Manifest:
    format: int
    snapshot: str


@dataclass(frozen=True)
class BuildRecord:
    format: int
    precisions: dict[str, str]
    hints: dict[str, Any]


@dataclass(frozen=True)
class Description:
    format: int
    committed: str
    notes: Notes
    content: Content


def snapshot_path(id: str) -> str:
    return f"snapshots/{id}.json"


def snapshot_ids(storage: Storage) -> list[str]:
    return [name[:32] for name in storage.names("snapshots") if re.fullmatch(rf"{DIGEST}\.json", name)]


def read_manifest(storage: Storage) -> Manifest:
    body = read_document(storage, MANIFEST)
    with understanding(storage.describe(MANIFEST)):
        manifest: Manifest = parse_as(Manifest, body)
        checked_digest(manifest.snapshot)
    return manifest


def read_build_record(storage: Storage) -> BuildRecord:
    body = read_document(storage, BUILD_RECORD)
    with understanding(storage.describe(BUILD_RECORD)):
        record: BuildRecord = parse_as(BuildRecord, {"hints": {}} | body)
    return record


def read_description(storage: Storage, id: str, path: str | None = None) -> Description:
    path = path or snapshot_path(id)
    body = read_document(storage, path)
    with understanding(storage.describe(path)):
        if digest_of(body["content"]) != id:
            raise damaged(storage, path, "the file is damaged (its content does not match its name)")
        description: Description = parse_as(Description, body)
        check_content(description.content)
        checked_digest(description.notes.problems)
    return description


def require_understood(storage: Storage) -> None:
    """Raise if any of these files is a newer prebake's."""
    _formats_of_cache(storage)
    _formats_of_snapshots(storage)


def cache_format(storage: Storage) -> int:
    """The highest that the cache has had. It never falls, since a shard or an old snapshot may still need it."""
    found = _formats_of_cache(storage)
    if None in found:
        found += _formats_of_snapshots(storage)
    return max(filter(None, found), default=1)


def raise_format(storage: Storage, needs: int) -> int:
    """Turn older releases' builds and repairs away before a snapshot needs it. Returns the cache's format."""
    current = cache_format(storage)
    if needs > current:
        body: dict[str, Any] = {"precisions": {}, "hints": {}}
        with suppress(CorruptCacheError):
            record = read_build_record(storage)
            body = {"precisions": record.precisions, "hints": record.hints}
        write_document(storage, BUILD_RECORD, body, needs)
    return max(needs, current)


def _formats_of_cache(storage: Storage) -> list[int | None]:
    return [_format(partial(read_manifest, storage)), _format(partial(read_build_record, storage))]


def _formats_of_snapshots(storage: Storage) -> list[int | None]:
    return list(storage.each(_format, [partial(read_description, storage, id) for id in snapshot_ids(storage)]))


def _format(read: Callable[[], Manifest | BuildRecord | Description]) -> int | None:
    """None for a file that is missing or damaged."""
    with suppress(CorruptCacheError):
        return read().format
    return None
