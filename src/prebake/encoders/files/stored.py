"""A file of weights: the names and shapes of its tensors, and each one's bytes only when they are asked for."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

# Linux refuses a private map that is larger than memory, as a whole checkpoint often is.
_WINDOW = 1 << 30  # bytes; a multiple of mmap.ALLOCATIONGRANULARITY


class Stored(NamedTuple):
    """One tensor of a file."""

    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a name for what torch has no type for, such as GGUF's Q4_K
    start: int = 0
    size: int = 0  # bytes


@dataclass
class WeightsFile:
    path: Path
    tensors: Mapping[str, Stored]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    mapped: Mapping[str, torch.Tensor] | None = None  # where torch has mapped the file itself
    _windows: dict[int, mmap.mmap] = field(default_factory=dict)

    def raw(self, name: str) -> torch.Tensor:
        """Its bytes, which are mapped and not yet read."""
        if self.mapped is not None:
            return self.mapped[name].reshape(-1).view(torch.uint8)
        stored = self.tensors[name]
        if not stored.size:
            return torch.empty(0, dtype=torch.uint8)
        number, offset = divmod(stored.start, _WINDOW)
        return torch.frombuffer(self._window(number), dtype=torch.uint8, count=stored.size, offset=offset)

    def read(self, name: str) -> torch.Tensor:
        """For a tensor of one of torch's types."""
        stored, raw = self.tensors[name], self.raw(name)
        assert isinstance(stored.dtype, torch.dtype)
        if stored.start % stored.dtype.itemsize:  # early writers did not align their tensors
            raw = raw.clone()
        return raw.view(stored.dtype).reshape(stored.shape)

    def _window(self, number: int) -> mmap.mmap:
        """A map of the tensors that start in this stretch of the file."""
        if number not in self._windows:
            start = number * _WINDOW
            within = [stored for stored in self.tensors.values() if stored.start // _WINDOW == number]
            end = max(stored.start + stored.size for stored in within)
            with open(self.path, "rb") as file:
                self._windows[number] = mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start)
        return self._windows[number]
