"""Parquet files with their pictures inside."""

import json
import os
import posixpath
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, chain, islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prebake._spool import Spool
from prebake.errors import InputError, PrebakeError, counted, gist, listed
from prebake.media.limits import Unusable
from prebake.sources import arrangement, fields
from prebake.sources.base import BATCH_ITEMS, Item, ItemBatch, Scan, Source, UniqueIds, batched, derived_stamp
from prebake.sources.inputs import File, Home, Input, VideoFile
from prebake.sources.paths import Outside, Place, full_name, inside, open_file, place_at, stamp_of, state_of, tidy
from prebake.sources.patterns import Paths, find_shards, label_of
from prebake.sources.references import by_input, reference_columns, roles_beside, unclaimed
from prebake.sources.splits import shard_splits
from prebake.sources.walk import file_at
from prebake.store.format.values import python_records
from prebake.store.storage.objects import is_remote

_lock = threading.Lock()


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    from pyarrow import parquet

    with open_file(path) if is_remote(path) else nullcontext(path) as file, parquet.ParquetFile(file) as opened:
        yield opened


@lru_cache(maxsize=4)
def _group(path: str, leaf: str, number: int, _: object) -> Any:
    """Pictures are read in row order, so a few row groups at a time are enough."""
    with _opened(path) as file:
        column = file.read_row_group(number, columns=[leaf]).flatten().column(0)
    if not _is_list(column.type):
        return column
    pictures = pc.list_flatten(column)  # a list's pictures are numbered through the group
    return pc.struct_field(pictures, "bytes") if pa.types.is_struct(pictures.type) else pictures


def _cells(path: str, leaf: str, number: int, stamp: bytes | None) -> Any:
    with _lock:
        return _group(path, leaf, number, state_of(path) or stamp)


@dataclass(slots=True)
class _Cell(Input):
    path: str
    leaf: str
    group: int
    row: int
    file: bytes | None  # its stamp

    @property
    def home(self) -> Home:
        return Home.ADDRESS

    def stamped(self) -> bytes | None:
        return derived_stamp(self.file, self.leaf, self.group, self.row)

    def __reduce__(self) -> tuple[Any, ...]:
        """Several times as fast as the default, and a build spools one for each row."""
        return _Cell, (self.path, self.leaf, self.group, self.row, self.file)

    def load(self) -> bytes:
        try:
            return bytes(_cells(self.path, self.leaf, self.group, self.file)[self.row].as_py() or b"")
        except (pa.ArrowException, IndexError) as error:
            raise Unusable(f"its Parquet file is damaged ({gist(error)})") from error


@dataclass(frozen=True)
class Parquet(Source):
    """Parquet files whose pictures are bytes, or Hugging Face's {bytes, path}. `paths` may be a folder or a pattern.

    The picture, caption, mask, control and reference columns are found by their usual names. The rest is metadata.
    A column of references may hold a list of pictures in each row.
    """

    paths: Paths
    image_column: str | None = field(default=None, kw_only=True)
    caption_column: str | None = field(default=None, kw_only=True)
    mask_column: str | None = field(default=None, kw_only=True)
    control_column: str | None = field(default=None, kw_only=True)
    default_caption: str = field(default="", kw_only=True)
    splits: bool = field(default=True, kw_only=True)
    allow_outside: bool = field(default=False, kw_only=True)
    reference_columns: Sequence[str] | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return label_of(self.paths)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        classes: list[str] = []
        return arrangement.with_labels(batched(self._all_items(scan, classes)), scan, classes, self.splits)

    def _all_items(self, scan: Scan, classes: list[str]) -> Iterator[Item]:
        """Fills `classes` with the names that the files give their labels."""
        shards = find_shards(self.paths, (".parquet",), scan)
        splits = shard_splits(shards, scan) if self.splits else {}
        ids = UniqueIds()
        scan.note(f"Parquet, in {counted(len(shards.files), 'file')}")
        for name, path in shards.files.items():
            try:
                stamp = stamp_of(path, settled=True)
                with _opened(os.fspath(path)) as file:
                    classes[:] = _class_names(file.schema_arrow) or classes
                    found = self._read_through(file, name, path, stamp, scan)
            except PrebakeError:
                raise
            except (pa.ArrowException, OSError) as error:
                scan.reject(name, f"it cannot be read as Parquet ({gist(error)}). Replace it")
                continue
            for item, fault in found:
                item.id = ids.claim(item.id, name)
                item.split = splits.get(name, "train")
                for source in item.inputs.values():
                    if isinstance(source, File | VideoFile):
                        shards.others.pop(source.path, None)
                if fault:
                    scan.reject(item.id, fault)
                else:
                    yield item
        scan.warn_all(
            shards.others.values(), "ignored: the source is read as Parquet, and no row names this file (see --layout)"
        )

    def _read_through(
        self, file: Any, name: str, path: Place, stamp: bytes | None, scan: Scan
    ) -> Iterator[tuple[Item, str | None]]:
        """A file that is damaged anywhere gives no items, so they wait until all of it has been read."""
        spool: Spool[list[tuple[Item, str | None]]] = Spool(scan.cache)
        found = self._items(file, name, path, stamp, scan)
        while some := list(islice(found, BATCH_ITEMS)):
            spool.append(some, resident=not len(spool))
        return chain.from_iterable(spool)

    def _roles(self, schema: Any, name: str, scan: Scan) -> tuple[dict[str, str], list[str], str | None, list[str]]:
        """The picture columns by role, the references' columns, the caption column, and the rest."""
        binary = [column.name for column in schema if _leaf(column)]
        asked = {"image": self.image_column, "mask": self.mask_column, "control": self.control_column}
        lists = [column.name for column in schema if _is_list(column.type) and _leaf(column.type.value_field)]
        candidates = unclaimed(binary + lists, asked)
        references = reference_columns(
            candidates, scan.references, self.reference_columns, has_target=bool(self.image_column)
        )
        roles = roles_beside(references, binary, asked)
        if "image" not in roles:
            raise InputError(
                f"{name} has no column of pictures, only {listed(schema.names, 20)}. "
                "If it describes loose files, give their folder as the source and this file as --captions."
            )
        rest = [column.name for column in schema if "binary" not in str(column.type)]
        caption = fields.find_column(rest, fields.CAPTION_COLUMNS, self.caption_column)
        unused = [column for column in schema.names if column not in (*rest, *roles.values(), *references)]
        scan.warn_all(unused, "ignored: a column of bytes that has no role")
        told = roles | {"references": " and ".join(references), "caption": caption}
        scan.note(", ".join(f"{role} from {column}" for role, column in told.items() if column))
        return roles, references, caption, rest

    def _items(
        self, file: Any, name: str, path: Place, stamp: bytes | None, scan: Scan
    ) -> Iterator[tuple[Item, str | None]]:
        roles, references, caption, rest = self._roles(file.schema_arrow, name, scan)
        leaves = {role: _leaf(file.schema_arrow.field(column)) for role, column in roles.items()}
        first = 0
        location = os.fspath(path)
        for group in range(file.num_row_groups):
            count = file.metadata.row_group(group).num_rows
            records: list[dict[Any, Any]]
            records = python_records(file.read_row_group(group, columns=rest)) if rest else [{} for _ in range(count)]
            paths = {role: _paths(file, group, column) or [None] * count for role, column in roles.items()}
            empty = {role: _nulls(file, path, stamp, group, leaf, scan) for role, leaf in leaves.items()}
            cells = {column: _reference_cells(file, path, stamp, group, column, scan) for column in references}
            for row, record in enumerate(records):
                item = Item(tidy(paths["image"][row] or f"{name}/{first + row}"), {}, metadata=record)
                try:
                    item.captions = fields.caption_tuple(record.pop(caption, None) or self.default_caption)
                    for role, leaf in leaves.items():
                        if row not in empty[role]:
                            item.inputs[role] = _Cell(location, leaf, group, row, stamp)
                        elif linked := paths[role][row]:
                            item.inputs[role] = self._linked(path.parent, linked)
                    for role, given in by_input({column: own[row] for column, own in cells.items()}).items():
                        item.inputs[role] = self._linked(path.parent, given) if isinstance(given, str) else given
                    yield item, None
                except Unusable as error:
                    yield item, str(error)
            first += count

    def _linked(self, folder: Place, name: str) -> Input:
        join = posixpath.join if is_remote(folder) else os.path.join
        path = join(folder, tidy(name))
        if not self.allow_outside and inside(folder, path) is None:
            raise Outside
        return file_at(place_at(name, full_name(path)))


def _reference_cells(
    file: Any, path: Place, stamp: bytes | None, group: int, column: str, scan: Scan
) -> list[list[Input | str | None]]:
    """Each row's pictures in one column, or the names of their files."""
    location = os.fspath(path)
    described = file.schema_arrow.field(column)
    if leaf := _leaf(described):
        count = file.metadata.row_group(group).num_rows
        empty = _nulls(file, path, stamp, group, leaf, scan)
        names = _paths(file, group, column) or [None] * count
        return [[names[row] if row in empty else _Cell(location, leaf, group, row, stamp)] for row in range(count)]

    def outline() -> bytes:
        lists = file.read_row_group(group, columns=[column]).column(0)
        pictures = pc.list_flatten(lists)
        lengths = pc.list_value_length(lists).fill_null(0).to_pylist()
        is_named = pa.types.is_struct(pictures.type) and pictures.type.get_field_index("path") >= 0
        names = pc.struct_field(pictures, "path").to_pylist() if is_named else [None] * len(pictures)
        has_bytes = _cells(location, column, group, stamp).is_valid().to_pylist()
        kinds = [True if is_inside else name for is_inside, name in zip(has_bytes, names, strict=True)]
        return json.dumps([lengths, kinds]).encode()

    lengths, kinds = json.loads(scan.memo.recall(derived_stamp(stamp, column, group, "lists"), outline))
    cells = [
        _Cell(location, column, group, number, stamp) if kind is True else kind for number, kind in enumerate(kinds)
    ]
    return [cells[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def picture_rows(path: str) -> int:
    """How many rows a file has, if it holds pictures."""
    with suppress(pa.ArrowException, OSError), _opened(path) as file:
        return int(file.metadata.num_rows) if any(map(_leaf, file.schema_arrow)) else 0
    return 0


def _leaf(column: Any) -> str:
    """The path of a column's bytes, or "" if it is not one of pictures."""
    kind, leaf = column.type, column.name
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
        leaf = f"{leaf}.bytes"
    return str(leaf) if str(kind) in ("binary", "large_binary", "binary_view") else ""


def _paths(file: Any, group: int, column: str) -> list[str | None] | None:
    kind = file.schema_arrow.field(column).type
    if not pa.types.is_struct(kind) or kind.get_field_index("path") < 0:
        return None
    return list(file.read_row_group(group, columns=[f"{column}.path"]).flatten().column(0).to_pylist())


def _nulls(file: Any, path: Place, stamp: bytes | None, group: int, leaf: str, scan: Scan) -> set[int]:
    """The rows without bytes. The statistics usually say that there are none."""
    described = file.metadata.row_group(group)
    for chunk in map(described.column, range(described.num_columns)):
        known = chunk.path_in_schema == leaf and chunk.is_stats_set and chunk.statistics.has_null_count
        if known and not chunk.statistics.null_count:
            return set()

    def find() -> bytes:
        flags = _cells(os.fspath(path), leaf, group, stamp).is_null().to_pylist()
        return json.dumps([row for row, null in enumerate(flags) if null]).encode()

    return set(json.loads(scan.memo.recall(derived_stamp(stamp, leaf, group, "nulls"), find)))


def _class_names(schema: Any) -> list[str]:
    with suppress(TypeError, LookupError, ValueError, RecursionError):
        return [str(name) for name in json.loads(schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"]]
    return []
