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
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Description, Model, load_pretrained, quiet
from prebake.encoders.models.precision import check_precision, choose_placement, storage_dtype
from prebake.encoders.models.weights import borrowed, model_bytes
from prebake.encoders.views import per_frame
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

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        model = Model(self.model, _load)
        description = model.describe(environment.memo, "features 2", _inspect)
        grid = _PatchGrid(description["patch"], self._fixed_size(description))
        layers = description["layers"]
        if not -layers - 1 <= self.layer <= layers:
            raise InputError(f"{self.name}: layer is {self.layer}, but the model has {layers} layers.")
        preprocessor = _preprocessor_settings(model)
        mean, std = self._statistics(preprocessor, description["type"])
        placement = choose_placement(self.precision, self.name, {model: description}, environment)
        storage = storage_dtype(self.dtype) or torch.float16

        @contextmanager
        def open() -> Iterator[Encode]:
            network = _vision_tower(model.take())
            pixel_mean = torch.tensor(mean).view(3, 1, 1).to(placement.device) * 255
            pixel_std = torch.tensor(std).view(3, 1, 1).to(placement.device) * 255

            def encode_pictures(pictures: torch.Tensor) -> dict[str, torch.Tensor]:
                pixels = (grid.resize(pictures) - pixel_mean) / pixel_std
                states, pooled = self._run(network, description["type"], pixels.to(placement.dtype))
                # The class token and any registers come first.
                patches = grid.count((pictures.shape[3], pictures.shape[2]))
                return {MAIN: states[:, -patches:], "pooled": pooled}

            def encode(batch: torch.Tensor) -> Output:
                if batch.ndim == 4:
                    return Output(encode_pictures(batch))
                return Output(per_frame(encode_pictures, batch, axis=1))

            with borrowed(network, placement.device, placement.dtype):
                yield encode

        def entry_bytes(size: Size, frames: int, caption: str) -> int:
            return int(frames * (grid.count(size) + 1) * description["width"] * storage.itemsize)

        crop = preprocessor.get("crop_size") or description["size"]
        return PreparedEncoder(
            name=self.name,
            kind="features",
            settings={
                **description["identity"],
                "precision": placement.precision,
                "size": grid.fixed_size,
                "layer": self.layer,
                "mean": mean,
                "std": std,
            },
            reads=(InputSpec(self.input, "picture"),),
            open=open,
            traits={MAIN: ColumnSpec("features"), "pooled": ColumnSpec("features_pooled")},
            entry_bytes=entry_bytes,
            storage=storage,
            batch=8 if environment.device.type == "cpu" else 128,
            native_size=(crop["width"], crop["height"]) if isinstance(crop, dict) else (crop, crop),
            models=(model,),
            model_bytes=description["bytes"],
            device=placement.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=placement.warnings,
        )

    def _run(self, network: Any, model_type: str, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """All the tokens of the chosen layer, and the pooled vector."""
        options = {"interpolate_pos_encoding": True} if model_type in _FIXED_SIZE else {}
        result = network(pixel_values=pixels, output_hidden_states=self.layer != -1, **options)
        states = result.last_hidden_state if self.layer == -1 else result.hidden_states[self.layer]
        if model_type == "vit":
            # ViT's pooler is untrained in most checkpoints, so its class token stands in.
            return states, result.last_hidden_state[:, 0]
        return states, result.get("image_embeds", result.get("pooler_output"))

    def _fixed_size(self, description: Description) -> Size | None:
        size = parse_size(self.size)
        if isinstance(size, tuple):
            patch = description["patch"]
            if size[0] % patch or size[1] % patch:
                raise InputError(f"{self.name}: size must be a multiple of the model's patch, {patch}.")
            return size
        if description["type"] in _FIXED_SIZE:
            return description["size"], description["size"]
        return None

    def _statistics(self, preprocessor: dict[str, Any], model_type: str) -> tuple[list[float], list[float]]:
        """The pixels' mean and std: the caller's, or else the preprocessor's, or else those usual for the type."""
        if preprocessor.get("do_normalize", True):
            usual_mean, usual_std = _STATISTICS[model_type]
            mean = preprocessor.get("image_mean", usual_mean)
            std = preprocessor.get("image_std", usual_std)
        else:
            mean, std = (0, 0, 0), (1, 1, 1)
        if self.mean is not None:
            mean = self.mean
        if self.std is not None:
            std = self.std
        return [float(value) for value in mean], [float(value) for value in std]


@dataclass(frozen=True)
class _PatchGrid:
    """The size at which the model sees a picture: `fixed_size`, or else the nearest of whole patches."""

    patch: int
    fixed_size: Size | None

    def fit(self, size: Size) -> Size:
        if self.fixed_size:
            return self.fixed_size
        columns, rows = (max(1, round(side / self.patch)) for side in size)
        return columns * self.patch, rows * self.patch

    def count(self, size: Size) -> int:
        width, height = self.fit(size)
        return width * height // self.patch**2

    def resize(self, pictures: torch.Tensor) -> torch.Tensor:
        """As floats from 0 to 255."""
        pixels = pictures.float()
        width, height = self.fit((pixels.shape[3], pixels.shape[2]))
        if pixels.shape[2:] != (height, width):
            pixels = functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        return pixels.clamp(0, 255)


def _preprocessor_settings(model: Model) -> dict[str, Any]:
    """As plain JSON: the preprocessors' classes would want torchvision."""
    if model.location:
        return read_json(model.folder / "preprocessor_config.json")
    if origin := model.take().config.name_or_path:
        with suppress(NotFoundError):
            return read_json(Location(origin).settings() / "preprocessor_config.json")
    return {}


def _load(folder: Path, variant: str | None) -> Any:
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    if model_type != "clip" and model_type not in _STATISTICS:
        raise _unsupported(model_type or f"what {folder} holds")
    with quiet("transformers") as transformers:
        if not model_type.startswith("clip"):
            return load_pretrained(transformers.AutoModel, folder, variant, trust_remote_code=False)
        if "CLIPVisionModelWithProjection" in (config.get("architectures") or ()):
            return load_pretrained(transformers.CLIPVisionModelWithProjection, folder, variant)
        return load_pretrained(transformers.CLIPVisionModel, folder, variant)


def _vision_tower(model: Any) -> Any:
    """The part of a whole model that reads pictures."""
    model_type = getattr(model.config, "model_type", type(model).__name__)
    if model_type == "clip":
        return model.vision_model
    if model_type not in _STATISTICS:
        raise _unsupported(model_type)
    return model if model_type == "clip_vision_model" else model.base_model


def _inspect(model: Any) -> Description:
    tower = _vision_tower(model)
    config = tower.config
    return {
        "identity": model_identity(tower, skip=("pooler.",)),
        "type": config.model_type,
        "patch": config.patch_size,
        "size": config.image_size,
        "layers": config.num_hidden_layers,
        "width": config.hidden_size,
        "bytes": model_bytes(tower),
    }


def _unsupported(found: object) -> InputError:
    return InputError(
        f"Features takes DINOv2, DINOv3, ViT and CLIP vision models, not {found}. For another, use encoders.Function."
    )
