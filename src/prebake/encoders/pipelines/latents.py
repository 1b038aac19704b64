"""Latents as one pipeline's denoiser takes them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from prebake.encoders.base import Encoder, FrameRule, PreparedEncoder
from prebake.encoders.latents import Latents, vae_of
from prebake.encoders.models.loading import Description
from prebake.encoders.pipelines.components import config_of
from prebake.encoders.pipelines.rules import FamilyRule
from prebake.encoders.references import with_twins
from prebake.encoders.vaes import VaeRule
from prebake.errors import InputError
from prebake.sources.base import References

_log = logging.getLogger("prebake")
_DEFAULT_SCALING = 0.18215  # which SD 1's configs leave out


@dataclass(frozen=True, kw_only=True)
class PipelineLatents(Latents):
    """`Latents` with the family's normalisation, sizes and frame counts."""

    family: FamilyRule = field(repr=False)
    denoiser_config: Mapping[str, Any] = field(repr=False)
    own_vae_config: Mapping[str, Any] = field(repr=False)  # of the pipeline's own VAE, which `vae` may replace
    patch: int  # latents along a token's side, where the denoiser's config has no patch_size

    @property
    def _references(self) -> References:
        if self.family.references is None:
            return References.NONE
        return References.ALL if self.family.references.needs_one else References.NAMED

    def _for_references(self, count: int) -> list[Encoder]:
        rule = self.family.references
        if count and rule is None:
            _log.warning(
                "warning: %s takes no references, so they keep their own shapes and its text does not see them. "
                "An edit model in single files needs its family named (--family).",
                self.family.name,
            )
        return with_twins(self, self.family.used_references(count), rule.size if rule else None, posterior="mean")

    def _rule(self, description: Description) -> VaeRule:
        rule = super()._rule(description)
        self._check_fits_denoiser(description["kind"], rule)
        if description["kind"] == "AutoencoderKL":
            rule = self._with_offset(rule, description["plain"])
        if self.family.latents:
            rule = self.family.latents(rule, config_of(vae_of(self.vae)))
        return rule

    def _with_offset(self, rule: VaeRule, plain: Mapping[str, list[float]]) -> VaeRule:
        offset = self.family.offset
        if offset == "all" or (offset == "latents_mean" and len(rule.shift) > 1):
            return rule
        return replace(rule, scale=plain["scale"], shift=plain["shift"] if offset == "shift_factor" else [0.0])

    def _check_fits_denoiser(self, class_name: str, rule: VaeRule) -> None:
        own = self.own_vae_config
        channels = own.get("latent_channels") or own.get("z_dim") or rule.channels
        # A tiny one is trained to give an AutoencoderKL's latents, already normalised.
        stands_for = "AutoencoderKL" if class_name == "AutoencoderTiny" else class_name
        same_class = own.get("_class_name", class_name) in (class_name, stands_for)
        same_axes = bool(self.family.frames) == bool(rule.time)
        if same_class and not same_axes and not self.family.built_in:
            state = "is for video, so the family needs" if rule.time else "is for pictures, so the family cannot have"
            raise InputError(f"The {class_name} of {self.family.name} {state} frames=, the count that its model makes.")
        if not (same_class and same_axes and channels == rule.channels):
            raise InputError(
                f"This pipeline's denoiser takes the {channels} channels of an {own.get('_class_name', 'other VAE')}, "
                f"and the VAE given is an {class_name} with {rule.channels}."
            )

    def _adapt(self, prepared: PreparedEncoder, rule: VaeRule) -> PreparedEncoder:
        return replace(
            prepared,
            multiple=prepared.multiple * self._patch_side(),
            takes=self.family.takes,
            native_size=self.family.size(self.denoiser_config, rule.factor),
            frames=self._frame_rule(rule.time) if rule.time else None,
            warnings=prepared.warnings + self._scale_warnings(rule),
        )

    def _scale_warnings(self, rule: VaeRule) -> tuple[str, ...]:
        """The VAEs of SD and SDXL have the same shapes, as have those of SD3 and Flux."""
        configs = (config_of(vae_of(self.vae)), self.own_vae_config)
        given, own = (config.get("scaling_factor", _DEFAULT_SCALING) for config in configs)
        if given == own or not self.own_vae_config or not rule.gaussian:
            return ()
        return (f"this VAE's scaling_factor is {given} and the pipeline's is {own}, so it may be another family's",)

    def _patch_side(self) -> int:
        stated = self.denoiser_config.get("patch_size") or 1
        # Flux's config says 1, since its pipeline does the packing.
        return max(self.patch, stated if isinstance(stated, int) else stated[-1])

    def _frame_rule(self, frames_a_latent: int) -> FrameRule:
        group = self.denoiser_config.get("patch_size_t") or 1  # the latent frames must divide into these
        return FrameRule(
            step=frames_a_latent * group,
            first=frames_a_latent * (group - 1) + 1,
            usual=self.denoiser_config.get("sample_frames", self.family.frames),
        )
