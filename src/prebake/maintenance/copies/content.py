"""Whether some caches fit in one snapshot, and what that snapshot says."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import pyarrow.compute as pc

from prebake.errors import InputError
from prebake.loading.cache import Cache
from prebake.loading.mix import require_alike
from prebake.maintenance.copies.rows import RowTable
from prebake.maintenance.copies.slots import EncoderCopy, merged_prompts
from prebake.maintenance.copies.views import View
from prebake.store.format.parts import write_rows
from prebake.store.format.schema import Content
from prebake.store.storage.base import Storage


def require_mergeable(views: Sequence[View], any_precision: bool) -> None:
    require_alike([Cache(view.snapshot, None) for view in views], any_precision, "merged")
    ours = _shared_by_rows(views[0].content)
    for number, view in enumerate(views[1:], 1):
        for name, theirs in _shared_by_rows(view.content).items():
            if theirs != ours[name]:
                raise InputError(
                    f"Caches 0 and {number} cannot be merged: they differ in {name} ({ours[name]} and {theirs}), which "
                    "all the rows of a cache share. Build them alike, or train on both with `prebake.mix`."
                )


def _shared_by_rows(content: Content) -> dict[str, str]:
    """What a mix lets differ, and a snapshot says only once."""
    if content.buckets[0].frames:
        kind = "clips"
    elif content.buckets[0].size:
        kind = "pictures"
    else:
        kind = "tensors"
    return {
        "what their rows are": kind,
        "their variants, from --crops and --flip": f"{len(content.flips)} with {sum(content.flips)} mirrored",
        "what caption dropout leaves": content.dropout_caption or "nothing",
    }


class _Nowhere:
    """Takes the parts while only their digests are wanted."""

    def ensure(self, name: str, content: bytes) -> None:
        pass


def describe(views: Sequence[View], encoders: Sequence[EncoderCopy], table: RowTable) -> Content:
    captions, captioned = 0, False
    for batch in table.batches():
        texts = batch["captions"].flatten()
        captions += len(texts)
        captioned |= pc.max(pc.binary_length(texts)).as_py() > 0
    return replace(
        views[0].content,
        recipe=_recipe(views),
        encoders=[encoder.record for encoder in encoders],
        columns=[column for encoder in encoders for column in encoder.columns],
        buckets=table.buckets,
        metadata=table.metadata_names,
        captions=captions,
        captioned=captioned,
        repeated=any((view.repeats != 1).any() for view in views),
        parts=write_rows(cast(Storage, _Nowhere()), table.batches()),
        prompts=merged_prompts(views),
    )


def _recipe(views: Sequence[View]) -> dict[str, Any]:
    """The first cache's. `sizes` tells readers that ids may end in a size, so it is that of all."""
    recipe = dict(views[0].content.recipe)
    if sizes := [size for view in views for size in view.content.recipe.get("sizes", ())]:
        recipe["sizes"] = list(dict.fromkeys(sizes))
    return recipe
