"""From settings to the arguments of `prebake.build`. This imports torch, so commands import it late."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prebake import encoders
from prebake.builder.executors import EXECUTORS
from prebake.builder.recipe import Options
from prebake.builder.seats import find_seat
from prebake.cli.declare import Settings, Target, arguments_for
from prebake.cli.lists import read_lines, read_prompts
from prebake.cli.models import check_model_flags, encoders_of_flags
from prebake.cli.options import BUILD_OPTIONS
from prebake.encoders.calls import TYPES, WITH_MODELS, made_by, renamed
from prebake.encoders.simple import IfPresent
from prebake.errors import InputError, one_of
from prebake.media import sizing
from prebake.media.caption_rules import StatedRules
from prebake.media.clips import Clips
from prebake.sources.detect import detect_source
from prebake.store.format.request import Call


def _for(target: Target, settings: Settings) -> dict[str, Any]:
    return arguments_for(target, BUILD_OPTIONS, settings)


def recipe_arguments(settings: Settings) -> dict[str, Any]:
    """Those that the recipe takes as they are, checked."""
    arguments = _for(Target.RECIPE, settings)
    Options(**arguments)
    return arguments


def build_arguments(settings: Settings) -> dict[str, Any]:
    """Also checks all that can be checked without touching a file, so that a wrong call fails at once."""
    arguments = {"size": _size(settings), **recipe_arguments(settings), **_for(Target.BUILD, settings)}
    if clips := _for(Target.CLIPS, settings):
        arguments["clips"] = Clips(clips.pop("frames", "auto"), **clips)
    if rules := _for(Target.CAPTIONS, settings):
        arguments["caption_rules"] = StatedRules(**rules)
    if "prompts" in settings:
        arguments["prompts"] = read_prompts(settings["prompts"])
    listed_patterns = [line for name in settings.get("exclude_from", ()) for line in read_lines("patterns", name)]
    arguments["exclude"] = [*settings.get("exclude", ()), *listed_patterns]
    check_model_flags(settings)
    encoders.Mask(**mask_meaning(settings))
    one_of("executor", settings.get("executor", "local"), EXECUTORS)
    find_seat(settings.get("rank"), settings.get("world_size"))
    return arguments


def _size(settings: Settings) -> Any:
    size = sizing.parse_size(settings.get("size", "auto"))
    if isinstance(size, sizing.Buckets):
        if not settings.get("buckets"):
            raise InputError("Several sizes go with --buckets. For one width and height, write 768x512.")
        return replace(size, upscale=not settings.get("no_upscale"))
    if settings.get("buckets"):
        side = sizing.side_of(size) if isinstance(size, tuple) else None
        return sizing.Buckets(side or "auto", upscale=not settings.get("no_upscale"))
    if settings.get("no_upscale"):
        raise InputError("--no-upscale goes with --buckets.")
    return size


def make_source(settings: Settings) -> Any:
    return detect_source(settings["source"], **_for(Target.SOURCE, settings))


def make_encoders(settings: Settings) -> list[Any]:
    """Those of the flags, then those for controls and masks unless a table sees to them, then the tables'."""
    chosen = encoders_of_flags(settings)
    tables = settings.get("encoders", ())
    if not any(table.get("input") == "control" for table in tables):
        chosen += for_controls(chosen)
    stores_anything = chosen or tables or "masks" in settings
    if not any(table.get("type") == "mask" for table in tables):
        if meaning := mask_meaning(settings):
            chosen.append(encoders.Mask(**meaning))
        elif stores_anything:
            chosen.append(IfPresent(encoders.Mask(), "mask"))
    return chosen + [encoder for table in tables for encoder in from_table(table, settings)]


def mask_meaning(settings: Settings) -> dict[str, Any]:
    return {name: settings[f"mask_{name}"] for name in ("values", "background") if f"mask_{name}" in settings}


def for_controls(chosen: Sequence[Any]) -> list[Any]:
    """A control picture is stored in the way that its picture is."""
    return [
        IfPresent(renamed(encoder, f"control_{encoder.name}", "control"), "control")
        for encoder in chosen
        if encoder.name in ("latents", "pixels")
    ]


def from_table(table: dict[str, Any], settings: Settings) -> list[Any]:
    arguments = dict(table)
    kind = one_of("The type of an [[encoders]] table", arguments.pop("type", None), TYPES)
    if kind in WITH_MODELS:
        codec = {} if kind == "latents" else _for(Target.CODEC, settings)
        arguments = _for(Target.MODELS, settings) | codec | arguments
    elif kind == "mask":
        arguments = mask_meaning(settings) | arguments
    return made_by(Call(kind, arguments))
