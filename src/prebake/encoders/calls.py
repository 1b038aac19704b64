"""An encoder as data, for a cache to remember, and that data as an encoder again. Only these types are ever made."""

import inspect
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from prebake.encoders.base import Encoder, Wrapper
from prebake.encoders.features import Features
from prebake.encoders.kept import Kept
from prebake.encoders.latents import Latents
from prebake.encoders.models.finding import Location
from prebake.encoders.pipelines.from_pipeline import from_files, from_pipeline
from prebake.encoders.simple import IfPresent, Mask, Pixels, Pyramid
from prebake.encoders.text import Text
from prebake.errors import InputError, gist, one_of
from prebake.sources.base import References
from prebake.store.format.request import Asked, Call, as_data

# By the `type` of a call, or of a config's [[encoders]] table.
WITH_MODELS: dict[str, Any] = {
    "latents": Latents,
    "text": Text,
    "features": Features,
    "pipeline": from_pipeline,
    "files": from_files,
}
TYPES = WITH_MODELS | {"pixels": Pixels, "mask": Mask, "pyramid": Pyramid}

_MODELS = ("model", "vae", "text", "tokenizer", "pipeline", "config")
_VERSION = ("revision", "variant")
_NOT_REMEMBERED = ("device", "text_device", "codec")  # the first two are one machine's, and `Asked` has the last


@dataclass(frozen=True)
class _Recalled(Wrapper):
    """An encoder with what a cache is to remember of it, where its own fields would tell another call or none."""

    asked: Asked

    @property
    def _references(self) -> References:
        return self.encoder._references

    def _for_references(self, count: int) -> list[Encoder]:
        return self.encoder._for_references(count)


def declared(encoder: Encoder) -> Any:
    """The one that has its options as fields."""
    return encoder.encoder if isinstance(encoder, _Recalled) else encoder


def made_by(call: Call) -> list[Encoder]:
    arguments = dict(call.arguments)
    make = TYPES[one_of("The type of an [[encoders]] table", call.type, TYPES)]
    model = "vae" if call.type == "latents" else "model"
    if call.type in ("latents", "text", "features") and model in arguments and arguments.keys() & _VERSION:
        version = {name: arguments.pop(name) for name in _VERSION if name in arguments}
        arguments[model] = Location(arguments[model], **version)
    try:
        inspect.signature(make).bind(**arguments)  # whose errors, unlike the call's, name no function
        made = make(**arguments)
    except TypeError as error:
        raise InputError(f"The [[encoders]] table of type {call.type}: {gist(error)}.") from error
    return made if isinstance(made, list) else [made]


def asked_for(encoder: Encoder) -> Asked:
    if isinstance(encoder, IfPresent):
        return replace(asked_for(encoder.encoder), if_present=encoder.input)
    if isinstance(encoder, _Recalled | Kept):
        return encoder.asked
    asked = Asked(encoder.name, codec=getattr(encoder, "codec", "raw"), references=int(encoder._references))
    if encoder._made_by is not None:
        return replace(asked, call=_call("pipeline", encoder._made_by), part=encoder.name)
    kind = next((name for name, make in TYPES.items() if type(encoder) is make), None)
    if kind is None:
        return asked
    return replace(asked, call=_call(kind, _given_fields(encoder)))


def _given_fields(encoder: Any) -> dict[str, Any]:
    """Those that are not at their defaults."""
    given = {}
    for field in fields(encoder):
        value = getattr(encoder, field.name)
        if type(value) is not type(field.default) or value != field.default:
            given[field.name] = value
    return given


def _call(kind: str, given: dict[str, Any]) -> Call | None:
    """None if it has a loaded model, or code."""
    arguments: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Location) and not value.subfolder:
            arguments |= {key: getattr(value, key) for key in _VERSION if getattr(value, key)}
            value = value.name
        if name not in _NOT_REMEMBERED:
            arguments[name] = _model(value) if name in _MODELS else value
    if isinstance(arguments.get("dtype"), torch.dtype):
        arguments["dtype"] = str(arguments["dtype"]).removeprefix("torch.")
    try:
        return Call(kind, as_data(arguments))
    except TypeError:
        return None


def _model(value: Any) -> Any:
    """A `Path` for what is on this machine, and text for a name on the hub."""
    if isinstance(value, list | tuple):
        return [_model(member) for member in value]
    if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(os.path.expanduser(value))):
        return Path(os.path.abspath(os.path.expanduser(value)))
    return value


def encoder_for(asked: Asked) -> Encoder:
    """As it was given, but for `if_present`. Raises InputError if its call no longer gives such an encoder."""
    assert asked.call is not None
    encoder: Any = next((made for made in made_by(asked.call) if asked.part in (None, made.name)), None)
    if encoder is None:
        raise InputError(f"The pipeline that {asked.name} came from has no {asked.part} now.")
    if asked.input is not None and hasattr(encoder, "input"):
        encoder = replace(encoder, name=asked.name, input=asked.input)
    return with_codec(_Recalled(encoder, replace(asked, if_present=None)), asked.codec)


def with_codec(encoder: Encoder, codec: str) -> Encoder:
    if getattr(declared(encoder), "codec", codec) == codec:
        return encoder
    return _changed(encoder, codec=codec)


def hub_names(call: Call) -> list[str]:
    """Of the models whose weights it reads."""
    models: list[Any] = []
    for name in ("model", "vae", "text", "pipeline"):
        value = call.arguments.get(name)
        models += value if isinstance(value, list) else [value]
    return [model for model in models if isinstance(model, str)]


def renamed(encoder: Encoder, name: str, input: str) -> Encoder:
    """The same encoder, of another picture or under another name."""
    if (encoder.name, declared(encoder).input) == (name, input):
        return encoder
    return _changed(encoder, name=name, input=input)


def _changed(encoder: Encoder, **changes: Any) -> Encoder:
    """In fields that both it and `Asked` have. Its call stays as it was."""
    return _Recalled(replace(declared(encoder), **changes), replace(asked_for(encoder), **changes))
