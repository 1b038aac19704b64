"""Digests of loaded models and tokenizers: the same whether they came from a folder or as objects."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash

from prebake.encoders.models.progress import megabytes
from prebake.encoders.models.weights import is_wrapper
from prebake.errors import InputError
from prebake.store.format.documents import digest_of

# Set on a weight that is left empty because its file has it quantised: the tensors that decide its values.
PACKED_AS = "_prebake_packed_as"

# These say how a model was saved or is called, and never change what it computes.
_INCIDENTAL = {
    "architectures",
    "dtype",
    "force_upcast",
    "id2label",
    "is_encoder_decoder",
    "label2id",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "task_specific_params",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def model_identity(model: Any, skip: tuple[str, ...] = ()) -> dict[str, str]:
    """A model's share of a fingerprint. Weights whose names start with one of `skip` are left out."""
    return {"weights": _weights_digest(model, skip), "config": _config_digest(model)}


def module_identity(module: torch.nn.Module) -> dict[str, str]:
    """For any module. With no library's config to go by, the settings of torch's own layers stand in for one."""
    library = type(module).__module__.partition(".")[0]
    if library in ("diffusers", "transformers") and hasattr(module, "save_pretrained"):
        return model_identity(module)
    layers = [layer for layer in module.modules() if type(layer).__module__.startswith("torch.nn.modules.")]
    settings = [[type(layer).__name__, layer.extra_repr()] for layer in layers if not list(layer.children())]
    return {"weights": _weights_digest(module, ()), "config": digest_of(settings)}


def _weights_digest(model: torch.nn.Module, skip: tuple[str, ...]) -> str:
    """Parameters and buffers by position, since libraries rename them, and as fp32, however they are held."""
    hasher = xxhash.xxh3_128()
    tensors: list[torch.Tensor] = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.startswith(skip):
            continue
        if tensor.is_meta and not hasattr(tensor, PACKED_AS):
            raise InputError(
                f"{type(model).__name__} has weights that are offloaded or not loaded ({name}). "
                "Give its name or folder instead of the object."
            )
        tensors += getattr(tensor, PACKED_AS, [tensor])
    with megabytes(f"fingerprinting {type(model).__name__}", sum(tensor.nbytes for tensor in tensors)) as advance:
        for tensor in tensors:
            _hash_tensor(hasher, tensor)
            advance(tensor.nbytes)
    for module in model.modules():
        if hasattr(module, "lora_A"):  # an adapter's strength and switch are not among its weights
            state = [getattr(module, name, None) for name in ("scaling", "disable_adapters", "active_adapters")]
            hasher.update(repr(state).encode())
    return hasher.hexdigest()


def _hash_tensor(hasher: xxhash.xxh3_128, tensor: Any) -> None:
    hasher.update(str(tuple(tensor.shape)).encode())
    if is_wrapper(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            _hash_tensor(hasher, getattr(tensor, name))
        return
    for chunk in torch.split(tensor.detach().reshape(-1), 1 << 22):
        chunk = chunk.cpu()
        if chunk.is_floating_point():
            chunk = chunk.float()
        hasher.update(chunk.contiguous().numpy().data)


def _config_digest(model: Any) -> str:
    """Of the settings that differ from the defaults, so that a library's new option changes nothing."""
    config = model.config
    if isinstance(config, Mapping):  # diffusers'
        parameters = inspect.signature(type(model).__init__).parameters
        values = dict(config)
        defaults = {name: parameter.default for name, parameter in parameters.items()}
    else:
        values = config.to_dict()
        defaults = type(config)().to_dict()
    changed = _changed(_as_json(values), _as_json(defaults))
    return digest_of(changed | {"type": getattr(config, "model_type", None)})


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _changed(values: dict[str, Any], defaults: Any) -> dict[str, Any]:
    if not isinstance(defaults, dict):
        defaults = {}
    changed = {}
    for name, value in values.items():
        if name.startswith("_") or name in _INCIDENTAL or value == defaults.get(name):
            continue
        changed[name] = _changed(value, defaults.get(name)) if isinstance(value, dict) else value
    return changed


def tokenizer_digest(tokenizer: Any, chat_template: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        rules = json.loads(backend.to_str())
        for incidental in ("version", "truncation", "padding", "decoder"):  # calls change the middle two
            rules.pop(incidental, None)
    else:
        rules = {"vocabulary": tokenizer.get_vocab(), "probe": tokenizer("A  b\u00e9, Cats!")["input_ids"]}
    options = ("pad_token_id", "truncation_side", "padding_side", "split_special_tokens")
    return digest_of([rules, chat_template, [getattr(tokenizer, option, None) for option in options]])
