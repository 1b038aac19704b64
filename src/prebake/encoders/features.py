"""Patch tokens of a vision transformer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.finding import Location, read_json
from prebake.encoders.models.identity import config_digest, weights_digest
from prebake.encoders.models.loading import Model, load_pretrained, model_bytes, quiet
from prebake.encoders.models.precision import check_precision, settle_compute, storage_dtype
from prebake.encoders.models.weights import borrowed, framewise
from prebake.errors import InputError, NotFoundError
from prebake.media.sizing import Size, parse_size
from prebake.store.format.shard import MAIN

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Each type's usual pixel mean and std, for a model that comes without its preprocessor's file.
_STATISTICS = {
    "dinov2": _IMAGENET,
    "dinov2_with_registers": _IMAGENET,
    "dinov3_vit": _IMAGENET,
    "vit": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "clip_vision_model": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
}
_FIXED_SIZE = ("vit", "clip_vision_model")


@dataclass(frozen=True)
class Features(Encoder):
    """Patch tokens (N, D) in row-major order, and a pooled vector, from DINO, ViT or CLIP's vision tower.

    The crop that the other encoders see is resized to `size`, by default the nearest that the model takes.
    `layer` indexes the hidden states; -1 is the model's own output. `mean` and `std` replace the model's.
    """

    model: Any
    size: int | Size | None = None
    layer: int = -1
    _: KW_ONLY
    name: str = "features"
    input: str = "image"
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_precision(self.precision, self.dtype)
        if self.size is not None and not isinstance(parse_size(self.size), tuple):
            raise InputError(f"The size of Features must be a number or (width, height), not {self.size!r}.")
        if any(values is not None and len(values) != 3 for values in (self.mean, self.std)):
            raise InputError("mean and std must each have three values.")

    def _prepare(self, setup: Environment) -> PreparedEncoder:
        model = Model(self.model, _load)
        facts = model.facts(setup.memo, "features 2", _inspect)
        patch, fixed = facts["patch"], self._fixed_size(facts)
        if not -facts["layers"] - 1 <= self.layer <= facts["layers"]:
            raise InputError(f"{self.name}: layer is {self.layer}, but the model has {facts['layers']} layers.")
        processor = _processor(model)
        mean, std = self._statistics(processor, facts["type"])
        compute = settle_compute(self.precision, self.name, {model: facts}, setup)
        storage = storage_dtype(self.dtype) or torch.float16
        options = {"interpolate_pos_encoding": True} if facts["type"] in _FIXED_SIZE else {}

        def fit(size: Size) -> Size:
            return fixed or (max(1, round(size[0] / patch)) * patch, max(1, round(size[1] / patch)) * patch)

        def tokens(size: Size) -> int:
            return int(fit(size)[0] * fit(size)[1] // patch**2)

        @contextmanager
        def open() -> Iterator[Encode]:
            network = _tower_of(model.take())
            centre, spread = (torch.tensor(each).view(3, 1, 1).to(compute.device) * 255 for each in (mean, std))

            def encode(pictures: torch.Tensor) -> dict[str, torch.Tensor]:
                size, pixels = (pictures.shape[3], pictures.shape[2]), pictures.float()
                if fit(size) != size:
                    pixels = functional.interpolate(pixels, fit(size)[::-1], mode="bicubic", antialias=True)
                pixels = ((pixels.clamp(0, 255) - centre) / spread).to(compute.dtype)
                result = network(pixel_values=pixels, output_hidden_states=self.layer != -1, **options)
                states = result.last_hidden_state if self.layer == -1 else result.hidden_states[self.layer]
                # ViT's pooler is untrained in most checkpoints, so its class token stands in.
                pooled = result.last_hidden_state[:, 0]
                if facts["type"] != "vit":
                    pooled = result.get("image_embeds", result.get("pooler_output"))
                return {MAIN: states[:, -tokens(size) :], "pooled": pooled}

            with borrowed(network, compute.device, compute.dtype):
                yield lambda pictures: Output(
                    encode(pictures) if pictures.ndim == 4 else framewise(encode, pictures, 1)
                )

        own = processor.get("crop_size") or facts["size"]
        settings = {"precision": compute.precision, "size": fixed, "layer": self.layer, "mean": mean, "std": std}
        return PreparedEncoder(
            self.name,
            "features",
            facts["identity"] | settings,
            (InputSpec(self.input, "picture"),),
            open,
            {MAIN: ColumnSpec("features"), "pooled": ColumnSpec("features_pooled")},
            entry_bytes=lambda size, frames, _: frames * (tokens(size) + 1) * facts["width"] * storage.itemsize,
            storage=storage,
            batch=8 if setup.device.type == "cpu" else 128,
            native_size=(own["width"], own["height"]) if isinstance(own, dict) else (own, own),
            models=(model,),
            model_bytes=facts["bytes"],
            device=compute.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=compute.warnings,
        )

    def _fixed_size(self, facts: dict[str, Any]) -> Size | None:
        size = parse_size(self.size)
        if not isinstance(size, tuple):
            return (facts["size"], facts["size"]) if facts["type"] in _FIXED_SIZE else None
        if size[0] % facts["patch"] or size[1] % facts["patch"]:
            raise InputError(f"{self.name}: size must be a multiple of the model's patch, {facts['patch']}.")
        return size

    def _statistics(self, processor: dict[str, Any], kind: str) -> tuple[list[float], list[float]]:
        mean, std = _STATISTICS[kind] if processor.get("do_normalize", True) else ((0,) * 3, (1,) * 3)
        if processor.get("do_normalize", True):
            mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
        chosen = mean if self.mean is None else self.mean, std if self.std is None else self.std
        return [float(value) for value in chosen[0]], [float(value) for value in chosen[1]]


def _processor(model: Model) -> dict[str, Any]:
    """The preprocessor's settings, as plain JSON: its classes would want torchvision."""
    if model.location:
        return read_json(model.folder / "preprocessor_config.json")
    if origin := model.take().config.name_or_path:
        with suppress(NotFoundError):
            return read_json(Location(origin).settings() / "preprocessor_config.json")
    return {}


def _unsupported(kind: object) -> InputError:
    return InputError(
        f"Features takes DINOv2, DINOv3, ViT and CLIP vision models, not {kind}. For another, use encoders.Function."
    )


def _load(folder: Path, variant: str | None) -> Any:
    config = read_json(folder / "config.json")
    kind = config.get("model_type")
    if kind != "clip" and kind not in _STATISTICS:
        raise _unsupported(kind or f"what {folder} holds")
    with quiet("transformers") as transformers:
        if not kind.startswith("clip"):
            return load_pretrained(transformers.AutoModel, folder, variant, trust_remote_code=False)
        projected = "CLIPVisionModelWithProjection" in (config.get("architectures") or ())
        tower = transformers.CLIPVisionModelWithProjection if projected else transformers.CLIPVisionModel
        return load_pretrained(tower, folder, variant)


def _tower_of(model: Any) -> Any:
    kind = getattr(model.config, "model_type", type(model).__name__)
    if kind == "clip":
        return model.vision_model
    if kind not in _STATISTICS:
        raise _unsupported(kind)
    return model if kind == "clip_vision_model" else model.base_model


def _inspect(model: Any) -> dict[str, Any]:
    model = _tower_of(model)
    config = model.config
    return {
        "identity": {"weights": weights_digest(model, skip=("pooler.",)), "config": config_digest(model)},
        "type": config.model_type,
        "patch": config.patch_size,
        "size": config.image_size,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "bytes": model_bytes(model),
    }
