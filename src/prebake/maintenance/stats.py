"""`prebake info --stats`. It is apart from the rest of `info`, which needs no torch."""

import math
from typing import Any

import torch

from prebake.loading.cache import Cache
from prebake.loading.stats import channel_stats
from prebake.store.format.snapshot import open_snapshot
from prebake.store.storage.base import PathLike
from prebake.store.storage.locate import storage_at


def describe_stats(cache: PathLike, snapshot_id: str) -> dict[str, Any]:
    """Of the rows that `prebake.open` gives, or of all rows if none is for training."""
    snapshot = open_snapshot(storage_at(cache), snapshot_id)
    split = "train" if snapshot.content.split_sizes()["train"] else None
    draws = Cache(snapshot, split)._draws(0, 0)
    columns = {}
    for column in snapshot.content.columns:
        if stats := channel_stats([snapshot], draws, column.name, None):
            columns[column.name] = {"mean": _numbers(stats.mean), "std": _numbers(stats.std)}
    return {"stats_split": split, "stats": columns}


def _numbers(values: torch.Tensor) -> list[float | None]:
    """JSON has no NaN or infinity, which a source's own tensors may hold."""
    return [value if math.isfinite(value) else None for value in values.tolist()]
