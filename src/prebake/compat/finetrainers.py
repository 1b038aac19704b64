"""Two of finetrainers' helpers."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from prebake.compat._pairs import find_pairs
from prebake.compat._torch_files import load_weights
from prebake.errors import CorruptCacheError, IncompleteCacheError, InputError, listed
from prebake.media.limits import Unusable
from prebake.store.format.recognition import is_cache
from prebake.store.format.snapshot import open_snapshot
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at

__all__ = ["determine_batch_size", "should_perform_precomputation"]

_log = logging.getLogger("prebake")


def should_perform_precomputation(precomputation_dir: PathLike) -> bool:
    """False if the folder holds readable pairs of conditions and latents, or a whole prebake cache.

    Nothing is deleted. What is unpaired or unreadable is logged.
    """
    storage = storage_at(precomputation_dir)
    if is_cache(storage):
        return not _is_whole(storage)
    pairs, faults = find_pairs(storage.root) if storage.root else ({}, [])
    for path in (path for pair in pairs.values() for path in pair):
        try:
            load_weights(path)
        except Unusable as error:
            faults.append((path.name, str(error)))
    if faults:
        _log.warning("%s is incomplete: %s.", storage.label, listed([f"{name} ({why})" for name, why in faults], 10))
    return bool(faults) or not pairs


def _is_whole(storage: Storage) -> bool:
    try:
        snapshot = open_snapshot(storage)
        indexes = [snapshot.index(record) for record in snapshot.content.encoders]
        shards = [shard for index in indexes for shard in index.shards]
        has_shards = all(storage.is_file(path) and storage.size(path) == size for path, size in shards)
        if not has_shards or any(index.shard_ids.min() < 0 for index in indexes):
            raise CorruptCacheError(f"{storage.label} lacks some of its entries. Run the build again.")
    except (IncompleteCacheError, CorruptCacheError) as error:
        _log.warning("%s", error)
        return False
    return True


def determine_batch_size(x: Any) -> int:
    """A list's or tuple's length, an array's first axis, or the first answer among a dict's values, else 1."""
    size = _size(x)
    if size is None and not isinstance(x, Mapping):
        raise InputError(f"A batch is a list, a tuple, a dict, or an array with an axis, not {x!r:.60}.")
    return 1 if size is None else size


def _size(x: Any) -> int | None:
    if isinstance(x, Mapping):
        return next((size for size in map(_size, x.values()) if size is not None), None)
    return len(x) if isinstance(x, list | tuple) or (isinstance(x, torch.Tensor | np.ndarray) and x.ndim) else None
