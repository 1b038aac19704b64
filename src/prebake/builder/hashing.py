"""Each input's record, which has its digest: from the source, from the memo, or by reading it."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebake._cores import Cores
from prebake._threads import ahead
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, Records, content_digest, make_record, record_keys
from prebake.sources.base import BATCH_ITEMS, Items
from prebake.sources.inputs import File, Held, Home, Input, InputColumn, beyond_reach, failure, preloaded
from prebake.store.format.shard import shard_paths
from prebake.store.keys import is_set
from prebake.store.memo import Memo
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_RUN_BYTES = 4 << 20  # that one call reads, as far as the files so far tell
_FIRST_RUN, _LONGEST_RUN = 4, 256
_SECONDS_A_FILE, _SECONDS_A_BYTE = 1e-4, 2e-8  # to hash and decode a picture, roughly
_KEPT_BYTES = 256 << 20  # of all contents that are kept for decoding
_SMALL_FILE = 16 << 10  # above which a local file is as quickly read again as kept
_TURNS = 8  # runs of items for each builder, so that new items in one place are shared out too
_PATIENCE_SECONDS = 10.0
_ALL_CHECKED = b"JPEGs were whole"  # the memo's key for a cache that release 1 did not begin


class _Hashed(NamedTuple):
    records: list[bytes]
    kept: list[bytes | None]
    size: int  # of all that was read


def may_hold_cut_jpegs(storage: Storage, memo: Memo) -> bool:
    """Release 1 stored such files. A stored file is not decoded again, so there hashing has to look for them."""
    if memo.get(_ALL_CHECKED):
        return False
    if next(shard_paths(storage), None):
        return True
    memo.put(_ALL_CHECKED, b"yes")
    return False


class Hasher:
    def __init__(self, memo: Memo, cores: Cores, total: int, keeps: bool, thorough: bool = True) -> None:
        """`total` inputs are to come. With `keeps`, small and remote files are read once for the whole build.

        `thorough` is as for `make_record`.
        """
        self._thorough = thorough
        self._memo, self._cores, self._left = memo, cores, total
        self._room = _KEPT_BYTES if keeps else 0
        self._files = self._bytes = 0

    def records(self, column: InputColumn, advance: Callable[[int], None]) -> tuple[Records, InputColumn]:
        """The column comes back with the contents that were kept."""
        self._left -= len(column)
        known = column.known_records()
        if isinstance(known, Records):
            advance(len(column))
            return known, column
        stamps = column.stamps()
        packed = self._memo.get_many(record_keys(stamps))
        if known:
            packed = pa.array([own or other for own, other in zip(known, packed.to_pylist(), strict=True)], packed.type)
        unknown = np.flatnonzero(column.present() & packed.is_null().to_numpy(zero_copy_only=False))
        advance(len(column) - len(unknown))
        if not len(unknown):
            return Records.unpack(packed), column
        records, kept = packed.to_pylist(), list[bytes | None]([None] * len(column))
        with closing(self._hash(column, unknown)) as runs:
            for rows, hashed in runs:
                self._remember(stamps[rows], hashed.records)
                for row, record, content in zip(rows.tolist(), hashed.records, hashed.kept, strict=True):
                    records[row], kept[row] = record, content
                advance(len(rows))
        return Records.unpack(pa.array(records, packed.type)), column.keeping(kept) if any(kept) else column

    def _remember(self, stamps: Array, records: list[bytes]) -> None:
        found = zip(record_keys(stamps).tolist(), records, is_set(stamps).tolist(), strict=True)
        self._memo.put_many(
            (key, record) for key, record, stamped in found if stamped and not record.startswith(ABSENT)
        )

    def _hash(self, column: InputColumn, rows: Array) -> Generator[tuple[Array, _Hashed], None, None]:
        if not self._files and len(rows) > _FIRST_RUN:  # the first few show how large the rest will be
            yield from self._hash(column, rows[:_FIRST_RUN])
            rows = rows[_FIRST_RUN:]
        processes = 0
        if column.home == Home.DISK or (column.home == Home.ADDRESS and not column.videos().any()):
            # What is new here is to be decoded next, so it is that work which makes processes worth starting.
            expected = len(rows) * (1 + self._left / len(column))
            processes = self._cores.processes_for(expected * (_SECONDS_A_FILE + self._mean_bytes() * _SECONDS_A_BYTE))
        threads = self._cores.threads_for(processes, waits=column.home != Home.DISK)

        def runs() -> Iterator[Array]:
            start = 0
            while start < len(rows):
                length = _RUN_BYTES // max(self._mean_bytes(), 1) if self._files else 1
                length = max(1, min(length, _LONGEST_RUN, math.ceil(len(rows) / (4 * threads))))
                yield rows[start : start + length]
                start += length

        def hash_run(run: Array) -> tuple[Array, _Hashed]:
            inputs, keeps = column.take(run), self._room > 0
            if not processes:
                return run, _hash_inputs(inputs, keeps, self._thorough)
            sent = preloaded({"": inputs}, beyond_reach(self._cores))[""]
            hashed = self._cores.call(_hash_inputs, sent, keeps, self._thorough)
            if keeps and sent is not inputs:  # it was this process that read them
                pairs = zip(inputs.inputs(), sent.inputs(), strict=True)
                hashed.kept[:] = [
                    _to_keep(source, held.content) if type(held) is Held else None for source, held in pairs
                ]
            return run, hashed

        if column.home == Home.MEMORY:  # threads would only slow these
            results = (hash_run(run) for run in runs())
        else:
            results = ahead(hash_run, runs(), threads, threads=threads)
        with closing(results):
            for run, hashed in results:
                self._files += len(run)
                self._bytes += hashed.size
                self._room -= sum(map(len, filter(None, hashed.kept)))
                yield run, hashed

    def _mean_bytes(self) -> int:
        return self._bytes // self._files if self._files else 0


def _hash_inputs(column: InputColumn, keeps: bool, thorough: bool) -> _Hashed:
    """An input that cannot be loaded gets a digest of zeros, and a reason."""
    records, kept, total = [], list[bytes | None](), 0
    for source in column.inputs():
        assert source is not None
        kept.append(None)
        try:
            content = source.load()
            records.append(make_record(content, content_digest(content), thorough))
        except (OSError, Unusable) as error:
            records.append(ABSENT + failure(error).encode(errors="replace"))
            continue
        if not isinstance(content, bytes):
            total += source.known_bytes() or _RUN_BYTES
            continue
        total += len(content)
        if keeps:
            kept[-1] = _to_keep(source, content)
    return _Hashed(records, kept, total)


def _to_keep(source: Input | None, content: object) -> bytes | None:
    # Only a stamp can show later that the file still holds this.
    if not (type(source) is File and source.stamp and isinstance(content, bytes)):
        return None
    return content if len(content) <= _SMALL_FILE or source.home != Home.DISK else None


def share_length(count: int, builders: int) -> int:
    """Builders take turns at runs of this many, of `count` items or rows."""
    return min(BATCH_ITEMS, max(1, count // (builders * _TURNS)))


def hash_together(
    items: Items, names: Sequence[str], memo: Memo, cores: Cores, rank: int, world_size: int, thorough: bool = True
) -> None:
    """Hash this builder's share into the memo, and take in the others' for as long as theirs keep coming.

    Nobody is relied on: what is still unknown afterwards is hashed as a lone builder would.
    """
    length, started = share_length(items.count, world_size), time.monotonic()
    hasher = Hasher(memo, cores, items.count * len(names) // world_size, keeps=False, thorough=thorough)
    memo.flush_seconds = 1.0
    for first, column in _stamped_columns(items, names):
        mine = (first + np.arange(len(column))) // length % world_size == rank
        hasher.records(column.take(np.flatnonzero(mine & is_set(column.stamps()))), lambda _: None)
    memo.flush()
    heard = time.monotonic()
    patience = min(heard - started, _PATIENCE_SECONDS)
    for _, column in _stamped_columns(items, names):
        stamps = column.stamps()
        while memo.get_many(record_keys(stamps[is_set(stamps)])).null_count:
            if memo.refresh():
                heard = time.monotonic()
            elif time.monotonic() - heard > patience:
                return
            else:
                time.sleep(patience / 10)


def _stamped_columns(items: Items, names: Sequence[str]) -> Iterator[tuple[int, InputColumn]]:
    """Each with the number of its first item."""
    first = 0
    for batch in items:
        for name in names:
            if name in batch.inputs and batch.inputs[name].home < Home.MEMORY:
                yield first, batch.inputs[name]
        first += len(batch)
