"""What there is to say about a family of diffusion pipelines."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from prebake.encoders.base import Encoder, Takes
from prebake.encoders.vaes import VaeRule
from prebake.errors import InputError
from prebake.media.references import Rule
from prebake.media.sizing import Size

if TYPE_CHECKING:
    from prebake.encoders.pipelines.components import Components
    from prebake.encoders.pipelines.latents import PipelineLatents

Config: TypeAlias = Mapping[str, Any]
# Given a pipeline, captions, and as keywords `device` and the options. Its results are those of `TextRule.returns`.
Call: TypeAlias = Callable[..., Sequence[Any]]
# kept: the denoiser attends to it. masked: it is given a mask. zeros: it is not, but the padding is zeros.
Padding: TypeAlias = Literal["kept", "masked", "zeros"]


@dataclass(frozen=True, kw_only=True)
class TextRule:
    """How to call a pipeline's `encode_prompt`, and what to keep."""

    # The columns that its first results become, with "" for one that is not wanted. A result that is a list has no
    # padding. A tensor loses its padding by the result whose name is its own and `_mask`.
    returns: tuple[str, ...]
    padding: Padding = "kept"
    pad_to_longest: bool = False  # the encoder is given a mask, so padding to the batch's longest changes nothing
    chunks: bool = False  # its `call` takes a max_sequence_length beyond CLIP's window
    cleaners: tuple[str, ...] = ()  # packages whose presence changes the text
    attributes: tuple[str, ...] = ()  # of the pipeline, that change the text
    denoiser_keys: tuple[str, ...] = ()  # of the denoiser's config, likewise
    options: Config = field(default_factory=dict)  # besides generation's, or in their place
    call: Call | None = None  # in place of encode_prompt
    empty: Call | None = None  # where the unconditional text is made differently
    adjust: Callable[[Any, "Components", Config], None] | None = None  # readies a pipeline with no denoiser
    stand_ins: Config = field(default_factory=dict)  # for components that its constructor cannot do without
    has_pipeline: bool = True  # without one, `call` is given the components alone
    tokenizers: tuple[str, ...] = ()  # that have no text encoder
    optional: tuple[str, ...] = ()  # text encoders that it can do without
    unprojected: tuple[str, ...] = ()  # CLIPs whose projection is the identity, whatever a single file holds
    # The one of the first encoder's hidden states that is read, or the option or attribute that lists several.
    reads: int | str | None = None
    states: int = 1  # that a token holds, where `reads` does not say. It is for estimating the disk.
    digest: str | None = None  # of the rules of a family from outside, which may change
    runs_outside_code: bool = False  # which can change, by a helper or a global, in ways that no digest sees


@dataclass(frozen=True, kw_only=True)
class ReferenceRule:
    """The pictures that an edit model is given besides the text."""

    size: Rule
    most: int | None = None
    needs_one: bool = True
    seen: bool = False  # by the text encoder
    seen_area: int | None = None  # if that is given a smaller copy


def _sample_size(denoiser: Config, factor: int) -> Size:
    sides = denoiser.get("sample_size", 128)
    if isinstance(sides, int):
        return sides * factor, sides * factor
    return sides[1] * factor, sides[0] * factor


@dataclass(frozen=True, kw_only=True)
class FamilyRule:
    """Pipelines whose denoisers take latents and text that are made in the same way."""

    name: str
    repository: str | None  # of the configs and tokenizers that go with single files
    pipeline: str | type  # the class whose encode_prompt serves the whole family, or its name in diffusers
    classes: tuple[str, ...]  # the names of all its pipelines' classes
    denoiser: str | None = None  # its class's name, where no other family has that class
    text: TextRule | None  # None for one CLIP's last layer, which `Text` gives
    patch: int = 1  # latents along a token's side, where no config has a patch_size
    size: Callable[[Config, int], Size] = _sample_size  # given the denoiser's config and the VAE's pixels a latent
    frames: int | None = None  # what generation makes by default
    # Which of an AutoencoderKL's settings the pipeline applies besides its scaling_factor.
    offset: Literal["none", "shift_factor", "latents_mean", "all"] = "none"
    latents: Callable[[VaeRule, Config], VaeRule] | None = None  # changes the VAE's own rule, given the VAE's config
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # the repositories of components that its own lacks
    conditions: Callable[["Components", "PipelineLatents"], list[Encoder]] | None = None  # further encoders
    references: ReferenceRule | None = None
    based_on: str | None = None  # the family whose denoiser's class and layout it has
    built_in: bool = True

    @property
    def takes(self) -> Takes | None:
        return Takes(self.name, self.references.needs_one, self.references.most) if self.references else None

    @property
    def sees(self) -> bool:
        """Whether its text encoder is given pictures."""
        return self.references is not None and self.references.seen

    def used_references(self, count: int) -> int:
        """Of the most that any row has."""
        if self.references is None:
            return count
        if self.references.needs_one and not count:
            raise InputError(
                f"{self.name} edits pictures, and the source gives no references. "
                "Name their folder (--references) or their column (--reference-column)."
            )
        return min(count, self.references.most or count)

    @property
    def class_name(self) -> str:
        return self.pipeline if isinstance(self.pipeline, str) else self.pipeline.__name__
