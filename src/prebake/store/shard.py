"""Shards: immutable safetensors files, each with a table of the entries that it holds."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from prebake.store.container import Header, entry_bytes, header_length, parse_header
from prebake.store.documents import DIGEST, checked_digest, parsing
from prebake.store.storage import Storage, mapped
from prebake.store.tensor import Array

NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"  # of an encoder; safe as a folder's name everywhere
SHARD_PATH = re.compile(rf"shards/{NAME}/({DIGEST})\.safetensors")
MAIN = "value"  # the field whose column takes the encoder's own name


@dataclass(frozen=True)
class FieldTable:
    """One named tensor of each entry."""

    dtype: str
    shapes: Array
    offsets: Array
    checksums: Array


@dataclass(frozen=True)
class Shard:
    path: str
    size: int
    fingerprint: str
    about: dict[str, Any]
    keys: Array  # (entries, 16) uint8
    notes: list[str]  # a remark on each entry, usually ""
    fields: dict[str, FieldTable]
    rejected: dict[bytes, str]  # keys that have no entry, and why


def shard_paths(storage: Storage) -> Iterator[str]:
    for folder in storage.names("shards"):
        paths = (f"shards/{folder}/{name}" for name in storage.names(f"shards/{folder}"))
        yield from filter(SHARD_PATH.fullmatch, paths)


def read_shard(storage: Storage, path: str, fingerprints: Collection[str] | None, whole: bool = True) -> Shard | None:
    """The shard's table, checked against its name, or None if it is another encoder's.

    With `whole`, the file must also have the size that its table gives.
    """
    with parsing(storage, path):
        header = parse_header(storage.read(path, 0, header_length(storage.read(path, 0, 8))))
        if fingerprints is not None and header.metadata["fingerprint"] not in fingerprints:
            return None
        if whole and storage.size(path) != header.size:
            raise ValueError(f"it should have {header.size:,} bytes")
        return _named(path, storage.read(path, 0, _table_end(header)))


def check_copy(path: str, copy: str) -> None:
    """Raise ValueError unless the local file `copy` is the shard `path`, in every byte."""
    content = memoryview(mapped(copy)).cast("B")
    try:
        shard = _named(path, bytes(content[: _table_end(parse_header(content))]))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("its header is damaged") from error
    if len(content) != shard.size:
        raise ValueError(f"it should have {shard.size:,} bytes")
    for table in shard.fields.values():
        spans = zip(table.offsets.tolist(), entry_bytes(table.shapes, table.dtype).tolist(), strict=True)
        if [xxhash.xxh3_64_intdigest(content[at : at + size]) for at, size in spans] != table.checksums.tolist():
            raise ValueError("an entry fails its checksum")


def _named(path: str, front: bytes) -> Shard:
    if not path.endswith(f"/{xxhash.xxh3_128_hexdigest(front)}.safetensors"):
        raise ValueError("its table does not match its name")
    return parse_shard(path, front)


def _table_end(header: Header) -> int:
    return max(span.stop for name, span in header.spans.items() if not name.endswith(".data"))


def parse_shard(path: str, front: bytes) -> Shard:
    """`front` is the header and the table: all that precedes the entries' data."""
    header = parse_header(front)
    spans, texts = header.spans, list(map(str, json.loads(header.metadata["notes"])))
    for name, span in spans.items():
        kind = "uint8" if name.endswith("keys") else "uint64" if name.endswith(".checksums") else "int64"
        rank = 2 if name.endswith(("keys", ".shapes")) else 1
        if not name.endswith(".data") and (span.dtype, len(span.shape)) != (kind, rank):
            raise ValueError(f"{name} is of the wrong type")
    keys = spans["keys"].view(front).reshape(spans["keys"].shape[0], 16)
    fields = {}
    for name in json.loads(header.metadata["fields"]):
        data = spans[f"{name}.data"]
        shapes, checksums = spans[f"{name}.shapes"].view(front), spans[f"{name}.checksums"].view(front)
        sizes = entry_bytes(shapes, data.dtype)
        if not len(keys) == len(shapes) == len(checksums) or sizes.sum() != data.stop - data.start:
            raise ValueError(f"the table does not fit {name}.data")
        fields[name] = FieldTable(data.dtype, shapes, data.start + np.cumsum(sizes) - sizes, checksums)
    rejected = zip(spans["rejected_keys"].view(front).reshape(-1, 16), spans["rejected_notes"].view(front), strict=True)
    return Shard(
        path=path,
        size=header.size,
        fingerprint=checked_digest(header.metadata["fingerprint"]),
        about=dict(json.loads(header.metadata["about"])),
        keys=keys,
        notes=[texts[note] for note in spans["notes"].view(front).reshape(len(keys)).tolist()],
        fields=fields,
        rejected={key.tobytes(): texts[note] for key, note in rejected},
    )
