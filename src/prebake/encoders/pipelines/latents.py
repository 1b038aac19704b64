"""Latents as one pipeline's denoiser takes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from prebake.encoders.base import FrameRule, PreparedEncoder
from prebake.encoders.latents import Latents
from prebake.encoders.vaes import Rule
from prebake.errors import InputError
from prebake.media.sizing import Size


@dataclass(frozen=True, kw_only=True)
class PipelineLatents(Latents):
    denoiser: Mapping[str, Any] = field(repr=False)  # configs
    own_vae: Mapping[str, Any] = field(repr=False)
    patch: int
    size: Callable[[Mapping[str, Any], int], Size] = field(repr=False)
    frames: int | None
    offset: str

    def _rule(self, facts: dict[str, Any]) -> Rule:
        rule, own = super()._rule(facts), self.own_vae
        channels = own.get("latent_channels") or own.get("z_dim") or rule.channels
        if (own.get("_class_name", facts["kind"]), channels, bool(self.frames)) != (
            facts["kind"],
            rule.channels,
            bool(rule.time),
        ):
            raise InputError(
                f"This pipeline's denoiser takes the {channels} channels of an {own.get('_class_name', 'other VAE')}, "
                f"and the VAE given is an {facts['kind']} with {rule.channels}."
            )
        if facts["kind"] != "AutoencoderKL" or (self.offset == "latents_mean" and len(rule.shift) > 1):
            return rule
        plain = facts["plain"]
        return replace(rule, scale=plain["scale"], shift=plain["shift"] if self.offset == "shift_factor" else [0.0])

    def _adapt(self, prepared: PreparedEncoder, rule: Rule) -> PreparedEncoder:
        stated = self.denoiser.get("patch_size") or 1
        # Flux's config says 1, since its pipeline does the packing.
        patch = max(self.patch, stated if isinstance(stated, int) else stated[-1])
        frames = None
        if rule.time:
            group = self.denoiser.get("patch_size_t") or 1  # the latent frames must divide into these
            usual = self.denoiser.get("sample_frames", self.frames)
            frames = FrameRule(rule.time * group, rule.time * (group - 1) + 1, usual)
        size = self.size(self.denoiser, rule.factor)
        return replace(prepared, multiple=prepared.multiple * patch, native_size=size, frames=frames)
