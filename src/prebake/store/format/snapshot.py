"""Snapshots, and the manifest whose replacement commits one."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from itertools import groupby
from typing import Any

from prebake.errors import CorruptCacheError, EncoderError, IncompleteCacheError, InputError, NotFoundError, listed
from prebake.store.format.checks import check_content, parse_as
from prebake.store.format.codecs import needed_format, stored_dtype
from prebake.store.format.documents import (
    DIGEST,
    REMEDY,
    checked_digest,
    damaged,
    digest_of,
    read_document,
    understanding,
    write_document,
)
from prebake.store.format.index import Index, KeyIndex, Keys, make_index, read_index, read_key_indexes
from prebake.store.format.parts import Rows
from prebake.store.format.recognition import require_cache
from prebake.store.format.schema import Content, EncoderRecord, Notes, as_json
from prebake.store.format.shard import read_shard
from prebake.store.holders import Holders
from prebake.store.storage.base import BUILD_RECORD, MANIFEST, Storage
from prebake.store.tensor import Array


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
    build: dict[str, Any] | None = None
    earlier: list[str] | None = None
    restored: str | None = None


def snapshot_path(id: str) -> str:
    return f"snapshots/{id}.json"


def snapshot_ids(storage: Storage) -> list[str]:
    return [name[:32] for name in storage.names("snapshots") if re.fullmatch(rf"{DIGEST}\.json", name)]


def read_manifest(storage: Storage) -> Manifest:
    body = read_document(storage, MANIFEST)
    with understanding(storage.describe(MANIFEST)):
        manifest = parse_as(Manifest, body)
        checked_digest(manifest.snapshot)
    return manifest


def read_build_record(storage: Storage) -> BuildRecord:
    body = read_document(storage, BUILD_RECORD)
    with understanding(storage.describe(BUILD_RECORD)):
        record = parse_as(BuildRecord, {"hints": {}} | body)
    return record


def read_description(storage: Storage, id: str, path: str | None = None) -> Description:
    path = path or snapshot_path(id)
    body = read_document(storage, path)
    with understanding(storage.describe(path)):
        if digest_of(body["content"]) != id:
            raise damaged(storage, path, "the file is damaged (its content does not match its name)")
        description = parse_as(Description, body)
        check_content(description.content)
        for digest in (description.notes.problems, *(description.earlier or ())):
            checked_digest(digest)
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


@dataclass(frozen=True)
class Snapshot:
    storage: Storage
    id: str
    content: Content
    committed: str  # UTC, ISO 8601
    notes: Notes
    build: dict[str, Any] | None = None  # how it was asked for. Release 1 did not record that
    earlier: list[str] | None = None  # see `earlier_ids`
    restored: str | None = None  # when a rollback last made it current, if no build has done so since

    @property
    def made_current(self) -> str:
        return self.restored or self.committed

    def picture_ids(self) -> dict[str, None]:
        """Of the items that its rows were made of, in order."""
        ids = (id for _, part in self.rows.in_parts() for id in part["id"].to_pylist())
        return dict.fromkeys(map(self.content.picture_id, ids))

    @cached_property
    def rows(self) -> Rows:
        self.require_open()
        return Rows(self.storage, self.content, partial(_require, self.storage, self.id))

    @cached_property
    def holders(self) -> Holders:
        return Holders()

    def unmap(self) -> None:
        """Let go of the parts. They are mapped again if they are needed."""
        vars(self).pop("rows", None)

    def close(self) -> None:
        self.holders.close()
        self.unmap()

    def require_open(self) -> None:
        if self.holders.closed:
            raise InputError(f"{self.storage.label}: the cache has been closed. Open it again.")

    def require(self) -> None:
        _require(self.storage, self.id)

    def keys(self, encoder: EncoderRecord) -> Keys:
        """One for each slot."""
        return self.rows.keys(encoder)

    def index(self, encoder: EncoderRecord) -> Index:
        self.require_open()
        try:
            return self._fitting(encoder, read_index(self.storage, encoder.keys, encoder.slots))
        except CorruptCacheError as error:
            if self.storage.lists:
                return self.reindex(encoder)
            if error._kind == "missing" and (current := _read_current(self.storage)).id != self.id:
                return self._reindex_through(current, encoder)
            raise

    def _reindex_through(self, current: "Snapshot", encoder: EncoderRecord) -> Index:
        """For an old snapshot whose index gc has dropped, on a web server, which cannot list the shards."""
        self.require()
        paths: set[str] = set()
        for record in current.content.encoders:
            if record.fingerprint == encoder.fingerprint:
                paths.update(path for path, _ in current.index(record).shards)
        shards = self.storage.each(lambda path: read_shard(self.storage, path, [encoder.fingerprint]), paths)
        key_index = KeyIndex(filter(None, shards))
        entries = key_index.find(self.keys(encoder))
        if entries.min() < 0:
            raise NotFoundError(
                f"{self.storage.label}: the old snapshot {self.id[:12]} has no index of {encoder.name}, and HTTP "
                "cannot list the shards to make one. On the cache's folder, run `prebake gc --keep N` with N no less "
                "than the number of its snapshots, which writes their indexes again."
            )
        return self._index_of(encoder, key_index, entries)

    def reindex(self, encoder: EncoderRecord) -> Index:
        """The index as the shards have it now."""
        self.require()
        key_indexes, unreadable = read_key_indexes(self.storage, [encoder.fingerprint])
        entries = key_indexes[encoder.fingerprint].find(self.keys(encoder))
        if entries.max() < 0:
            lost = f"{self.storage.label}: the shards of {encoder.name} are missing. {REMEDY}"
            raise next(iter(unreadable.values()), CorruptCacheError(lost))
        return self._index_of(encoder, key_indexes[encoder.fingerprint], entries)

    def _index_of(self, encoder: EncoderRecord, key_index: KeyIndex, entries: Array) -> Index:
        try:
            return self._fitting(encoder, make_index(encoder.name, key_index, entries))
        except EncoderError as error:
            raise self._misfit(encoder) from error

    def _fitting(self, encoder: EncoderRecord, index: Index) -> Index:
        columns = [column for column in self.content.columns if column.encoder == encoder.name]
        found = {name: (field.dtype, field.shapes.shape[1]) for name, field in index.fields.items()}
        slots = self.rows.slots.count(encoder.varies) + len(encoder.rowless_keys)
        described = {column.field: (stored_dtype(column), len(column.shape)) for column in columns}
        if found != described or not slots == encoder.slots == len(index.shard_ids):
            raise self._misfit(encoder)
        if index.shard_ids.min() >= 0:  # or else the longest entry may be among the lost
            for column in columns:
                padding = column.padding
                if padding and not padding.exact and padding.length != index.fields[column.field].shapes[:, 0].max():
                    raise self._misfit(encoder)
        return index

    def _misfit(self, encoder: EncoderRecord) -> CorruptCacheError:
        cause = f"it does not describe the entries of {encoder.name}"
        return damaged(self.storage, snapshot_path(self.id), cause, "unusable")

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the parts for itself.
        return {name: value for name, value in vars(self).items() if name != "rows"}


def _require(storage: Storage, id: str) -> None:
    if not storage.exists(snapshot_path(id)):
        raise NotFoundError(
            f"{storage.label}: the snapshot {id[:12]} was dropped while it was being read. "
            "Open the cache again, and give `gc --keep` room for the snapshots that are in use."
        )


def current_id(storage: Storage) -> str:
    require_cache(storage)
    if not storage.exists(MANIFEST):
        lost = ""
        if snapshot_ids(storage):
            lost = f", or its {MANIFEST} is lost (`prebake verify --repair` restores that)"
        raise IncompleteCacheError(
            f"{storage.label}: its first build has not finished{lost}. "
            "Run the same build or copy again, which goes on from where it stopped."
        )
    return read_manifest(storage).snapshot


def open_snapshot(storage: Storage, prefix: str | None = None) -> Snapshot:
    """The current snapshot, or the one whose id starts with `prefix`."""
    if prefix is None:
        return _read_current(storage)
    if re.fullmatch(DIGEST, str(prefix)) and storage.exists(snapshot_path(prefix)):
        return read_snapshot(storage, prefix)
    known = snapshot_ids(storage) or _ids_without_listing(storage)
    matches = [id for id in known if id.startswith(str(prefix))]
    if len(matches) != 1:
        raise NotFoundError(
            f"{storage.label}: {len(matches) or 'no'} snapshots match {prefix!r}. "
            f"Choose one of {listed([id[:12] for id in known])}."
        )
    return read_snapshot(storage, matches[0])


def _ids_without_listing(storage: Storage) -> list[str]:
    ids = [current_id(storage)]
    with suppress(CorruptCacheError):
        ids += earlier_ids(read_snapshot(storage, ids[0]))
    return list(dict.fromkeys(ids))


def earlier_ids(snapshot: Snapshot) -> list[str]:
    """The way back from a snapshot, nearest first, without those that gc has dropped.

    It passes over what was rolled back, and names a snapshot again if a build returned to it.
    """
    storage, recorded = snapshot.storage, snapshot.earlier
    if recorded is None:
        return _older_ids(snapshot)
    if storage.lists:
        present = set(snapshot_ids(storage))
    else:
        present = {id for id in set(recorded) if storage.exists(snapshot_path(id))}
    # Where a snapshot has gone from between two visits to another, those become one.
    steps = groupby([snapshot.id, *(id for id in recorded if id in present)])
    return [id for id, _ in steps][1:]


def _older_ids(snapshot: Snapshot) -> list[str]:
    """Release 1 recorded no way back, and had no rollback, so its dates tell."""
    dates = {}
    for id in snapshot_ids(snapshot.storage):
        with suppress(CorruptCacheError):
            dates[id] = read_description(snapshot.storage, id).committed
    older = [id for id, date in dates.items() if date < snapshot.committed]
    return sorted(older, key=dates.__getitem__, reverse=True)


def _read_current(storage: Storage) -> Snapshot:
    id = current_id(storage)
    while True:
        try:
            return read_snapshot(storage, id)
        except CorruptCacheError:
            # A build may have committed another since, and a gc dropped this one.
            tried, id = id, current_id(storage)
            if id == tried:
                raise


def read_snapshot(storage: Storage, id: str) -> Snapshot:
    description = read_description(storage, id)
    return Snapshot(
        storage=storage,
        id=id,
        content=description.content,
        committed=description.committed,
        notes=description.notes,
        build=description.build,
        earlier=description.earlier,
        restored=description.restored,
    )


def save_snapshot(snapshot: Snapshot) -> None:
    """Write its description, with all that stands beside the content."""
    body: dict[str, Any] = {
        "committed": snapshot.committed,
        "notes": asdict(snapshot.notes),
        "content": as_json(snapshot.content),
    }
    optional = {"build": snapshot.build, "earlier": snapshot.earlier, "restored": snapshot.restored}
    body |= {name: value for name, value in optional.items() if value is not None}
    with suppress(CorruptCacheError):
        read_description(snapshot.storage, snapshot.id)  # raises if a newer prebake has said more about the same rows
    write_document(snapshot.storage, snapshot_path(snapshot.id), body, needed_format(snapshot.content))


def make_current(snapshot: Snapshot) -> None:
    """Its parts, indexes and shards must be on disk already."""
    format = raise_format(snapshot.storage, needed_format(snapshot.content))
    save_snapshot(snapshot)
    write_document(snapshot.storage, MANIFEST, {"snapshot": snapshot.id}, format)


def now() -> str:
    return datetime.now(UTC).isoformat()


def commit(
    storage: Storage, content: Content, notes: Notes, previous: Snapshot | None, build: dict[str, Any] | None = None
) -> str:
    """Make `content` current. Its parts, indexes and shards must be on disk already."""
    id = digest_of(as_json(content))
    if previous and previous.id == id:
        snapshot = replace(previous, storage=storage, content=content, notes=notes, build=build)
    else:
        earlier = [previous.id, *earlier_ids(previous)] if previous else None
        snapshot = Snapshot(storage, id, content, now(), notes, build, earlier)
    make_current(snapshot)
    return id
