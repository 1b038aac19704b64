"""`prebake.copy`: choose the rows, describe them, move their entries, commit."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from prebake._processes import terminate_gently
from prebake.loading.cache import Cache
from prebake.maintenance.copies.card import write_card
from prebake.maintenance.copies.content import describe, require_mergeable
from prebake.maintenance.copies.destination import claimed
from prebake.maintenance.copies.entries import copy_entries
from prebake.maintenance.copies.notes import write_notes
from prebake.maintenance.copies.request import request_of_copy
from prebake.maintenance.copies.rows import RowTable
from prebake.maintenance.copies.slots import plan_encoders
from prebake.maintenance.copies.views import choose_views, open_caches
from prebake.store.format import snapshot
from prebake.store.format.parts import write_rows
from prebake.store.format.request import request_json
from prebake.store.storage.base import PathLike
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import despite_writers


def copy(
    cache_or_caches: Cache | PathLike | Sequence[Cache | PathLike],
    destination: PathLike,
    *,
    split: str | None = None,
    ids: Iterable[str] | None = None,
    any_precision: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Cache:
    """Write a view, or several caches merged, as a compact cache, and return all its rows. Nothing is encoded.

    A copy that was stopped goes on when it is run again.

    Args:
        cache_or_caches: Views from `prebake.open`, or folders and URLs, which stand for all their splits.
        destination: A folder or URL that is new or empty.
        split: Take only this split's rows.
        ids: Take only these rows. An id without its @512 or #0 stands for all the rows of that picture or video.
        any_precision: Merge caches of one model at several precisions.
        storage_options: For the fsspec file systems of the URLs that are given here.
    """
    storage = storage_at(destination, storage_options)
    views = choose_views(open_caches(cache_or_caches, storage_options), split, ids)
    require_mergeable(views, any_precision)
    views = [view for view in views if len(view.rows) or view.content.prompts]
    encoders = plan_encoders(views)
    table = RowTable(views, encoders)
    # The whole snapshot is known before anything is written, which tells this copy's files from any others.
    content = describe(views, encoders, table)
    with terminate_gently(), claimed(storage, content, encoders) as last:
        for encoder in encoders:
            # A gc of the original may move its entries meanwhile.
            despite_writers(partial(copy_entries, encoder, storage))
        write_rows(storage, table.batches())
        notes = last.notes if last else write_notes(storage, views, content)
        write_card(storage, content, notes)
        request = request_json(request_of_copy(views, content), storage)
        id = snapshot.commit(storage, content, notes, last, request)
    return Cache(snapshot.read_snapshot(storage, id), None)
