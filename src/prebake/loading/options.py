"""Checking a loader's options against its cache."""

from collections.abc import Sequence
from typing import Any

import torch

from prebake.errors import InputError, rank_within, whole_number
from prebake.loading.blocks import LARGEST_BLOCK
from prebake.store.format.schema import Column, Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.storage.remote import RemoteStorage
from prebake.transforms.base import NO_POSTERIOR, BatchFunction, Roles, Transform


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if grouped else 1
    world_size = whole_number("world_size", world_size)
    if rank is None:
        if world_size > 1 and not grouped:
            raise InputError("world_size needs a rank too, since torch.distributed is not running.")
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    return rank_within(rank, world_size)


def block_bytes(given: int | None, snapshots: Sequence[Snapshot]) -> int:
    """The local copies must hold the last block, this one and the next, and what they share."""
    if given is not None:
        return whole_number("block_bytes", given)
    limits = [each.storage.mirror.limit for each in snapshots if isinstance(each.storage, RemoteStorage)]
    return min([LARGEST_BLOCK, *(max(limit // 4, 1) for limit in limits)])


def bind_transforms(several: Sequence[Any], columns: Sequence[Column], content: Content) -> list[BatchFunction]:
    for each in several:
        if not callable(each) or isinstance(each, type):
            raise InputError(f"A transform must be a function or an instance, such as SamplePosterior(), not {each!r}.")
    roles = Roles({each.name: each.role for each in columns}, [each.name for each in columns if each.views])
    certain = [each.name for each in content.encoders if each.identity.get("posterior") == "none"]
    roles |= {f"{name}_std": NO_POSTERIOR for name in certain if name in roles}
    return [each._bind(roles) if isinstance(each, Transform) else each for each in several]


def casts(dtype: Any, content: Content) -> dict[str, torch.dtype]:
    """What a source supplied, such as poses or depth, keeps its precision. Its pixels are fair game."""
    if dtype is None:
        return {}
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InputError(f"dtype must be a floating-point torch dtype, such as torch.bfloat16, not {dtype!r}.")
    supplied = {record.name for record in content.encoders if record.kind == "supplied"}
    return {each.name: dtype for each in content.columns if each.encoder not in supplied or each.role != "tensor"}
