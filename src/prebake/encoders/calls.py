"""An encoder as data, for a cache to remember, and that data as an encoder again. Only these types are ever made."""

import os
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, cast

import torch

from prebake.encoders.base import Encoder
from prebake.encoders.features import Features
from prebake.encoders.latents import Latents
from prebake.encoders.models.finding import Location
from prebake.encoders.pipelines.from_pipeline import from_files, from_pipeline
from prebake.encoders.simple import IfPresent, Mask, Pixels, Pyramid
from prebake.encoders.text import Text
from prebake.errors import InputError, gist, one_of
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


def made_by(call: Call) -> list[Encoder]:
    arguments = dict(call.arguments)
    make = TYPES[one_of("The type of an [[encoders]] table", call.type, TYPES)]
    model = "vae" if call.type == "latents" else "model"
    if call.type in ("latents", "text", "features") and model in arguments and arguments.keys() & _VERSION:
        version = {name: arguments.pop(name) for name in _VERSION if name in arguments}
        arguments[model] = Location(arguments[model], **version)
    try:
        made = make(**arguments)
    except TypeError as error:
        cause = gist(error).partition("() ")[2] or error  # without the function's name
        raise InputError(f"The [[encoders]] table of type {call.type}: {cause}.") from error
    return made if isinstance(made, list) else [made]


def asked_for(encoder: Encoder) -> Asked:
    if isinstance(encoder, IfPresent):
        return replace(asked_for(encoder.encoder), if_present=encoder.input)
    if encoder._asked is not None:
        return encoder._asked
    asked = Asked(encoder.name, codec=getattr(encoder, "codec", "raw"), references=int(encoder._references))
    if encoder._made_by is not None:
        return replace(asked, call=_call("pipeline", encoder._made_by), part=encoder.name)
    kind = next((name for name, make in TYPES.items() if type(encoder) is make), None)
    if kind is None:
        return asked
    declared: Any = encoder
    values = ((own, getattr(encoder, own.name)) for own in fields(declared))
    given = {own.name: value for own, value in values if own.default is MISSING or not _is(value, own.default)}
    return replace(asked, call=_call(kind, given))


def _is(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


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
    made = made_by(asked.call)
    encoder: Any = next((own for own in made if asked.part in (None, own.name)), None)
    if encoder is None:
        raise InputError(f"The pipeline that {asked.name} came from has no {asked.part} now.")
    if asked.input is not None and hasattr(encoder, "input"):
        encoder = replace(encoder, name=asked.name, input=asked.input)
    return with_codec(_standing_for(encoder, replace(asked, if_present=None)), asked.codec)


def with_codec(encoder: Encoder, codec: str) -> Encoder:
    declared: Any = encoder
    if getattr(encoder, "codec", codec) == codec:
        return encoder
    return _standing_for(replace(declared, codec=codec), replace(asked_for(encoder), codec=codec))


def hub_names(call: Call) -> list[str]:
    """Of the models whose weights it reads."""
    values = [call.arguments.get(name) for name in ("model", "vae", "text", "pipeline")]
    return [own for value in values for own in (value if isinstance(value, list) else [value]) if isinstance(own, str)]


def renamed(encoder: Any, name: str, input: str) -> Encoder:
    """The same encoder, of another picture or under another name."""
    if (encoder.name, encoder.input) == (name, input):
        return cast(Encoder, encoder)
    return _standing_for(replace(encoder, name=name, input=input), replace(asked_for(encoder), name=name, input=input))


def _standing_for(encoder: Encoder, asked: Asked) -> Encoder:
    object.__setattr__(encoder, "_asked", asked)
    return encoder
