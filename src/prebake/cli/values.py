"""Options' values, from the text that a user types. A config file may give numbers and lists, which pass."""

import math
import re
from collections.abc import Callable
from typing import Any

import prebake
from prebake.errors import InputError, whole_number


def at_least(least: int, name: str) -> Callable[[int], int]:
    return lambda value: whole_number(name, value, least)


def parse_size(size: Any) -> Any:
    if not isinstance(size, str) or size == "auto":
        return size
    found = re.fullmatch(r"\s*(\d+)(?:\s*[xX\u00d7]\s*(\d+))?\s*", size)
    if not found:
        raise InputError(f"The size must be a number or WIDTHxHEIGHT, such as 512 or 768x512, not {size!r}.")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def parse_sizes(size: Any) -> Any:
    """Several sides come as `Buckets`. A list of two is a width and a height."""
    if isinstance(size, str) and "," in size:
        if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)+", size):
            raise InputError(f"Several sizes are sides with commas between, such as 512,768,1024, not {size!r}.")
        return prebake.Buckets([int(side) for side in size.split(",")])
    return prebake.Buckets(size) if isinstance(size, list) and len(size) != 2 else parse_size(size)


def parse_reference_size(size: str | int) -> str | int:
    return int(size) if isinstance(size, str) and size.strip().isdecimal() else size


def paths_or_none(given: str | list[str]) -> list[str] | bool:
    return False if as_list(given) == ["none"] else as_list(given)


def names_or_none(given: str | list[str]) -> list[str]:
    return [] if as_list(given) == ["none"] else [name for own in as_list(given) for name in parse_names(own)]


def parse_frames(frames: Any) -> Any:
    if not isinstance(frames, str) or frames == "auto":
        return frames
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", frames):
        raise InputError(f"--frames takes a count or several, such as 33 or 17,33,49, not {frames!r}.")
    return [int(count) for count in frames.split(",")]


def parse_layers(layers: Any) -> Any:
    if not isinstance(layers, str):
        return layers
    try:
        return [int(layer) for layer in layers.split(",")]
    except ValueError:
        raise InputError(f"--features-layers takes a layer or several, such as 8 or 4,8,-1, not {layers!r}.") from None


def parse_val(val: str | float) -> float:
    if not isinstance(val, str):
        return val
    try:
        return int(val) if val.strip().isdecimal() else float(val)
    except ValueError:
        raise InputError(f"--val takes a fraction such as 0.02, or a number of rows, not {val!r}.") from None


def parse_names(names: str | list[str]) -> list[str]:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def path_or_none(text: str) -> str | bool:
    """Sources take False for "do not look for any"."""
    return False if text == "none" else text


def parse_fov(degrees: str) -> tuple[float, float]:
    """The lowest and the highest, in radians."""
    ends = degrees.split(",") if "," in degrees else (degrees, degrees)
    try:
        low, high = map(float, ends)
    except ValueError:
        low = high = math.nan
    if not 5 <= low <= high <= 150:
        raise InputError(f"--fov takes degrees from 5 to 150, or a range such as 40,70, not {degrees!r}.")
    return math.radians(low), math.radians(high)
