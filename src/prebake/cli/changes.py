"""From the flags of `update`, over those that the cache remembers, to its changes. This imports torch."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from prebake import encoders
from prebake.builder.build import build
from prebake.builder.report import Report
from prebake.builder.review import Outdated
from prebake.cli.arguments import build_arguments, for_controls, from_table, mask_meaning
from prebake.cli.declare import Settings, Target, arguments_for, flag_of, parse_settings
from prebake.cli.models import encoders_of_flags, has_lone_text
from prebake.cli.options import BUILD_OPTIONS
from prebake.cli.output import wrong_call
from prebake.cli.remembered import DECIDING, flags_of
from prebake.encoders.base import Encoder
from prebake.encoders.simple import IfPresent
from prebake.errors import InputError, listed
from prebake.maintenance.updates.encoders import with_stored_options
from prebake.maintenance.updates.last_build import last_request
from prebake.maintenance.updating import open_for_update, update_from
from prebake.media.sizing import Buckets
from prebake.store.format.request import Request
from prebake.store.format.snapshot import Snapshot
from prebake.store.storage.locate import storage_at

# As `build` has them, so that the command which `info` shows gives the same snapshot.
_ORDER = (
    "latents",
    "text",
    "condition",
    "image_embeds",
    "features",
    "pixels",
    "control_latents",
    "control_pixels",
    "mask",
)
# A flag makes the cache forget these, which were about what it replaces or say the opposite.
_SUPERSEDES = {
    "model": ("family", "model_config", "revision", "variant"),
    "family": ("model_config",),
    "text": ("no_text",),
    "no_text": ("text", "max_length", "quantize", "offload", "no_offload", "text_precision"),
    "offload": ("no_offload",),
    "no_offload": ("offload",),
    "max_rejected": ("strict",),
}
_ARGUMENTS = {"buckets": "size", "no_upscale": "size", "exclude_from": "exclude"}
_OF_ENCODERS = {flag for flags in DECIDING.values() for flag in flags}
_MODEL_OPTIONS = {*_OF_ENCODERS, "encoders"} - {"model", "vae", "text", "features"}
_GROUPS = {Target.CLIPS: "clips", Target.CAPTIONS: "caption_rules"}


def update_by_flags(given: Settings, drop: Sequence[str], reset: Collection[str]) -> Report:
    storage = storage_at(given["cache"])
    while True:
        try:
            return _update(open_for_update(storage), given, drop, reset)
        except Outdated:
            continue


def _update(snapshot: Snapshot, given: Settings, drop: Sequence[str], reset: Collection[str]) -> Report:
    request = last_request(snapshot)
    before = _remembered_flags(request)
    forgotten = {*reset, *(name for flag in given for name in _SUPERSEDES.get(flag, ()))}
    merged = {name: value for name, value in before.items() if name not in forgotten} | dict(given)
    with wrong_call():
        changes = _changes(merged, given, reset)
    if isinstance(size := changes.get("size"), Buckets) and isinstance(earlier := request.options.get("size"), dict):
        changes["size"] = replace(size, step=earlier.get("step"))  # which no flag says
    new = _new_encoders(before, merged, given, request)
    if _MODEL_OPTIONS.isdisjoint([*given, *reset]):
        unrecorded = {asked.name for asked in request.encoders if asked.call is None}
        writes = not changes.get("dry_run")
        new = [with_stored_options(snapshot, own, writes=writes) if own.name in unrecorded else own for own in new]

    if given.get("no_text") and "text" not in merged and any(own.name == "text" for own in request.encoders):
        drop = [*drop, "text"]
    source = False if given.get("source") == "none" else given.get("source")
    new = [encoder for encoder in new if encoder.name not in drop]
    return update_from(snapshot, source, new, drop, changes, replacing=reset, order=_ORDER)


def _remembered_flags(request: Request) -> dict[str, Any]:
    """Those that other flags combine with. The library remembers the rest by itself."""
    of_source = {option.name for option in BUILD_OPTIONS if option.to is Target.SOURCE}
    apart = {*of_source, "source", "prompts", "exclude", "caption_fixes"}
    settings = {name: value for name, value in flags_of(request).settings.items() if name not in apart}
    return dict(parse_settings(BUILD_OPTIONS, settings))


def _changes(merged: Settings, given: Settings, reset: Collection[str]) -> dict[str, Any]:
    """Only the arguments that a flag touches, so that what flags cannot say stays as it was."""
    arguments = build_arguments(merged)
    defaults = inspect.signature(build).parameters
    changes: dict[str, Any] = {}
    for option in BUILD_OPTIONS:
        name = option.sets[0] if option.sets else option.argument or option.name
        if option.to is Target.SOURCE and option.name in reset:
            changes[name] = None
        name = _GROUPS.get(option.to) or _ARGUMENTS.get(name, name)  # type: ignore[arg-type]
        is_builds = name in defaults and option.to is not Target.SOURCE and not option.positional
        if is_builds and (option.name in given or option.name in reset):
            changes[name] = arguments.get(name, defaults[name].default)
    if not changes.get("exclude") and "exclude" not in reset:  # an empty list would clear the earlier ones
        changes.pop("exclude", None)
    if "codec" in given or "codec" in reset:
        changes["codec"] = merged.get("codec", "raw")
    return changes | arguments_for(Target.SOURCE, BUILD_OPTIONS, given)


def _new_encoders(before: Settings, merged: Settings, given: Settings, request: Request) -> list[Encoder]:
    """Those that the flags now say otherwise. The others are left to the cache, and so may do without a model."""
    differing = {name for name in {*before, *merged} if before.get(name) != merged.get(name)}
    changed = {name for name, flags in DECIDING.items() if differing.intersection(flags)}
    is_lone = has_lone_text(merged)
    if is_lone and differing.intersection(DECIDING["text"]) <= set(DECIDING["latents"]) - {"precision", "dtype"}:
        changed.discard("text")

    unwanted = {name for name in ("features", "pixels") if name not in changed}
    if "latents" not in changed and (is_lone or "text" not in changed):
        unwanted |= {"model", "family", "model_config", "vae"}
    if is_lone and "text" not in changed:
        merged = {**merged, "no_text": True}
        unwanted.add("text")
    if "model" in merged and "model" in unwanted:  # whose version it is
        unwanted |= {"revision", "variant"}
    made = encoders_of_flags({name: value for name, value in merged.items() if name not in unwanted})
    made = [own for own in made if (own.name if own.name in DECIDING else "latents") in changed]
    _check_effect(differing - {"no_text", *DECIDING["mask"]}, given, made)

    tables = [encoder for table in given.get("encoders", ()) for encoder in from_table(table, given)]
    has_mask = any(own.name == "mask" for own in request.encoders)
    others: list[Encoder] = for_controls(made)
    if "mask" in changed:
        others.append(encoders.Mask(**mask_meaning(merged)))
    elif not has_mask and (given.get("masks") or given.get("instances")):
        others.append(IfPresent(encoders.Mask(), "mask"))
    return list({own.name: own for own in [*made, *others, *tables]}.values())


def _check_effect(differing: Collection[str], given: Settings, made: Sequence[Encoder]) -> None:
    """A flag such as --max-length does nothing to a model that the cache does not know by its flags."""
    of_models = _OF_ENCODERS.intersection(differing)
    idle = sorted(of_models.difference(*(DECIDING.get(own.name, ()) for own in made)))
    if idle and "encoders" not in given and not given.get("no_text"):
        flags = listed([flag_of(name) for name in idle])
        if idle[0] not in given:
            raise InputError(f"Without {flags} there is no such encoder. To leave out its column, give --drop.")
        raise InputError(f"{flags} would change none of this cache's encoders. Name the model that it is for too.")
