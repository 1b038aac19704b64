"""Naming a torch device."""

import torch

from prebake.errors import InputError


def resolve_device(device: str | torch.device) -> torch.device:
    """With its index, since other threads do not share the caller's current device."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"The device {str(device)!r} is not available here. Use 'auto' or 'cpu'.") from error
