"""Latents as one pipeline's denoiser takes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from prebake.encoders.base import FrameRule, PreparedEncoder
from prebake.encoders.latents import Latents
from prebake.encoders.models.loading import Description
from prebake.encoders.vaes import VaeRule
from prebake.errors import InputError
from prebake.media.sizing import Size


@dataclass(frozen=True, kw_only=True)
class PipelineLatents(Latents):
    """`Latents` with the pipeline's normalisation, sizes and frame counts. The last four fields are its `Family`'s."""

    denoiser_config: Mapping[str, Any] = field(repr=False)
    own_vae_config: Mapping[str, Any] = field(repr=False)  # of the pipeline's own VAE, which `vae` may replace
    patch: int
    size: Callable[[Mapping[str, Any], int], Size] = field(repr=False)
    frames: int | None
    offset: str

    def _rule(self, description: Description) -> VaeRule:
        rule = super()._rule(description)
        self._check_fits_denoiser(description["kind"], rule)
        if description["kind"] != "AutoencoderKL":
            return rule
        if self.offset == "latents_mean" and len(rule.shift) > 1:
            return rule
        plain = description["plain"]
        shift = plain["shift"] if self.offset == "shift_factor" else [0.0]
        return replace(rule, scale=plain["scale"], shift=shift)

    def _check_fits_denoiser(self, class_name: str, rule: VaeRule) -> None:
        own = self.own_vae_config
        channels = own.get("latent_channels") or own.get("z_dim") or rule.channels
        same_class = own.get("_class_name", class_name) == class_name
        same_axes = bool(self.frames) == bool(rule.time)
        if not (same_class and same_axes and channels == rule.channels):
            raise InputError(
                f"This pipeline's denoiser takes the {channels} channels of an {own.get('_class_name', 'other VAE')}, "
                f"and the VAE given is an {class_name} with {rule.channels}."
            )

    def _adapt(self, prepared: PreparedEncoder, rule: VaeRule) -> PreparedEncoder:
        return replace(
            prepared,
            multiple=prepared.multiple * self._patch_side(),
            native_size=self.size(self.denoiser_config, rule.factor),
            frames=self._frame_rule(rule.time) if rule.time else None,
        )

    def _patch_side(self) -> int:
        stated = self.denoiser_config.get("patch_size") or 1
        # Flux's config says 1, since its pipeline does the packing.
        return max(self.patch, stated if isinstance(stated, int) else stated[-1])

    def _frame_rule(self, frames_a_latent: int) -> FrameRule:
        group = self.denoiser_config.get("patch_size_t") or 1  # the latent frames must divide into these
        return FrameRule(
            step=frames_a_latent * group,
            first=frames_a_latent * (group - 1) + 1,
            usual=self.denoiser_config.get("sample_frames", self.frames),
        )
