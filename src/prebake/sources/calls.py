"""A source as data, for a cache to remember, and that data as a source again."""

import os
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from prebake.errors import InputError, listed, one_of
from prebake.sources.base import Source, as_list
from prebake.sources.detect import LAYOUTS, detect_source
from prebake.store.format.request import DETECTED, PLACES, Call, as_data, holds_secret
from prebake.store.storage.base import local_path
from prebake.store.storage.objects import is_remote

_PATHS = (*PLACES, "captions", "masks", "control", "references", "instances")
_DOWNLOADING = ("download", "url", "md5")  # a cache's word is no reason to fetch an archive
# Others of fsspec's take templates, chains or commands.
_PLAIN_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "http", "https", "hf", "memory")


def call_of_source(source: Source) -> Call | None:
    """None if it holds objects or code, or one of its URLs a secret."""
    if source._made_by is not None:
        kind, given = source._made_by.type, source._made_by.arguments
    elif kind := next((name for name, layout in LAYOUTS.items() if type(source) is layout), ""):
        declared: Any = source
        values = ((field, getattr(source, field.name)) for field in fields(declared))
        given = {field.name: value for field, value in values if field.default is MISSING or value != field.default}
    else:
        return None
    try:
        arguments = as_data({name: _place(value) if name in _PATHS else value for name, value in given.items()})
    except TypeError:
        return None
    kept = {name: value for name, value in arguments.items() if value is not None and name not in _DOWNLOADING}
    return Call(kind, kept)


def _place(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_place(member) for member in value]
    if value is None or isinstance(value, bool) or value == "alpha":
        return value
    if not is_remote(value := os.fspath(value)):
        return Path(os.path.abspath(local_path("A source's path", value)))
    if holds_secret(value):
        raise TypeError("a secret is not remembered")
    return value


def check_urls(call: Call) -> None:
    """Before anything is opened on a cache's word, which may be a stranger's."""
    for name in _PATHS:
        for place in as_list(call.arguments.get(name)):
            check_url(place, "--source")


def check_url(place: Any, flag: str) -> None:
    if is_remote(place) and (str(place).partition("://")[0] not in _PLAIN_STORES or "::" in str(place)):
        raise InputError(f"The cache names {place}, a kind of URL that is opened only if you give it ({flag}).")


def source_of_call(call: Call, layout: str | None = None) -> Source:
    """`layout` is what a detected source must have, unless the call names one."""
    arguments = {name: value for name, value in call.arguments.items() if name not in _DOWNLOADING}
    source = _detected(arguments, layout) if call.type == DETECTED else _of_layout(call.type, arguments)
    source._remember(call)
    return source


def _detected(arguments: dict[str, Any], layout: str | None) -> Source:
    arguments.setdefault("layout", layout)
    return detect_source(arguments.pop("source", None), **arguments)


def _of_layout(layout: str, arguments: dict[str, Any]) -> Source:
    kind = LAYOUTS[one_of("The layout", layout, LAYOUTS)]
    if unknown := sorted(arguments.keys() - {field.name for field in fields(kind)}):
        raise InputError(f"The source is read as {layout}, which takes no {listed(unknown)}.")
    source: Source = kind(**arguments)
    return source
