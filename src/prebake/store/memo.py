"""A disposable record of what files held, so that unchanged ones need not be read again.

It lies in parts, which are only ever added and deleted. So a build that is cut short keeps what it has learnt, and
builders learn from one another.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake._file_state import FileState, file_state
from prebake.errors import PrebakeError, StorageError
from prebake.store.format.documents import read_document
from prebake.store.format.index import checked_body, key_values
from prebake.store.format.parts import arrow_bytes, parse_arrow
from prebake.store.keys import halves, keys_of, search
from prebake.store.storage.base import BUILD_RECORD, Storage
from prebake.store.tensor import Array

FLUSH_SECONDS = 10.0  # of work that a kill may cost
_PART_NAME = re.compile(r"([0-9]{1,30})\.bin")  # a later part has a higher number
_GENERATION = 10**12
_PART_ENTRIES = 1 << 15
_PART_BYTES = 4 << 20
_SMALL_PART = 1 << 18  # bytes, below which parts are joined
_OPEN_BYTES = 12 << 20


def file_stamp(path: str, stat: FileState, now: int) -> bytes | None:
    """A name for this state of a file, or None if it could change again and keep its times.

    `now` is `time.time_ns()` from before the stat. ctime and inode count because `cp -p` keeps the rest.
    """
    modified, changed = stat.st_mtime_ns, stat.st_ctime_ns
    # FAT keeps times to 2 s. File systems with finer times follow a clock that ticks every few ms.
    tick = 50_000_000 if modified % 10_000_000 and changed % 10_000_000 else 2_000_000_000
    if changed > now - tick or now - tick < modified < now + tick:
        return None
    described = f"{path}\0{stat.st_size} {modified} {changed} {stat.st_ino}"
    return xxhash.xxh3_128_digest(described.encode("utf-8", "surrogatepass"))


def stamp_now(path: str) -> bytes | None:
    now = time.time_ns()
    return file_stamp(path, file_state(path), now)


def settled_stamp(path: str) -> bytes | None:
    """For a large file, a moment's wait is cheaper than reading it all again next time."""
    if (stamp := stamp_now(path)) is None:
        time.sleep(0.06)
    return stamp or stamp_now(path)


@dataclass
class _Part:
    number: int
    size: int
    first: int  # entries are numbered through all the parts
    used: Array


class _Run(NamedTuple):
    """The first halves of some parts' keys, sorted, and the entry of each. Among equals the latest is first."""

    heads: Array
    entries: Array


class Memo:
    """Bytes by 16-byte key. A value whose meaning changes needs another key. For one thread at a time."""

    def __init__(self, known: Mapping[bytes, bytes] | None = None) -> None:
        self.flush_seconds = FLUSH_SECONDS
        self._storage: Storage | None = None
        self._writes = self._changed = False
        self._new, self._new_bytes, self._new_since = dict(known or {}), 0, time.monotonic()
        self._seen: set[int] = set()  # the numbers of parts, with those that are damaged or distrusted
        self._parts: list[_Part] = []
        self._runs: list[_Run] = []
        self._open: dict[int, Any] = {}
        self._excerpt: dict[bytes, bytes] | None = None

    @classmethod
    def load(cls, storage: Storage, *, writes: bool = False, trusted: bool = True) -> "Memo":
        memo = cls()
        memo._storage, memo._writes = storage, writes
        if not trusted:
            memo._seen = set(memo._listed())
        memo.refresh()
        return memo

    def get(self, key: bytes | None) -> bytes | None:
        if key is None:
            return None
        value = self._new.get(key)
        if value is None and self._runs:
            value = self.get_many(keys_of([key]))[0].as_py()
        if value is not None and self._excerpt is not None:
            self._excerpt[key] = value
        return value

    def put(self, key: bytes | None, value: bytes) -> None:
        if key is not None and self.get(key) != value:
            if self._excerpt is not None:
                self._excerpt[key] = value
            self._supersede(key)
            self.put_many([(key, value)])

    def recall(self, key: bytes | None, compute: Callable[[], bytes]) -> bytes:
        value = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def get_many(self, keys: Array) -> Any:
        """An Arrow array of the values, with nulls."""
        values = pa.nulls(len(keys), pa.large_binary())
        entries = self._find(halves(keys)[:, 0])
        homes = np.searchsorted([part.first for part in self._parts], entries, "right") - 1
        for home in np.unique(homes[entries >= 0]).tolist():
            part, asked = self._parts[home], homes == home
            if (table := self._table(part)) is not None:
                places = entries[asked] - part.first
                same = key_values(table["key"].take(places)) == keys[asked]
                asked[asked] = same
                part.used[places[same]] = True
                values = pc.replace_with_mask(values, asked, table["value"].take(places[same]))
        if self._new and any(newer := list(map(self._new.get, keys.tolist()))):
            values = pc.coalesce(pa.array(newer, pa.large_binary()), values)
        return values

    def put_many(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        if not self._new:
            self._new_since = time.monotonic()
        for key, value in pairs:
            self._new[key] = value
            self._new_bytes += len(value)
            self._changed = True
        full = len(self._new) >= _PART_ENTRIES or self._new_bytes >= _PART_BYTES
        if full or (self._writes and time.monotonic() - self._new_since >= self.flush_seconds):
            self.flush()

    @contextmanager
    def excerpt(self) -> Iterator[dict[bytes, bytes]]:
        """Fills with what is asked for one key at a time, which is all that a worker needs to know."""
        self._excerpt = {}
        try:
            yield self._excerpt
        finally:
            self._excerpt = None

    def refresh(self) -> bool:
        """Take in the parts that others have written. Returns whether there were any."""
        numbers = sorted(set(self._listed()) - self._seen)
        self._seen.update(numbers)
        if self._storage is not None:
            for number, table in zip(numbers, self._storage.each(self._read, numbers), strict=True):
                if table is not None:
                    self._add(number, table, used=False)
        return bool(numbers)

    def flush(self) -> None:
        """Write what is new as a part. It takes no lock, and a part that cannot be written is only forgotten."""
        with suppress(StorageError):
            self._write()

    def release(self) -> None:
        """Free the memory that lookups need. Only `flush` and `save` may follow."""
        self._runs, self._open = [], {}

    def save(self) -> None:
        """Flush, join small parts, and drop those that this build hardly used. It is for the holder of the lock."""
        if self._storage is None or not self._changed:
            return
        kept = {part.number for part in self._parts if part.size >= _SMALL_PART and part.used.mean() >= 0.5}
        dropped = self._seen - kept
        newest, self._new = self._new, {}
        for part in [part for part in self._parts if part.number in dropped and part.used.any()]:
            if (table := self._table(part)) is not None:
                used = table.filter(part.used)
                self._new.update(zip(used["key"].to_pylist(), used["value"].to_pylist(), strict=True))
            if len(self._new) >= _PART_ENTRIES:
                self._write()
        self._new |= newest
        self._write()
        for number in sorted(dropped):
            self._storage.delete_unless_busy(_part_path(number))
        self._changed = False

    def _supersede(self, key: bytes) -> None:
        """So that `save` does not carry the older value into a later part."""
        (entry,) = self._find(halves(keys_of([key]))[:, 0])
        for part in self._parts:
            if 0 <= entry - part.first < len(part.used):
                part.used[entry - part.first] = False

    def _listed(self) -> list[int]:
        names = self._storage.names("memo") if self._storage else []
        return [int(found[1]) for name in names if (found := _PART_NAME.fullmatch(name))]

    def _write(self) -> None:
        new, self._new, self._new_bytes = self._new, {}, 0
        if not (new and self._storage and self._writes):
            return
        columns = {"key": pa.array(list(new), pa.binary(16)), "value": pa.array(list(new.values()), pa.large_binary())}
        body = arrow_bytes(table := pa.record_batch(columns))
        # The hash keeps apart the parts of builders that write at the same time.
        generation = max(self._seen, default=0) // _GENERATION + 1
        number = generation * _GENERATION + xxhash.xxh3_64_intdigest(body) % _GENERATION
        self._storage.write(_part_path(number), [body, xxhash.xxh3_128_digest(body)])
        self._seen.add(number)
        self._add(number, table, used=True)

    def _read(self, number: int) -> Any:
        """None for a part that is gone or damaged."""
        assert self._storage is not None
        with suppress(OSError, ValueError, KeyError, pa.ArrowException):
            table = parse_arrow(checked_body(self._storage.read(_part_path(number))))
            columns = {"key": table["key"].cast(pa.binary(16)), "value": table["value"].cast(pa.large_binary())}
            return pa.record_batch(columns) if len(table) else None
        return None

    def _table(self, part: _Part) -> Any:
        """Rows are asked for in the order in which they were put, so a few open parts are enough."""
        table = self._open.pop(part.number) if part.number in self._open else self._read(part.number)
        self._keep_open(part.number, table)
        return table

    def _keep_open(self, number: int, table: Any) -> None:
        self._open[number] = table
        while len(self._open) > 2 and sum(part.nbytes for part in filter(None, self._open.values())) > _OPEN_BYTES:
            del self._open[next(iter(self._open))]

    def _add(self, number: int, table: Any, used: bool) -> None:
        first = self._parts[-1].first + len(self._parts[-1].used) if self._parts else 0
        self._parts.append(_Part(number, table.nbytes, first, np.full(len(table), used)))
        self._keep_open(number, table)
        heads = halves(key_values(table["key"]))[:, 0]
        order = np.argsort(heads)
        self._runs.append(_Run(heads[order], order + first))
        # Runs of like size are merged, which keeps both their number and the sorting logarithmic.
        while len(self._runs) > 1 and len(self._runs[-2].heads) <= 2 * len(self._runs[-1].heads):
            later, earlier = self._runs.pop(), self._runs.pop()
            heads = np.concatenate([later.heads, earlier.heads])
            order = np.argsort(heads, kind="stable")
            self._runs.append(_Run(heads[order], np.concatenate([later.entries, earlier.entries])[order]))

    def _find(self, heads: Array) -> Array:
        entries = np.full(len(heads), -1)
        for run in reversed(self._runs):
            unknown = np.flatnonzero(entries < 0)
            places = search(run.heads, heads[unknown])
            entries[unknown] = np.where(places < 0, -1, run.entries[places])
        return entries


def _part_path(number: int) -> str:
    return f"memo/{number}.bin"


def relative_hints(storage: Storage, places: Mapping[str, object]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, place in places.items():
        if isinstance(place, Path) and storage.root:
            with suppress(ValueError):  # on another drive
                found[name] = Path(os.path.relpath(place, storage.root)).as_posix()
    return found


def reference_hint(number: int) -> str:
    """The name of the hint for one of a build's places of references."""
    return f"references/{number}"


class Hints:
    """Where this machine last found a cache's source and models. They are only places to look."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def place(self, hint: str) -> Path | None:
        with suppress(OSError, PrebakeError, LookupError, TypeError, ValueError):
            return Path(os.path.abspath(os.path.join(self._storage.root or "", self._hints[hint])))
        return None

    def reference_places(self) -> list[Path]:
        places: list[Path] = []
        while place := self.place(reference_hint(len(places))):
            places.append(place)
        return places

    def known_file(self, hint: str, name: str, keys: Callable[[Array], Array] = np.asarray) -> Path | None:
        """For what will be shown. A hint may be a stranger's, so the memo must know the file by its inode and times.

        `keys` turns stamps into the memo's keys, if they are not the stamps themselves.
        """
        with suppress(OSError, ValueError):
            if folder := self.place(hint):
                path = os.path.abspath(folder / name)
                if self.knows(stamp_now(path), keys):
                    return Path(path)
        return None

    def knows(self, stamp: bytes | None, keys: Callable[[Array], Array]) -> bool:
        return bool(stamp and self._memo.get(keys(keys_of([stamp])).tobytes()))

    @cached_property
    def _hints(self) -> dict[str, str]:
        return dict(read_document(self._storage, BUILD_RECORD)["hints"])

    @cached_property
    def _memo(self) -> Memo:
        return Memo.load(self._storage)
