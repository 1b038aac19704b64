"""A model that a file holds, as its names and shapes show it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from prebake.errors import counted

VAE = "VAE"


class Source(NamedTuple):
    """Where one of a model's weights comes from."""

    name: str  # in the file
    change: Callable[[torch.Tensor], torch.Tensor] | None = None


class Outline(NamedTuple):
    """What sets a model apart from those that might be given in its place. None is for what is not known."""

    kind: str | None  # such as "T5", "Qwen3" or "VAE"
    width: int | None = None  # for a VAE, the channels of its latents
    layers: int | None = None
    vocabulary: int | None = None
    style: str | None = None  # for a VAE, "Flux2", "video" or "plain"
    sees: bool | None = None  # whether a language model belongs with a vision tower

    def __str__(self) -> str:
        if self.kind == VAE:
            name = {"Flux2": "a FLUX.2 VAE", "video": "a VAE with a time axis"}.get(self.style or "", "a VAE")
            return f"{name} of {self.width} channels" if self.width else name
        facts = []
        if self.layers:
            facts.append(counted(self.layers, "layer"))
        if self.width:
            facts.append(f"{self.width} wide")
        if self.vocabulary:
            facts.append(counted(self.vocabulary, "token"))
        name = self.kind or "a language model"
        if self.sees:
            name += " for text and pictures"
        return f"{name} ({', '.join(facts)})" if facts else name


@dataclass(frozen=True)
class Held:
    layout: str  # whose names the file has
    prefix: str  # of those names
    outline: Outline
    sources: Mapping[str, Source]  # a text encoder's by transformers' names, and a VAE's by its layout's

    @property
    def names(self) -> list[str]:
        """Of its tensors in the file."""
        return sorted({source.name for source in self.sources.values()})
