"""What a cache remembers of its build, as flags, and as the command that would make it."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from prebake._shell import command_line
from prebake.cli.declare import Option, Settings, Target, flag_of
from prebake.cli.options import BUILD_OPTIONS
from prebake.errors import PrebakeError, counted
from prebake.maintenance.updates.last_build import last_request
from prebake.store.format.documents import understanding
from prebake.store.format.request import DETECTED, Asked, Call, Request
from prebake.store.format.snapshot import open_snapshot
from prebake.store.storage.locate import storage_at
from prebake.store.storage.objects import without_secrets

_log = logging.getLogger("prebake")
# The flags that decide each of the encoders that flags can make, apart from the codec.
_PIPELINE = ("model", "family", "model_config", "revision", "variant")
DECIDING = {
    "latents": (*_PIPELINE, "vae", "precision", "dtype", "tiling", "slicing"),
    "text": (
        *_PIPELINE,
        "text",
        "no_text",
        "precision",
        "dtype",
        "max_length",
        "offload",
        "no_offload",
        "quantize",
        "text_device",
        "text_precision",
    ),
    "features": ("features", "features_size", "features_layers", "features_pooled", "precision", "dtype"),
    "pixels": ("pixels",),
    "mask": ("mask_values", "mask_background"),
}
# By the type of a call, the flags of the arguments that have other names.
_RENAMED = {
    "pipeline": {"pipeline": "model", "config": "model_config"},
    "text": {"model": "text"},
    "features": {"model": "features", "size": "features_size", "layer": "features_layers"},
    "mask": {"values": "mask_values", "background": "mask_background"},
}
_MOST_PATTERNS = 20


class Flags(NamedTuple):
    settings: dict[str, Any]
    left_out: list[str]  # what no flag can say


def flags_of(request: Request) -> Flags:
    flags = Flags({}, [])
    _add_source(flags, request.source)
    _add_encoders(flags, [own for own in request.encoders if own.became])
    _add_options(flags, request.options)
    return flags


def _add_arguments(flags: Flags, target: Target, arguments: Settings) -> None:
    """The other way round from `arguments_for`."""
    options = [option for option in BUILD_OPTIONS if option.to is target]
    for name, value in arguments.items():
        switch = next((option for option in options if option.sets == (name, value)), None)
        option = next((own for own in options if name == (own.argument or own.name) and not own.sets), None)
        if switch:
            flags.settings[switch.name] = True
        elif option and (option.type is not bool or isinstance(value, bool)):
            flags.settings[option.name] = value
        else:
            flags.left_out.append(f"the option {name}")


def _add_source(flags: Flags, call: Call | None) -> None:
    if call is None or isinstance(call.place, list):
        flags.left_out.append("the source")
        return
    flags.settings["source"] = call.place
    arguments = {name: value for name, value in call.arguments.items() if name != call.place_name}
    if call.type not in (DETECTED, "folder"):
        arguments["layout"] = call.type
    _add_arguments(flags, Target.SOURCE, arguments)


def _add_options(flags: Flags, options: Settings) -> None:
    rest = dict(options)
    settings = flags.settings
    size = rest.pop("size", "auto")
    if isinstance(size, dict):
        settings["buckets"] = True
        if not size.get("upscale", True):
            settings["no_upscale"] = True
        if size.get("step"):
            flags.left_out.append(f"the buckets' step of {size['step']}")
        size = size.get("side")
        if isinstance(size, list):
            sides = size * 2 if len(size) == 1 else size  # only a comma tells --size that it has a list
            size = ",".join(map(str, sides))
    if size != "auto":
        settings["size"] = _as_size(size)
    clips = {name: value for name, value in rest.pop("clips", {}).items() if value not in (None, "head")}
    _add_arguments(flags, Target.CLIPS, clips)
    _add_arguments(flags, Target.CAPTIONS, rest.pop("caption_rules", {}))
    if isinstance(colour := rest.get("background"), list):
        rest["background"] = f"#{bytes(colour).hex()}"
    settings |= {name: rest.pop(name) for name in ("prompts", "exclude") if name in rest}
    if fixes := rest.pop("caption_fixes", None):
        settings["caption_fixes"] = [fix["path"] for fix in fixes]
        flags.left_out.extend(f"that the fixes are in the column {fix['column']}" for fix in fixes if fix["column"])
    _add_arguments(flags, Target.RECIPE, rest)


def _as_size(size: Any) -> Any:
    if not isinstance(size, list):
        return size
    return size[0] if size[0] == size[1] else "x".join(map(str, size))


def _add_encoders(flags: Flags, encoders: list[Asked]) -> None:
    """Flags such as --precision go to several encoders, so one that would need another value is left out."""
    fixed: dict[str, Any] = {}
    names = [own.name for own in encoders]
    for asked in sorted(encoders, key=lambda own: own.name == "text"):
        if asked.if_present == "control" and asked.name.removeprefix("control_") in names:  # it comes with that
            continue
        own = _flags_of_encoder(asked)
        if own and asked.name == "text" and own["precision"] != fixed.get("precision", own["precision"]):
            own["text_precision"] = own["text_precision"] or own["precision"] or "auto"
            del own["precision"]
        is_stranded = asked.name == "text" and own and own.get("model") and "latents" not in names
        if own is None or is_stranded or any(fixed.get(name, value) != value for name, value in own.items()):
            if asked.part not in ("condition", "image_embeds"):
                flags.left_out.append(f"the column {asked.name}")
        else:
            fixed |= own
    if fixed.get("model") and "text" not in fixed:
        fixed["no_text"] = True
    flags.settings.update({name: value for name, value in fixed.items() if value is not None})


def _flags_of_encoder(asked: Asked) -> dict[str, Any] | None:
    """With None for each flag that must not be given. None in all, if flags cannot make it."""
    if asked.call is None or asked.name not in DECIDING or asked.name != (asked.part or asked.call.type):
        return None
    given = {_RENAMED.get(asked.call.type, {}).get(name, name): value for name, value in asked.call.arguments.items()}
    if asked.call.type == "pipeline":
        others = set(DECIDING["text" if asked.name == "latents" else "latents"]) - set(DECIDING[asked.name])
        given = {name: value for name, value in given.items() if name not in others}
    if given.pop("tokens", True) is False:
        given["features_pooled"] = True
    if given.get("offload") is False:
        del given["offload"]
        given["no_offload"] = True
    if given.get("text") and not isinstance(given["text"], list):
        given["text"] = [given["text"]]
    if "features_size" in given:
        given["features_size"] = _as_size(given["features_size"])
    if asked.name == "pixels":
        given["pixels"] = True

    deciding = DECIDING[asked.name]
    if asked.call.type in ("text", "features"):  # a lone model goes beside any pipeline, and may have a version
        deciding = (*(name for name in deciding if name not in _PIPELINE), *given.keys() & {"revision", "variant"})
    if not given.keys() <= set(deciding) or (asked.name == "latents" and asked.codec != "raw"):
        return None
    codec = {"codec": None if asked.codec == "raw" else asked.codec} if asked.name in ("text", "features") else {}
    return dict.fromkeys(deciding) | given | codec


def describe_command(cache: str, snapshot_id: str) -> dict[str, Any]:
    """For `info`."""
    snapshot = open_snapshot(storage_at(cache), snapshot_id)
    supplied = {record.name for record in snapshot.content.encoders if record.kind == "supplied"}
    try:
        with understanding(snapshot.storage.label):
            request = last_request(snapshot)
            asked = [own for own in request.encoders if own.name not in supplied]
            command, left_out = _command(replace(request, encoders=asked), without_secrets(cache))
    except PrebakeError as error:  # the rest of the description still holds
        _log.warning("warning: %s", error)
        return {"command": None, "not_in_command": [], "exclude": []}
    return {"command": command, "not_in_command": left_out, "exclude": request.options.get("exclude", [])}


def _command(request: Request, cache: str) -> tuple[str, list[str]]:
    """The command, and what it leaves out."""
    settings, left_out = flags_of(request)
    if request.is_guess and request.source:
        left_out.append("the source's options, which release 1 did not record")
    if prompts := settings.pop("prompts", None):
        left_out.append(f"{counted(len(prompts), 'validation prompt')} (--prompts FILE)")
    if len(settings.get("exclude", ())) > _MOST_PATTERNS:
        left_out.append(f"{len(settings.pop('exclude')):,} patterns to exclude (--exclude-from FILE; see --json)")
    if "mask" in request.inputs and not any(own.became == ["mask"] for own in request.encoders):
        left_out.append("that masks are not stored")
    words = [
        "prebake",
        "build",
        _spelled(settings.pop("source", "SOURCE")),
        _spelled(Path(cache) if cache[:1] == "-" else cache),
    ]
    for option in BUILD_OPTIONS:
        if option.name in settings:
            words += _words(option, settings[option.name])
    return command_line(words), left_out


def _words(option: Option, value: Any) -> Iterator[str]:
    flag = flag_of(option.name)
    if option.type is bool:
        if value:
            yield flag
        return
    values = value if isinstance(value, list) else [value]
    texts = list(map(_spelled, values)) or ["none"]
    if option.type != list[str]:  # it cannot be repeated
        texts = [",".join(texts)]
    for text in texts:
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _spelled(value: Any) -> str:
    if not isinstance(value, Path):
        return "none" if value is False else str(value)
    path = Path(os.path.abspath(value))
    if not path.is_relative_to(Path.cwd()):
        return path.as_posix()
    relative = path.relative_to(Path.cwd()).as_posix()
    return f"./{relative}" if relative in ("none", "alpha") or relative.startswith("-") else relative
