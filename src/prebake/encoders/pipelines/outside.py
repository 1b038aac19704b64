"""Families that are defined outside prebake."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from importlib import metadata
from typing import Any

import torch

from prebake.encoders.base import check_name
from prebake.encoders.function import source_digest
from prebake.encoders.pipelines.own_settings import is_plain
from prebake.encoders.pipelines.rules import Config, FamilyRule, TextRule
from prebake.encoders.vaes import VaeRule
from prebake.errors import InputError, gist, listed, one_of, whole_number
from prebake.media.sizing import Size, parse_size
from prebake.store.format.documents import digest_of

ENTRY_POINTS = "prebake.families"
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class Family:
    """A family of diffusion pipelines that prebake does not know, for `from_pipeline(family=)` and `from_files`.

    The command finds those that installed packages list in the entry-point group `prebake.families`.

    Args:
        name: What `--family` calls it.
        pipeline: A pipeline's class, or its name in diffusers. It is made with its text encoders and tokenizers,
            and None for its other components.
        returns: The columns that the first results of its `encode_prompt` become, with "" for one that is not
            wanted: `text`, and any of `text_pooled` and `text_NAME`. `text_mask` and `text_NAME_mask` are masks.
        padding: "kept" where the denoiser attends to it. It is not stored if it is "masked", or if it is "zeros"
            that the denoiser needs back.
        options: Arguments of `encode_prompt`, besides those that generation gives it by default.
        encode: Called in place of `encode_prompt`, as `encode(pipeline, captions, device=, **options)`. A result
            may be a list of tensors with no padding.
        shift: The denoiser takes (z - shift) * scale. A number, or one for each channel. Default: the VAE's own.
        scale: Likewise.
        patch: Latents along a token's side, where the denoiser's config does not say.
        size: The model's own side, or (width, height). Default: from the denoiser's `sample_size`.
        frames: For a video model, the frames that it makes by default.
        repository: Where the configs and tokenizers for single files are.
    """

    name: str
    pipeline: str | type
    returns: Sequence[str] = ("text",)
    _: KW_ONLY
    padding: str = "kept"
    options: Mapping[str, Any] | None = None
    encode: Callable[..., Any] | None = None
    shift: float | Sequence[float] | None = None
    scale: float | Sequence[float] | None = None
    patch: int = 1
    size: int | Size | None = None
    frames: int | None = None
    repository: str | None = None
    _rule: FamilyRule = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", self.name):
            raise InputError(f"A family's name must be short and lower-case, such as 'aura-flow', not {self.name!r}.")
        if not isinstance(self.pipeline, str | type):
            raise InputError(f"pipeline must be a class, or its name in diffusers, not {type(self.pipeline).__name__}.")
        rule = FamilyRule(
            name=self.name,
            repository=self.repository,
            pipeline=self.pipeline,
            classes=(getattr(self.pipeline, "__name__", str(self.pipeline)),),
            text=self._text_rule(),
            patch=whole_number("patch", self.patch),
            frames=None if self.frames is None else whole_number("frames", self.frames),
            offset="all",
            latents=partial(_normalised, _numbers("shift", self.shift), _numbers("scale", self.scale)),
            built_in=False,
        )
        if isinstance(size := parse_size(self.size), tuple):
            rule = replace(rule, size=lambda denoiser, factor: size)
        # Made here and sent to workers as it is, since they cannot read the source of a notebook's functions.
        object.__setattr__(self, "_rule", rule)

    def _text_rule(self) -> TextRule:
        padding: Any = one_of("padding", self.padding, ("kept", "masked", "zeros"))
        returns = (self.returns,) if isinstance(self.returns, str) else tuple(self.returns)
        _check_returns(returns, padding)
        if self.encode is not None and not callable(self.encode):
            raise InputError(f"encode must be a function, not {type(self.encode).__name__}.")
        try:
            options = json.loads(json.dumps(dict(self.options or {})))
        except (TypeError, ValueError) as error:
            raise InputError(f"options must be a dict of numbers, text and lists ({gist(error)}).") from error
        code = [_code_of(function) for function in (self.encode, self._own_encode_prompt()) if function]
        return TextRule(
            returns=returns,
            padding=padding,
            options=options,
            call=self.encode,
            digest=digest_of([returns, padding, code]),
            runs_outside_code=bool(code) or not _of_diffusers(self.pipeline),
        )

    def _own_encode_prompt(self) -> Any:
        """diffusers' is left out, so that an upgrade encodes nothing again."""
        method = getattr(self.pipeline, "encode_prompt", None)
        return None if method is None or _of_diffusers(method) else method


def _of_diffusers(code: Any) -> bool:
    return isinstance(code, str) or code.__module__.startswith("diffusers.")


def _check_returns(returns: Sequence[str], padding: str) -> None:
    names = [name for name in returns if name != ""]
    for name in names:
        check_name(name)
    if "text" not in names or len(set(names)) < len(names) or not all(re.match("text(_.|$)", name) for name in names):
        raise InputError(f"returns must name text, and other columns as text_NAME, each once, not {returns!r}.")
    masks = [name for name in names if name.endswith("_mask")]
    if stray := [name for name in masks if name.removesuffix("_mask") not in names]:
        raise InputError(f"returns names {listed(stray)}, but not the column that it masks.")
    if masks and padding != "masked":
        raise InputError(
            f"returns names {listed(masks)}, which padding={padding!r} would not store. Pass padding='masked', "
            "or put '' in its place if the denoiser takes no mask."
        )


def _code_of(function: Any) -> list[Any]:
    """Its source, and what a partial binds to it."""
    if not isinstance(function, partial):
        return [source_digest(function)]
    bound = [*enumerate(function.args), *sorted(function.keywords.items())]
    return [*_code_of(function.func), *(argument for argument in bound if is_plain(argument))]


def _numbers(name: str, given: Any) -> list[float] | None:
    if given is None:
        return None
    try:
        values: list[float] = torch.as_tensor(given, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number, or one for each channel, not {given!r:.60}.") from error
    if name == "scale" and not all(values):
        raise InputError("scale cannot be 0.")
    return values


def _normalised(shift: list[float] | None, scale: list[float] | None, rule: VaeRule, vae: Config) -> VaeRule:
    channels = rule.channels * rule.fold**2
    for name, values in (("shift", shift), ("scale", scale)):
        if values is not None and len(values) not in (1, channels):
            raise InputError(f"The family's {name} has {len(values)} values, but the VAE has {channels} channels.")
    return replace(rule, shift=shift or rule.shift, scale=scale or rule.scale)


def installed_families() -> Iterator[FamilyRule]:
    """Those of entry points. One that is broken must not stop the others."""
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
        except Exception as error:  # another package's code
            _log.warning("warning: the family %s (%s) does not load: %s.", entry.name, entry.value, gist(error))
            continue
        if isinstance(family, Family):
            yield family._rule
        else:
            _log.warning("warning: the family %s (%s) is not a prebake.encoders.Family.", entry.name, entry.value)
