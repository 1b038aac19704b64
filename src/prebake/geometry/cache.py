"""A bounded cache of tensors that follow from a key."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple, Self, TypeAlias

import torch

from prebake.errors import InputError, whole_number

Device: TypeAlias = torch.device | str | None


class _Entry(NamedTuple):
    table: torch.Tensor
    version: int
    size: int


class TensorCache(torch.nn.Module):
    """Keeps up to `max_entries` tensors and `max_bytes`, and drops the least recently used. Safe across threads.

    It has no state for a checkpoint. A deep copy starts with the same tables, and a pickle with none.
    """

    def __init__(self, max_entries: int, max_bytes: int | None = None) -> None:
        super().__init__()
        self.max_entries = whole_number("max_entries", max_entries, 0)
        self.max_bytes = None if max_bytes is None else whole_number("max_bytes", max_bytes, 0)
        self._reset()

    def _reset(self) -> None:
        self.hits = self.misses = self.nbytes = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._building: set[Hashable] = set()
        self._lock = threading.Condition()

    def get_or_build(
        self,
        key: Hashable,
        build: Callable[[], torch.Tensor],
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        copy: bool = True,
    ) -> torch.Tensor:
        """`build()`, moved to `device` and `dtype` if they are given, and made once for each of the three.

        The result is the caller's own. With `copy=False` it is the stored tensor, which is built again if a torch
        operation changes it. A table carries no gradient.
        """
        if torch.compiler.is_compiling():  # the compiler folds it into the graph
            return build().detach().to(device, dtype)
        place = _settled(device)
        full = key, place, device is None, dtype or torch.get_default_dtype(), dtype is None
        table = self._find(full)
        if table is None:
            try:
                table = _built(build, None if device is None else place, dtype, place.type)
                self._store(full, table)
            finally:
                with self._lock:
                    self._building.discard(full)
                    self._lock.notify_all()
        return table.clone() if copy else table

    def _find(self, key: Hashable) -> torch.Tensor | None:
        """None makes the caller the key's builder, for whom the other threads wait."""
        with self._lock:
            while key in self._building:
                self._lock.wait()
            entry = self._entries.get(key)
            if entry and entry.table._version == entry.version and not entry.table.requires_grad:
                self._entries.move_to_end(key)
                vars(self)["hits"] += 1  # Module's __setattr__ would double the time of a hit
                return entry.table
            if entry:
                self._drop(key)
            self.misses += 1
            self._building.add(key)
            return None

    def _store(self, key: Hashable, table: torch.Tensor) -> None:
        limit = float("inf") if self.max_bytes is None else self.max_bytes
        if table.nbytes <= limit:
            with self._lock:
                self._entries[key] = _Entry(table, table._version, table.nbytes)
                self.nbytes += table.nbytes
                while len(self._entries) > self.max_entries or self.nbytes > limit:
                    self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        self.nbytes -= self._entries.pop(key).size

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def __bool__(self) -> bool:
        return True

    def extra_repr(self) -> str:
        size = f"{self.nbytes:,}" + ("" if self.max_bytes is None else f" of {self.max_bytes:,}")
        return f"{len(self)} of {self.max_entries} entries, {size} bytes, {self.hits:,} hits, {self.misses:,} misses"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to` frees the tables on a device that the model leaves."""
        with self._lock:
            for key, (table, *_) in list(self._entries.items()):
                if table.is_meta or fn(table.new_empty(0)).device != table.device:
                    self._drop(key)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_entries", "_building", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def __deepcopy__(self, memo: dict[int, Any]) -> "TensorCache":
        twin = TensorCache(self.max_entries, self.max_bytes).train(self.training)
        with self._lock:
            twin._entries = self._entries.copy()
            twin.nbytes = self.nbytes
        return twin


def _settled(device: Device) -> torch.device:
    """With its index, since a bare "cuda" means another card to another thread."""
    if isinstance(device, torch.device) and (device.index is not None or device.type == "cpu"):
        return device
    return torch.empty(0, device=device).device


def _built(build: Callable[[], torch.Tensor], device: Device, dtype: torch.dtype | None, kind: str) -> torch.Tensor:
    """Out of the caller's modes, which a later caller need not share."""
    exact = (
        torch.autocast(kind, enabled=False) if torch.amp.autocast_mode.is_autocast_available(kind) else nullcontext()
    )
    with torch.inference_mode(False), torch.no_grad(), exact:
        made = build()
        if not isinstance(made, torch.Tensor):
            raise InputError(f"A TensorCache's build must return one tensor, not {type(made).__name__}.")
        table = made.detach().to(device, dtype, copy=True)  # the builder may keep what it made
    if table.is_cuda:
        torch.cuda.current_stream(table.device).synchronize()  # a hit may be on another stream
    return table
