"""A build's settings from a TOML file, whose keys are the flags' names."""

import difflib
import logging
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from prebake.cli.declare import Option, Settings
from prebake.errors import InputError
from prebake.media.limits import Unusable
from prebake.media.text import decode_text

_log = logging.getLogger("prebake")
_TABLES = Option("encoders", list[dict[str, Any]], help=None)  # [[encoders]], which has no flag
_MODELS_IN_TABLES = ("model", "vae", "text", "tokenizer", "pipeline", "config")
_KEYWORDS = ("", "none", "alpha")  # in place of a path


def read_config(path: Path, options: Sequence[Option]) -> Settings:
    known = {option.name: option for option in (*options, _TABLES)}
    settings = {}
    for key, value in _read_toml(path).items():
        name = key.replace("-", "_")
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, 1)
            advice = f"Did you mean {near[0]}?" if near else "See prebake build --help."
            raise InputError(f"{path}: there is no setting {name!r}. {advice}")
        option = known[name]
        _check_type(path, option, value)
        if option is _TABLES:
            value = [_table_beside(path.parent, table) for table in value]
        elif option.path:
            value = _beside(path.parent, value, only_if_found=option.path == "if found")
        settings[name] = value
    return settings


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        text, warning = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error
    if warning:
        _log.warning("warning: %s: %s.", path, warning)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = " A path with backslashes goes in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{path}: not valid TOML: {error}.{advice}") from error


def _check_type(path: Path, option: Option, value: Any) -> None:
    kind = option.config_type or option.type
    try:
        TypeAdapter(kind).validate_python(value, strict=True)
    except ValidationError as error:
        wanted = "[[encoders]] tables" if option is _TABLES else _spelled(kind)
        raise InputError(f"{path}: {option.name} must be {wanted}, not {value!r}.") from error


def _spelled(kind: Any) -> str:
    """`int | str` as "int or str"."""
    return kind.__name__ if isinstance(kind, type) else str(kind).replace("|", "or")


def _table_beside(folder: Path, table: dict[str, Any]) -> dict[str, Any]:
    models = {name: _beside(folder, table[name], only_if_found=True) for name in _MODELS_IN_TABLES if name in table}
    return table | models


def _beside(folder: Path, value: Any, only_if_found: bool) -> Any:
    """A path is relative to the config file. A model's name is a path only if it is found there."""
    if isinstance(value, list):
        return [_beside(folder, member, only_if_found) for member in value]
    if not isinstance(value, str) or value in _KEYWORDS or "://" in value:
        return value
    path = folder / Path(value).expanduser()
    if only_if_found and not path.exists():
        return value
    return str(path)
