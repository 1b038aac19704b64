"""Making a model from its config and the weights that a file holds. No weight is ever left random."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from prebake.encoders.files.autoencoders import in_diffusers_names
from prebake.encoders.files.held import Held, Source
from prebake.encoders.files.networks import LANGUAGE_MODELS, VISION_PARTS, bare_name, layer_of
from prebake.encoders.files.packing import Packing, is_about_packing
from prebake.encoders.files.stored import WeightsFile
from prebake.encoders.models.identity import PACKED_AS
from prebake.encoders.models.progress import megabytes
from prebake.errors import InputError, import_extra, listed

DEPTH = "_prebake_depth"  # set on a model that lacks its last layers or final norm: the layers it has, and all
_PROJECTIONS = ("text_projection.weight", "visual_projection.weight")


def build_vae(file: WeightsFile, held: Held, model_class: Any, config: Mapping[str, Any]) -> Any:
    """In fp32, as diffusers loads a folder."""
    packing = Packing(file, held.names)
    packing.check()
    with _without_weights():
        vae = model_class.from_config(dict(config))
    weights = {}
    for name, source in held.sources.items():
        if not is_about_packing(name):
            weight = packing.floats(source.name, torch.float32)
            weights[name] = weight.float() if weight.is_floating_point() else weight
    weights = in_diffusers_names(held.layout, weights, vae.config)
    wanted = vae.state_dict()
    counters = {name: count for name, count in wanted.items() if name.endswith("num_batches_tracked")}
    weights = counters | weights
    _check_fit(file.path, vae, _shapes(wanted), _shapes(weights))
    vae.load_state_dict({name: weight.contiguous() for name, weight in weights.items()}, assign=True)
    return vae.eval()


def build_network(
    file: WeightsFile,
    held: Held,
    model_class: Any,
    folder: Path,
    *,
    dtype: torch.dtype | None,
    expand: bool,
    unprojected: bool,
    sees: bool,
) -> Any:
    """Quantised weights come to `dtype`. Without `expand` they are left empty, and the model can only be described."""
    config = model_class.config_class.from_pretrained(str(folder))
    vars(config).pop("quantization_config", None)  # which is about the weights that lay beside it
    with _without_weights():
        model = model_class(config)
    weights = _identity_projection(config) if unprojected else {}
    unused = ("lm_head",) if sees else ("lm_head", *VISION_PARTS)
    sources = _needed(file, held, model, unused, implied=weights)
    packing = Packing(file, [source.name for source in sources.values()])
    packing.check()
    sources = {name: source for name, source in sources.items() if not is_about_packing(name)}
    if held.outline.kind in LANGUAGE_MODELS:
        _leave_out_absent(model, sources, held.outline.layers or 0, unused)

    wanted = {_plain_name(name): name for name in model.state_dict()}
    tied = {name: first for name, first in _tied(model).items() if name in wanted}
    empty = {name: _empty(file, source) for name, source in sources.items()}
    shapes = {_plain_name(name): shape for name, shape in _shapes(model.state_dict()).items()}
    _check_fit(file.path, model, {name: shapes[name] for name in wanted if name not in tied}, _shapes(empty | weights))

    total = sum(file.tensors[source.name].size for source in sources.values())
    with megabytes(f"loading {file.path.name}", total) as advance:
        for name, source in sources.items():
            if packing.is_packed(source.name) and not expand:
                weights[name] = empty[name].to(torch.bfloat16)
            else:
                weight = packing.floats(source.name, _dtype_of(model, name, dtype))
                weights[name] = source.change(weight) if source.change else weight
            advance(file.tensors[source.name].size)
    model.load_state_dict({wanted[name]: weight for name, weight in weights.items()}, strict=False, assign=True)
    for name, first in tied.items():
        model.get_submodule(wanted[name].removesuffix(".weight")).weight = model.get_parameter(wanted[first])
    for name, weight in weights.items():
        if weight.is_meta:
            setattr(model.get_parameter(wanted[name]), PACKED_AS, packing.stored_as(sources[name].name))
    return model.eval()


@contextmanager
def _without_weights() -> Iterator[None]:
    """Buffers are made as usual, since files lack those that are computed."""
    with import_extra("accelerate", "models").init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        yield


def _plain_name(name: str) -> str:
    return bare_name(name).replace("vision_tower.vision_model.", "vision_tower.")


def _needed(
    file: WeightsFile, held: Held, model: Any, unused: Collection[str], implied: Collection[str]
) -> dict[str, Source]:
    """Without what this class has no place for, or what is unused and would take memory to expand."""
    names = {_plain_name(name) for name in model.state_dict()}
    packing = Packing(file, held.names)
    unwanted = [name for name in _PROJECTIONS if name not in names] + [*_tied(model), *implied]
    is_packed = any(packing.is_packed(name) for name in held.names)
    unwanted += [f"{part}." for part in unused if is_packed or not any(name.startswith(part) for name in names)]
    if held.layout == "OpenCLIP":  # SD 2 reads the second-last layer, so its config leaves out the last
        unwanted.append(f"encoder.layers.{model.config.num_hidden_layers}.")
    unwanted = [name.removesuffix("weight") for name in unwanted]
    return {_plain_name(name): source for name, source in held.sources.items() if not name.startswith(tuple(unwanted))}


def _tied(model: Any) -> dict[str, str]:
    """Weights that are the very tensor of another."""
    tied = {"encoder.embed_tokens.weight": "shared.weight"}
    if getattr(model.config, "tie_word_embeddings", False):
        tied["lm_head.weight"] = "embed_tokens.weight"
    return tied


def _identity_projection(config: Any) -> dict[str, torch.Tensor]:
    """SD3 takes CLIP-L's pooled output as it is. Some files of that CLIP have its own projection all the same."""
    is_square = config.projection_dim == config.hidden_size
    return {"text_projection.weight": torch.eye(config.hidden_size)} if is_square else {}


def _leave_out_absent(model: Any, sources: Collection[str], layers: int, unused: Collection[str]) -> None:
    """A language model's head, its vision tower, its last layers and its final norm.

    The layers keep their places and give NaN, so that `hidden_states` is counted as ever from either end.
    """
    present = {name.partition(".")[0] for name in sources}
    count = model.config.get_text_config().num_hidden_layers
    for whole, module in list(model.named_modules()):
        name = bare_name(whole)
        is_layer = name.count(".") == 1 and (layer_of(f"{name}.") or 0) >= layers
        is_tied = f"{name}.weight" in _tied(model)
        if is_layer or (name in ("norm", *unused) and name not in present and not is_tied):
            _hollow(module)
    if layers < count or "norm" not in present:
        setattr(model, DEPTH, [layers, count])


def _hollow(module: torch.nn.Module) -> None:
    for name, _ in (*module.named_children(), *module.named_buffers(recurse=False)):
        delattr(module, name)
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)
    module.forward = _not_a_number


def _not_a_number(hidden_states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return torch.full_like(hidden_states, torch.nan)


def _empty(file: WeightsFile, source: Source) -> torch.Tensor:
    weight = torch.empty(file.tensors[source.name].shape, device="meta")
    return source.change(weight) if source.change else weight


def _dtype_of(model: Any, name: str, dtype: torch.dtype | None) -> torch.dtype | None:
    """T5's output projections stay in fp32 when the rest is in fp16."""
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    return torch.float32 if dtype == torch.float16 and kept.intersection(name.split(".")) else dtype


def _shapes(weights: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def _check_fit(path: Path, model: Any, wanted: Mapping[str, object], found: Mapping[str, object]) -> None:
    kind = type(model).__name__
    remedy = "Give the file of this model, or the config of this file (--model-config)."
    for name, shape in wanted.items():
        if found.get(name, shape) != shape:
            raise InputError(f"{path}: {name} has the shape {found[name]}, and this {kind} needs {shape}. {remedy}")
    if missing := [name for name in wanted if name not in found]:
        raise InputError(
            f"{path} lacks weights that {kind} needs: {listed(missing, 3)}. "
            "Give a file with the whole model, not one of its shards."
        )
    if extra := [name for name in found if name not in wanted]:
        raise InputError(f"{path} holds tensors that this {kind} has no place for: {listed(extra, 3)}. {remedy}")
