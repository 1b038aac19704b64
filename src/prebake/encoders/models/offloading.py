"""Weights that are on the device only while an operation uses them.

The libraries' offloading hooks each layer's `forward`, and meanwhile shows weights that are on another device, or of
another dtype. Models and pipelines look at both (`wo.weight.dtype`, `text_encoder.device`), and some use a weight
without calling its layer. A stand-in answers as the real weight would, and cannot be passed by.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch.nn import functional

from prebake._memory import total_memory
from prebake.encoders.models.quantising import Quantised

# What a stand-in can answer with no values. Anything else fetches them.
_QUESTIONS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("device", "dtype", "shape", "ndim", "itemsize", "is_meta")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
}


class StandIn(torch.Tensor):
    """Has a weight's shape, dtype and device, and the memory of one number."""

    _source: torch.Tensor | Quantised
    _needs_grad: bool

    @classmethod
    def of(
        cls, weight: torch.Tensor, source: torch.Tensor | Quantised, device: torch.device, dtype: torch.dtype
    ) -> Self:
        """For `weight`, whose values come from `source`."""
        self = torch.full((), torch.nan, device=device, dtype=dtype).expand(weight.shape).as_subclass(cls)
        self._source = source
        self._needs_grad = weight.requires_grad
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func is functional.embedding and kwargs["max_norm"] is None:
            ids, table = args
            # A caption needs few rows of a vocabulary, so only those travel.
            if isinstance(table._source, torch.Tensor) and ids.numel() < table.shape[0]:
                return torch.embedding(table._source, ids.to(table._source.device)).to(table.device, table.dtype)
        return func(*_fetched(args), **{name: _fetched(value) for name, value in kwargs.items()})

    def _fetch(self) -> torch.Tensor:
        if isinstance(self._source, Quantised):
            weight = self._source.expanded(self.device, self.dtype)
        else:
            weight = self._source.to(self.device, self.dtype)
        # Even with gradients off, matmul chooses its kernel by this.
        return torch.nn.Parameter(weight, self._needs_grad)


def _fetched(value: Any) -> Any:
    if isinstance(value, StandIn):
        return value._fetch()
    if type(value) in (list, tuple):
        return type(value)(map(_fetched, value))
    return value


def free_memory(device: torch.device) -> int:
    """In bytes. For the CPU it is all that the process may have, since the system gives way."""
    if device.type == "cuda":
        kept_for_reuse = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_for_reuse
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return total_memory()
