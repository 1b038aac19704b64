"""A pipeline's parts, whether it is a hub name, a folder or an object. The denoiser's weights are never touched."""

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from prebake.encoders.models.finding import Location, read_json
from prebake.encoders.models.identity import config_digest, weights_digest
from prebake.encoders.models.loading import Model, as_location, load_pretrained, model_bytes, quiet, unwrapped
from prebake.encoders.models.tokenizer import check_vocabulary, load_tokenizer, tokenizer_model
from prebake.errors import InputError


class Components:
    def __init__(self, pipeline: Any) -> None:
        self.location = as_location(pipeline)
        self.object = None if self.location else pipeline
        self.class_names = [kind.__name__ for kind in type(pipeline).__mro__]
        self.index: Mapping[str, Any] = getattr(pipeline, "config", {})
        if self.location:
            self.index = read_json(self.location.settings() / "model_index.json")
            if not isinstance(self.index.get("_class_name"), str):
                raise InputError(f"{self.location} is not a diffusers pipeline: no model_index.json names its class.")
            self.class_names = [self.index["_class_name"]]

    def has(self, name: str) -> bool:
        if self.location:
            return bool((self.index.get(name) or [None])[-1])
        return getattr(self.object, name, None) is not None

    def given(self, name: str) -> Any:
        if not self.has(name):
            raise InputError(f"The pipeline has no {name}. Load it with one, or leave out what needs it (--no-text).")
        return Location(self.location.name, name) if self.location else unwrapped(getattr(self.object, name))

    def config(self, name: str) -> Mapping[str, Any]:
        if not self.has(name):
            return {}
        return read_json(self.given(name).settings() / "config.json") if self.location else self.given(name).config

    @cached_property
    def denoiser(self) -> Mapping[str, Any]:
        return self.config("unet") or self.config("transformer") or self.config("transformer_2")

    def model(self, name: str) -> Model:
        """A part from transformers."""
        given, load = self.given(name), partial(self._load, name)
        kind = self.index[name] if self.location else None
        if "tokenizer" in name:
            return tokenizer_model(given, load, kind)
        return Model(given, load, weighted="encoder" in name, kind=kind)

    def _load(self, name: str, folder: Path, variant: str | None) -> Any:
        library, kind = self.index[name]
        with quiet("transformers") as transformers:
            if library != "transformers" or not hasattr(transformers, kind):
                raise InputError(
                    f"{folder}: {library}.{kind} is not part of transformers, and remote code is never run."
                )
            if "encoder" in name:
                return load_pretrained(getattr(transformers, kind), folder, variant)
            if "tokenizer" in name and kind.endswith("Processor"):
                # For text alone a processor is its tokenizer and a template, and Flux2's would need torchvision.
                tokenizer, legacy = load_tokenizer(folder, None), read_json(folder / "chat_template.json")
                tokenizer.chat_template = legacy.get("chat_template", tokenizer.chat_template)
                return tokenizer
            if "tokenizer" in name:
                check_vocabulary(folder)
            return getattr(transformers, kind).from_pretrained(str(folder), trust_remote_code=False)


def inspect_model(model: Any) -> dict[str, Any]:
    identity = {"weights": weights_digest(model), "config": config_digest(model)}
    return {"identity": identity, "width": model.config.get_text_config().hidden_size, "bytes": model_bytes(model)}
