"""How far an entry that is encoded again lies from the stored one."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import torch

from prebake.encoders.base import Prepared
from prebake.store.tensor import RawTensor

Entry: TypeAlias = Mapping[str, RawTensor]


def differences(encoder: Prepared, known: Sequence[Entry], fresh: Sequence[Entry | None]) -> list[float]:
    """For each pair, the relative error of its worst field. It is infinite where they cannot be compared."""
    # A trained VAE's std is so small that its last bits are noise, and it comes from the layers that the mean does.
    skipped = {name for name, traits in encoder.traits.items() if traits.role == "latents_std"}
    floors = _typical_norms(known)
    return [_difference(old, new, floors, skipped) for old, new in zip(known, fresh, strict=True)]


def _difference(old: Entry, new: Entry | None, floors: Mapping[str, float], skipped: Collection[str]) -> float:
    if new is None or _layout(old) != _layout(new):
        return math.inf
    return max((_error(old[name], new[name], floors[name]) for name in old if name not in skipped), default=0.0)


def _layout(entry: Entry) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in entry.items()}


def _error(stored: RawTensor, fresh: RawTensor, floor: float) -> float:
    """The mean over tokens, since one huge token, as CLIP's first is, would drown the others in a single norm."""
    old, new = _tokens(stored), _tokens(fresh)
    if torch.equal(old, new):
        return 0.0
    if "float" not in stored.dtype:  # codes and labels are not near one another
        return float((old != new).double().mean())
    sizes = torch.maximum(old.norm(dim=1), new.norm(dim=1)).clamp(min=max(floor, 1e-30))
    return float(((old - new).norm(dim=1) / sizes).mean())


def _tokens(tensor: RawTensor) -> torch.Tensor:
    """The vectors along its last axis."""
    if not len(tensor.data):
        return torch.zeros(1, 1, dtype=torch.float64, device="cpu")
    values = torch.from_numpy(tensor.data.copy()).view(getattr(torch, tensor.dtype))
    return values.reshape(-1, tensor.shape[-1] if tensor.shape else 1).double()


def _typical_norms(entries: Sequence[Entry]) -> dict[str, float]:
    """A token that is nearly zero is judged on the scale of the others."""
    norms: dict[str, list[torch.Tensor]] = {}
    for entry in entries:
        for name, tensor in entry.items():
            norms.setdefault(name, []).append(_tokens(tensor).norm(dim=1))
    return {name: float(torch.cat(pieces).median()) for name, pieces in norms.items()}
