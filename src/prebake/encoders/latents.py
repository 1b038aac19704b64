"""VAE latents."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import torch
from torch.nn import functional

from prebake.encoders.base import (
    ColumnSpec,
    Encode,
    Encoder,
    Environment,
    FrameRule,
    InputSpec,
    Output,
    PreparedEncoder,
)
from prebake.encoders.models.finding import Location
from prebake.encoders.models.loading import Model, as_location
from prebake.encoders.models.precision import check_precision, settle_compute, storage_dtype
from prebake.encoders.models.weights import borrowed, framewise
from prebake.encoders.vaes import Rule, inspect_vae, load_vae
from prebake.errors import EncoderError, one_of
from prebake.store.format.documents import digest_of
from prebake.store.format.schema import Normalisation
from prebake.store.format.shard import MAIN

Fields: TypeAlias = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Latents(Encoder):
    """A VAE's posterior mean, normalised as its denoiser expects, and its std unless `posterior="mean"`.

    `tiling` encodes a large picture in the VAE's overlapping tiles, which changes the values; None leaves it
    as the VAE has it. `slicing` encodes one row at a time, which does not.
    """

    vae: Any
    posterior: str = "moments"
    _: KW_ONLY
    name: str = "latents"
    input: str = "image"
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    tiling: bool | None = None
    slicing: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("posterior", self.posterior, ("moments", "mean"))
        check_precision(self.precision, self.dtype)

    def _rule(self, facts: dict[str, Any]) -> Rule:
        return Rule(**facts["rule"])

    def _apply(self, encode: Callable[[torch.Tensor], Fields], pixels: torch.Tensor, rule: Rule) -> Fields:
        """`pixels` run from -1 to 1."""
        if rule.time or pixels.ndim == 4:
            return encode(pixels)
        return framewise(encode, pixels, axis=2)

    def _adapt(self, prepared: PreparedEncoder, rule: Rule) -> PreparedEncoder:
        return prepared

    def _prepare(self, setup: Environment) -> PreparedEncoder:
        model = Model(vae_of(self.vae), load_vae)
        facts = model.facts(setup.memo, "latents 2", inspect_vae)
        rule = self._rule(facts)
        compute = settle_compute(self.precision, self.name, {model: facts}, setup, not facts["upcast"])
        precision = compute.precision
        storage, posterior = storage_dtype(self.dtype) or torch.float16, self.posterior if rule.gaussian else "none"
        tiled = facts["tiled"] if self.tiling is None else bool(self.tiling)

        @contextmanager
        def open() -> Iterator[Encode]:
            vae, dtype = model.take(), compute.dtype
            encode = _normalising(vae, rule, posterior == "moments", compute.device)
            was_tiled, vae.use_tiling = vae.use_tiling, tiled
            try:
                with borrowed(vae, compute.device, dtype, unused=("decoder.",)):
                    yield lambda pictures: Output(self._apply(encode, (pictures.float() / 127.5 - 1).to(dtype), rule))
            finally:
                vae.use_tiling = was_tiled

        # Video models may cut a clip up in time even when tiling is off.
        cutting = {name: each for name, each in facts["cutting"].items() if tiled or "frame" in name}
        normalisation = Normalisation(rule.shift, rule.scale, rule.fold)
        settings = {"precision": precision, "posterior": posterior, "normalisation": digest_of(vars(normalisation))}
        cell_bytes = rule.channels * storage.itemsize * (1 + (posterior == "moments"))
        warnings = compute.warnings
        if precision == "fp16" and facts["upcast"]:
            warnings += ("this VAE asks not to be run in fp16, where it may overflow",)
        traits = {MAIN: ColumnSpec("latents", normalisation)}
        if posterior == "moments":
            traits["std"] = ColumnSpec("latents_std")
        prepared = PreparedEncoder(
            self.name,
            "latents",
            facts["identity"] | settings | {"tiling": {"tiled": tiled, **cutting}},
            (InputSpec(self.input, "picture"),),
            open,
            traits,
            entry_bytes=lambda size, frames, _: (
                size[0] * size[1] // rule.factor**2 * cell_bytes * ((frames - 1) // (rule.time or 1) + 1)
            ),
            storage=storage,
            batch=1 if self.slicing else 64,
            batch_pixels=1 << 16 if setup.device.type == "cpu" else 1 << 22,
            multiple=rule.factor * rule.fold,
            frames=FrameRule(rule.time) if rule.time else None,
            native_size=rule.size and (rule.size[0], rule.size[1]),
            models=(model,),
            model_bytes=facts["bytes"],
            device=compute.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=warnings,
        )
        return self._adapt(prepared, rule)


def vae_of(given: Any) -> Any:
    location = as_location(given)
    if location and not location.subfolder and (location.settings() / "model_index.json").exists():
        return Location(location.name, "vae")
    return given


def _normalising(vae: Any, rule: Rule, with_std: bool, device: torch.device) -> Callable[[torch.Tensor], Fields]:
    shape = (-1, 1, 1, 1) if rule.time else (-1, 1, 1)
    shift, scale = (torch.tensor(values).view(shape).to(device) for values in (rule.shift, rule.scale))

    def shaped(raw: torch.Tensor) -> torch.Tensor:
        raw = raw[:, :, 0].float() if rule.frame_axis else raw.float()
        return functional.pixel_unshuffle(raw, rule.fold) if rule.fold > 1 else raw

    def encode(pixels: torch.Tensor) -> Fields:
        result = vae.encode(pixels[:, :, None] if rule.frame_axis else pixels)
        fields = {MAIN: (shaped(result.latent_dist.mean if rule.gaussian else result.latent) - shift) * scale}
        if rule.time and fields[MAIN].shape[2] != (pixels.shape[2] - 1) // rule.time + 1:
            raise EncoderError(f"This VAE loses frames of a clip of {pixels.shape[2]}. Choose another count.")
        if with_std:
            fields["std"] = (shaped(result.latent_dist.logvar) / 2).exp() * scale.abs()
        return fields

    return encode
