"""Putting a pipeline together from what the user has: a repository, a checkpoint, or separate files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from prebake.encoders.files.matching import Place, parts_of_checkpoint, parts_of_files, recognise
from prebake.encoders.files.opening import file_named
from prebake.encoders.models.finding import Location, as_location
from prebake.encoders.pipelines.choosing import are_akin, family_named, family_of
from prebake.encoders.pipelines.components import Components, config_of
from prebake.encoders.pipelines.outside import Family
from prebake.encoders.pipelines.rules import FamilyRule
from prebake.errors import InputError, PrebakeError, listed

_log = logging.getLogger("prebake")
# What tells one published text encoder of its type from another.
_TELLING = ("hidden_size", "d_model", "num_hidden_layers", "num_layers")


class Request(NamedTuple):
    """The user's arguments that say where the models are."""

    pipeline: Any  # None where there are only separate files
    vae: Any
    text: Sequence[Any] | None  # text encoders to take in place of the pipeline's own. None where no text is wanted
    family: str | Family | None
    config: Any
    revision: str | None
    variant: str | None


class Assembly(NamedTuple):
    family: FamilyRule
    components: Components
    vae: Any  # None where separate files come with none
    has_text: bool


def assemble(request: Request) -> Assembly:
    if request.pipeline is None and request.family is None:
        raise InputError("Give a pipeline, or for separate files name their family, such as 'sdxl' or 'flux'.")
    checkpoint = file_named(request.pipeline)
    in_files = checkpoint is not None or request.pipeline is None
    stated = None if request.family is None else family_named(request.family)
    if in_files:
        stated, home = _family_and_config(checkpoint, stated, request.config)
    elif request.config is not None:
        raise InputError("config (--model-config) goes with single files. This pipeline has configs of its own.")
    else:
        home = request.pipeline
    if in_files and request.variant is not None:
        _log.warning("warning: variant has no effect, since the weights come from single files.")
    components = _components_at(_at_revision(home, request), is_default=in_files and request.config is None)
    family = family_of(components, stated)
    if request.text is not None:
        components = components.moved(_kept_elsewhere(components, family, request.text))

    text_names = [] if request.text is None else components.text_encoders
    # The config's repository is not asked for any weights.
    image_names = ["image_encoder"] if in_files and family.conditions and components.has("image_encoder") else []
    places = _places(components, family, text_names + image_names) if in_files or request.text else {}
    parts = _given_text_encoders(request.text, places) if request.text else {}
    if checkpoint:
        wanted = {name: place for name, place in places.items() if name not in parts}
        if request.vae is None:
            wanted |= _places(components, family, ["vae"])
        parts |= parts_of_checkpoint(checkpoint, wanted)
    has_latents = checkpoint is not None or request.vae is not None
    if has_latents and "image_encoder" in parts and parts.keys().isdisjoint(text_names):
        text_names = []  # the one file that came as text is for the condition
    if in_files:
        needed = text_names + image_names if has_latents else text_names
        absent = {name: places[name] for name in needed if name not in parts}
        _check_absent(absent, family, checkpoint)
        components = components.moved(dict.fromkeys(absent))

    vae = request.vae
    if file := file_named(vae):
        vae = parts_of_files([file], _places(components, family, ["vae"]))["vae"]
    elif vae is None:
        vae = parts.get("vae") if in_files else components.find("vae")
    if vae is None and checkpoint:
        raise InputError(f"{checkpoint} holds no VAE. Give {family.name}'s as a file too (--vae).")
    return Assembly(family, components.moved(parts), vae, has_text=bool(text_names))


def _family_and_config(checkpoint: Path | None, stated: FamilyRule | None, config: Any) -> tuple[Any, Any]:
    """The family as far as it is known yet, and where the configs and tokenizers are."""
    if config is not None and (file_named(config) or not as_location(config)):
        raise InputError(f"config (--model-config) must be a diffusers repository or folder, not {config!r:.200}.")
    found = recognise(checkpoint) if checkpoint else None
    if found and stated is None:
        stated = family_named(found.family)
    elif found and stated and stated.built_in and not are_akin(family_named(found.family), stated):
        raise InputError(f"{checkpoint} is a checkpoint of the family {found.family}, not {stated.name}.")
    if config is not None:
        return stated, config
    if stated is None:
        raise InputError(
            f"{checkpoint} holds no denoiser that tells its family. Name that (--family), and give a lone VAE as "
            "--vae and a lone text encoder as --text. In Python, use encoders.from_files."
        )
    is_as_found = found and found.family == stated.name and stated.built_in
    repository = found.repository if found and found.repository and is_as_found else stated.repository
    if repository is None:
        raise InputError(f"The family {stated.name} has no repository of configs. Give one (--model-config).")
    _log.info("configs and tokenizers: from %s (see --model-config)", repository)
    return stated, repository


def _at_revision(home: Any, request: Request) -> Any:
    if request.revision is None and request.variant is None:
        return home
    location = as_location(home)
    if location is None:
        raise InputError("revision and variant go with a pipeline's name or folder, and this one is loaded already.")
    return replace(location, revision=request.revision, variant=request.variant)


def _components_at(home: Any, is_default: bool) -> Components:
    try:
        return Components(home)
    except PrebakeError as error:
        if not is_default:
            raise
        raise type(error)(
            f"{error}\nOnly its configs and tokenizers are wanted. Another repository or a folder of the same model "
            "will do (--model-config)."
        ) from error


def _kept_elsewhere(components: Components, family: FamilyRule, given: Sequence[Any]) -> dict[str, Location]:
    """HiDream's repository has no Llama. A whole one among the user's text encoders brings its own tokenizer."""
    if components.location is None:
        absent = [name for name in family.elsewhere if not components.has(name)]
    else:
        absent = [name for name in family.elsewhere if not components.location.inside(name).settings().is_dir()]
    folders = [as_location(model) for model in given if not file_named(model)]
    own = next((folder for folder in folders if folder and config_of(folder).get("model_type") == "llama"), None)
    return {name: own or Location(family.elsewhere[name]) for name in absent}


def _places(components: Components, family: FamilyRule, names: Sequence[str]) -> dict[str, Place]:
    places = {}
    for name in names:
        if components.location and not components.has(name):
            raise InputError(
                f"{components.location} has no {name}, and so no config for it. Give a whole pipeline's repository or "
                "folder (--model-config, or --model)."
            )
        config = components.find(name)
        if not isinstance(config, Location):
            raise InputError(f"The pipeline is loaded already, so its {name} cannot come from a file. Give its name.")
        unprojected = family.text is not None and name in family.text.unprojected
        places[name] = Place(config, components.class_of(name)[1], unprojected, family.sees)
    return places


def _given_text_encoders(given: Sequence[Any], places: Mapping[str, Place]) -> dict[str, Location]:
    """Each in its place. A folder or a hub name is known by its config, and a file by its weights."""
    files = [file_named(model) for model in given]
    parts: dict[str, Location] = {}
    for model in (model for model, file in zip(given, files, strict=True) if file is None):
        location = as_location(model)
        if location is None:
            raise InputError(f"text must name files, folders or hub models, not {type(model).__name__}.")
        fitting = [name for name, place in places.items() if _telling(place.config) == _telling(location)]
        if not fitting or fitting[0] in parts:
            raise InputError(f"{location} is no text encoder that is still wanted. They are {_described(places)}.")
        parts[fitting[0]] = location
    free = {name: place for name, place in places.items() if name not in parts}
    return parts | parts_of_files([file for file in files if file], free) if any(files) else parts


def _telling(model: Location) -> list[Any]:
    config = config_of(model)
    text_config = config.get("text_config") or config
    model_type = str(config.get("model_type")).removesuffix("_text_model")  # a whole CLIP holds its text half
    return [model_type, *(text_config.get(key) for key in _TELLING)]


def _check_absent(absent: Mapping[str, Place], family: FamilyRule, checkpoint: Path | None) -> None:
    optional = family.text.optional if family.text else ()
    if needed := {name: place for name, place in absent.items() if name not in optional}:
        lacking = f"{checkpoint} does not hold" if checkpoint else "No file was given for"
        alternative = ", or leave the text out (--no-text)"
        if "image_encoder" in needed:
            alternative = ". For no text, give only the image encoder there, and leave out --no-text"
        raise InputError(f"{lacking} {family.name}'s {_described(needed)}. Give each as a file (--text){alternative}.")
    if absent:
        _log.warning("warning: with no file for %s, zeros take its place, as in generation.", _described(absent))


def _described(places: Mapping[str, Place]) -> str:
    return listed([f"{name} ({place.class_name})" for name, place in places.items()])
