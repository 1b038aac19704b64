"""A pipeline's components, whether it is a hub name, a folder or an object."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from prebake.encoders.models.finding import as_location, read_json
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Description, Model, load_pretrained, quiet, unwrapped
from prebake.encoders.models.tokenizer import check_vocabulary, load_tokenizer, tokenizer_model
from prebake.encoders.models.weights import model_bytes
from prebake.errors import InputError
from prebake.store.memo import Memo


class Components:
    """Finds them by their names in diffusers, such as `vae` and `tokenizer_2`. The denoiser's weights are never read.

    `config` is the pipeline's model_index.json, and `class_names` are its class and any ancestors that are known.
    """

    def __init__(self, pipeline: Any) -> None:
        self.location = as_location(pipeline)
        self.loaded_pipeline = None if self.location else pipeline
        self.config: Mapping[str, Any]
        if self.location:
            self.config = read_json(self.location.settings() / "model_index.json")
            if not isinstance(self.config.get("_class_name"), str):
                raise InputError(f"{self.location} is not a diffusers pipeline: no model_index.json names its class.")
            self.class_names = [self.config["_class_name"]]
        else:
            self.config = getattr(pipeline, "config", {})
            self.class_names = [ancestor.__name__ for ancestor in type(pipeline).__mro__]

    def has(self, name: str) -> bool:
        if self.location:
            library_and_class = self.config.get(name)
            return bool(library_and_class and library_and_class[-1])
        return getattr(self.loaded_pipeline, name, None) is not None

    def find(self, name: str) -> Any:
        """A component as an encoder takes it: a `Location`, or the object."""
        if not self.has(name):
            raise InputError(f"The pipeline has no {name}. Load it with one, or leave out what needs it (--no-text).")
        if self.location:
            return self.location.inside(name)
        return unwrapped(getattr(self.loaded_pipeline, name))

    def config_of(self, name: str) -> Mapping[str, Any]:
        """Empty if the pipeline has no such component."""
        if not self.has(name):
            return {}
        component = self.find(name)
        return read_json(component.settings() / "config.json") if self.location else component.config

    @cached_property
    def denoiser(self) -> Mapping[str, Any]:
        """Its config."""
        return self.config_of("unet") or self.config_of("transformer") or self.config_of("transformer_2")

    def model(self, name: str) -> Model:
        """A component from transformers."""
        component = self.find(name)
        load = partial(self._load, name)
        kind = self.config[name] if self.location else None
        if "tokenizer" in name:
            return tokenizer_model(component, load, kind)
        return Model(component, load, has_weights="encoder" in name, kind=kind)

    def _load(self, name: str, folder: Path, variant: str | None) -> Any:
        library, class_name = self.config[name]
        with quiet("transformers") as transformers:
            if library != "transformers" or not hasattr(transformers, class_name):
                raise InputError(
                    f"{folder}: {library}.{class_name} is not part of transformers, and remote code is never run."
                )
            if "encoder" in name:
                return load_pretrained(getattr(transformers, class_name), folder, variant)
            if "tokenizer" in name:
                if class_name.endswith("Processor"):
                    return _load_processors_tokenizer(folder)
                check_vocabulary(folder)
            return getattr(transformers, class_name).from_pretrained(str(folder), trust_remote_code=False)


def _load_processors_tokenizer(folder: Path) -> Any:
    """For text alone a processor is its tokenizer and a template, and Flux2's would need torchvision."""
    tokenizer = load_tokenizer(folder, None)
    legacy = read_json(folder / "chat_template.json")
    tokenizer.chat_template = legacy.get("chat_template", tokenizer.chat_template)
    return tokenizer


def describe_network(model: Model, memo: Memo) -> Description:
    """For a pipeline's text encoder or image encoder."""
    return model.describe(memo, "part 2", _inspect)


def _inspect(network: Any) -> Description:
    return {
        "identity": model_identity(network),
        "width": network.config.get_text_config().hidden_size,
        "bytes": model_bytes(network),
    }
