"""Putting an encoder's results into its codec, and taking stored entries out of it."""

from collections.abc import Mapping

import torch

from prebake._int8 import pack, unpack
from prebake.builder.devices import torch_tensor
from prebake.encoders.base import PreparedEncoder
from prebake.errors import EncoderError
from prebake.sources.tensors import raw_tensor
from prebake.store.tensor import RawTensor


def in_codec(encoder: PreparedEncoder, field: str, batch: torch.Tensor) -> torch.Tensor:
    """`batch` is in the storage dtype already, so that converting a stored entry gives the same bytes."""
    if encoder.codec == "raw":
        return batch
    if batch.dtype == torch.int8:
        raise EncoderError(f"{encoder.column(field)} is int8 already, and cannot have that codec. Leave the codec out.")
    return pack(batch) if batch.is_floating_point() and batch.ndim > 1 else batch


def packed_entry(encoder: PreparedEncoder, plain: Mapping[str, RawTensor]) -> dict[str, RawTensor]:
    return {
        field: raw_tensor(field, in_codec(encoder, field, torch_tensor(tensor.as_batch()))[0])
        for field, tensor in plain.items()
    }


def unpacked_entry(encoder: PreparedEncoder, stored: Mapping[str, RawTensor]) -> dict[str, RawTensor]:
    entry = dict(stored)
    for field, tensor in stored.items():
        if encoder.is_packed(tensor.dtype):
            entry[field] = raw_tensor(field, unpack(torch_tensor(tensor), torch.float32))
    return entry
