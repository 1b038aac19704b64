"""A cache in an object store or, read-only, on a web server."""

import errno
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar

from prebake._threads import ahead
from prebake.errors import StorageError
from prebake.store.storage.base import MANIFEST, Storage
from prebake.store.storage.disk_cache import DiskCache
from prebake.store.storage.locks import beacon_lock
from prebake.store.storage.objects import REQUESTS, Objects, is_conflict, without_secrets

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class RemoteStorage(Storage):
    """An upload appears whole or not at all, so nothing needs renaming."""

    def __init__(self, objects: Objects, disk_cache: DiskCache) -> None:
        self._objects = objects
        self.disk_cache = disk_cache
        self.label = without_secrets(objects.url)
        self.lists = not objects.web
        self._trusts_copies = True
        self._fence: dict[str, str] = {}

    def describe(self, name: str) -> str:
        return f"{self.label}/{name}"

    def each(self, work: Callable[[_In], _Out], inputs: Iterable[_In]) -> Iterator[_Out]:
        return ahead(work, inputs, REQUESTS, threads=REQUESTS)

    def distrust_copies(self) -> None:
        self._trusts_copies = False

    def exists(self, name: str) -> bool:
        with suppress(FileNotFoundError), self.reading(name):
            return bool(self._objects.stat(name))
        return False

    def is_file(self, name: str) -> bool:
        with suppress(FileNotFoundError), self.reading(name):
            return not self._objects.stat(name).folder
        return False

    def size(self, name: str) -> int:
        with self.reading(name):
            found = self._objects.stat(name)
        if found.folder:
            raise FileNotFoundError(self.describe(name))
        return len(self.read(name)) if found.size is None else found.size

    def names(self, folder: str = "") -> list[str]:
        with suppress(FileNotFoundError), self.reading(folder):
            return sorted(self._objects.listing(folder)) if self.lists else []
        return []

    def read(self, name: str, start: int = 0, length: int = -1) -> bytes:
        with self.reading(name):
            return self._objects.read(name, start, length)

    def load(self, name: str, use: Callable[[str], _Out], arrived: Callable[[str], object] = str) -> _Out:
        """`arrived` checks a copy once, before any process can use it."""

        def fetch(path: str) -> None:
            self._objects.download(name, path)
            arrived(path)

        with self.reading(name):
            # Every other file is named by its content.
            version = (self._objects.stat(name).version or uuid.uuid4().hex) if name.startswith("index/") else ""
            if not self._trusts_copies:
                self.disk_cache.forget(self.describe(name) + version)
            return self.disk_cache.use(self.describe(name) + version, partial(self.size, name), fetch, use)

    def write(self, name: str, chunks: Iterable[Any]) -> None:
        self.require_listing("change it")
        with self.writing(name):
            if isinstance(chunks, list):
                content = b"".join(chunks)
                return self._commit(content) if name == MANIFEST else self._objects.write(name, content)
            with tempfile.TemporaryDirectory(prefix="prebake-") as folder:
                with open(path := os.path.join(folder, "upload"), "wb") as file:
                    file.writelines(chunks)
                self._objects.upload(name, path)

    def _commit(self, content: bytes) -> None:
        """A writer that stalled for so long that it lost the lock must not undo its successor's commit."""
        try:
            self._objects.write(MANIFEST, content, **self._fence)
        except OSError as error:
            if error.errno == errno.ENOSYS:
                self._objects.write(MANIFEST, content)
            elif not is_conflict(error):
                raise
            elif self.read(MANIFEST) != content:  # a retry conflicts with its own first attempt
                raise StorageError(
                    f"{self.label}: another build committed while this one ran, so this one did not. "
                    "Run it again: finished work is kept."
                ) from error
        if self._fence:
            self._fence = self._condition()

    def _condition(self) -> dict[str, str]:
        """What makes a write of the manifest succeed only while that is as it is now."""
        if self._objects.protocol not in ("s3", "s3a"):
            return {}
        with suppress(FileNotFoundError), self.reading(MANIFEST):
            return {"IfMatch": str(self._objects.stat(MANIFEST).version)}
        return {"IfNoneMatch": "*"}

    def delete(self, name: str) -> None:
        with self.writing(name), suppress(FileNotFoundError):
            self._objects.delete(name)

    def spool(self) -> IO[bytes]:
        return tempfile.SpooledTemporaryFile(4 << 20)

    @contextmanager
    def lock(self, quiet: bool = False) -> Iterator[None]:
        with beacon_lock(self, quiet):
            self._fence = self._condition()
            try:
                yield
            finally:
                self._fence = {}
