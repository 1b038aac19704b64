"""A cache in a folder."""

import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from prebake.errors import StorageError
from prebake.store.storage import busy
from prebake.store.storage.base import LOCK, TEMPORARY, PathLike, Storage, local_path
from prebake.store.storage.file_locks import file_lock, locks_stay_local
from prebake.store.storage.locks import beacon_lock
from prebake.store.storage.stale import despite_replacing

_Loaded = TypeVar("_Loaded")


class LocalStorage(Storage):
    root: Path

    def __init__(self, path: PathLike) -> None:
        self.label = str(local_path("The cache", path))
        # Absolute, so that a later chdir does not lose an open cache.
        self.root = Path(self.label).absolute()

    def path(self, name: str) -> str:
        # With a slash after it, a root that is a file would seem not to exist.
        return os.path.join(self.root, name) if name else str(self.root)

    def exists(self, name: str) -> bool:
        return self._mode(name) is not None

    def is_file(self, name: str) -> bool:
        return stat.S_ISREG(self._mode(name) or 0)

    def _mode(self, name: str) -> int | None:
        """`os.path.exists` would call a file absent whatever went wrong, and an absent file is written anew."""
        with suppress(FileNotFoundError), self.reading(name):
            return despite_replacing(lambda: os.stat(self.path(name))).st_mode
        return None

    def size(self, name: str) -> int:
        with self.reading(name):
            state = despite_replacing(lambda: os.stat(self.path(name)))
        if not stat.S_ISREG(state.st_mode):  # a pipe or a device would never end
            raise FileNotFoundError(self.describe(name))
        return state.st_size

    def names(self, folder: str = "") -> list[str]:
        try:
            with self.reading(folder):
                return sorted(despite_replacing(lambda: os.listdir(self.path(folder))))
        except FileNotFoundError:
            return []

    def read(self, name: str, start: int = 0, length: int = -1) -> bytes:
        def attempt() -> bytes:
            with open(self.path(name), "rb") as file:
                # Of the file that was opened, since another may have taken its name by now.
                left = max(os.fstat(file.fileno()).st_size - start, 0)
                file.seek(start if left else 0)
                return file.read(left if length < 0 else min(length, left))

        self.size(name)  # refuses a pipe, which could not even be opened
        with self.reading(name):
            return despite_replacing(attempt)

    def load(self, name: str, use: Callable[[str], _Loaded]) -> _Loaded:
        self.size(name)
        with self.reading(name):
            return despite_replacing(lambda: use(self.path(name)))

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        target = Path(self.path(name))
        # gc clears away .partial files, and a builder that waits for it goes on writing its notes.
        partial = self.root / TEMPORARY / f"{uuid.uuid4().hex}.{'note' if name.startswith(TEMPORARY) else 'partial'}"
        try:
            with self.writing(name):
                _make_folder(self._inside(partial.parent))
                _make_folder(self._inside(target.parent))
                with open(partial, "xb") as file:
                    for chunk in chunks:
                        file.write(chunk)
                    file.flush()
                    os.fsync(file.fileno())
                busy.replace(partial, target, aside=partial.with_stem(uuid.uuid4().hex))
                _sync_folder(target.parent)
        finally:
            with suppress(OSError):
                partial.unlink()

    def delete(self, name: str) -> None:
        target = Path(self.path(name))
        with self.writing(name), suppress(FileNotFoundError):
            busy.remove(self._inside(target.parent) / target.name)
            _sync_folder(target.parent)

    def rename(self, name: str, to: str) -> None:
        """Needs no room on the disk."""
        source, target = Path(self.path(name)), Path(self.path(to))
        with self.writing(name):
            self._inside(source.parent)
            self._inside(target.parent)
            busy.patiently(lambda: os.rename(source, target))
            _sync_folder(target.parent)

    def _inside(self, path: Path) -> Path:
        """Links are followed for reading, where checksums vouch for what is found, but never for a change."""
        if not _real(path).is_relative_to(_real(self.root)):
            raise StorageError(f"{path} is a link out of the cache, so nothing is changed there. Move its files in.")
        return path

    def spool(self) -> IO[bytes]:
        """Nameless scratch space on the cache's own disk, since the system's is often memory."""
        _make_folder(self._inside(self.root / TEMPORARY))
        return tempfile.SpooledTemporaryFile(4 << 20, dir=self.path(TEMPORARY))

    @contextmanager
    def lock(self, quiet: bool = False) -> Iterator[None]:
        path = str(self._inside(self.root / LOCK))
        with ExitStack() as held:
            with self.writing(LOCK):
                _make_folder(self.root)
                try:
                    locked = held.enter_context(file_lock(path, wait=False))
                except BlockingIOError:
                    self.announce_wait(quiet)
                    locked = held.enter_context(file_lock(path, wait=True))
            if not locked or locks_stay_local(self.root):
                held.enter_context(beacon_lock(self, quiet))
            yield


def _real(path: Path) -> Path:
    """On Windows, `realpath` leaves its own prefix on a path that another writer creates while it looks."""
    return Path(os.path.realpath(path).replace("\\\\?\\UNC\\", "\\\\", 1).removeprefix("\\\\?\\"))


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
