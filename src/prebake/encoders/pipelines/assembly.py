"""Putting a pipeline together from what the user has: a repository, a checkpoint, or separate files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from prebake.encoders.files.matching import Place, as_file, parts_of_checkpoint, parts_of_files, recognise
from prebake.encoders.models.finding import Location, as_location
from prebake.encoders.pipelines.choosing import family_named, family_of
from prebake.encoders.pipelines.components import Components, config_of
from prebake.encoders.pipelines.outside import Family
from prebake.encoders.pipelines.rules import FamilyRule
from prebake.errors import InputError, listed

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


def assemble(request: Request) -> Assembly:
    if request.pipeline is None and request.family is None:
        raise InputError("Give a pipeline, or for separate files name their family, such as 'sdxl' or 'flux'.")
    checkpoint = as_file(request.pipeline)
    in_files = checkpoint is not None or request.pipeline is None
    stated = None if request.family is None else family_named(request.family)
    if in_files:
        stated, home = _family_and_config(checkpoint, stated, request.config)
    elif request.config is not None:
        raise InputError("config (--model-config) goes with single files. This pipeline has configs of its own.")
    else:
        home = request.pipeline
    components = Components(_at_revision(home, request))
    family = family_of(components, stated)
    if request.text is not None:
        components = components.moved(_kept_elsewhere(components, family, request.text))

    names = [] if request.text is None else components.text_encoders
    if in_files and family.conditions and components.has("image_encoder") and (checkpoint or request.vae is not None):
        names = [*names, "image_encoder"]  # the config's repository is not asked for any weights
    parts = _given_text_encoders(request.text or (), _places(components, names)) if request.text else {}
    if checkpoint:
        wanted = [name for name in names if name not in parts] + (["vae"] if request.vae is None else [])
        parts |= parts_of_checkpoint(checkpoint, _places(components, wanted))
    if in_files:
        absent = _places(components, [name for name in names if name not in parts])
        _check_absent(absent, family, checkpoint)
        components = components.moved(dict.fromkeys(absent))

    vae = request.vae
    if file := as_file(vae):
        vae = parts_of_files([file], _places(components, ["vae"]))["vae"]
    elif vae is None:
        vae = parts.get("vae") if in_files else components.find("vae")
    if vae is None and checkpoint:
        raise InputError(f"{checkpoint} holds no VAE. Give {family.name}'s as a file too (--vae).")
    return Assembly(family, components.moved(parts), vae)


def _family_and_config(checkpoint: Path | None, stated: FamilyRule | None, config: Any) -> tuple[Any, Any]:
    """The family as far as it is known yet, and where the configs and tokenizers are."""
    if config is not None and (as_file(config) or not as_location(config)):
        raise InputError(f"config (--model-config) must be a diffusers repository or folder, not {config!r:.200}.")
    found = recognise(checkpoint) if checkpoint else None
    if found and stated is None:
        stated = family_named(found.family)
    elif found and stated and stated.built_in and found.family != stated.name:
        raise InputError(f"{checkpoint} is a checkpoint of the family {found.family}, not {stated.name}.")
    if config is not None:
        return stated, config
    if stated is None:
        raise InputError(
            f"{checkpoint} holds no denoiser that tells its family. Name that (--family), and give a lone VAE as "
            "--vae and a lone text encoder as --text. In Python, use encoders.from_files."
        )
    repository = found.repository if found and found.repository and stated.built_in else stated.repository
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


def _kept_elsewhere(components: Components, family: FamilyRule, given: Sequence[Any]) -> dict[str, Location]:
    """HiDream's repository has no Llama. A whole one among the user's text encoders brings its own tokenizer."""
    if components.location is None:
        absent = [name for name in family.elsewhere if not components.has(name)]
    else:
        absent = [name for name in family.elsewhere if not components.location.inside(name).settings().is_dir()]
    folders = [as_location(model) for model in given if not as_file(model)]
    own = next((folder for folder in folders if folder and config_of(folder).get("model_type") == "llama"), None)
    return {name: own or Location(family.elsewhere[name]) for name in absent}


def _places(components: Components, names: Sequence[str]) -> dict[str, Place]:
    places = {}
    for name in names:
        config = components.find(name)
        if not isinstance(config, Location):
            raise InputError(f"The pipeline is loaded already, so its {name} cannot come from a file. Give its name.")
        places[name] = Place(config, components.class_of(name)[1])
    return places


def _given_text_encoders(given: Sequence[Any], places: Mapping[str, Place]) -> dict[str, Location]:
    """Each in its place. A folder or a hub name is known by its config, and a file by its weights."""
    files = [as_file(model) for model in given]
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
    return [config.get("model_type"), *(text_config.get(key) for key in _TELLING)]


def _check_absent(absent: Mapping[str, Place], family: FamilyRule, checkpoint: Path | None) -> None:
    optional = family.text.optional if family.text else ()
    if needed := {name: place for name, place in absent.items() if name not in optional}:
        lacking = f"{checkpoint} does not hold" if checkpoint else "No file was given for"
        alternative = "" if "image_encoder" in needed else ", or leave the text out (--no-text)"
        raise InputError(f"{lacking} {family.name}'s {_described(needed)}. Give each as a file (--text){alternative}.")
    if absent:
        _log.warning("warning: with no file for %s, zeros take its place, as in generation.", _described(absent))


def _described(places: Mapping[str, Place]) -> str:
    return listed([f"{name} ({place.class_name})" for name, place in places.items()])
