"""What dropped snapshots left in the shards, which would otherwise pass for an unfinished build's work.

A snapshot is dropped by a rename, which a full disk allows. Its file and rows then stay until there is room to
write its keys to the list.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

import xxhash

from prebake.errors import CorruptCacheError, StorageError
from prebake.store.format.documents import DIGEST, MismatchError
from prebake.store.format.index import checked_body, key_bytes
from prebake.store.format.parts import Rows, part_path
from prebake.store.format.snapshot import read_description, snapshot_path
from prebake.store.storage.base import Storage, is_full

DROPPED = "snapshots/dropped.bin"


@dataclass(frozen=True)
class Dropped:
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
        listed = bytes(checked_body(storage.read(DROPPED)))
        keys = listed[: len(listed) // 16 * 16]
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
