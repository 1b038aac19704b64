"""VAE latents."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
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
from prebake.encoders.models.finding import as_location
from prebake.encoders.models.loading import Description, Model, refuse_bare_file
from prebake.encoders.models.precision import Placement, check_precision, choose_placement, storage_dtype
from prebake.encoders.models.weights import borrowed
from prebake.encoders.references import with_twins
from prebake.encoders.vaes import VaeRule, inspect_vae, load_vae
from prebake.encoders.views import per_frame
from prebake.errors import EncoderError, InputError, one_of
from prebake.media.sizing import Size
from prebake.store.format.documents import digest_of
from prebake.store.format.schema import Normalisation, as_json
from prebake.store.format.shard import MAIN

Fields: TypeAlias = dict[str, torch.Tensor]
RunVae: TypeAlias = Callable[[torch.Tensor], Fields]


@dataclass(frozen=True)
class Latents(Encoder):
    """A VAE's posterior mean, normalised as its denoiser expects, and its std unless `posterior="mean"`.

    `tiling` encodes a large picture in the VAE's overlapping tiles, which changes the values; None leaves it
    as the VAE has it. `slicing` encodes one row at a time, which does not. `codec="int8"` stores 8 bits a value.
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
    codec: str = "raw"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("posterior", self.posterior, ("moments", "mean"))
        check_precision(self.precision, self.dtype, self.codec)

    def _for_references(self, count: int) -> list[Encoder]:
        return with_twins(self, count, posterior="mean")  # every edit model is given the mode

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        model = Model(vae_of(self.vae), load_vae)
        description = model.describe(environment.memo, "latents 3", inspect_vae)
        rule = self._rule(description)
        placement = choose_placement(
            self.precision,
            self.name,
            {model: description},
            environment,
            auto_fp16=not description["upcast"],
            prefers_fp32=description["kind"] == "AutoencoderKLWan",  # as diffusers runs it beside a bf16 denoiser
        )
        warnings = placement.warnings
        if placement.precision == "fp16" and description["upcast"]:
            warnings += ("this VAE asks not to be run in fp16, where it may overflow",)
        storage = storage_dtype(self.dtype) or torch.float16
        posterior = self.posterior if rule.gaussian else "none"
        with_std = posterior == "moments"
        tiled = description["tiled"] if self.tiling is None else bool(self.tiling)
        if tiled and not rule.tiles:
            raise InputError(f"{self.name}: this {description['kind']} cannot encode in tiles. Turn tiling off.")
        # Video models may cut a clip up in time even when tiling is off.
        cutting = {name: value for name, value in description["cutting"].items() if tiled or "frame" in name}
        normalisation = Normalisation(rule.shift, rule.scale, rule.fold, rule.channel_last)
        columns = {MAIN: ColumnSpec("latents", normalisation)}
        if with_std:
            columns["std"] = ColumnSpec("latents_std")

        def entry_bytes(size: Size, frames: int, caption: str) -> int:
            width, height = rule.size if rule.stretches and rule.size else size
            cells = width * height // rule.factor**2 * _latent_frames(frames, rule)
            return len(columns) * cells * rule.channels * storage.itemsize

        prepared = PreparedEncoder(
            name=self.name,
            kind="latents",
            settings={
                **description["identity"],
                "precision": placement.precision,
                "posterior": posterior,
                "normalisation": digest_of(as_json(normalisation)),
                "tiling": {"tiled": tiled, **cutting},
            },
            reads=(InputSpec(self.input, "picture"),),
            open=partial(self._open, model, rule, placement, tiled=tiled, with_std=with_std),
            columns=columns,
            entry_bytes=entry_bytes,
            storage=storage,
            codec=self.codec,
            batch=1 if self.slicing or not rule.batches else 64,
            batch_pixels=1 << 16 if environment.device.type == "cpu" else 1 << 22,
            multiple=1 if rule.stretches else rule.factor * rule.fold,
            frames=FrameRule(rule.time) if rule.time else None,
            native_size=(rule.size[0], rule.size[1]) if rule.size else None,  # the memo gives a list
            models=(model,),
            model_bytes=description["bytes"],
            device=placement.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=warnings,
        )
        return self._adapt(prepared, rule)

    @contextmanager
    def _open(
        self, model: Model, rule: VaeRule, placement: Placement, *, tiled: bool, with_std: bool
    ) -> Iterator[Encode]:
        vae = model.take()
        run_vae = _normalising(vae, rule, with_std, placement.device)

        def encode(pictures: torch.Tensor) -> Output:
            if not pictures.numel():  # a reference that these rows lack
                shape = (len(pictures), rule.channels * rule.fold**2, *pictures.shape[2:])
                return Output(dict.fromkeys((MAIN, "std") if with_std else (MAIN,), torch.empty(shape)))
            pixels = pictures.float() / 255 if rule.unit_pixels else pictures.float() / 127.5 - 1
            return Output(self._encode_pixels(run_vae, pixels.to(placement.dtype), rule))

        # Eval mode also turns off the noise that an RAE adds in training.
        with _tiling(vae, tiled), borrowed(vae, placement.device, placement.dtype, unused=("decoder.",)):
            yield encode

    # A pipeline's latents and conditions override these three.

    def _rule(self, description: Description) -> VaeRule:
        return VaeRule(**description["rule"])

    def _adapt(self, prepared: PreparedEncoder, rule: VaeRule) -> PreparedEncoder:
        return prepared

    def _encode_pixels(self, run_vae: RunVae, pixels: torch.Tensor, rule: VaeRule) -> Fields:
        """`pixels` run from -1 to 1, unless the rule has `unit_pixels`."""
        if rule.time or pixels.ndim == 4:
            return run_vae(pixels)
        return per_frame(run_vae, pixels, axis=2)


def vae_of(given: Any) -> Any:
    """`given`, or its VAE if it names a whole pipeline."""
    refuse_bare_file(given)
    location = as_location(given)
    if location and not location.subfolder and (location.settings() / "model_index.json").exists():
        return location.inside("vae")
    return given


@contextmanager
def _tiling(vae: Any, tiled: bool) -> Iterator[None]:
    if tiled == getattr(vae, "use_tiling", False):
        yield
        return
    vae.use_tiling = tiled
    try:
        yield
    finally:
        vae.use_tiling = not tiled


def _latent_frames(frames: int, rule: VaeRule) -> int:
    return (frames - 1) // (rule.time or 1) + 1


def _normalising(vae: Any, rule: VaeRule, with_std: bool, device: torch.device) -> RunVae:
    """The VAE's `encode`, with its results as the denoiser takes them."""
    by_channel = (-1, 1, 1, 1) if rule.time else (-1, 1, 1)
    shift = torch.tensor(rule.shift).view(by_channel).to(device)
    scale = torch.tensor(rule.scale).view(by_channel).to(device)

    def shaped(raw: torch.Tensor) -> torch.Tensor:
        if rule.frame_axis:
            raw = raw[:, :, 0]
        if rule.fold == 1:
            return raw.float()
        folded = functional.pixel_unshuffle(raw.float(), rule.fold)
        if rule.channel_last:
            return torch.unflatten(folded, 1, (rule.channels, -1)).transpose(1, 2).flatten(1, 2)
        return folded

    def run_vae(pixels: torch.Tensor) -> Fields:
        if len(pixels) > 1 and not rule.batches:
            rows = [run_vae(row) for row in torch.split(pixels, 1)]
            return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        result = vae.encode(pixels[:, :, None] if rule.frame_axis else pixels)
        mean = result.latent_dist.mean if rule.gaussian else result[0]  # `latent` or `latents`, by class
        fields = {MAIN: (shaped(mean) - shift) * scale}
        if rule.time and fields[MAIN].shape[2] != _latent_frames(pixels.shape[2], rule):
            raise EncoderError(f"This VAE loses frames of a clip of {pixels.shape[2]}. Choose another count.")
        if with_std:
            fields["std"] = (shaped(result.latent_dist.logvar) / 2).exp() * scale.abs()
        return fields

    return run_vae
