"""What may differ between caches of one model at several precisions, and the dtype that then holds them all."""

from collections.abc import Mapping, Sequence

import torch

from prebake.store.format.schema import Content
from prebake.transforms.base import Batch

# Of an encoder's identity. `merged` marks one whose entries a copy took from several precisions.
PRECISION_SETTINGS = ("precision", "dtype", "merged")


def is_float(dtype: str) -> bool:
    return "float" in dtype


def common_dtypes(contents: Sequence[Content]) -> dict[str, str]:
    """For each column whose dtype differs, one that holds every value exactly.

    That is never 16 bits wide: bfloat16 would round float16's values, and float16 overflow on bfloat16's.
    """
    found: dict[str, set[str]] = {}
    for content in contents:
        for column in content.columns:
            found.setdefault(column.name, set()).add(column.dtype)
    return {name: "float64" if "float64" in own else "float32" for name, own in found.items() if len(own) > 1}


def widened(batch: Batch, dtypes: Mapping[str, str]) -> Batch:
    for name, dtype in dtypes.items():
        if name in batch and batch[name].is_floating_point():
            batch[name] = batch[name].to(getattr(torch, dtype))
    return batch
