"""Patch tokens and a pooled vector from a vision model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

import torch
from torch.nn import functional

from prebake.encoders.base import (
    ColumnSpec,
    Encode,
    Encoder,
    Environment,
    FrameRule,
    Output,
    PreparedEncoder,
)
from prebake.encoders.models.finding import Location, read_json
from prebake.encoders.models.loading import Model
from prebake.encoders.models.precision import check_precision, choose_placement, storage_dtype
from prebake.encoders.models.weights import borrowed
from prebake.encoders.views import per_frame
from prebake.encoders.vision import KINDS, OUTPUT, Geometry, VisionKind, inspect_vision, vision_model, vision_tower
from prebake.errors import InputError, NotFoundError
from prebake.media.sizing import Size, parse_size
from prebake.store.format.shard import MAIN


@dataclass(frozen=True)
class Features(Encoder):
    """Patch tokens (N, D) in row-major order, and a pooled vector, from DINO, CLIP, SigLIP, a ResNet and others.

    The crop that the other encoders see is resized to `size`, by default one that the model takes. `layer` indexes
    the hidden states; -1 is the model's own output. Of a list of layers, -1 is `features` and 4 is `features_layer4`.
    `tokens=False` stores only `features_pooled`. `mean` and `std` replace the model's.
    `codec="int8"` stores 8 bits a value.
    """

    model: Any
    size: int | Size | None = None
    layer: int | Sequence[int] = -1
    _: KW_ONLY
    name: str = "features"
    input: str = "image"
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    tokens: bool = True
    codec: str = "raw"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_precision(self.precision, self.dtype, self.codec)
        if self.size is not None and not isinstance(parse_size(self.size), tuple):
            raise InputError(f"The size of Features must be a number or (width, height), not {self.size!r}.")
        if any(values is not None and len(values) != 3 for values in (self.mean, self.std)):
            raise InputError("mean and std must each have three values.")
        if self._layers() != [OUTPUT] and not self.tokens:
            raise InputError("A layer chooses patch tokens, and only the pooled vector is stored. Leave one out.")

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        model = vision_model(self.model)
        description = model.describe(environment.memo, "features 3", inspect_vision)
        kind, geometry = KINDS[description["type"]], Geometry(**description["geometry"])
        preprocessor = description["preprocessor"]
        if preprocessor is None:
            preprocessor = _preprocessor_settings(model, kind.preprocessor)
        grid = self._grid(kind, geometry, preprocessor)
        fields = self._token_fields(geometry)
        mean, std = self._statistics(preprocessor, kind)
        placement = choose_placement(self.precision, self.name, {model: description}, environment)
        storage = storage_dtype(self.dtype) or torch.float16

        @contextmanager
        def open() -> Iterator[Encode]:
            network = vision_tower(model.take())
            pixel_mean = torch.tensor(mean).view(3, 1, 1).to(placement.device) * 255
            pixel_std = torch.tensor(std).view(3, 1, 1).to(placement.device) * 255

            def normalised(pictures: torch.Tensor) -> torch.Tensor:
                return ((grid.resize(pictures) - pixel_mean) / pixel_std).to(placement.dtype)

            def run(pixels: torch.Tensor) -> dict[str, torch.Tensor]:
                seen = kind.run(network, pixels, any(layer != OUTPUT for layer in fields.values()))
                states = {field: _of_layer(layer, seen.output, seen.hidden) for field, layer in fields.items()}
                return {**states, "pooled": seen.pooled}

            def encode(batch: torch.Tensor) -> Output:
                if geometry.tubelet:
                    frames = batch.unbind(2) if batch.ndim == 5 else [batch]
                    return Output(run(torch.stack([normalised(frame) for frame in frames], 2)))
                if batch.ndim == 4:
                    return Output(run(normalised(batch)))
                return Output(per_frame(lambda frame: run(normalised(frame)), batch, axis=1))

            with borrowed(network, placement.device, placement.dtype, kind.unused):
                yield encode

        def entry_bytes(size: Size, frames: int, caption: str) -> int:
            return _entry_values(geometry, list(fields.values()), grid.fit(size), frames) * storage.itemsize

        layers = self._layers()
        settings = {
            **description["identity"],
            "precision": placement.precision,
            "size": grid.fixed_size,
            "layer": layers if len(layers) > 1 else layers[0],
            "mean": mean,
            "std": std,
        }
        if grid.most_patches:
            settings["patches"] = grid.most_patches
        if not self.tokens:
            settings["tokens"] = False
        batch = 8 if environment.device.type == "cpu" else 128
        return PreparedEncoder(
            name=self.name,
            kind="features",
            settings=settings,
            reads=self._reads,
            open=open,
            columns={**dict.fromkeys(fields, ColumnSpec("features")), "pooled": ColumnSpec("features_pooled")},
            entry_bytes=entry_bytes,
            storage=storage,
            codec=self.codec,
            batch=max(1, batch // 32) if geometry.tubelet else batch,
            frames=FrameRule(1, usual=geometry.frames) if geometry.tubelet else None,
            native_size=_native_size(preprocessor, geometry),
            models=(model,),
            model_bytes=description["bytes"],
            device=placement.device,
            origin=model.label,
            folder=model.own_folder,
            warnings=placement.warnings,
        )

    def _layers(self) -> list[int]:
        """In order, and the model's own output last, so that the order given changes no key."""
        given: Any = self.layer if isinstance(self.layer, list | tuple | range) else [self.layer]
        if not given or not all(isinstance(layer, Integral) for layer in given):
            raise InputError(f"layer must be a whole number or a list of them, not {self.layer!r}.")
        return sorted(set(map(int, given)), key=lambda layer: (layer < 0, layer))

    def _token_fields(self, geometry: Geometry) -> dict[str, int]:
        """The layer that each field holds."""
        layers, count = self._layers(), len(geometry.hidden)
        for layer in layers:
            if layer != OUTPUT and not -count <= layer < count:
                has = f"has the layers 0 to {count - 1}" if count else "gives only its own output, which is -1"
                raise InputError(f"{self.name}: layer is {layer}, but the model {has}.")
        if not self.tokens:
            return {}
        if len(layers) == 1:
            return {MAIN: layers[0]}
        return {MAIN if layer == OUTPUT else f"layer{layer}": layer for layer in layers}

    def _grid(self, kind: VisionKind, geometry: Geometry, preprocessor: dict[str, Any]) -> "_PatchGrid":
        patch, own = geometry.patch, (geometry.size[0], geometry.size[1])
        size = parse_size(self.size)
        if isinstance(size, tuple):
            if size != own and geometry.other_sizes:
                raise InputError(f"{self.name}: the model takes only {own[0]}x{own[1]}. {geometry.other_sizes}")
            # Its own size need not be one: SigLIP has patches of 14 at 384.
            if size != own and (size[0] % patch or size[1] % patch):
                raise InputError(f"{self.name}: size must be a multiple of the model's patch, {patch}.")
            return _PatchGrid(patch, fixed_size=size)
        if kind.sees == "patches":
            return _PatchGrid(patch, most_patches=preprocessor.get("max_num_patches") or own[0] * own[1] // patch**2)
        return _PatchGrid(patch, fixed_size=own if kind.sees == "own" else None)

    def _statistics(self, preprocessor: dict[str, Any], kind: VisionKind) -> tuple[list[float], list[float]]:
        """The pixels' mean and std: the caller's, or else the preprocessor's, or else those usual for the kind."""
        if preprocessor.get("do_normalize", True):
            usual_mean, usual_std = kind.statistics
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
    """The size at which the model sees a picture. With neither option, it is the nearest of whole patches."""

    patch: int
    fixed_size: Size | None = None
    most_patches: int | None = None

    def fit(self, size: Size) -> Size:
        if self.fixed_size:
            return self.fixed_size
        if self.most_patches:
            columns, rows = _largest_grid(size, self.most_patches)
        else:
            columns, rows = (max(1, round(side / self.patch)) for side in size)
        return columns * self.patch, rows * self.patch

    def resize(self, pictures: torch.Tensor) -> torch.Tensor:
        """As floats from 0 to 255."""
        pixels = pictures.float()
        width, height = self.fit((pixels.shape[3], pixels.shape[2]))
        if pixels.shape[2:] != (height, width):
            pixels = functional.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        return pixels.clamp(0, 255)


def _largest_grid(size: Size, most: int) -> tuple[int, int]:
    """As NaFlex's processor chooses: the picture at its largest, with each side rounded up to whole patches."""
    width, height = size
    grids = []
    for count in range(1, most + 1):
        grids += [(count, math.ceil(count * height / width)), (math.ceil(count * width / height), count)]
    return max((grid for grid in grids if math.prod(grid) <= most), key=math.prod)


def _of_layer(layer: int, output: Any, hidden: Sequence[Any]) -> Any:
    return output if layer == OUTPUT else hidden[layer]


def _entry_values(geometry: Geometry, layers: Sequence[int], size: Size, frames: int) -> int:
    of_tokens = 0
    for layer in layers:
        stride, width = _of_layer(layer, geometry.output, geometry.hidden)
        of_tokens += round(size[0] / stride) * round(size[1] / stride) * width
    if geometry.tubelet:
        return math.ceil(frames / geometry.tubelet) * of_tokens + geometry.pooled
    return frames * (of_tokens + geometry.pooled)


def _native_size(preprocessor: dict[str, Any], geometry: Geometry) -> Size:
    crop = preprocessor.get("crop_size")
    if not crop:
        return geometry.size[0], geometry.size[1]
    return (crop["width"], crop["height"]) if isinstance(crop, dict) else (crop, crop)


def _preprocessor_settings(model: Model, file: str) -> dict[str, Any]:
    """As plain JSON: the preprocessors' classes would want torchvision."""
    if model.location:
        return read_json(model.folder / file)
    if origin := model.take().config.name_or_path:
        with suppress(NotFoundError):
            return read_json(Location(origin).settings() / file)
    return {}
