"""Making sure that a copy's destination holds nothing but that very copy, whole or begun."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from prebake.errors import InputError, listed
from prebake.maintenance.copies.slots import EncoderCopy
from prebake.store.claim import check_destination, claim
from prebake.store.format.codecs import needed_format
from prebake.store.format.documents import digest_of
from prebake.store.format.index import index_path
from prebake.store.format.recognition import PARTIAL
from prebake.store.format.schema import Content, as_json
from prebake.store.format.shard import read_shard, shard_paths
from prebake.store.format.snapshot import Snapshot, open_snapshot, read_manifest, snapshot_path
from prebake.store.keys import KEY, KeyTable
from prebake.store.storage.base import BUILD_RECORD, MANIFEST, TEMPORARY, Storage
from prebake.store.storage.locks import alone


@contextmanager
def claimed(storage: Storage, content: Content, encoders: Sequence[EncoderCopy]) -> Iterator[Snapshot | None]:
    """Holds the lock. Gives the snapshot, if this copy has been finished there before."""
    storage.require_listing("copy to it")
    check_destination(storage)
    id = digest_of(as_json(content))
    _refuse_another_cache(storage, id)  # before the lock too, which is a file, and may be long in coming
    with alone(storage):
        _refuse_another_cache(storage, id)
        finished = storage.exists(MANIFEST)
        if strays := [*_stray_files(storage, content, id), *_stray_shards(storage, encoders)]:
            cause = "is a cache already, with more than this copy" if finished else "holds other unfinished work"
            raise InputError(
                f"{storage.label} {cause} ({listed(strays, 2)}). Give a new or empty folder, or delete this one."
            )
        for name in storage.names(TEMPORARY):
            if PARTIAL.fullmatch(name):  # of a writer that was killed
                storage.delete_unless_busy(f"{TEMPORARY}/{name}")
        if not finished or not storage.exists(BUILD_RECORD):
            # The snapshot's encoders tell a later build their precisions.
            claim(storage, precisions={}, hints={}, needs=needed_format(content))
        yield open_snapshot(storage) if finished else None


def _refuse_another_cache(storage: Storage, id: str) -> None:
    if storage.exists(MANIFEST) and read_manifest(storage).snapshot != id:
        raise InputError(
            f"{storage.label} is a cache already, with other rows, and a copy never replaces one. Give a new or empty "
            "folder. To have the rows of both, merge them into a third."
        )


def _stray_files(storage: Storage, content: Content, id: str) -> list[str]:
    own = {snapshot_path(id), "snapshots/parts", *(index_path(record.keys) for record in content.encoders)}
    paths = [f"{folder}/{name}" for folder in ("snapshots", "index", "memo") for name in storage.names(folder)]
    strays = [path for path in paths if path not in own and not path.rpartition("/")[2].startswith(".")]
    # The list of warnings is a part too, which is written after all those of the rows.
    rows = {f"{part.digest}.arrow" for part in content.parts}
    parts = {name for name in storage.names("snapshots/parts") if name.endswith(".arrow")}
    others = sorted(parts - rows)
    may_be_warnings = len(others) == 1 and rows <= parts
    if not may_be_warnings:
        strays += [f"snapshots/parts/{name}" for name in others]
    return strays


def _stray_shards(storage: Storage, encoders: Sequence[EncoderCopy]) -> Iterator[str]:
    paths = list(shard_paths(storage))
    if not paths:
        return
    wanted = KeyTable(np.concatenate([encoder.keys() for encoder in encoders]))
    for shard in filter(None, storage.each(lambda path: read_shard(storage, path, None), paths)):
        if shard.rejected or (wanted.find(np.frombuffer(shard.keys.tobytes(), KEY)) < 0).any():
            yield shard.path
