"""How far an entry that is encoded again lies from the stored one."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from prebake.store.tensor import RawTensor

Entry: TypeAlias = Mapping[str, RawTensor]
# What is measured besides each field's values. No field can have these names.
_LAYOUT, _SHAPE = "(layout)", "(shape)"


def differences(known: Sequence[Entry], fresh: Sequence[Entry | None]) -> list[dict[str, float]]:
    """For each pair, the relative error of each field. Another layout or shape is an infinite one.

    Where shapes differ, the values that both have are still compared, since only the padding may have changed.
    """
    floors = _typical_norms(known)
    return [_difference(old, new, floors) for old, new in zip(known, fresh, strict=True)]


def is_code(tensor: RawTensor) -> bool:
    """Whether its values are ids or flags, of which neighbours are not alike. Bytes are taken for pixels."""
    return "float" not in tensor.dtype and tensor.dtype != "uint8"


def _difference(old: Entry, new: Entry | None, floors: Mapping[str, float]) -> dict[str, float]:
    if new is None or _layout(old) != _layout(new):
        return {_LAYOUT: math.inf}
    errors = {name: _error(old[name], new[name], floors[name]) for name in old}
    if any(old[name].shape != new[name].shape for name in old):
        errors[_SHAPE] = math.inf
    return errors


def _layout(entry: Entry) -> dict[str, object]:
    return {name: (tensor.dtype, len(tensor.shape)) for name, tensor in entry.items()}


def _error(stored: RawTensor, fresh: RawTensor, floor: float) -> float:
    """The mean over tokens, since one huge token, as CLIP's first is, would drown the others in a single norm."""
    shared = [min(sides) for sides in zip(stored.shape, fresh.shape, strict=True)]
    old, new = _tokens(stored, shared), _tokens(fresh, shared)
    if torch.equal(old, new):
        return 0.0
    if is_code(stored):
        return float((old != new).double().mean())
    sizes = torch.maximum(old.norm(dim=1), new.norm(dim=1)).clamp(min=max(floor, 1e-30))
    return float(((old - new).norm(dim=1) / sizes).mean())


def _tokens(tensor: RawTensor, sides: Sequence[int]) -> torch.Tensor:
    """The vectors along the last axis, of its leading corner with these sides."""
    if 0 in sides:
        return torch.zeros(1, 1, dtype=torch.float64, device="cpu")
    values = torch.from_numpy(tensor.data.copy()).view(getattr(torch, tensor.dtype)).reshape(tensor.shape)
    return values.double()[tuple(map(slice, sides))].reshape(-1, sides[-1] if sides else 1)


def _typical_norms(entries: Sequence[Entry]) -> dict[str, float]:
    """A token that is nearly zero is judged on the scale of the others."""
    norms: dict[str, list[torch.Tensor]] = {}
    for entry in entries:
        for name, tensor in entry.items():
            norms.setdefault(name, []).append(_tokens(tensor, tensor.shape).norm(dim=1))
    return {name: float(torch.cat(pieces).median()) for name, pieces in norms.items()}
