"""Blocks: sets of rows that fit a local disk together. They follow from the rows, never from where shards lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prebake.loading.combine import row_offsets
from prebake.loading.order import permutation
from prebake.store.format.schema import Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import DTYPES, Array

LARGEST_BLOCK = 4 << 30
_RUNS = 16, 64  # the fewest and the most runs of neighbouring rows, from all over a cache, that make a block
_RUN_BYTES = 4 << 20  # below which a request costs more than its bytes
_SMALLEST_ROW = 1 << 11  # bounds the rows of a block, which are listed in memory


def row_bytes(content: Content) -> float:
    """On average, with every variant, ragged entries at their longest, and shared ones counted for each row."""
    rows, total = sum(bucket.rows for bucket in content.buckets), 0.0
    slots = {record.name: record.slots for record in content.encoders}
    for column in content.columns:
        free = column.padding.length if column.padding else 1
        shapes = [(each.rows, each.shapes.get(column.name, column.shape)) for each in content.buckets]
        values = sum(count * math.prod(free if side is None else side for side in shape) for count, shape in shapes)
        total += values * DTYPES[column.dtype].size * slots[column.encoder] / max(rows, 1) ** 2
    return total


@dataclass(frozen=True)
class Blocks:
    count: int
    edges: list[Array]  # for each snapshot, the first row of each run

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot], rows: Array, block_bytes: int) -> "Blocks":
        ordered = np.sort(rows)
        parts = np.split(ordered, np.searchsorted(ordered, row_offsets(snapshots)[1:-1].astype(ordered.dtype)))
        least = _SMALLEST_ROW * block_bytes / LARGEST_BLOCK
        sizes = [len(part) * max(row_bytes(each.content), least) for part, each in zip(parts, snapshots, strict=True)]
        count = max(1, min(math.ceil(sum(sizes) / block_bytes), len(rows)))
        each = min(max(block_bytes // _RUN_BYTES, _RUNS[0]), _RUNS[1])
        runs = [min(count * each, len(part)) for part in parts]
        return cls(count, [part[np.arange(n) * len(part) // n] for part, n in zip(parts, runs, strict=True) if n])

    def deal(self, groups: Sequence[Array], seed: int, epoch: int) -> list[Array]:
        """Each row's block. Every block gets its part of every snapshot, so a mix keeps its shares throughout."""
        homes = [
            permutation(len(edges), seed, epoch, "runs", at) * self.count // len(edges)
            for at, edges in enumerate(self.edges)
        ]
        if not homes:
            return []
        edges, blocks = np.concatenate(self.edges), np.concatenate(homes).astype(np.min_scalar_type(self.count))
        return [blocks[np.searchsorted(edges[1:], rows, "right")] for rows in groups]
