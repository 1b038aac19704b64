"""What a copy keeps of its builds' reports: the warnings about its own rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from prebake._problems import Kind, Problem
from prebake.maintenance.copies.views import View, spellings
from prebake.store.format.index import positions
from prebake.store.format.parts import read_problems, write_problems
from prebake.store.format.schema import Content, Notes
from prebake.store.storage.base import Storage

# The words of any other kind may name a second row, or a file that never became one.
_ABOUT_ONE_ROW = (
    Kind.EMPTY_MASK,
    Kind.FAINT_MASK,
    Kind.MISSING_MASK,
    Kind.MISSING_CAPTION,
    Kind.TRUNCATED_CAPTION,
    Kind.TEXT_ENCODING,
    Kind.UPSCALED,
    Kind.REPEATED_FRAMES,
)


def write_notes(storage: Storage, views: Sequence[View], content: Content) -> Notes:
    warnings = sorted({warning for view in views for warning in _warnings(view)})
    origins: dict[str, str] = {}
    for record in content.encoders:
        for view in views:
            if origin := view.snapshot.notes.origins.get(record.name):
                origins.setdefault(record.name, origin)
    return Notes(origins, rejected=0, warnings=len(warnings), problems=write_problems(storage, warnings))


def _warnings(view: View) -> Iterator[Problem]:
    snapshot = view.snapshot
    tables = read_problems(snapshot.storage, snapshot.notes.problems)
    kinds = [kind for kind in _ABOUT_ONE_ROW if kind in tables]
    if not kinds or not len(view.rows):
        return
    old_ids = snapshot.rows.select("id", view.rows)
    # A warning may be about a picture, and so about all its rows.
    for spelled in spellings(old_ids, view.content):
        for kind in kinds:
            places = positions(tables[kind]["id"], spelled)
            kept = np.flatnonzero(places >= 0)
            ids = zip(old_ids.take(places[kept]).to_pylist(), view.ids.take(places[kept]).to_pylist(), strict=True)
            for warning, (old, new) in zip(tables[kind].take(kept).to_pylist(), ids, strict=True):
                yield Problem(new.removesuffix(old) + warning["id"], warning["reason"], kind)
