"""`prebake.update`: the last build again, with some changes."""

import difflib
import inspect
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal

from prebake.builder.build import Run, run_build
from prebake.builder.recipe import Options, check_names, flat_encoders
from prebake.builder.report import Report
from prebake.builder.request import options_of_data
from prebake.builder.review import Outdated, Review
from prebake.builder.stored_rows import StoredRows
from prebake.encoders.base import Encoder
from prebake.encoders.kept import ModelNeeded
from prebake.errors import InputError
from prebake.maintenance.updates.captions import caption_fix
from prebake.maintenance.updates.encoders import LastEncoders
from prebake.maintenance.updates.last_build import last_request
from prebake.maintenance.updates.source import absence_of, followed, own_rows, read_source
from prebake.sources.base import Source
from prebake.sources.captions.fixes import parse_fixes
from prebake.sources.detect import LAYOUTS
from prebake.sources.exclusion import parse_patterns
from prebake.store.format.documents import understanding
from prebake.store.format.request import PLACES
from prebake.store.format.snapshot import Snapshot, open_snapshot, snapshot_path
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at

_OF_THE_RECIPE = {field.name for field in fields(Options)} - {"multiple"}
_OF_THE_RUN = {field.name for field in fields(Run)}
_OF_SOURCES = {name for layout in LAYOUTS.values() for name in inspect.signature(layout).parameters} - set(PLACES)
_OF_PICTURES = ("flip", "crops", "clips", "reference_size")
_OF_CAPTIONS = ("captions", "caption_column", "caption_extension", "caption_fixes", "caption_rules", "default_caption")


def update(
    cache: PathLike,
    *,
    source: Source | PathLike | Literal[False] | None = None,
    encoders: Encoder | Sequence[Encoder | Sequence[Encoder]] = (),
    drop: str | Sequence[str] = (),
    **options: Any,
) -> Report:
    """Repeat the last build of `cache`, with these changes.

    A column whose inputs have not changed needs no model. If the source is gone, the cache's own rows are used.

    Args:
        source: Where it is now, or one of `prebake.sources` in its place. False uses the cache's own rows.
        encoders: To add. One that has the name of an earlier one takes its place.
        drop: The names of encoders to leave out.
        options: Any of `build`'s, or of the source's. `exclude` and `caption_fixes` add to the earlier ones, and an
            empty one clears them. A table as `captions` changes only the pictures that it names.
            `codec` converts the text and features, or as a dict the encoders that it names.
    """
    storage = storage_at(cache, options.pop("storage_options", None))
    while True:
        try:
            return update_from(open_for_update(storage), source, flat_encoders(encoders), drop, options)
        except Outdated:
            continue


def open_for_update(storage: Storage) -> Snapshot:
    storage.require_listing("update it")
    return open_snapshot(storage)


def update_from(
    snapshot: Snapshot,
    source: Any,
    given: Sequence[Encoder],
    drop: str | Sequence[str],
    changes: Mapping[str, Any],
    *,
    replacing: Collection[str] = (),
    order: Sequence[str] = (),
) -> Report:
    """Raises Outdated if `snapshot` is no longer current.

    Args:
        replacing: Those of `changes` that take the place of what is remembered, and do not go over it.
        order: Where a new encoder goes. By default it comes last.
    """
    _check_options(changes)
    check_names(encoder.name for encoder in given)
    request = last_request(snapshot)
    with understanding(snapshot.storage.describe(snapshot_path(snapshot.id))):
        remembered = options_of_data(request.options)
        last_options = Options(**remembered)

    of_source = {name: value for name, value in changes.items() if name in _OF_SOURCES or name == "layout"}
    absence = absence_of(request, source)
    if "captions" not in replacing and (fix := caption_fix(snapshot, request, of_source, has_source=absence is None)):
        of_source = {name: value for name, value in of_source.items() if name not in ("captions", "caption_column")}
        changes = {**changes, "caption_fixes": [*parse_fixes(changes.get("caption_fixes", ())), fix]}
    origin: Source | StoredRows
    if absence is None:
        origin = read_source(request, source, of_source)
    else:
        origin = own_rows(snapshot, request, last_options, absence, of_source)

    run = Run(**{name: changes[name] for name in _OF_THE_RUN & changes.keys()})
    last = LastEncoders(snapshot, request, has_source=absence is None, writes=not run.dry_run)
    encoders = last.changed(given, _names(drop), changes.get("codec"))
    added = {encoder.name for encoder in given} - {asked.name for asked in request.encoders}
    if added and order:
        encoders.sort(key=lambda encoder: order.index(encoder.name) if encoder.name in order else len(order))

    # What only a dropped encoder had a use for goes with it.
    if not any(map(last.reads_pictures, encoders)):
        remembered = {name: value for name, value in remembered.items() if name not in _OF_PICTURES}
    if not any(map(last.reads_prompts, encoders)):
        remembered.pop("prompts", None)
    if request.source and isinstance(source, str | os.PathLike):
        remembered["caption_fixes"] = [
            replace(fix, path=followed(fix.path, request.source, source)) for fix in last_options.caption_fixes
        ]
    options = _changed_options(remembered, changes, replacing)
    review = Review(
        snapshot=snapshot.id,
        found_source=str(origin) if source is None and absence is None else None,
        is_guess=request.is_guess,
        changes_captions=not changes.keys().isdisjoint(_OF_CAPTIONS),
    )
    while True:
        try:
            return run_build(origin, snapshot.storage, encoders, options, run, review)
        except ModelNeeded as error:
            needed = {name: last.needed(name, why) for name, why in error.reasons.items()}
        encoders = [needed.get(encoder.name, encoder) for encoder in encoders]


def _changed_options(remembered: Mapping[str, Any], changes: Mapping[str, Any], replacing: Collection[str]) -> Options:
    arguments = {**remembered, **{name: value for name, value in changes.items() if name in _OF_THE_RECIPE}}
    for name, parse in (("exclude", parse_patterns), ("caption_fixes", parse_fixes)):
        if changes.get(name) and name not in replacing:
            arguments[name] = [*remembered.get(name, ()), *parse(changes[name])]
    return Options(**arguments)


def _names(drop: Any) -> list[str]:
    if not isinstance(drop, str | list | tuple | set):
        raise InputError(f"drop must be a name or a list of names, not {drop!r:.60}.")
    return [drop] if isinstance(drop, str) else list(drop)


def _check_options(changes: Mapping[str, Any]) -> None:
    known = {*_OF_THE_RECIPE, *_OF_THE_RUN, *_OF_SOURCES, "layout", "codec"}
    if unknown := sorted(changes.keys() - known):
        name = unknown[0]
        near = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {near[0]}?" if near else "It takes those of build and of the sources, and codec."
        raise InputError(f"update has no option {name!r}. {advice}")
