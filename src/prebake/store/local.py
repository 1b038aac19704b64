"""The files of one cache, addressed by names relative to its root."""

import logging
import os
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import pyarrow as pa

from prebake.errors import InputError, PrebakeError, StorageError, printable

PathLike: TypeAlias = str | os.PathLike[str]
LOCK = "prebake.lock"
TEMPORARY = "tmp"

_log = logging.getLogger("prebake")


def local_path(what: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"{what} must be a path, not {path!r}.")
    if "://" in os.fspath(path):
        raise InputError(f"{path}: URLs are not supported. Give a local or mounted path.")
    return Path(path).expanduser()


class Storage:
    """A local folder. Reads raise FileNotFoundError for an absent file, and StorageError otherwise."""

    def __init__(self, path: PathLike) -> None:
        self.label = str(local_path("The cache", path))
        # Absolute, so that a later chdir does not lose an open cache.
        self.root = Path(self.label).absolute()

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def describe(self, name: str) -> str:
        return os.path.join(self.label, name)

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def is_file(self, name: str) -> bool:
        return os.path.isfile(self.path(name))

    def changes(self) -> list[Any]:
        """A value that differs once a shard or a snapshot has come or gone."""
        return [self.names(folder) for folder in ("snapshots", *(f"shards/{name}" for name in self.names("shards")))]

    def size(self, name: str) -> int:
        with self.reading(name):
            state = os.stat(self.path(name))
        if not stat.S_ISREG(state.st_mode):  # a pipe or a device would never end
            raise FileNotFoundError(self.describe(name))
        return state.st_size

    def names(self, folder: str = "") -> list[str]:
        try:
            with self.reading(folder):
                return sorted(os.listdir(self.path(folder)))
        except FileNotFoundError:
            return []

    def read(self, name: str, start: int = 0, length: int = -1) -> bytes:
        left = max(self.size(name) - start, 0)
        with self.reading(name), open(self.path(name), "rb") as file:
            file.seek(start if left else 0)
            return file.read(left if length < 0 else min(length, left))

    def map(self, name: str) -> Any:
        """The file as a read-only Arrow buffer, which unlike `mmap` keeps no descriptor open."""
        self.size(name)
        with self.reading(name), pa.memory_map(self.path(name)) as file:
            return file.read_buffer()

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        """Write all of a file or none of it, durably."""
        target = Path(self.path(name))
        partial = self.root / TEMPORARY / f"{uuid.uuid4().hex}.partial"
        try:
            with self.writing(name):
                _make_folder(self._inside(partial.parent))
                _make_folder(self._inside(target.parent))
                with open(partial, "xb") as file:
                    for chunk in chunks:
                        file.write(chunk)
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(partial, target)
                _sync_folder(target.parent)
        finally:
            with suppress(OSError):
                partial.unlink()

    def ensure(self, name: str, content: bytes) -> None:
        """Write a file unless it already holds exactly `content`."""
        if not (self.is_file(name) and self.read(name) == content):
            self.write(name, [content])

    def delete(self, name: str) -> None:
        target = Path(self.path(name))
        with self.writing(name), suppress(FileNotFoundError):
            os.unlink(self._inside(target.parent) / target.name)
            _sync_folder(target.parent)

    def _inside(self, path: Path) -> Path:
        """Links are followed for reading, where checksums vouch for what is found, but never for a change."""
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root)):
            raise StorageError(f"{path} is a link out of the cache, so nothing is changed there. Move its files in.")
        return path

    def spool(self) -> IO[bytes]:
        """Nameless scratch space on the cache's own disk, since the system's is often memory."""
        _make_folder(self._inside(self.root / TEMPORARY))
        return tempfile.SpooledTemporaryFile(4 << 20, dir=self.path(TEMPORARY))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other writers. The system releases the lock of a process that dies."""
        import filelock

        lock = filelock.FileLock(self._inside(self.root / LOCK))
        with self.writing(LOCK):
            _make_folder(self.root)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                _log.warning("%s: another build or gc is running. Waiting for it.", printable(self.label))
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PrebakeError):
            raise
        except NotADirectoryError as error:
            raise FileNotFoundError(self.describe(name)) from error
        except OSError as error:
            raise StorageError(f"{self.describe(name)}: cannot be read ({_cause(error)}).") from error

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except PrebakeError:
            raise
        except OSError as error:
            raise StorageError(
                f"{self.describe(name)}: cannot be written ({_cause(error)}). "
                "Free space or fix the permissions, then run again: finished work is kept."
            ) from error


def _cause(error: OSError) -> str:
    return error.strerror or str(error)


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
