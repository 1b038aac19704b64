"""The files of one cache, addressed by names relative to its root, wherever that is."""

import errno
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from prebake.errors import InputError, PrebakeError, StorageError, gist, printable
from prebake.store.storage.busy import is_busy

PathLike: TypeAlias = str | os.PathLike[str]
BUILD_RECORD = "prebake-build.json"
LOCK = "prebake.lock"
MANIFEST = "prebake.json"
TEMPORARY = "tmp"

_INVALID_NAME = 123  # Windows' error for a path that no file could have
_In = TypeVar("_In")
_Out = TypeVar("_Out")
_log = logging.getLogger("prebake")


def local_path(what: str, path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"{what} must be a path, not {path!r}.")
    if (path := os.fspath(path)).startswith("file://"):
        path = unquote(path.removeprefix("file://"), errors="surrogateescape")
        if os.path.splitdrive(path[1:])[0]:  # file:///C:/photos
            path = path[1:]
    if re.match(r"(s3a?|gc?s|az|abfs|https?|hf|memory):[/\\][^/]", path):
        raise InputError(f"{what}, {path}, looks like a URL that has lost a slash. Give it as a str, and not a Path.")
    if "://" in path:
        raise InputError(f"{what}, {path}, cannot be a URL. Give a local or mounted path.")
    return Path(path).expanduser()


def mapped(path: str) -> Any:
    """A file as a read-only Arrow buffer, which unlike `mmap` keeps no descriptor open."""
    with pa.memory_map(os.fsencode(path)) as file:  # as text, Arrow takes only UTF-8
        return file.read_buffer()


def is_full(error: StorageError) -> bool:
    """Whether a write failed for want of room."""
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Storage(ABC):
    """Reads raise FileNotFoundError for an absent file, and StorageError otherwise."""

    label: str
    root: Path | None = None  # of a cache in a folder
    lists = True  # whether `names` can see files. If not, the cache is read-only

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def is_file(self, name: str) -> bool: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def names(self, folder: str = "") -> list[str]: ...

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int = -1) -> bytes: ...

    @abstractmethod
    def load(self, name: str, use: Callable[[str], _Out]) -> _Out:
        """Call `use` with the path of the file, or of a local copy. It raises ValueError if that is damaged."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[Any]) -> None:
        """Write all of a file or none of it, durably."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def spool(self) -> IO[bytes]:
        """Nameless scratch space."""

    @abstractmethod
    def lock(self, quiet: bool = False) -> AbstractContextManager[None]:
        """Exclude all others who take it. A process that dies does not keep it."""

    def each(self, work: Callable[[_In], _Out], inputs: Iterable[_In]) -> Iterator[_Out]:
        """`map`, for work that waits on this storage."""
        return map(work, inputs)

    def rename(self, name: str, to: str) -> None:
        self.write(to, [self.read(name)])
        self.delete(name)

    def delete_unless_busy(self, name: str) -> bool:
        """Whether it has gone. On Windows, a file that another program holds stays."""
        try:
            self.delete(name)
        except StorageError as error:
            if not is_busy(error.__cause__):
                raise
            return False
        return True

    def distrust_copies(self) -> None:  # noqa: B027
        """From now on `load` sees the file itself, as a check of the cache must."""

    def describe(self, name: str) -> str:
        return os.path.join(self.label, name)

    def changes(self) -> list[Any]:
        """A value that differs once a shard or a snapshot has come or gone."""
        return [self.names(folder) for folder in ("snapshots", *(f"shards/{name}" for name in self.names("shards")))]

    def ensure(self, name: str, content: bytes) -> None:
        """Write a file unless it already holds exactly `content`."""
        if not (self.is_file(name) and self.read(name) == content):
            self.write(name, [content])

    def require_listing(self, action: str) -> None:
        if not self.lists:
            raise InputError(
                f"{self.label}: a cache over HTTP can only be read. To {action}, use its folder or bucket."
            )

    def announce_wait(self, quiet: bool = False) -> None:
        if not quiet:
            _log.warning("%s: another build or gc is running. Waiting for it.", printable(self.label))

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PrebakeError):
            raise
        except OSError as error:
            if isinstance(error, NotADirectoryError) or getattr(error, "winerror", None) == _INVALID_NAME:
                raise FileNotFoundError(self.describe(name)) from error
            raise StorageError(f"{self.describe(name)}: cannot be read ({error.strerror or gist(error)}).") from error

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except PrebakeError:
            raise
        except OSError as error:
            advice = "Free space or fix the permissions" if self.root else "Check the bucket and the credentials"
            if is_busy(error):
                advice = "Close the programs that have it open, or fix the permissions"
            raise StorageError(
                f"{self.describe(name)}: cannot be written ({error.strerror or gist(error)}). "
                f"{advice}, then run again: finished work is kept."
            ) from error
