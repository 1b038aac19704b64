"""The numbers of the report's summaries: problems, buckets, disk and latent statistics."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch

from prebake.errors import CorruptCacheError
from prebake.maintenance.names import bucket_name
from prebake.maintenance.report.problems import DAMAGED, REJECTED, Problems
from prebake.store.format.index import distinct_rows
from prebake.store.format.schema import Column, Content
from prebake.store.format.snapshot import Snapshot

_MOST_BUCKETS = 40


@dataclass(frozen=True)
class ProblemGroup:
    heading: str
    count: int
    examples: list[tuple[str, str]]  # an id and its reason
    serious: bool


def problem_groups(problems: Problems) -> list[ProblemGroup]:
    return [
        ProblemGroup(heading, count, examples, serious=heading in (REJECTED, DAMAGED))
        for heading, (count, examples) in problems.kinds.items()
    ]


@dataclass(frozen=True)
class BucketLine:
    number: int
    name: str
    frames: int
    width: float  # with the longer side as 1
    height: float
    rows: int
    share: float  # of the largest bucket's rows


def largest_buckets(content: Content) -> list[BucketLine]:
    """In order of their frames, and then from tall to wide."""
    buckets = content.buckets
    largest = sorted(range(len(buckets)), key=lambda number: -buckets[number].rows)[:_MOST_BUCKETS]
    most_rows = max(buckets[largest[0]].rows, 1)
    lines = []
    for number in largest:
        bucket = buckets[number]
        height, width = bucket.size or (1, 1)
        line = BucketLine(
            number=number,
            name=bucket_name(asdict(bucket)),
            frames=bucket.frames or 0,
            width=width / max(width, height),
            height=height / max(width, height),
            rows=bucket.rows,
            share=bucket.rows / most_rows,
        )
        lines.append(line)
    return sorted(lines, key=lambda line: (line.frames, line.width / line.height))


@dataclass(frozen=True)
class DiskUsage:
    column: Column
    stored: int
    unshared: int  # the bytes that it would take if equal inputs were each stored

    @property
    def saved(self) -> int:
        return self.unshared - self.stored

    @property
    def shape(self) -> str:
        sides = ["n" if side is None else str(side) for side in self.column.shape]
        return f"({', '.join(sides)})" if sides else ""


def disk_usage(snapshot: Snapshot) -> list[DiskUsage]:
    """Of each column whose index can be read."""
    usages = []
    for record in snapshot.content.encoders:
        try:
            index = snapshot.index(record)
        except CorruptCacheError:
            continue
        for column in snapshot.content.columns:
            if column.encoder == record.name:
                field = index.fields[column.field]
                sizes = field.sizes()[field.shape_ids]
                # By shape too, since an entry of no values starts where the next one does.
                firsts, _ = distinct_rows(np.column_stack([index.shard_ids, field.offsets, field.shape_ids]))
                usages.append(DiskUsage(column, stored=int(sizes[firsts].sum()), unshared=int(sizes.sum())))
    return usages


@dataclass(frozen=True)
class Statistics:
    name: str
    rows: int
    channels: list[tuple[float, float]]  # a mean and a standard deviation
    reach: int  # of the axis, to either side of zero


def statistics(name: str, samples: Sequence[torch.Tensor]) -> Statistics:
    vectors = torch.cat(list(samples)).nan_to_num()
    channels = list(zip(vectors.mean(0).tolist(), vectors.std(0, correction=0).tolist(), strict=True))
    farthest = max(abs(mean) + std for mean, std in channels)
    reach = max(2, math.ceil(min(farthest, 1e30)))  # the sums can overflow
    return Statistics(name, len(samples), channels, reach)
