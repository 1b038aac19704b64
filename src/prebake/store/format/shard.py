"""Shards: immutable safetensors files, each with a table of the entries that it holds."""

import json
import operator
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from prebake.store.format.container import entry_bytes, parse_header
from prebake.store.format.documents import (
    DIGEST,
    MISREADINGS,
    MismatchError,
    checked_digest,
    newer_format,
    parsing,
    require_known,
    understanding,
)
from prebake.store.storage.base import Storage, mapped
from prebake.store.tensor import Array

NAME = r"[A-Za-z_][A-Za-z0-9_-]{0,63}"  # of an encoder; safe as a folder's name everywhere
SHARD_PATH = re.compile(rf"shards/{NAME}/({DIGEST})\.safetensors")
MAIN = "value"  # the field whose column takes the encoder's own name
SHARD_FORMAT = 1
_METADATA = ("format", "fingerprint", "about", "fields", "notes")
_TABLES = ("keys", "notes", "rejected_keys", "rejected_notes")
_USUAL_HEADER = 1 << 20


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
    notes: Array  # a remark on each entry, usually ""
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
        length = _header_length(storage.read(path, 0, 8))
        if length > _USUAL_HEADER and length > storage.size(path):
            raise MismatchError("its header is damaged")
        metadata, table_end = _outline(storage.read(path, 0, length))
        if fingerprints is not None and "fingerprint" in metadata and metadata["fingerprint"] not in fingerprints:
            return None
        shard = _named(storage.describe(path), path, metadata, storage.read(path, 0, table_end))
        if whole and storage.size(path) != shard.size:
            raise MismatchError(f"it should have {shard.size:,} bytes")
        return shard


def check_copy(path: str, copy: str) -> None:
    """Raise ValueError unless the local file `copy` is the shard `path`, in every byte."""
    content = memoryview(mapped(copy)).cast("B")
    metadata, table_end = _outline(bytes(content[: _header_length(bytes(content[:8]))]))
    shard = _named(path, path, metadata, bytes(content[:table_end]))
    if len(content) != shard.size:
        raise MismatchError(f"it should have {shard.size:,} bytes")
    for table in shard.fields.values():
        spans = zip(table.offsets.tolist(), entry_bytes(table.shapes, table.dtype).tolist(), strict=True)
        if [xxhash.xxh3_64_intdigest(content[at : at + size]) for at, size in spans] != table.checksums.tolist():
            raise MismatchError("an entry fails its checksum")


def _header_length(start: bytes) -> int:
    return 8 + int.from_bytes(start, "little")


def _outline(header: bytes) -> tuple[dict[str, Any], int]:
    """The metadata, and where the table ends. It takes no more than that to check a shard of any format."""
    try:
        tensors = json.loads(header[8:])
        metadata = dict(tensors.pop("__metadata__"))
        ends = [tensor["data_offsets"][1] for name, tensor in tensors.items() if not name.endswith(".data")]
        return metadata, len(header) + max(0, *map(operator.index, ends))
    except MISREADINGS as error:
        raise MismatchError("its header is damaged") from error


def _named(place: str, path: str, metadata: dict[str, Any], front: bytes) -> Shard:
    def is_named_by(content: bytes) -> bool:
        return path.endswith(f"/{xxhash.xxh3_128_hexdigest(content)}.safetensors")

    format = str(metadata.get("format"))
    if re.fullmatch("[0-9]{1,9}", format) and int(format) > SHARD_FORMAT:
        # A newer format may name its shards in another way, so only a changed number is taken for damage.
        restored = front.replace(f'"format":"{format}"'.encode(), f'"format":"{SHARD_FORMAT}"'.encode(), 1)
        if is_named_by(front) or not is_named_by(restored):
            raise newer_format(place, int(format), SHARD_FORMAT)
    if not is_named_by(front):
        raise MismatchError("its table does not match its name")
    with understanding(place):
        return parse_shard(path, front)


def parse_shard(path: str, front: bytes) -> Shard:
    """`front` is the header and the table: all that precedes the entries' data."""
    header = parse_header(front)
    spans, texts = header.spans, list(map(str, json.loads(header.metadata["notes"])))
    names = json.loads(header.metadata["fields"])
    require_known("format", [header.metadata["format"]], [str(SHARD_FORMAT)])
    require_known("field", header.metadata, _METADATA)
    of_fields = [f"{name}.{part}" for name in names for part in ("shapes", "checksums", "data")]
    require_known("tensor", spans, {*_TABLES, *of_fields})
    for name, span in spans.items():
        kind = "uint8" if name.endswith("keys") else "uint64" if name.endswith(".checksums") else "int64"
        rank = 2 if name.endswith(("keys", ".shapes")) else 1
        if not name.endswith(".data") and (span.dtype, len(span.shape)) != (kind, rank):
            raise ValueError(f"{name} is of the wrong type")
    keys = spans["keys"].view(front).reshape(spans["keys"].shape[0], 16)
    fields = {}
    for name in names:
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
        notes=_notes(texts, spans["notes"].view(front).reshape(len(keys))),
        fields=fields,
        rejected={key.tobytes(): texts[note] for key, note in rejected},
    )


def _notes(texts: list[str], numbers: Array) -> Array:
    """Where all are the first text, as is usual, they take no memory."""
    choices = np.array(texts, object)
    return choices[numbers] if numbers.any() else np.broadcast_to(choices[:1], numbers.shape)
