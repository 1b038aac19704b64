"""From settings to the arguments of `prebake.build`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from prebake import encoders
from prebake.builder.executors import EXECUTORS
from prebake.builder.recipe import Options
from prebake.builder.team import find_seat
from prebake.cli.settings import parse_frames, parse_size
from prebake.encoders.models.precision import check_precision
from prebake.encoders.simple import IfPresent
from prebake.errors import InputError, gist, one_of, whole_number
from prebake.media import sizing
from prebake.media.clips import Clips
from prebake.sources.detect import detect_source

_KINDS: dict[str, Any] = {
    "latents": encoders.Latents,
    "text": encoders.Text,
    "features": encoders.Features,
    "pipeline": encoders.from_pipeline,
    "pixels": encoders.Pixels,
    "mask": encoders.Mask,
    "pyramid": encoders.Pyramid,
}


def _given(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def build_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Also checks all that can be checked without touching a file."""
    size = sizing.parse_size(parse_size(settings.get("size", "auto")))
    if settings.get("buckets"):
        side = round(math.sqrt(size[0] * size[1])) if isinstance(size, tuple) else None
        size = sizing.Buckets(side or "auto", upscale=not settings.get("no_upscale"))
    elif settings.get("no_upscale"):
        raise InputError("--no-upscale goes with --buckets.")
    options = {"size": size, **_given(settings, "flip", "crops", "val", "seed", "batch_size", "rehash", "max_rejected")}
    options |= _given(settings, "background")
    if _given(settings, "frames", "fps", "take"):
        options["clips"] = Clips(parse_frames(settings.get("frames", "auto")), **_given(settings, "fps", "take"))
    if settings.get("strict"):
        options["max_rejected"] = 0
    Options(**options)
    check_precision(settings.get("precision", "auto"), settings.get("dtype"))
    whole_number("max_length", settings.get("max_length", 2), 2)
    one_of("executor", settings.get("executor", "local"), EXECUTORS)
    whole_number("workers", settings.get("workers", 1))
    find_seat(settings.get("rank"), settings.get("world_size"))
    options |= _given(settings, "device", "executor", "workers", "rank", "world_size")
    return options | {"wait": not settings.get("no_wait")}


def make_source(settings: Mapping[str, Any]) -> Any:
    options = _given(settings, "layout", "instances", "categories", "default_caption", "lines", "line_order")
    options |= _given(settings, "image_column", "caption_column", "caption_extension")
    options |= _given(settings, "classes", "repeats", "allow_outside")
    places = _given(settings, "captions", "masks", "control")
    options |= {name: False if place == "none" else place for name, place in places.items()}
    options |= {name: False for name in ("classes", "splits") if settings.get(f"no_{name}")}
    if isinstance(options.get("categories"), str):
        options["categories"] = [name.strip() for name in options["categories"].split(",")]
    return detect_source(settings["source"], **options)


def make_encoders(settings: Mapping[str, Any]) -> list[Any]:
    numbers = _given(settings, "precision", "dtype")
    textual = numbers | _given(settings, "max_length")
    cutting = _given(settings, "tiling", "slicing")
    found: list[Any] = []
    if "model" in settings:
        own_text = not settings.get("no_text") and "text" not in settings
        found += encoders.from_pipeline(settings["model"], settings.get("vae"), own_text, **textual, **cutting)
    elif "vae" in settings:
        found.append(encoders.Latents(settings["vae"], **numbers, **cutting))
    if "text" in settings:
        found.append(encoders.Text(settings["text"], **textual))
    if "features" in settings:
        found.append(encoders.Features(settings["features"], **numbers))
    if settings.get("pixels"):
        found.append(encoders.Pixels())
    tables = settings.get("encoders", ())
    if not any(table.get("input") == "control" for table in tables):
        twins = (each for each in list(found) if each.name in ("latents", "pixels"))
        found += [IfPresent(replace(each, name=f"control_{each.name}", input="control"), "control") for each in twins]
    if (found or tables or "masks" in settings) and not any(table.get("type") == "mask" for table in tables):
        found.append(IfPresent(encoders.Mask(), "mask"))
    return found + [_from_table(dict(table), numbers) for table in tables]


def _from_table(table: dict[str, Any], numbers: dict[str, Any]) -> Any:
    kind = one_of("The type of an [[encoders]] table", table.pop("type", None), _KINDS)
    try:
        return _KINDS[kind](**(table if kind in ("pixels", "mask", "pyramid") else numbers | table))
    except TypeError as error:
        raise InputError(
            f"The [[encoders]] table of type {kind}: {gist(error).partition('() ')[2] or error}."
        ) from error
