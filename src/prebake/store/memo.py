"""A disposable record of what files held, so that unchanged ones need not be read again."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import xxhash

from prebake.errors import PrebakeError
from prebake.store.format.documents import read_document
from prebake.store.format.index import checked_body
from prebake.store.format.parts import arrow_bytes, parse_arrow
from prebake.store.storage.base import BUILD_RECORD, Storage

_PATH = "memo/1.bin"  # the number changes whenever a value's meaning does


def file_stamp(path: str, stat: os.stat_result, now: int) -> bytes | None:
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
    return file_stamp(path, os.stat(path), now)


def settled_stamp(path: str) -> bytes | None:
    """For a large file, a moment's wait is cheaper than reading it all again next time."""
    if (stamp := stamp_now(path)) is None:
        time.sleep(0.06)
    return stamp or stamp_now(path)


class Memo:
    """Bytes by key. What a build does not ask for is forgotten when it saves."""

    def __init__(self, known: dict[bytes, bytes] | None = None) -> None:
        self._known = known or {}
        self._used: dict[bytes, bytes] = {}
        self._changed = False

    @classmethod
    def load(cls, storage: Storage) -> "Memo":
        with suppress(OSError, ValueError, KeyError):
            batch = parse_arrow(checked_body(storage.read(_PATH)))
            keys, values = (batch[name].to_numpy(zero_copy_only=False) for name in ("key", "value"))
            return cls(dict(zip(keys.tolist(), values.tolist(), strict=True)))
        return cls()

    def get(self, key: bytes | None) -> bytes | None:
        if key is None:
            return None
        value = self._known.get(key)
        if value is not None:
            self._used[key] = value
        return value

    def put(self, key: bytes | None, value: bytes) -> None:
        if key is not None:
            self._changed |= self._known.get(key) != value
            self._known[key] = self._used[key] = value

    def recall(self, key: bytes | None, compute: Callable[[], bytes]) -> bytes:
        value = self.get(key)
        if value is None:
            value = compute()
            self.put(key, value)
        return value

    def branch(self) -> "Memo":
        """A memo that knows what this one does, and keeps apart what it is asked for, until `merge`."""
        return Memo(self._known)

    def merge(self, branch: "Memo") -> "Memo":
        """Returns a memo of the branch's own part alone."""
        self._known |= branch._used
        self._used |= branch._used
        self._changed |= branch._changed
        return Memo(dict(branch._used))

    def save(self, storage: Storage) -> None:
        if self._changed:
            columns = {"key": list(self._used), "value": list(self._used.values())}
            arrays = {name: pa.array(values, pa.large_binary()) for name, values in columns.items()}
            body = arrow_bytes(pa.record_batch(arrays))
            storage.write(_PATH, [body, xxhash.xxh3_128_digest(body)])
        self._known, self._used, self._changed = {}, {}, False


def relative_hints(storage: Storage, places: Mapping[str, object]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, place in places.items():
        with suppress(ValueError):  # on another drive
            found |= (
                {name: Path(os.path.relpath(place, storage.root)).as_posix()}
                if isinstance(place, Path) and storage.root
                else {}
            )
    return found


class Hints:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def place(self, hint: str) -> Path | None:
        with suppress(OSError, PrebakeError, LookupError, TypeError, ValueError):
            return Path(os.path.abspath(os.path.join(self._storage.root or "", self._hints[hint])))
        return None

    def known_file(self, hint: str, name: str) -> Path | None:
        """For what will be shown. A hint may be a stranger's, so the memo must know the file by its inode and times."""
        with suppress(OSError, ValueError):
            if folder := self.place(hint):
                path = os.path.abspath(folder / name)
                return Path(path) if self._memo.get(stamp_now(path)) else None
        return None

    @cached_property
    def _hints(self) -> dict[str, str]:
        return dict(read_document(self._storage, BUILD_RECORD)["hints"])

    @cached_property
    def _memo(self) -> Memo:
        return Memo.load(self._storage)
