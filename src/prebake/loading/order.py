"""An epoch's order: a pure function of the rows, the seed, the epoch and the global batch size."""

from collections.abc import Sequence

import numpy as np

from prebake.store.tensor import Array
from prebake.transforms.random import words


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


def group(rows: Array, buckets: Array) -> list[Array]:
    """`rows` by their `buckets`, keeping their order. Empty buckets are left out."""
    if not len(rows) or buckets.min() == buckets.max():
        return [rows] * bool(len(rows))
    narrow = buckets.astype(np.uint16) if buckets.max() < 1 << 16 else buckets  # which numpy radix-sorts
    pieces = np.split(rows[np.argsort(narrow, kind="stable")], np.cumsum(np.bincount(buckets))[:-1])
    return [piece for piece in pieces if len(piece)]


def step_counts(groups: Sequence[Array], size: int, drop_last: bool) -> list[int]:
    return [len(rows) // size if drop_last else -(-len(rows) // size) for rows in groups]


def _stages(blocks: Array, count: int, size: int) -> Array:
    """A batch belongs to its last row's block. One that began in an earlier block goes first, while that is at hand."""
    starts = np.arange(count) * size
    lasts = blocks[np.minimum(starts + size, len(blocks)) - 1].astype(np.int64)
    stages: Array = 2 * lasts + (blocks[starts] == lasts)
    return stages


class Epoch:
    """Global batches of `size` rows, each from one of `groups`.

    Unshuffled, batches come in the order of their first rows' `places`, which are grouped as the rows are.
    With each row's block in `blocks`, the epoch goes through them in turn. `windows` has the steps at which it passes
    from one block to the next or, without blocks, at which it is cut into that many equal parts.
    """

    def __init__(
        self,
        groups: Sequence[Array],
        places: Sequence[Array],
        size: int,
        shuffle: bool,
        drop_last: bool,
        seed: int,
        number: int,
        blocks: Sequence[Array] = (),
        windows: int = 1,
    ) -> None:
        self.number, self._size, self._groups = number, size, groups
        counts = step_counts(groups, size, drop_last)
        homes = np.repeat(np.arange(len(groups)), counts)
        starts = np.concatenate([np.arange(count) * size for count in counts] or [homes])
        self.windows = np.unique(np.arange(windows + 1) * len(homes) // windows)
        if shuffle:
            self._groups, stages = [], []
            for home, rows in enumerate(groups):
                order = permutation(len(rows), seed, number, "rows", home)
                if blocks:
                    order = order[np.argsort(blocks[home][order], kind="stable")]
                    stages.append(_stages(blocks[home][order], counts[home], size))
                self._groups.append(rows[order])
            steps = permutation(len(homes), seed, number, "steps")
            if blocks:
                stage = np.concatenate(stages)
                steps = steps[np.argsort(stage[steps], kind="stable")]
                self.windows = np.flatnonzero(np.diff(stage[steps] // 2, prepend=-1, append=-1))
        elif len(groups) > 1:
            firsts = [each[: count * size : size] for each, count in zip(places, counts, strict=True)]
            steps = np.argsort(np.concatenate(firsts), kind="stable")
        else:
            steps = np.arange(len(homes))
        self._homes, self._starts = homes[steps], starts[steps]

    def __len__(self) -> int:
        return len(self._homes)

    def rows(self, step: int) -> Array:
        """A bucket's last batch may be short."""
        start = self._starts[step]
        rows: Array = self._groups[self._homes[step]][start : start + self._size].astype(np.int64)
        return rows
