"""A pipeline's components, whether it is a hub name, a folder, an object or some files."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from prebake.encoders.models.finding import Location, as_location, read_json
from prebake.encoders.models.identity import model_identity
from prebake.encoders.models.loading import Description, Model, load_pretrained, quiet, unwrapped
from prebake.encoders.models.tokenizer import check_vocabulary, load_tokenizer, tokenizer_model
from prebake.encoders.models.weights import model_bytes
from prebake.errors import InputError
from prebake.store.memo import Memo

TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4")
_DENOISERS = ("unet", "transformer", "transformer_2")


class Components:
    """Finds them by their names in diffusers, such as `vae` and `tokenizer_2`. The denoiser's weights are never read.

    `config` is the pipeline's model_index.json, and `class_names` are its class and any ancestors that are known.
    """

    def __init__(self, pipeline: Any) -> None:
        self.location = as_location(pipeline)
        self.loaded_pipeline = None if self.location else pipeline
        self._moved: dict[str, Location | None] = {}
        self._found: dict[str, Location] = {}
        self.config: Mapping[str, Any]
        if self.location:
            self.config = _read_index(self.location)
            class_name = self.config.get("_class_name")
            self.class_names = [class_name] if isinstance(class_name, str) else []
        else:
            self.config = getattr(pipeline, "config", {})
            self.class_names = [ancestor.__name__ for ancestor in type(pipeline).__mro__]

    def moved(self, places: Mapping[str, Location | None]) -> Self:
        """A copy that takes these components from elsewhere, or for None goes without."""
        other = copy.copy(self)
        other._moved = self._moved | dict(places)
        return other

    def has(self, name: str) -> bool:
        if name in self._moved:
            return self._moved[name] is not None
        if self.location:
            return _listed_class(self.config.get(name)) is not None
        return getattr(self.loaded_pipeline, name, None) is not None

    def find(self, name: str) -> Any:
        """A component as an encoder takes it: a `Location`, or the object."""
        if not self.has(name):
            alternative = ", or leave the text out (--no-text)" if "text" in name or "tokenizer" in name else ""
            raise InputError(f"The pipeline has no {name}. Load it with one{alternative}.")
        if name in self._moved:
            return self._moved[name]
        if not self.location:
            return unwrapped(getattr(self.loaded_pipeline, name))
        if name not in self._found:  # kept, since a location remembers the commit that it has read
            self._found[name] = _pointed_to(self.location, name, self.config[name]) or self.location.inside(name)
        return self._found[name]

    def config_of(self, name: str) -> Mapping[str, Any]:
        """Empty if the pipeline has no such component."""
        return config_of(self.find(name)) if self.has(name) else {}

    def class_of(self, name: str) -> tuple[str, str]:
        """The library and class of a component that is not loaded."""
        return _listed_class(self.config.get(name)) or _stated_class(self.find(name), name)

    def attribute(self, name: str, default: Any) -> Any:
        """As the pipeline has it, or would have it once loaded."""
        if self.location:
            return self.config.get(name) or default
        return getattr(self.loaded_pipeline, name, default)

    @cached_property
    def denoiser(self) -> Mapping[str, Any]:
        """Its config."""
        return next(filter(None, map(self.config_of, _DENOISERS)), {})

    @property
    def denoiser_class(self) -> str | None:
        """For a pipeline that is not loaded."""
        listed = (_listed_class(self.config.get(name)) for name in _DENOISERS)
        return next((found[1] for found in listed if found), None)

    @property
    def text_encoders(self) -> list[str]:
        """With none, it names the first, so that asking for that gives the error."""
        return [name for name in TEXT_ENCODERS if self.has(name)] or [TEXT_ENCODERS[0]]

    def origin_of(self, names: Sequence[str]) -> tuple[str | None, Path | None]:
        """What a cache remembers of where these came from, and the folder in which to find them again."""
        moved = [self._moved.get(name) for name in names]
        places = filter(None, (place or self.location for place in moved))
        origin = ", ".join(dict.fromkeys(place.label for place in places))
        return origin or None, self.location.folder if self.location and not all(moved) else None

    def model(self, name: str) -> Model:
        """A component from transformers."""
        component = self.find(name)
        kind = list(self.class_of(name)) if isinstance(component, Location) else []
        load = partial(_load, name, kind)
        if "tokenizer" in name:
            return tokenizer_model(component, load, kind)
        return Model(component, load, has_weights="encoder" in name, kind=kind)


def config_of(model: Any) -> Mapping[str, Any]:
    """Of a model that is named or loaded."""
    location = as_location(model)
    return read_json(location.settings() / "config.json") if location else unwrapped(model).config


def _read_index(location: Location) -> dict[str, Any]:
    """Its own, or else one that names the usual folders that it has, and no class."""
    folder = location.settings()
    index = read_json(folder / "model_index.json") or read_json(folder / "modular_model_index.json")
    if index or not location.folder:
        return index
    tokenizers = [name.replace("text_encoder", "tokenizer") for name in TEXT_ENCODERS]
    names = ("vae", *_DENOISERS, *TEXT_ENCODERS, *tokenizers, "t5_tokenizer")
    return {name: list(_stated_class(location.inside(name), name)) for name in names if (folder / name).is_dir()}


def _listed_class(entry: Any) -> tuple[str, str] | None:
    """From an entry of an index. A modular pipeline's has a third member, which says where the component is."""
    if not isinstance(entry, list | tuple) or len(entry) < 2:
        return None
    if entry[1] is None and isinstance(entry[-1], dict) and entry[-1].get("pretrained_model_name_or_path"):
        return _listed_class(entry[-1].get("type_hint"))
    return (entry[0], entry[1]) if entry[1] else None


def _stated_class(component: Location, name: str) -> tuple[str, str]:
    """From its own config."""
    if "tokenizer" in name:
        stated = read_json(component.settings() / "tokenizer_config.json").get("tokenizer_class")
        return "transformers", stated or "AutoTokenizer"
    config = config_of(component)
    if "_class_name" in config:
        return "diffusers", config["_class_name"]
    if not config.get("architectures"):
        raise InputError(f"{component}: neither its config.json nor a model_index.json names its class.")
    return "transformers", config["architectures"][0]


def _pointed_to(pipeline: Location, name: str, entry: Sequence[Any]) -> Location | None:
    """Where a modular index says that a component is, unless the pipeline has a folder for it."""
    spec = entry[-1]
    if not isinstance(spec, dict) or pipeline.inside(name).settings().is_dir():
        return None
    repository = spec.get("pretrained_model_name_or_path") or spec.get("repo")
    if not repository:
        return None
    return Location(repository, spec.get("subfolder") or "", spec.get("revision"), spec.get("variant"))


def _load(name: str, kind: Sequence[str], folder: Path, variant: str | None) -> Any:
    library, class_name = kind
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
            if class_name != "ByT5Tokenizer":  # whose vocabulary is the bytes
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
