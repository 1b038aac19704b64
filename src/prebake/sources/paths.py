"""Files and folders that are local or behind a URL."""

import os
import posixpath
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any, TypeAlias, TypeVar

import xxhash

from prebake._file_state import file_state
from prebake.errors import StorageError, gist
from prebake.media.limits import Unusable
from prebake.store.memo import settled_stamp, stamp_now
from prebake.store.storage.base import PathLike, local_path
from prebake.store.storage.objects import Objects, Stat, is_remote, without_secrets

_Out = TypeVar("_Out")


class Remote(os.PathLike[str]):
    """A URL, with as much of `Path` as the sources use. `..` is never resolved."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        spelled = PurePosixPath(self._url.partition("://")[2])
        self.name, self.stem, self.suffix = spelled.name, spelled.stem, spelled.suffix

    def __fspath__(self) -> str:
        return self._url

    def __str__(self) -> str:
        return without_secrets(self._url)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remote) and self._url == other._url

    def __hash__(self) -> int:
        return hash(self._url)

    def __truediv__(self, name: str | PurePosixPath | Path) -> "Remote":
        return Remote(f"{self._url}/{name}")

    @property
    def parent(self) -> "Remote":
        return Remote(posixpath.dirname(self._url)) if self._url.count("/") > 2 else self

    @property
    def parents(self) -> list["Remote"]:
        return [] if self.parent == self else [self.parent, *self.parent.parents]

    def absolute(self) -> "Remote":
        return self

    resolve = absolute

    def _ask(self, question: Callable[[Objects], _Out]) -> _Out | None:
        try:
            return question(Objects(self._url))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StorageError(f"{self} cannot be read ({error.strerror or gist(error)}).") from error

    def _stat(self) -> Stat | None:
        return self._ask(Objects.stat)

    def exists(self) -> bool:
        return self._stat() is not None

    def is_dir(self) -> bool:
        return bool((found := self._stat()) and found.folder)

    def is_file(self) -> bool:
        return bool((found := self._stat()) and not found.folder)

    def read_bytes(self) -> bytes:
        return Objects(self._url).read()

    def glob(self, pattern: str) -> list["Remote"]:
        """Only the last part of `pattern` may have wildcards."""
        folder = self / posixpath.dirname(pattern)
        return [folder / name for name in folder.listing() if fnmatchcase(name, posixpath.basename(pattern))]

    def listing(self) -> dict[str, Stat]:
        return self._ask(Objects.listing) or {}

    def matches(self) -> list[str]:
        """The URLs that this one's wildcards stand for."""
        return self._ask(Objects.matches) or []


Place: TypeAlias = Path | Remote


def place_at(what: str, path: PathLike) -> Place:
    return Remote(os.fspath(path)) if is_remote(path) else local_path(what, path)


class Outside(Unusable):
    def __str__(self) -> str:
        return "its path leads outside the data set's folder. To allow that, pass allow_outside (--allow-outside)"


def tidy(name: str) -> str:
    """A path as a table spells it, with forward slashes."""
    return name.strip().replace("\\", "/").replace("\0", "\ufffd")


def inside(root: Place, path: str) -> str | None:
    """`path` relative to `root`, by its spelling alone, or None if it leads outside."""
    path = os.path.abspath(path)
    for base in (os.path.abspath(root), os.path.realpath(root)):
        prefix = os.path.join(base, "")
        if os.path.normcase(path[: len(prefix)]) == os.path.normcase(prefix):
            return path[len(prefix) :].replace(os.sep, "/")
    return None


def full_name(path: PathLike) -> str:
    return os.fspath(path) if is_remote(path) else os.path.abspath(path)


def open_file(path: PathLike) -> IO[bytes]:
    return Objects(os.fspath(path)).open() if is_remote(path) else open(path, "rb")


def read_range(path: str, start: int, length: int) -> bytes:
    """Short if the file is."""
    if is_remote(path):
        return Objects(path).read("", start, length)
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def object_stamp(url: str, stat: Stat) -> bytes | None:
    return xxhash.xxh3_128_digest(f"{url}\0{stat.size} {stat.version}".encode()) if stat.version else None


def stamp_of(path: PathLike, settled: bool = False) -> bytes | None:
    if is_remote(path := os.fspath(path)):
        return object_stamp(path, Objects(path).stat())
    return settled_stamp(path) if settled else stamp_now(path)


def state_of(path: str) -> Any:
    """What tells a changed local file. Asking for each row would double a remote file's requests."""
    if is_remote(path):
        return None
    state = file_state(path)
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns
