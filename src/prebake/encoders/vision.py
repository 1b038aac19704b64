"""What each kind of vision model needs around its forward pass. Every size comes from the loaded model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from prebake.encoders.models.finding import as_location, read_json
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Description, Model, load_pretrained, quiet, unwrapped
from prebake.encoders.models.weights import model_bytes
from prebake.encoders.timm_models import TimmModel, import_timm, is_timm_config, is_timm_model, load_timm
from prebake.errors import InputError

OUTPUT = -1  # the layer that stands for the model's own output

Statistics: TypeAlias = tuple[Sequence[float], Sequence[float]]  # the pixels' mean and std
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Seen(NamedTuple):
    """What a model makes of a batch. The states have only the patches' tokens, in row-major order."""

    output: torch.Tensor
    hidden: Sequence[torch.Tensor]  # empty unless they were asked for
    pooled: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The pictures that a model takes, and the shapes that it gives."""

    size: Sequence[int]  # its own (width, height)
    patch: int  # which another size must be a multiple of
    hidden: Sequence[tuple[float, int]]  # of each hidden state: the side of a token in pixels, and its width
    output: tuple[float, int]
    pooled: int
    other_sizes: str | None = None  # if it takes only its own size, the advice to one who wants another
    tubelet: int | None = None  # frames for each token, in a video model
    frames: int | None = None  # that a video model was trained on


@dataclass(frozen=True, kw_only=True)
class VisionKind:
    measure: Callable[[Any], Geometry]
    run: Callable[[Any, torch.Tensor, bool], Seen]  # takes the network, pixels and whether hidden states are wanted
    statistics: Statistics  # for a model that comes without its preprocessor's file
    preprocessor: str = "preprocessor_config.json"
    # The size that it gets by default: the crop's, its own, or the crop's shape in its own number of patches.
    sees: Literal["crop", "own", "patches"] = "crop"
    unused: tuple[str, ...] = ()  # how the names of weights that never run begin


def _transformer_geometry(config: Any, side: int, **more: Any) -> Geometry:
    state = config.patch_size, config.hidden_size
    return Geometry(
        size=(side, side),
        patch=config.patch_size,
        hidden=[state] * (config.num_hidden_layers + 1),
        output=state,
        pooled=config.hidden_size,
        **more,
    )


def _measure_vit(network: Any) -> Geometry:
    return _transformer_geometry(network.config, network.config.image_size)


def _measure_naflex(network: Any) -> Geometry:
    config = network.config
    return _transformer_geometry(config, round(config.num_patches**0.5) * config.patch_size)


def _measure_vjepa(network: Any) -> Geometry:
    config = network.config
    return _transformer_geometry(
        config,
        config.crop_size,
        # It works out each token's place from crop_size, and would run on another size with the places wrong.
        other_sizes="For another square, load the model with that crop_size and pass the object.",
        tubelet=config.tubelet_size,
        frames=config.frames_per_clip,
    )


def _measure_resnet(network: Any) -> Geometry:
    config = network.config
    first = 8 if config.downsample_in_first_stage else 4
    stages = [(first * 2**stage, width) for stage, width in enumerate(config.hidden_sizes)]
    stride, width = stages[-1]
    return Geometry(
        size=(224, 224), patch=stride, hidden=[(4, config.embedding_size), *stages], output=stages[-1], pooled=width
    )


def _measure_timm(network: TimmModel) -> Geometry:
    width, height = network.size
    output, hidden, pooled = network.on_blank_picture()

    def state(tokens: torch.Tensor) -> tuple[float, int]:
        return (width * height / tokens.shape[1]) ** 0.5, tokens.shape[2]

    advice = "For another, make the model with timm.create_model(..., img_size=...) and pass the object."
    return Geometry(
        size=(width, height),
        patch=1,
        hidden=[state(tokens) for tokens in hidden],
        output=state(output),
        pooled=pooled.shape[1],
        other_sizes=None if network.takes_any_size else advice,
    )


def _patches_alone(network: Any, pixels: torch.Tensor, result: Any, pooled: torch.Tensor) -> Seen:
    """The class token and any registers come first."""
    patch = network.config.patch_size
    count = (pixels.shape[2] // patch) * (pixels.shape[3] // patch)
    hidden = [state[:, -count:] for state in result.hidden_states or ()]
    return Seen(result.last_hidden_state[:, -count:], hidden, pooled)


def _run_dino(network: Any, pixels: torch.Tensor, hidden: bool) -> Seen:
    result = network(pixel_values=pixels, output_hidden_states=hidden)
    return _patches_alone(network, pixels, result, result.pooler_output)


def _run_vit(network: Any, pixels: torch.Tensor, hidden: bool) -> Seen:
    result = network(pixel_values=pixels, output_hidden_states=hidden, interpolate_pos_encoding=True)
    # ViT's pooler is untrained in most checkpoints, so its class token stands in.
    return _patches_alone(network, pixels, result, result.last_hidden_state[:, 0])


def _run_clip(network: Any, pixels: torch.Tensor, hidden: bool) -> Seen:
    result = network(pixel_values=pixels, output_hidden_states=hidden, interpolate_pos_encoding=True)
    return _patches_alone(network, pixels, result, result.get("image_embeds", result.get("pooler_output")))


def _run_siglip(network: Any, pixels: torch.Tensor, hidden: bool) -> Seen:
    result = network(pixel_values=pixels, output_hidden_states=hidden, interpolate_pos_encoding=True)
    return _patches_alone(network, pixels, result, _head_or_mean(result))


def _run_naflex(network: Any, pixels: torch.Tensor, hidden: bool) -> Seen:
    """It takes ready-cut patches with their channels last. A batch has one size, so none is padding."""
    patch = network.config.patch_size
    count, _, height, width = pixels.shape
    rows, columns = height // patch, width // patch
    cut = pixels.reshape(count, 3, rows, patch, columns, patch)
    patches = cut.permute(0, 2, 4, 3, 5, 1).reshape(count, rows * columns, -1)
    mask = torch.ones(patches.shape[:2], dtype=torch.int32, device=pixels.device)
    shapes = torch.tensor([[rows, columns]] * count, device=pixels.device)
    result = network(patches, mask, shapes, output_hidden_states=hidden)
    return _patches_alone(network, pixels, result, _head_or_mean(result))


def _head_or_mean(result: Any) -> torch.Tensor:
    """The towers of some vision-language models are saved without SigLIP's head."""
    pooled: torch.Tensor = result.last_hidden_state.mean(1) if result.pooler_output is None else result.pooler_output
    return pooled


def _run_resnet(network: Any, pixels: torch.Tensor, hidden: bool) -> Seen:
    result = network(pixel_values=pixels, output_hidden_states=hidden)
    states = [state.flatten(2).mT for state in result.hidden_states or ()]
    return Seen(result.last_hidden_state.flatten(2).mT, states, result.pooler_output.flatten(1))


def _run_vjepa(network: Any, clips: torch.Tensor, hidden: bool) -> Seen:
    """From (B, C, F, H, W) to states of (B, T, N, D)."""
    tubelet = network.config.tubelet_size
    # It would drop the frames that fill no tubelet. A video VAE, too, gives the first frame a step to itself.
    missing = -clips.shape[2] % tubelet
    clips = torch.cat([clips[:, :, :1]] * missing + [clips], 2)
    steps = clips.shape[2] // tubelet
    result = network(clips.transpose(1, 2), skip_predictor=True, output_hidden_states=hidden)
    states = [state.unflatten(1, (steps, -1)) for state in result.hidden_states or ()]
    return Seen(result.last_hidden_state.unflatten(1, (steps, -1)), states, result.last_hidden_state.mean(1))


def _run_timm(network: TimmModel, pixels: torch.Tensor, hidden: bool) -> Seen:
    return Seen(*network(pixels, hidden))


_DINO = VisionKind(measure=_measure_vit, run=_run_dino, statistics=_IMAGENET)
# By the `model_type` of the part that reads pictures.
KINDS = {
    "dinov2": _DINO,
    "dinov2_with_registers": _DINO,
    "dinov3_vit": _DINO,
    "vit": VisionKind(measure=_measure_vit, run=_run_vit, statistics=_HALVES, sees="own"),
    "clip_vision_model": VisionKind(measure=_measure_vit, run=_run_clip, statistics=_CLIP, sees="own"),
    "siglip_vision_model": VisionKind(measure=_measure_vit, run=_run_siglip, statistics=_HALVES, sees="own"),
    "siglip2_vision_model": VisionKind(measure=_measure_naflex, run=_run_naflex, statistics=_HALVES, sees="patches"),
    "resnet": VisionKind(measure=_measure_resnet, run=_run_resnet, statistics=_IMAGENET),
    "vjepa2": VisionKind(
        measure=_measure_vjepa,
        run=_run_vjepa,
        statistics=_IMAGENET,
        preprocessor="video_preprocessor_config.json",
        sees="own",
        unused=("predictor.",),
    ),
    "timm": VisionKind(measure=_measure_timm, run=_run_timm, statistics=_IMAGENET, sees="own"),
}
# Models that read text too, and the class of each one's vision tower.
_TOWERS = {"clip": "CLIPVisionModel", "siglip": "SiglipVisionModel", "siglip2": "Siglip2VisionModel"}


def vision_model(given: Any) -> Model:
    """One that cannot be used is refused before its weights are downloaded."""
    if location := as_location(given):
        config = read_json(location.settings() / "config.json")
        if is_timm_config(config):
            import_timm(str(location))
        elif "model_type" in config:
            _check_type(config["model_type"])
    elif is_timm_model(network := unwrapped(given)):
        given = TimmModel(network)
    return Model(given, _load)


def vision_tower(model: Any) -> Any:
    """The part of a whole model that reads pictures."""
    if isinstance(model, TimmModel):
        return model
    model_type = getattr(model.config, "model_type", type(model).__name__)
    _check_type(model_type)
    if model_type in _TOWERS:
        return model.vision_model
    # DINOv3's `base_model` is only its layers, and CLIP's leaves the projection out.
    is_tower = hasattr(model, "embeddings") or model_type.endswith("_vision_model")
    return model if is_tower else model.base_model


def inspect_vision(model: Any) -> Description:
    tower = vision_tower(model)
    is_timm = isinstance(tower, TimmModel)
    model_type = "timm" if is_timm else tower.config.model_type
    kind = KINDS[model_type]
    skipped = tower.classifier if is_timm else ("pooler.", *kind.unused)
    return {
        "identity": model_identity(tower, skip=skipped),
        "type": model_type,
        "geometry": vars(kind.measure(tower)),
        "preprocessor": tower.preprocessor if is_timm else None,  # the others keep theirs in a file
        "bytes": model_bytes(tower),
    }


def _load(folder: Path, variant: str | None) -> Any:
    config = read_json(folder / "config.json")
    if is_timm_config(config):
        return load_timm(folder, config)
    _check_type(config.get("model_type") or f"what {folder} holds")
    with quiet("transformers") as transformers:
        if class_name := _tower_class(config):
            return load_pretrained(getattr(transformers, class_name), folder, variant)
        return load_pretrained(transformers.AutoModel, folder, variant, trust_remote_code=False)


def _tower_class(config: Mapping[str, Any]) -> str | None:
    if "CLIPVisionModelWithProjection" in (config.get("architectures") or ()):
        return "CLIPVisionModelWithProjection"
    return _TOWERS.get(config["model_type"].removesuffix("_vision_model"))


def _check_type(model_type: str) -> None:
    if model_type not in KINDS and model_type not in _TOWERS:
        raise InputError(
            f"Features takes DINOv2, DINOv3, ViT, CLIP, SigLIP, SigLIP2, ResNet, V-JEPA 2 and timm models, "
            f"not {model_type}. For another, use encoders.Module."
        )
