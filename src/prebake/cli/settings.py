"""A build's settings, from a TOML file and from flags, which have the same names and win."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prebake.errors import InputError

_TEXT, _FLAG, _WHOLE = (str,), (bool,), (int,)
TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("source", "cache", "captions", "masks", "default_caption", "lines"), _TEXT),
    **dict.fromkeys(("layout", "control", "instances", "caption_column", "line_order", "background"), _TEXT),
    **dict.fromkeys(("image_column", "caption_extension"), _TEXT),
    **dict.fromkeys(("classes", "no_classes", "repeats", "no_splits", "allow_outside"), _FLAG),
    "categories": (str, list),
    **dict.fromkeys(("model", "vae", "text", "features", "precision", "dtype", "device"), _TEXT),
    **dict.fromkeys(("pixels", "buckets", "no_upscale", "flip", "no_text", "rehash", "strict"), _FLAG),
    **dict.fromkeys(("crops", "seed", "batch_size", "max_length", "workers", "rank", "world_size"), _WHOLE),
    **dict.fromkeys(("tiling", "slicing", "no_wait"), _FLAG),
    "executor": _TEXT,
    "frames": (int, str, list),
    "fps": (int, float),
    "take": _TEXT,
    "size": (int, str, list),
    "val": (int, float),
    "max_rejected": (int, float),
    "encoders": (list,),
}
_PATHS = ("source", "cache", "captions", "masks", "control", "instances")
_KEYWORDS = ("none", "alpha")  # in place of a path
_MODELS = ("model", "vae", "text", "features", "tokenizer", "pipeline")


def read_config(path: Path) -> dict[str, Any]:
    from prebake.media.limits import Unusable
    from prebake.media.text import decode_text

    try:
        table = tomllib.loads(decode_text(path.read_bytes())[0])
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except (tomllib.TOMLDecodeError, Unusable, RecursionError) as error:
        raise InputError(
            f"{path}: not valid TOML: {error}. A path with backslashes goes in 'single quotes'."
        ) from error
    settings = {name.replace("-", "_"): value for name, value in table.items()}
    for name, value in settings.items():
        if name not in TYPES:
            near = difflib.get_close_matches(name.lower(), TYPES, 1)
            raise InputError(f"{path}: there is no setting {name!r}." + (f" Did you mean {near[0]}?" if near else ""))
        if type(value) not in TYPES[name] or (name == "encoders" and not all(isinstance(each, dict) for each in value)):
            wanted = "[[encoders]] tables" if name == "encoders" else " or ".join(kind.__name__ for kind in TYPES[name])
            raise InputError(f"{path}: {name} must be {wanted}, not {value!r}.")
    settings["encoders"] = [_beside(path.parent, each) for each in settings.get("encoders", ())]
    return _beside(path.parent, settings)


def _beside(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Paths are relative to the file. A model's name is one only if it is found there."""
    resolved = dict(settings)
    for name, value in settings.items():
        if name in _PATHS + _MODELS and isinstance(value, str) and value not in ("", *_KEYWORDS) and "://" not in value:
            path = folder / Path(value).expanduser()
            if name in _PATHS or path.exists():
                resolved[name] = str(path)
    return resolved


def parse_size(size: Any) -> Any:
    if not isinstance(size, str) or size == "auto":
        return size
    found = re.fullmatch(r"\s*(\d+)(?:\s*[xX\u00d7]\s*(\d+))?\s*", size)
    if not found:
        raise InputError(f"The size must be a number or WIDTHxHEIGHT, such as 512 or 768x512, not {size!r}.")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def parse_frames(frames: Any) -> Any:
    if not isinstance(frames, str) or frames == "auto":
        return frames
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", frames):
        raise InputError(f"--frames takes a count or several, such as 33 or 17,33,49, not {frames!r}.")
    return [int(count) for count in frames.split(",")]


def parse_val(text: str) -> float:
    try:
        return int(text) if text.strip().isdecimal() else float(text)
    except ValueError:
        raise InputError(f"--val takes a fraction such as 0.02, or a number of rows, not {text!r}.") from None
