"""A list that waits on disk, so that a build holds one part of a data set at a time."""

import os
import pickle
import sys
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Generic, TypeVar

from prebake.errors import StorageError

_IN_MEMORY = 4 << 20
_Value = TypeVar("_Value")


def scratch_folder(cache: Path | None) -> str | None:
    """One on the cache's disk, since the system's is often memory. The cache itself may not exist yet."""
    if cache is None:
        return None
    nearest = next((folder for folder in (cache / "tmp", *cache.parents) if os.path.isdir(folder)), None)
    return os.fspath(nearest) if nearest and _is_writable(nearest) else None


def _is_writable(folder: Path) -> bool:
    if sys.platform == "win32":
        # There `os.access` passes every folder, and `tempfile` then tries names without end in one such as C:\.
        try:
            os.close(os.open(folder / f"tmp{uuid.uuid4().hex[:8]}", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
        except OSError:
            return False
    return os.access(folder, os.W_OK)


class Spool(Generic[_Value]):
    """The file has no name, so only this process can have written what is unpickled, and a kill leaves nothing."""

    def __init__(self, cache: Path | None) -> None:
        self._folder = scratch_folder(cache)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=self._folder)  # noqa: SIM115
        self._ends = [0]
        self._resident: dict[int, _Value] = {}
        weakref.finalize(self, _discard, self._file)

    def append(self, value: _Value, resident: bool = False) -> None:
        """A `resident` value stays in memory, as one that refers to a user's objects must."""
        if resident:
            self._resident[len(self)] = value
            self._ends.append(self._ends[-1])
            return
        try:
            self._file.seek(self._ends[-1])
            pickle.dump(value, self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise StorageError(
                f"{folder} has no room for the list of the rows ({error.strerror}). Free space, then run again."
            ) from error
        self._ends.append(self._file.tell())

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, number: int) -> _Value:
        if number in self._resident:
            return self._resident[number]
        self._file.seek(self._ends[number])
        value: _Value = pickle.load(self._file)
        return value

    def __iter__(self) -> Iterator[_Value]:
        return map(self.__getitem__, range(len(self)))


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing flushes, which a full disk refuses
        file.close()
