"""How a user's own code is given its batches, and how what it returns becomes fields."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from prebake.encoders.base import Environment, InputSpec, Output, PreparedEncoder, Wrapper
from prebake.errors import EncoderError, InputError
from prebake.media.references import Sizing
from prebake.store.format.schema import is_reference
from prebake.store.format.shard import MAIN, NAME

_KNOWN_INPUTS = {
    "image": InputSpec("image", "picture"),
    "control": InputSpec("control", "picture"),
    "mask": InputSpec("mask", "mask"),
    "caption": InputSpec("caption", "caption"),
}


def input_names(encoder: str, inputs: str | Sequence[str]) -> list[str]:
    if not inputs:
        raise InputError(f"{encoder}: inputs must name at least one input, such as ('image',).")
    return [inputs] if isinstance(inputs, str) else list(inputs)


def input_specs(names: Sequence[str]) -> tuple[InputSpec, ...]:
    return tuple(_KNOWN_INPUTS.get(name, InputSpec(name, "tensor")) for name in names)


@dataclass(frozen=True)
class ReadingReferences(Wrapper):
    """Takes inputs such as `reference_0` for pictures. In a build without references, such a name is a tensor's."""

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        prepared = self.encoder._prepare(environment)
        sizing = Sizing(optional=False)
        reads = [
            InputSpec(spec.input, "picture", sizing=sizing) if is_reference(spec.input) else spec
            for spec in prepared.reads
        ]
        return replace(prepared, reads=tuple(reads))


def contiguous(batch: Any) -> Any:
    """So that `view` works on a picture batch as it does on any other tensor."""
    if not isinstance(batch, torch.Tensor) or batch.is_contiguous():
        return batch
    if batch.dtype == torch.uint8 and batch.is_cpu:  # numpy moves a picture's channels three times as fast
        return torch.from_numpy(np.ascontiguousarray(batch.numpy()))
    return batch.contiguous()


def as_output(encoder: str, result: Any, rows: int) -> Output:
    if not isinstance(result, Mapping):
        result = {encoder: result}
    if not result:
        raise EncoderError(f"{encoder}: the function returned an empty dict.")
    return Output({_field(encoder, key): _as_batch(encoder, value, rows) for key, value in result.items()})


def _field(encoder: str, key: Any) -> str:
    if key == encoder:
        return MAIN
    if key == MAIN or not re.fullmatch(NAME, str(key)):
        raise EncoderError(f"{encoder}: the key {key!r} cannot name a column. Choose another.")
    return str(key)


def _as_batch(encoder: str, value: Any, rows: int) -> torch.Tensor | list[torch.Tensor]:
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())
    if isinstance(value, list) and len(value) == rows:
        return [torch.as_tensor(row) for row in value]
    if isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
        return value
    found = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
    raise EncoderError(
        f"{encoder}: for a batch of {rows} it returned {found}. "
        "It must return a tensor with the batch axis first, or a dict of them. A Module's fn= can pick one out."
    )
