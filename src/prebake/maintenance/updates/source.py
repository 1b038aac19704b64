"""Where an update takes its rows from: the source if that is here, and otherwise the snapshot."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prebake.builder.recipe import Options
from prebake.builder.rows import SOURCE_NEEDED
from prebake.builder.stored_rows import StoredRows
from prebake.errors import InputError, PrebakeError, gist, listed
from prebake.maintenance.updates.last_build import last_root
from prebake.sources.base import Source
from prebake.sources.calls import check_urls, source_of_call
from prebake.sources.detect import as_source
from prebake.sources.paths import place_at
from prebake.store.format.request import DETECTED, Call, Request
from prebake.store.format.snapshot import Snapshot
from prebake.store.storage.objects import is_remote


def absence_of(request: Request, given: Any) -> str | None:
    """None if the source is to be read. Otherwise why it is not, or "" if the user asked for that."""
    if given is False:
        return ""
    if given is not None:
        return None
    call = request.source
    if call is None:
        return "the cache remembers no source that it can open"
    check_urls(call)
    place = call.place[0] if isinstance(call.place, list) and call.place else call.place
    path = place_at("The source", place)
    try:
        # Of a pattern, such as shard-{000..099}.tar, only the folder can be asked about.
        if path.exists() or (set("*?[{") & set(path.name) and path.parent.exists()):
            return None
    except (OSError, PrebakeError) as error:
        raise InputError(f"{gist(error)}. To work from the cache's own rows, give --source none.") from error
    return f"{path} is not there"


def read_source(request: Request, given: Any, changes: Mapping[str, Any]) -> Source:
    """`given` is `update`'s source, and `changes` are the source's options. One that is None is forgotten."""
    if given is None:
        assert request.source is not None
        return source_of_call(_changed(request.source, _with_layout(changes, request)), request.layout)
    if isinstance(given, str | os.PathLike):
        return source_of_call(_changed(_moved(request.source, given), changes))
    if changes:
        raise InputError(f"A source object has its own options. Give {listed(list(changes))} to that.")
    return as_source(given)


def own_rows(
    snapshot: Snapshot, request: Request, last_options: Options, absence: str, changes: Mapping[str, Any]
) -> StoredRows:
    if changes:
        cause = f", and {absence}" if absence else ""
        raise InputError(f"A change of {listed(list(changes))} needs the source{cause}. {SOURCE_NEEDED}")
    return StoredRows(snapshot, request, last_options, last_root(snapshot), absence)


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
    arguments = {name: followed(value, call, place) for name, value in call.arguments.items()}
    return Call(call.type, arguments | {call.place_name: place})


def followed(value: Any, call: Call, place: Any) -> Any:
    """Where a path is, now that the call's source is at `place`."""
    if isinstance(value, list):
        return [followed(member, call, place) for member in value]
    if not (isinstance(value, Path) and isinstance(call.place, Path)):
        return value
    try:
        relative = os.path.relpath(value, call.place)
    except ValueError:  # on another drive, so it has not moved along
        return value
    if is_remote(place):
        return f"{place.rstrip('/')}/{Path(relative).as_posix()}" if value.is_relative_to(call.place) else value
    there = Path(os.path.abspath(place_at("The source", place) / relative))
    return there if there.exists() and (value.is_relative_to(call.place) or not value.exists()) else value
