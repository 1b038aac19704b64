"""Local copies of remote files, up to a size, shared by a machine's processes. The least recently used go first."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from prebake.errors import PrebakeError, StorageError, gist, whole_number
from prebake.store.storage.base import PathLike, local_path
from prebake.store.storage.file_locks import file_lock
from prebake.store.storage.local import LocalStorage
from prebake.store.storage.locks import beacon_lock

LOCAL_BYTES = 32 << 30
_SPARE = 1 << 29  # of the disk, left to others
_COPY = re.compile(r"[0-9a-f]{32}\.(?:copy|(\d+)\.partial)")
_ATTEMPTS = 4
_LEDGER = "locks/used"
_Out = TypeVar("_Out")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "prebake"


class DiskCache:
    def __init__(self, folder: PathLike | None, limit: int) -> None:
        self.folder = str((default_folder() if folder is None else local_path("local_cache", folder)).absolute())
        self.limit = whole_number("local_bytes", limit)

    def use(
        self,
        key: str,
        size: Callable[[], int],
        fetch: Callable[[str], None],
        use: Callable[[str], _Out],
    ) -> _Out:
        """Call `use` with the path of a copy, which `fetch` first writes if nobody has.

        Either raises ValueError for a damaged copy, which is then fetched again.
        """
        path, faults = self._path(key), 0
        while True:
            try:
                with suppress(FileNotFoundError):  # not here yet, or just evicted
                    os.utime(path)
                    return use(path)
                with self._locked(os.path.basename(path)[:2]):
                    if not os.path.exists(path):
                        self._add(path, size(), fetch)
                    return use(path)  # nothing is evicted while its lock is held
            except ValueError as error:
                self.forget(key)
                faults += 1
                if faults == _ATTEMPTS or isinstance(error, PrebakeError):
                    raise

    def room(self) -> int:
        """The limit or, if that is less, what the disk could hold."""
        disk = next(folder for folder in (Path(self.folder), *Path(self.folder).parents) if folder.exists())
        return min(self.limit, shutil.disk_usage(disk).free - _SPARE + (self._used() or 0))

    def _used(self) -> int | None:
        """A running total, which can only be too high, spares listing the folder for each file."""
        with suppress(OSError, ValueError):
            return int(Path(self.folder, _LEDGER).read_text())
        return None

    def forget(self, key: str) -> None:
        if not _remove(path := self._path(key)):
            with suppress(OSError):  # Windows lets a mapped copy take another name, under which it is evicted later
                os.rename(path, self._path(uuid.uuid4().hex))

    def _path(self, key: str) -> str:
        digest = xxhash.xxh3_128_hexdigest(key.encode("utf-8", "surrogatepass"))
        return os.path.join(self.folder, f"{digest}.copy")

    def _add(self, path: str, size: int, fetch: Callable[[str], None]) -> None:
        # The name tells others how much room it has been promised.
        partial = f"{path.removesuffix('.copy')}.{size}.partial"
        with self._locked("room"):
            self._make_room(size)
            Path(partial).touch()
        try:
            fetch(partial)
            with self._locked("room"):  # or a count that is under way could miss it under both names
                os.replace(partial, path)
        finally:
            _remove(partial)

    def _make_room(self, size: int) -> None:
        ledger, used = Path(self.folder, _LEDGER), self._used() or self.limit
        free = shutil.disk_usage(self.folder).free - _SPARE
        if used + size > self.limit or size > free:
            copies = sorted(self._copies())
            used = sum(held for _, held, _ in copies)
            # A little more than is needed, so that the next few files fit too.
            goal = min(self.limit, used + free) * 0.95 - size
            for _, held, path in copies:
                if used > goal and self._evict(path):
                    used -= held
        # In place: ext4 flushes a file that is emptied and written again.
        with open(os.open(ledger, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(f"{used + size:20}")

    def _evict(self, path: str) -> bool:
        with suppress(BlockingIOError), self._locked(os.path.basename(path)[:2], wait=False):
            return _remove(path)
        return False

    def _copies(self) -> Iterator[tuple[int, int, str]]:
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if found := _COPY.fullmatch(entry.name):
                    with suppress(FileNotFoundError):
                        state = entry.stat()
                        yield state.st_mtime_ns, int(found[1] or state.st_size), entry.path

    @contextmanager
    def _locked(self, name: str, wait: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                if not os.path.isdir(folder := os.path.join(self.folder, "locks")):
                    os.makedirs(folder, exist_ok=True)
                if not stack.enter_context(file_lock(path := os.path.join(folder, name), wait)):
                    stack.enter_context(beacon_lock(LocalStorage(f"{path}.notes"), quiet=True, wait=wait))
            except BlockingIOError:
                raise
            except OSError as error:
                raise StorageError(
                    f"{self.folder} cannot hold the local copies ({error.strerror or gist(error)}). "
                    "Give another local_cache, or set XDG_CACHE_HOME."
                ) from error
            yield


def _remove(path: str) -> bool:
    with suppress(OSError):  # Windows keeps a file that is open
        os.unlink(path)
        return True
    return False
