"""Snapshots, and the manifest whose replacement commits one."""

import re
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import pyarrow.compute as pc

from prebake.errors import CorruptCacheError, IncompleteCacheError, NotFoundError, listed
from prebake.store.catalog import key_array, key_bytes, read_catalogs
from prebake.store.destination import MANIFEST, is_cache
from prebake.store.documents import DIGEST, checked_digest, damaged, digest_of, parsing, read_document, write_document
from prebake.store.index import Index, make_index, read_index
from prebake.store.parts import Rows
from prebake.store.schema import Content, EncoderRecord
from prebake.store.storage import Storage


@dataclass(frozen=True)
class Snapshot:
    storage: Storage
    id: str
    content: Content
    committed: str  # UTC, ISO 8601
    notes: dict[str, Any]  # about the build; the id does not cover them

    @cached_property
    def rows(self) -> Rows:
        return Rows(self.storage, self.content)

    def index(self, encoder: EncoderRecord) -> Index:
        try:
            return self._fitting(encoder, read_index(self.storage, encoder.keys, encoder.slots))
        except CorruptCacheError:
            return self.reindex(encoder)

    def _fitting(self, encoder: EncoderRecord, index: Index) -> Index:
        columns = [column for column in self.content.columns if column.encoder == encoder.name]
        found = {name: (field.dtype, field.shapes.shape[1]) for name, field in index.fields.items()}
        if found != {column.field: (column.dtype, len(column.shape)) for column in columns}:
            raise damaged(self.storage, _path(self.id), f"it does not describe the entries of {encoder.name}")
        return index

    def reindex(self, encoder: EncoderRecord) -> Index:
        """The index as the shards have it now."""
        chunks = pc.list_flatten(self.rows.table()[f"keys:{encoder.name}"]).chunks
        keys = key_array(b"".join(map(key_bytes, chunks)) + bytes.fromhex(encoder.empty_key or ""))
        catalogs, unreadable = read_catalogs(self.storage, [encoder.fingerprint])
        entries = catalogs[encoder.fingerprint].find(keys)
        if entries.max() < 0:
            lost = f"{self.storage.label}: the shards of {encoder.name} are missing. Run the build again."
            raise next(iter(unreadable.values()), CorruptCacheError(lost))
        return self._fitting(encoder, make_index(encoder.name, catalogs[encoder.fingerprint], entries))

    def __getstate__(self) -> dict[str, Any]:
        # Another process maps the parts for itself.
        return {name: value for name, value in vars(self).items() if name != "rows"}


def _path(id: str) -> str:
    return f"snapshots/{id}.json"


def snapshot_ids(storage: Storage) -> list[str]:
    return [name[:32] for name in storage.names("snapshots") if re.fullmatch(rf"{DIGEST}\.json", name)]


def current_id(storage: Storage) -> str:
    if not is_cache(storage):
        cause = "is not a prebake cache" if storage.exists("") else "does not exist"
        raise NotFoundError(f"{storage.label} {cause}. Check the path, or make it with `prebake build`.")
    if not storage.exists(MANIFEST) and not snapshot_ids(storage):
        raise IncompleteCacheError(
            f"{storage.label}: its first build has not finished. "
            "Run the same build again, which goes on from where it stopped."
        )
    with parsing(storage, MANIFEST):
        return checked_digest(read_document(storage, MANIFEST)["snapshot"])


def open_snapshot(storage: Storage, prefix: str | None = None) -> Snapshot:
    """The current snapshot, or the one whose id starts with `prefix`."""
    if prefix is None:
        return _read(storage, current_id(storage))
    known = snapshot_ids(storage) or [current_id(storage)]
    matches = [id for id in known if id.startswith(str(prefix))]
    if len(matches) != 1:
        raise NotFoundError(
            f"{storage.label}: {len(matches) or 'no'} snapshots match {prefix!r}. "
            f"Choose one of {listed([id[:12] for id in known])}."
        )
    return _read(storage, matches[0])


def _read(storage: Storage, id: str) -> Snapshot:
    with parsing(storage, _path(id)):
        body = read_document(storage, _path(id))
        if digest_of(body["content"]) != id:
            raise ValueError("its content does not match its name")
        return Snapshot(storage, id, Content.parse(body["content"]), body["committed"], body["notes"])


def commit(storage: Storage, content: Content, notes: dict[str, Any], previous: Snapshot | None) -> str:
    """Make `content` current. Its parts, indexes and shards must be on disk already."""
    described = asdict(content)
    id = digest_of(described)
    when = previous.committed if previous and previous.id == id else datetime.now(UTC).isoformat()
    write_document(storage, _path(id), {"committed": when, "notes": notes, "content": described})
    write_document(storage, MANIFEST, {"snapshot": id})
    return id
