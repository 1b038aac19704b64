"""Where an update takes its rows from: the source if that is here, and otherwise the snapshot."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from prebake.builder.recipe import Options
from prebake.builder.rows import SOURCE_NEEDED
from prebake.builder.stored_rows import StoredRows
from prebake.errors import InputError, listed
from prebake.sources.base import Source
from prebake.sources.calls import call_with, check_urls, source_of_call
from prebake.sources.captions.replacing import CaptionTable
from prebake.sources.detect import as_source
from prebake.sources.paths import place_at
from prebake.store.format.request import DETECTED, Call, Request
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints
from prebake.store.storage.objects import is_remote


def choose_source(
    snapshot: Snapshot, request: Request, last_options: Options, given: Any, changes: Mapping[str, Any]
) -> Source | StoredRows:
    """`given` is `update`'s source, and `changes` are the source's options. One that is None is forgotten."""
    if given is not None and given is not False and not isinstance(given, str | os.PathLike):
        if changes:
            raise InputError(f"A source object has its own options. Give {listed(list(changes))} to that.")
        return as_source(given)
    call = request.source
    if given is not None and given is not False:
        return source_of_call(_changed(_moved(call, given), changes))
    absence = ""
    if given is None and not (absence := _absence(call)):
        assert call is not None
        return source_of_call(_changed(call, _with_layout(changes, request)), request.layout)

    captions = changes.get("captions")
    is_table = isinstance(captions, str | os.PathLike)
    if others := [name for name in changes if not (is_table and name in ("captions", "caption_column"))]:
        cause = f", and {absence}" if absence else ""
        raise InputError(f"A change of {listed(others)} needs the source{cause}. {SOURCE_NEEDED}")
    table = CaptionTable(changes["captions"], changes.get("caption_column")) if is_table else None
    earlier = call.arguments.get("captions") if call else None
    if call and table:
        changed = _with_layout({"captions": table.path, "caption_column": table.column}, request)
        request = replace(request, source=call_with(call, changed) or call)
    root = Hints(snapshot.storage).place("") if snapshot.storage.root else None
    is_replaced = isinstance(earlier, Path) and request.source and request.source.arguments["captions"] != earlier
    return StoredRows(
        snapshot, request, last_options, root, table, Path(str(earlier)).name if is_replaced else "", absence
    )


def _absence(call: Call | None) -> str:
    """Why the source cannot be read, or nothing."""
    if call is None:
        return "the cache remembers no source that it can open"
    check_urls(call)
    place = call.place[0] if isinstance(call.place, list) and call.place else call.place
    path = place_at("The source", place)
    # Of a pattern, such as shard-{000..099}.tar, only the folder can be asked about.
    if path.exists() or (set("*?[{") & set(path.name) and path.parent.exists()):
        return ""
    return f"{path} is not there"


def _with_layout(changes: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Other options could have a build of the same command detect another layout."""
    is_detected = request.source is not None and request.source.type == DETECTED
    if changes and is_detected and request.layout not in (None, "folder"):
        return {"layout": request.layout, **changes}
    return dict(changes)


def _changed(call: Call, changes: Mapping[str, Any]) -> Call:
    arguments = dict(call.arguments)
    if "captions" in changes:  # it was a column of the other table
        arguments.pop("caption_column", None)
    return Call(call.type, {name: value for name, value in (arguments | dict(changes)).items() if value is not None})


def _moved(call: Call | None, place: Any) -> Call:
    """With its other files, such as masks, where they have moved along with it."""
    if call is None:
        return Call(DETECTED, {"source": place})
    check_urls(call)

    def followed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(followed, value))
        if not (isinstance(value, Path) and isinstance(call.place, Path)):
            return value
        relative = os.path.relpath(value, call.place)
        if is_remote(place):
            return f"{place.rstrip('/')}/{Path(relative).as_posix()}" if value.is_relative_to(call.place) else value
        there = Path(os.path.abspath(place_at("The source", place) / relative))
        return there if there.exists() and (value.is_relative_to(call.place) or not value.exists()) else value

    return Call(call.type, {name: followed(value) for name, value in call.arguments.items()} | {call.place_name: place})
