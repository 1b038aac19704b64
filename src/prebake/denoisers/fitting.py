"""What a denoiser takes of a batch, and saying where a batch differs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from prebake.errors import counted
from prebake.store.format.schema import reference_latents
from prebake.transforms.base import Batch

Shape: TypeAlias = tuple[int | None, ...]  # of one row, with None where any length will do

# A batch with one of these was made for a denoiser that takes it.
_TELLING = ("text_mask", "text_llama", "condition")


@dataclass(frozen=True, kw_only=True)
class Needs:
    latents: Shape
    columns: Mapping[str, Shape]
    optional: tuple[str, ...] = ()  # those of `columns` that it can do without
    patch: int = 1  # latents along a token's side
    references: int | None = 0  # the most that it takes; None for any number


def misfit(needs: Needs, batch: Batch, latents: Tensor) -> str | None:
    """The first way in which they differ, as a sentence about the denoiser."""
    references = reference_latents(batch)
    pictures = {"latents": latents} | {name: batch[name] for name in references}
    given = batch | pictures
    if needs.references is not None and len(references) > needs.references:
        return f"takes {counted(needs.references, 'reference')}, and is given {references[-1]}"
    for name, shape in (dict.fromkeys(pictures, needs.latents) | dict(needs.columns)).items():
        if name not in given:
            if name not in needs.optional:
                return f"takes {name}, which is missing"
        elif not _fits(given[name].shape[1:], shape):
            return f"takes {name} of shape {_spelled(shape)} for each row, not {_spelled(given[name].shape[1:])}"
    for name in _TELLING:
        if name in batch and name not in needs.columns:
            return f"takes no {name}, and is given one"
    for name, picture in pictures.items():
        if any(side % needs.patch for side in picture.shape[-2:]):
            return f"takes {name} whose sides are multiples of {needs.patch}, not {_spelled(picture.shape[-2:])}"
    return None


def _fits(actual: tuple[int, ...], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(wanted in (None, side) for wanted, side in zip(shape, actual, strict=True))


def _spelled(shape: Shape) -> str:
    return f"({', '.join('any' if side is None else str(side) for side in shape)})"
