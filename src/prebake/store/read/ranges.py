"""Reading a remote cache that is too large to copy: only the ranges of shards that the coming rows need."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from xxhash import xxh3_64_intdigest

from prebake.store.read.base import Reader
from prebake.store.storage.remote import RemoteStorage
from prebake.store.tensor import Array

_LONGEST = 16 << 20
_SPARE = 0.05  # of the wanted bytes may be fetched besides, to save requests
_SHARED = 1 << 10  # a smaller entry is not worth a request of its own
_Out = TypeVar("_Out")


def places_of(shards: Array, offsets: Array) -> Array:
    """One number for a position in any shard, which sorts as they lie."""
    places: Array = shards.astype(np.int64) << 40 | offsets
    return places


@dataclass(frozen=True)
class Extents:
    """Some entries in the order in which they lie, and their grouping into ranges that are fetched as one."""

    places: Array
    sizes: Array
    checksums: Array
    firsts: Array  # each extent's first entry, and then the number of entries

    @classmethod
    def of(cls, places: Array, sizes: Array, checksums: Array, longest: int = _LONGEST) -> "Extents":
        """A function of its arguments alone, so that all ranks ask for the same copies."""
        places, which, uses = np.unique(places, return_index=True, return_counts=True)
        sizes, checksums = sizes[which], checksums[which]
        gaps = places[1:] - (places + sizes)[:-1]
        # An entry that rows share stands alone, so that its copy serves later rows whatever else they need.
        shared = (uses > 1) & (sizes >= _SHARED)
        apart = shared[1:] | shared[:-1] | (gaps < 0) | (np.diff(places // min(longest, _LONGEST)) != 0)
        order = np.flatnonzero(~apart)
        order = order[np.argsort(gaps[order], kind="stable")]
        apart[order[np.cumsum(gaps[order]) > _SPARE * sizes.sum()]] = True
        firsts = np.concatenate([[0], np.flatnonzero(apart) + 1, [len(places)]]) if len(places) else np.zeros(1, int)
        return cls(places, sizes, checksums, firsts)

    def find(self, places: Array) -> Array:
        """The extent of each entry, or -1."""
        if not len(self.places):
            return np.full(len(places), -1)
        at = np.searchsorted(self.places[:-1], places)
        return np.where(self.places[at] == places, np.searchsorted(self.firsts, at, "right") - 1, -1)

    def span(self, number: int) -> tuple[int, int, int]:
        """An extent's shard, offset and size."""
        first, last = self.firsts[number], self.firsts[number + 1] - 1
        start = int(self.places[first])
        return start >> 40, start & ((1 << 40) - 1), int(self.places[last] + self.sizes[last]) - start

    def is_whole(self, number: int, content: bytes) -> bool:
        entries, view = slice(*self.firsts[number : number + 2]), memoryview(content)
        starts = (self.places[entries] - self.places[entries.start]).tolist()
        sums = [xxh3_64_intdigest(view[at : at + size]) for at, size in zip(starts, self.sizes[entries], strict=True)]
        return bool(sums == self.checksums[entries].tolist())


class ExtentReader(Reader):
    """Entries that were announced with `expect` come through the local copies, and others straight from the store."""

    def __init__(self, storage: RemoteStorage, shards: Sequence[tuple[str, int]]) -> None:
        self._storage = storage
        self._shards = shards
        self._expected: deque[Extents] = deque(maxlen=32)
        self._lock = threading.Lock()

    def open(self, shard: int) -> int:
        return self._shards[shard][1]

    def expect(self, places: Array, sizes: Array, checksums: Array) -> list[Callable[[], object]]:
        """Returns the fetches that would have these entries ready."""
        longest = 1 << (max(self._storage.disk_cache.limit // 32, 1).bit_length() - 1)
        extents = Extents.of(places[sizes > 0], sizes[sizes > 0], checksums[sizes > 0], longest)
        with self._lock:
            self._expected.append(extents)
            while len(self._expected) > 3 and sum(len(announced.places) for announced in self._expected) > 1 << 18:
                self._expected.popleft()
        return [partial(self._use, extents, number, str) for number in range(len(extents.firsts) - 1)]

    def forget(self, shard: int, offset: int) -> None:
        for extents, _, found in self._homes(places_of(np.array([shard]), np.array([offset]))):
            self._storage.disk_cache.forget(self._key(extents, int(found[0])))

    def _key(self, extents: Extents, number: int) -> str:
        shard, start, size = extents.span(number)
        return f"{self._storage.describe(self._shards[shard][0])} {start} {size}"

    def _use(self, extents: Extents, number: int, use: Callable[[str], _Out]) -> _Out:
        shard, start, size = extents.span(number)
        name, attempts = self._shards[shard][0], iter(range(2, -1, -1))

        def fetch(path: str) -> None:
            content = self._storage.read(name, start, size)
            # What comes damaged every time is so in the store. The entry's reader will name its row.
            if not extents.is_whole(number, content) and next(attempts, 0):
                raise ValueError("it arrived damaged")
            Path(path).write_bytes(content)

        with self._storage.reading(name):
            return self._storage.disk_cache.use(self._key(extents, number), lambda: size, fetch, use)

    def _homes(self, places: Array) -> list[tuple[Extents, Array, Array]]:
        """For each announcement, newest first, the places that it is the first to have, and their extents."""
        with self._lock:
            announced = list(self._expected)[::-1]
        left, homes = np.arange(len(places)), []
        for extents in announced:
            if not len(left):
                break
            found = extents.find(places[left])
            known = found >= 0
            if known.any():
                homes.append((extents, left[known], found[known]))
                left = left[~known]
        return homes

    def _fill(self, out: Array, shards: Array, offsets: Array, sizes: Array) -> Array:
        def copy(start: int, rows: list[int], path: str) -> None:
            with open(path, "rb", buffering=0) as file:
                for row in rows:
                    file.seek(offsets[row] - start)
                    file.readinto(out[row, : sizes[row]].data)

        left = sizes > 0
        for extents, rows, numbers in self._homes(places_of(shards, offsets)):
            left[rows] = False
            for number in np.unique(numbers).tolist():
                self._use(extents, number, partial(copy, extents.span(number)[1], rows[numbers == number].tolist()))
        if left.any():
            self._read_directly(out, np.flatnonzero(left), places_of(shards, offsets), sizes)
        return out

    def _read_directly(self, out: Array, rows: Array, places: Array, sizes: Array) -> None:
        extents = Extents.of(places[rows], sizes[rows], rows)
        numbers = extents.find(places[rows])

        def read(number: int) -> None:
            shard, start, size = extents.span(number)
            content = np.frombuffer(self._storage.read(self._shards[shard][0], start, size).ljust(size), np.uint8)
            for row in rows[numbers == number].tolist():
                at = places[row] - extents.places[extents.firsts[number]]
                out[row, : sizes[row]] = content[at : at + sizes[row]]

        list(self._storage.each(read, range(len(extents.firsts) - 1)))
