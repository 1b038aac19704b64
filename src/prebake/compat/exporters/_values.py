"""From prebake's values to a trainer's: the VAE's raw output, and text with its padding."""

import math
from typing import NamedTuple

import torch

from prebake.compat.exporters._selection import Selection


class Scaling(NamedTuple):
    """The constants of a trainer that stores the VAE's raw z, and trains on (z - shift) * scale."""

    scale: float
    shift: float = 0.0


def latents_for(selection: Selection, stored: torch.Tensor, scaling: Scaling | None) -> torch.Tensor:
    """Raw if the trainer has a `scaling` of its own. Both trainers draw noise in the latents' dtype, hence float32."""
    latents = stored.float()
    if scaling is None:
        return latents
    if _is_stand_in(selection):
        return latents / scaling.scale + scaling.shift
    return selection.view.denormalize(latents, "latents")


def scaling_notes(selection: Selection, scaling: Scaling | None) -> list[str]:
    own = selection.columns["latents"].normalisation
    if scaling is None or own is None or _is_stand_in(selection):
        return []
    same_scale = all(math.isclose(scale, scaling.scale, rel_tol=1e-4) for scale in own.scale)
    same_shift = all(math.isclose(shift, scaling.shift, abs_tol=1e-4) for shift in own.shift)
    if same_scale and same_shift:
        return []
    return [
        f"The trainer always trains on (z - {scaling.shift}) x {scaling.scale}, and this cache's VAE has other "
        "constants. Check that the model is one that the trainer supports."
    ]


def _is_stand_in(selection: Selection) -> bool:
    """A tiny VAE such as taesd gives the denoiser's latents directly, and knows nothing of the full VAE's constants."""
    return bool(selection.setting("latents", "posterior") == "none")


def padded(tokens: torch.Tensor, length: int) -> torch.Tensor:
    return torch.cat([tokens, tokens.new_zeros((length - len(tokens), *tokens.shape[1:]))])


def mask_of(count: int, length: int) -> torch.Tensor:
    """As a tokenizer gives it, for `count` tokens that are padded to `length`."""
    return (torch.arange(length) < count).long()
