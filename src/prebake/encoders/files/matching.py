"""Which of a pipeline's components a file holds."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from prebake.encoders.files.denoisers import denoiser_in, is_adapter
from prebake.encoders.files.held import VAE, Held, Outline
from prebake.encoders.files.opening import named_like_weights, open_weights
from prebake.encoders.files.packing import Packing
from prebake.encoders.files.part import FilePart, models_in
from prebake.encoders.files.stored import WeightsFile
from prebake.encoders.files.wanted import fits, is_of_kind, outline_wanted
from prebake.encoders.models.finding import Location, read_json
from prebake.errors import InputError, NotFoundError, listed, printable

# The VAEs of the first two have the same shapes, as have those of the rest. These factors tell their configs apart.
_SCALING = {"sd": 0.18215, "sdxl": 0.13025, "sd3": 1.5305}
_SCALING |= dict.fromkeys(("flux", "chroma", "lumina2", "z-image", "hidream"), 0.3611)
_log = logging.getLogger("prebake")


class Place(NamedTuple):
    """A component of a pipeline, which lacks only its weights."""

    config: Location  # the folder of its config.json
    class_name: str  # in diffusers for a VAE, and otherwise in transformers
    unprojected: bool = False  # these two are as in `FilePart`
    sees: bool = False


class Checkpoint(NamedTuple):
    """What the names and shapes of a denoiser's weights say of a file."""

    family: str
    repository: str | None  # of its configs, where that is not the family's usual one


class _Found(NamedTuple):
    file: WeightsFile
    held: Held


def labels_in(origin: str) -> list[str]:
    """A cache's note of where an encoder came from lists the label of each of its models."""
    return origin.split(", ")


def names_files(origin: str) -> bool:
    """Whether any of them is a file of weights."""
    return any(map(named_like_weights, labels_in(origin)))


def kinds_in(file: Path) -> set[str]:
    """Which of "vae" and "text" it holds."""
    return {"vae" if held.outline.kind == VAE else "text" for held in models_in(open_weights(file))}


def recognise(file: Path) -> Checkpoint | None:
    """None if it holds no denoiser that is known. A LoRA is refused, and so is a denoiser unlike its family's."""
    opened = open_weights(file)
    _refuse_adapter(opened)
    denoiser = denoiser_in(opened)
    if denoiser is None:
        return None
    if denoiser.unlike:
        raise InputError(
            f"{file}: its denoiser {denoiser.unlike}, and prebake does not make its columns. For the plain columns of "
            f"{denoiser.family}, use --family {denoiser.family} with --vae and --text, which may name this same file."
        )
    return Checkpoint(denoiser.family, denoiser.repository)


def parts_of_checkpoint(file: Path, places: Mapping[str, Place]) -> dict[str, Location]:
    """The components that it holds, by their places' names. It may hold any of them, or none."""
    opened, wanted = open_weights(file), _wanted(places)
    _refuse_adapter(opened)
    models = [_Found(opened, held) for held in models_in(opened)]
    chosen = _assign(models, wanted, places)
    # A fine-tuned checkpoint's own encoder must not be passed over in silence.
    for found in models:
        empty = {name: wanted[name] for name in wanted.keys() - chosen.keys()}
        alike = {name: outline for name, outline in empty.items() if is_of_kind(found.held.outline, outline)}
        if alike and not any(found is other for other in chosen.values()):
            raise _misfit(opened, [found.held], alike)
    return {name: _part(found, places[name], wanted[name]) for name, found in chosen.items()}


def parts_of_files(files: Sequence[Path], places: Mapping[str, Place]) -> dict[str, Location]:
    """Each file in the place that it fits. One that fits none is refused.

    A whole checkpoint fills those of its places that no file of one model does.
    """
    wanted = _wanted(places)
    alone: list[_Found] = []
    bundled: list[_Found] = []
    for file in dict.fromkeys(file.absolute() for file in files):
        opened = open_weights(file)
        _refuse_adapter(opened)
        models = list(models_in(opened))
        fitting = [_Found(opened, held) for held in models if any(fits(held, outline) for outline in wanted.values())]
        if not fitting:
            raise _misfit(opened, models, wanted)
        (bundled if len(fitting) > 1 else alone).extend(fitting)
    preferred = _assign(alone, wanted, places)
    chosen = _assign(bundled, wanted, places) | preferred
    return {name: _part(chosen[name], places[name], wanted[name]) for name in places if name in chosen}


def _wanted(places: Mapping[str, Place]) -> dict[str, Outline]:
    wanted = {}
    for name, place in places.items():
        config = _config_of(place)
        if not config:
            raise NotFoundError(f"{place.config} has no config.json. Give a pipeline's configs (--model-config).")
        outline = wanted[name] = outline_wanted(place.class_name, config)
        for size in (outline.width, outline.layers, outline.vocabulary):
            if not isinstance(size, int | None):
                raise InputError(f"{place.config}/config.json has {size!r} where a whole number belongs. Correct it.")
    return wanted


def _config_of(place: Place) -> dict[str, Any]:
    return read_json(place.config.settings() / "config.json")


def _assign(models: Sequence[_Found], wanted: Mapping[str, Outline], places: Mapping[str, Place]) -> dict[str, _Found]:
    """Those that fit one place go first, and leave the others fewer to choose from."""
    options = [(found, [name for name in wanted if fits(found.held, wanted[name])]) for found in models]
    options = [(found, _narrowed(found.held, names, places)) for found, names in options if names]
    chosen: dict[str, _Found] = {}
    for found, names in sorted(options, key=lambda option: len(option[1])):
        free = [name for name in names if name not in chosen]
        if not free:
            raise InputError(
                f"{_named(chosen[names[0]])} and {_named(found)} both hold {found.held.outline}, the {names[0]}. "
                "Give only one of them."
            )
        if len(free) > 1:
            raise InputError(
                f"{_named(found)} fits {' and '.join(free)} alike, so its place cannot be told. "
                "Give the model as a folder."
            )
        chosen[free[0]] = found
    return chosen


def _narrowed(held: Held, names: list[str], places: Mapping[str, Place]) -> list[str]:
    """Of places for CLIPs of one size: by a checkpoint's own name for it, or else by whether it has a projection."""
    if len(names) < 2:
        return names
    if "clip_l." in held.prefix or "embedders.0." in held.prefix:
        return names[:1]
    if "clip_g." in held.prefix or "embedders.1." in held.prefix:
        return names[1:2]
    projects = "text_projection.weight" in held.sources
    return [name for name in names if places[name].class_name.endswith("WithProjection") == projects] or names


def _named(found: _Found) -> str:
    is_bundled = found.held.prefix.startswith(("text_encoders.", "cond", "vae.", "first_stage_model."))
    return f"{found.file.path} (under {found.held.prefix.rstrip('.')})" if is_bundled else str(found.file.path)


def _part(found: _Found, place: Place, wanted: Outline) -> Location:
    file, held = found
    if wanted.kind == VAE:
        _check_family_of_vae(file, place)
    elif wanted.sees and held.outline.sees is None:
        _log.warning(
            "warning: %s has no vision tower. It is taken for %s, though the model for text alone has the same shapes.",
            printable(file.path.name),
            wanted,
        )
    return FilePart(
        file.path.absolute(),
        config=place.config,
        class_name=place.class_name,
        library="diffusers" if wanted.kind == VAE else "transformers",
        layout=held.layout,
        prefix=held.prefix,
        unprojected=place.unprojected,
        sees=place.sees,
    )


def _check_family_of_vae(file: WeightsFile, place: Place) -> None:
    denoiser = denoiser_in(file)
    scaling = _config_of(place).get("scaling_factor")
    if denoiser and denoiser.family in _SCALING and scaling in _SCALING.values():
        family = next(name for name, factor in _SCALING.items() if factor == scaling)
        if _SCALING[denoiser.family] != scaling:
            raise InputError(
                f"{file.path} is a checkpoint of {denoiser.family}, but {place.config} describes the VAE of {family}, "
                "whose latents are different. Give the VAE and the config of one family."
            )


def _refuse_adapter(file: WeightsFile) -> None:
    if is_adapter(file):
        raise InputError(f"{file.path} is a LoRA, which only adjusts another model. Give that model's own file.")


def _misfit(file: WeightsFile, models: Sequence[Held], wanted: Mapping[str, Outline]) -> InputError:
    for held in models:
        if any(is_of_kind(held.outline, outline) for outline in wanted.values()):
            Packing(file, held.names).check()  # shapes mean little in an unknown quantisation
    contents = [str(held.outline) for held in models]
    if denoiser := denoiser_in(file):
        contents.insert(0, f"a denoiser of {denoiser.family}")
    holds = " and ".join(contents) or f"no model that prebake knows ({listed(list(file.tensors), 3) or 'no tensors'})"
    needed = ", or ".join(f"{outline} for {name}" for name, outline in sorted(wanted.items()))
    return InputError(
        f"{file.path} holds {holds}. What is wanted is {needed or 'nothing more'}. "
        "Check the file, and the family or config (--family, --model-config)."
    )
