"""Which rows a copy takes from each cache, how often they are drawn, and under which ids."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake.errors import InputError, counted, listed, one_of
from prebake.loading import cache as loading
from prebake.loading.cache import Cache
from prebake.loading.mix import Mix
from prebake.store.format.index import positions
from prebake.store.format.schema import SIZE_IN_ID, SPLITS, Content, reference_number
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.values import encoding_of, from_text, python_values, text_column
from prebake.store.tensor import Array

_CLIP_IN_ID = r"#[0-9]+$"
_COMPARED_AT_ONCE = 1 << 12
_log = logging.getLogger("prebake")


@dataclass(frozen=True)
class View:
    """Distinct rows of one snapshot, in the copy's order."""

    snapshot: Snapshot
    rows: Array
    repeats: Array
    ids: Any  # as the copy has them

    @property
    def content(self) -> Content:
        return self.snapshot.content

    @property
    def schema(self) -> Any:
        return self.snapshot.rows.part(0).schema

    def take(self, places: Array) -> "View":
        return View(self.snapshot, self.rows[places], self.repeats[places], self.ids.take(places))


def open_caches(given: Any, storage_options: Mapping[str, Any] | None) -> list[Cache]:
    caches = []
    for source in given if isinstance(given, list | tuple) else [given]:
        if isinstance(source, Mix):
            raise InputError(
                "A mix cannot be copied, since a cache does not store shares of the draws. "
                "Give the list of its caches, and weight them with `repeat`."
            )
        if not isinstance(source, Cache):
            source = loading.open(source, None, storage_options=storage_options)
        caches.append(source)
    if not caches:
        raise InputError("Nothing to copy. Give a cache, or a list of them.")
    return caches


def choose_views(caches: Sequence[Cache], split: str | None, ids: Iterable[str] | None) -> list[View]:
    """One for each cache, though it may be left with no rows. No two rows have the same id."""
    views = [_distinct_rows(cache) for cache in caches]
    if ids is not None:
        views = _with_ids(views, ids)
    if split is not None:
        code = SPLITS.index(one_of("split", split, SPLITS))
        views = [view.take(np.flatnonzero(view.snapshot.rows.numbers("split")[view.rows] == code)) for view in views]
    if not any(len(view.rows) for view in views):
        cause = f"none of the rows is in {split}" if split else "no row is chosen"
        raise InputError(f"Nothing to copy: {cause}, and a cache needs at least one.")
    return _with_unique_ids(views) if len(views) > 1 else views


def _distinct_rows(cache: Cache) -> View:
    """A row that a view has twice stands where it first did, and is drawn as often as both were."""
    snapshot, rows = cache._snapshot, cache._rows.astype(np.int64)
    repeats = snapshot.rows.numbers("repeats")[rows] if cache._counts is None else cache._counts
    _, firsts, groups = np.unique(rows, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    rows, repeats = rows[firsts[order]], np.bincount(groups, repeats)[order].astype(np.int32)
    return View(snapshot, rows, repeats, snapshot.rows.select("id", rows).cast(pa.large_string()))


def spellings(ids: Any, content: Content) -> list[Any]:
    """The ids, and then without the endings that the build gave them. A file's own name may look like one."""
    found = [ids]
    if "sizes" in content.recipe:
        found.append(pc.replace_substring_regex(ids, SIZE_IN_ID, r"\1"))
    if content.recipe.get("clips"):
        found += [pc.replace_substring_regex(spelled, _CLIP_IN_ID, "") for spelled in found]
    return found


def _with_ids(views: Sequence[View], ids: Iterable[str]) -> list[View]:
    names = python_values(ids) if isinstance(ids, pa.Array | pa.ChunkedArray) else list(ids)
    if isinstance(ids, str) or not all(isinstance(name, str) for name in names):
        raise InputError("ids must be a list of texts. To take rows by their numbers, use `select`.")
    wanted = pa.array(list(dict.fromkeys(names)), pa.large_string())
    known, chosen = np.zeros(len(wanted), bool), []
    for view in views:
        is_wanted = np.zeros(len(view.rows), bool)
        for spelled in spellings(view.ids, view.content):
            found = positions(spelled, wanted)
            is_wanted |= found >= 0
            known[found[found >= 0]] = True
        chosen.append(view.take(np.flatnonzero(is_wanted)))
    if not known.all():
        unknown = [repr(name) for name in wanted.filter(~known).to_pylist()]
        example = next((f", such as {view.ids[0].as_py()!r}" for view in views if len(view.rows)), "")
        raise InputError(
            f"No row has {'this id' if len(unknown) == 1 else 'these ids'}: {listed(unknown, 10)}. "
            f"Give ids as the cache has them{example}."
        )
    return chosen


def _with_unique_ids(views: Sequence[View]) -> list[View]:
    """A row that several caches have is kept once. Another row under a taken id gets its cache's number before it."""
    ids = pa.concat_arrays([view.ids for view in views])
    firsts = positions(ids, ids)
    later = np.flatnonzero(firsts != np.arange(len(ids)))
    if not len(later):
        return list(views)
    starts = np.cumsum([0, *(len(view.rows) for view in views)])
    repeats = np.concatenate([view.repeats for view in views])
    kept, renamed = np.ones(len(ids), bool), np.zeros(len(ids), bool)
    seen: dict[int, int] = {}
    clashing = np.union1d(later, firsts[later])
    for place, digest in zip(clashing.tolist(), _digests(views, starts, clashing), strict=True):
        twin = seen.setdefault(digest, place)
        if twin != place:
            kept[place] = False
            repeats[twin] = max(repeats[twin], repeats[place])
        elif firsts[place] != place:
            renamed[place] = True
    if not kept.all():
        _log.info("%s in more than one cache, and kept once", counted(int((~kept).sum()), "row is", "rows are"))
    if renamed.any():
        ids = _renamed(ids, renamed, starts)
    return [
        replace(view, repeats=repeats[start:stop], ids=ids[start:stop]).take(np.flatnonzero(kept[start:stop]))
        for view, start, stop in zip(views, starts.tolist(), starts[1:].tolist(), strict=False)
    ]


def _digests(views: Sequence[View], starts: Array, places: Array) -> Iterator[int]:
    """Equal for rows that are the same in all but their repeats, however their caches store them."""
    for view, start, stop in zip(views, starts, starts[1:], strict=False):
        rows = view.rows[places[(start <= places) & (places < stop)] - start]
        for first in range(0, len(rows), _COMPARED_AT_ONCE):
            for facts in _facts(view, rows[first : first + _COMPARED_AT_ONCE]):
                yield xxhash.xxh3_128_intdigest(json.dumps(facts, sort_keys=True).encode())


def _facts(view: View, rows: Array) -> list[dict[str, str]]:
    """Without what a row lacks, for which another cache may have no column."""
    facts: list[dict[str, str]] = [{} for _ in rows]
    for field in view.schema:
        kind, _, name = field.name.partition(":")
        of_reference = kind != "meta" and reference_number(name) is not None
        if kind in ("bucket", "repeats") or (of_reference and kind == "keys"):
            continue
        values = view.snapshot.rows.take(field.name, rows)
        if of_reference:  # its digest and its placement, which are zeros where there is none
            values = [value if any(value) else None for value in values]
        texts = text_column(map(from_text, values) if encoding_of(field) else values)
        for of_row, text in zip(facts, texts.to_pylist(), strict=True):
            if text is not None:
                of_row[field.name] = text
    return facts


def _renamed(ids: Any, renamed: Array, starts: Array) -> Any:
    numbers = np.searchsorted(starts, np.flatnonzero(renamed), "right") - 1
    prefixes = pa.array(numbers).cast(pa.large_string())
    slash = pa.scalar("/", pa.large_string())
    new = pc.binary_join_element_wise(prefixes, ids.filter(renamed), slash)
    # An earlier merge may have given out these very ids.
    while (taken := _are_taken(new, ids)).any():
        new = pc.if_else(taken, pc.binary_join_element_wise(prefixes, new, slash), new)
    _log.warning(
        "warning: %s an id that an earlier cache gives to another row. The cache's number goes before it: %s",
        counted(len(new), "row has", "rows have"),
        listed(new[:3].to_pylist()) + (", ..." if len(new) > 3 else ""),
    )
    return pc.replace_with_mask(ids, pa.array(renamed), new)


def _are_taken(new: Any, ids: Any) -> Array:
    taken: Array = (positions(new, ids) >= 0) | (positions(new, new) != np.arange(len(new)))
    return taken
