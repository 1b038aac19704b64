"""An epoch's order and its blocks: pure functions of the rows, the seed, the epoch and the global batch size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prebake.store.format.codecs import packed_share
from prebake.store.format.schema import Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import DTYPES, Array
from prebake.transforms.random import words


def row_offsets(snapshots: Sequence[Snapshot]) -> Array:
    return np.cumsum([0, *(len(snapshot.rows) for snapshot in snapshots)])


def permutation(count: int, *key: object) -> Array:
    """From PCG64's raw output, which numpy keeps stable between releases, as it does not `permutation`."""
    low = np.uint64((1 << max(count - 1, 1).bit_length()) - 1)
    # Sorting the indexes inside their random keys is several times quicker than argsort, in half the memory.
    keys = words(key, 0, count)
    keys &= ~low
    for start in range(0, count, 1 << 20):
        keys[start : start + (1 << 20)] |= np.arange(start, min(start + (1 << 20), count), dtype=np.uint64)
    keys.sort()
    keys &= low
    return keys.view(np.int64)


def step_counts(groups: Sequence[Array], sizes: Sequence[int], drop_last: bool) -> list[int]:
    return [len(rows) // size if drop_last else -(-len(rows) // size) for rows, size in zip(groups, sizes, strict=True)]


def _stages(blocks: Array, count: int, size: int) -> Array:
    """A batch belongs to its last row's block. One that began in an earlier block goes first, while that is at hand."""
    starts = np.arange(count) * size
    lasts = blocks[np.minimum(starts + size, len(blocks)) - 1].astype(np.int64)
    stages: Array = 2 * lasts + (blocks[starts] == lasts)
    return stages


class Epoch:
    """Global batches, each from one of `groups`, and of that group's number of rows in `sizes`.

    Unshuffled, batches come in the order of their first rows' `places`, which are grouped as the rows are.
    With each row's block in `blocks`, the epoch goes through them in turn. `windows` has the steps at which it passes
    from one block to the next or, without blocks, at which it is cut into that many equal parts.
    """

    def __init__(
        self,
        groups: Sequence[Array],
        places: Sequence[Array],
        sizes: Sequence[int],
        shuffle: bool,
        drop_last: bool,
        seed: int,
        number: int,
        blocks: Sequence[Array] = (),
        windows: int = 1,
    ) -> None:
        self.number = number
        self.sizes = sizes
        self._groups = groups
        counts = step_counts(groups, sizes, drop_last)
        homes = np.repeat(np.arange(len(groups)), counts)
        starts = np.concatenate([np.arange(count) * size for count, size in zip(counts, sizes, strict=True)] or [homes])
        self.windows = np.unique(np.arange(windows + 1) * len(homes) // windows)
        if shuffle:
            self._groups = []
            stages = []
            for home, rows in enumerate(groups):
                order = permutation(len(rows), seed, number, "rows", home)
                if blocks:
                    order = order[np.argsort(blocks[home][order], kind="stable")]
                    stages.append(_stages(blocks[home][order], counts[home], sizes[home]))
                self._groups.append(rows[order])
            steps = permutation(len(homes), seed, number, "steps")
            if blocks:
                stage = np.concatenate(stages)
                steps = steps[np.argsort(stage[steps], kind="stable")]
                self.windows = np.flatnonzero(np.diff(stage[steps] // 2, prepend=-1, append=-1))
        elif len(groups) > 1:
            firsts = [own[: count * size : size] for own, count, size in zip(places, counts, sizes, strict=True)]
            steps = np.argsort(np.concatenate(firsts), kind="stable")
        else:
            steps = np.arange(len(homes))
        self._homes = homes[steps]
        self._starts = starts[steps]

    def __len__(self) -> int:
        return len(self._homes)

    def size(self, step: int) -> int:
        """Of a full batch of that step's group."""
        return self.sizes[int(self._homes[step])]

    def rows(self, step: int) -> Array:
        """A bucket's last batch may be short."""
        start = self._starts[step]
        rows: Array = self._groups[self._homes[step]][start : start + self.size(step)].astype(np.int64)
        return rows


LARGEST_BLOCK = 4 << 30
_RUNS = 16, 64  # the fewest and the most runs of neighbouring rows, from all over a cache, that make a block
_RUN_BYTES = 4 << 20  # below which a request costs more than its bytes
_SMALLEST_ROW = 1 << 11  # bounds the rows of a block, which are listed in memory


def row_bytes(content: Content) -> float:
    """On average, with every variant, ragged entries at their longest, and shared ones counted for each row."""
    rows = sum(bucket.rows for bucket in content.buckets)
    total = 0.0
    slots = {record.name: record.slots for record in content.encoders}
    for column in content.columns:
        free = column.padding.length if column.padding else 1
        shapes = [(bucket.rows, bucket.shapes.get(column.name, column.shape)) for bucket in content.buckets]
        values = sum(count * math.prod(free if side is None else side for side in shape) for count, shape in shapes)
        size = DTYPES[column.dtype].size
        share = packed_share(size) if column.codec == "int8" else 1
        total += values * size * share * slots[column.encoder] / max(rows, 1) ** 2
    return total


@dataclass(frozen=True)
class Blocks:
    """Sets of rows that fit a local disk together. They follow from the rows, never from where shards lie."""

    count: int
    edges: list[Array]  # for each snapshot, the first row of each run

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot], rows: Array, block_bytes: int) -> "Blocks":
        ordered = np.sort(rows)
        parts = np.split(ordered, np.searchsorted(ordered, row_offsets(snapshots)[1:-1].astype(ordered.dtype)))
        least = _SMALLEST_ROW * block_bytes / LARGEST_BLOCK
        sizes = [
            len(part) * max(row_bytes(snapshot.content), least) for part, snapshot in zip(parts, snapshots, strict=True)
        ]
        count = max(1, min(math.ceil(sum(sizes) / block_bytes), len(rows)))
        runs_a_block = min(max(block_bytes // _RUN_BYTES, _RUNS[0]), _RUNS[1])
        runs = [min(count * runs_a_block, len(part)) for part in parts]
        return cls(count, [part[np.arange(n) * len(part) // n] for part, n in zip(parts, runs, strict=True) if n])

    def deal(self, groups: Sequence[Array], seed: int, epoch: int) -> list[Array]:
        """Each row's block. Every block gets its part of every snapshot, so a mix keeps its shares throughout."""
        homes = [
            permutation(len(edges), seed, epoch, "runs", at) * self.count // len(edges)
            for at, edges in enumerate(self.edges)
        ]
        if not homes:
            return []
        edges = np.concatenate(self.edges)
        blocks = np.concatenate(homes).astype(np.min_scalar_type(self.count))
        return [blocks[np.searchsorted(edges[1:], rows, "right")] for rows in groups]
