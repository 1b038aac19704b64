"""The cache that a build writes to: its lock, its memo and its last snapshot."""

from collections.abc import Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Self

import pyarrow as pa

from prebake.builder.changes import last_snapshot
from prebake.errors import InputError
from prebake.store.claim import check_destination, claim, recorded_precisions
from prebake.store.format.recognition import is_cache
from prebake.store.memo import Memo, relative_hints
from prebake.store.storage.base import BUILD_RECORD, Storage
from prebake.store.storage.locks import alone


class Destination:
    """A new cache is made only once its plan stands, so that a mistyped command leaves nothing behind.

    The exception is the memo of a plan that takes long, or is interrupted.
    """

    def __init__(self, storage: Storage, *, lone: bool, dry_run: bool, rehash: bool) -> None:
        """One of several builders takes the lock only to begin and to commit, which is its team's affair."""
        self.storage, self._writes, self._rehash = storage, not dry_run, rehash
        self._needs_lock, self._lock = lone and not dry_run, ExitStack()

    def __enter__(self) -> Self:
        check_destination(self.storage)
        with self._lock:
            if self._needs_lock and is_cache(self.storage):
                self._take_lock()
            self.last = last_snapshot(self.storage)
            self.memo = Memo.load(self.storage, writes=self._writes, trusted=not self._rehash)
            self._lock = self._lock.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        with self._lock:
            if error is not None and not isinstance(error, InputError):
                self.memo.flush()

    def _take_lock(self) -> None:
        self._lock.enter_context(alone(self.storage))
        self._needs_lock = False

    def lock(self) -> bool:
        """Make sure of the lock. Returns whether another first build has been here meanwhile."""
        if not self._needs_lock:
            return False
        self._take_lock()
        self.last = last_snapshot(self.storage)
        return self.storage.exists(BUILD_RECORD)

    def precisions(self) -> dict[str, str]:
        """What each encoder was built with."""
        records = self.last.content.encoders if self.last else []
        built = {record.name: record.identity["precision"] for record in records if "precision" in record.identity}
        return recorded_precisions(self.storage) | built

    def begin(self, precisions: Mapping[str, str], places: Mapping[str, object]) -> None:
        """Under the lock, before the first shard. `places` are where the source and the models were found."""
        # An encoder that is left out keeps its precision, and so its entries, for when it comes back.
        claim(self.storage, self.precisions() | dict(precisions), relative_hints(self.storage, places))
        self.memo.flush()
        self.memo.release()
        pa.default_memory_pool().release_unused()  # what planning took, Arrow would otherwise keep
