"""VAE latents."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch

from prebake.encoders.base import Encode, Encoder, Output, Prepared, Read, Setup, Traits
from prebake.encoders.borrow import borrowed
from prebake.encoders.hub import Location, read_json
from prebake.encoders.identity import config_digest, weights_digest
from prebake.encoders.model import Model, as_location, load_pretrained, model_bytes, quiet
from prebake.encoders.precision import PRECISIONS, check_precision, settle_precision, storage_dtype
from prebake.errors import InputError, one_of
from prebake.media.sizing import Size
from prebake.store.schema import Normalisation
from prebake.store.shard import MAIN


@dataclass(frozen=True)
class Latents(Encoder):
    """A VAE's posterior mean, normalised as its denoiser expects, and its std unless `posterior="mean"`."""

    vae: Any
    posterior: str = "moments"
    _: KW_ONLY
    name: str = "latents"
    input: str = "image"
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    _native_size: Size | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("posterior", self.posterior, ("moments", "mean"))
        check_precision(self.precision, self.dtype)

    def _prepare(self, setup: Setup) -> Prepared:
        model = Model(_vae_of(self.vae), _load)
        facts = model.facts(setup.memo, "latents 1", _inspect)
        precision = settle_precision(self.precision, self.name, model.loaded_dtype, setup, not facts["upcast"])
        storage = storage_dtype(self.dtype) or torch.float16
        dtype, moments, factor = PRECISIONS[precision], self.posterior == "moments", facts["factor"]
        normalisation = Normalisation(facts["shift"], facts["scale"])

        @contextmanager
        def open() -> Iterator[Encode]:
            vae = model.take()
            shift, scale = (torch.tensor(facts[key]).view(-1, 1, 1).to(setup.device) for key in ("shift", "scale"))

            def encode(pictures: torch.Tensor) -> Output:
                posterior = vae.encode((pictures.float() / 127.5 - 1).to(dtype)).latent_dist
                fields = {MAIN: (posterior.mean.float() - shift) * scale}
                if moments:
                    fields["std"] = (posterior.logvar.float() / 2).exp() * scale.abs()
                return Output(fields)

            with borrowed(vae, setup.device, dtype, unused=("decoder.",)):
                yield encode

        cell_bytes = facts["channels"] * storage.itemsize * (1 + moments)
        overflows = precision == "fp16" and facts["upcast"]
        return Prepared(
            self.name,
            "latents",
            {**facts["identity"], "precision": precision, "posterior": self.posterior},
            (Read(self.input, "picture"),),
            open,
            {MAIN: Traits("latents", normalisation), "std": Traits("latents_std")},
            entry_bytes=lambda size, _: size[0] * size[1] // factor**2 * cell_bytes,
            storage=storage,
            batch_pixels=1 << 16 if setup.device.type == "cpu" else 1 << 22,
            multiple=factor,
            native_size=self._native_size or (facts["size"], facts["size"]),
            model_bytes=facts["bytes"],
            origin=model.label,
            warnings=("this VAE asks not to be run in fp16, where it may overflow",) if overflows else (),
        )


def _vae_of(given: Any) -> Any:
    location = as_location(given)
    if location and not location.subfolder and (location.settings() / "model_index.json").exists():
        return Location(location.name, "vae")
    return given


def _unsupported(kind: object) -> InputError:
    return InputError(f"Latents takes diffusers' AutoencoderKL, not {kind}. For another, use encoders.Function.")


def _load(folder: Path, variant: str | None) -> Any:
    kind = read_json(folder / "config.json").get("_class_name")
    if kind != "AutoencoderKL":
        raise _unsupported(kind or f"what {folder} holds")
    with quiet("diffusers") as diffusers:
        return load_pretrained(diffusers.AutoencoderKL, folder, variant)


def _inspect(vae: Any) -> dict[str, Any]:
    if "AutoencoderKL" not in [kind.__name__ for kind in type(vae).__mro__]:
        raise _unsupported(type(vae).__name__)
    config = vae.config
    shift, scale = [config.shift_factor or 0.0], [config.scaling_factor]
    if config.latents_mean is not None and config.latents_std is not None:
        shift, scale = list(config.latents_mean), [config.scaling_factor / std for std in config.latents_std]
    tiling = [vae.tile_sample_min_size, vae.tile_latent_min_size, vae.tile_overlap_factor]
    return {
        "identity": {
            "weights": weights_digest(vae),
            "config": config_digest(vae),
            "tiling": tiling if vae.use_tiling else None,
        },
        "shift": shift,
        "scale": scale,
        "channels": config.latent_channels,
        "factor": 2 ** (len(config.block_out_channels) - 1),
        "size": config.sample_size if isinstance(config.sample_size, int) else config.sample_size[0],
        "upcast": bool(config.force_upcast),
        "bytes": model_bytes(vae),
    }
