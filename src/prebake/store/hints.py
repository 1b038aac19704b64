"""Where this machine last found a cache's source and models. Only the report and `verify --encode` ask."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from prebake.errors import PrebakeError
from prebake.store.documents import read_document
from prebake.store.memo import Memo, stamp_now
from prebake.store.storage import BUILD_RECORD, Storage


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
