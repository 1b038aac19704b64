"""Choosing the cases of a spot check, and decoding their inputs."""

import math
from collections.abc import Iterator

import numpy as np

from prebake.builder.codec import packed_entry, unpacked_entry
from prebake.builder.decode import decode
from prebake.builder.plan import EncoderPlan, Plan
from prebake.builder.spot_check import Case
from prebake.errors import CorruptCacheError
from prebake.store.format.documents import digest_of
from prebake.store.format.writer import read_entry
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array


def stored_slots(own: EncoderPlan) -> dict[str, Array]:
    """The slots that have an entry, grouped by what their shards say about the encoder that wrote them."""
    slots = own.real_slots(np.flatnonzero(own.entries >= 0))
    shards = own.stored.shards
    names, groups = np.unique([digest_of(shard.about) for shard in shards], return_inverse=True)
    by_slot = np.repeat(groups, [len(shard.keys) for shard in shards])[own.entries[slots]] if shards else slots
    return {str(names[group]): slots[by_slot == group] for group in np.unique(by_slot).tolist()}


def reused_plans(plan: Plan, own: EncoderPlan) -> list[EncoderPlan]:
    """Those whose stored entries `own` would take: itself and, if it converts any, its plain form."""
    return [own, own.plain] if own.plain and own.convertible(plan.missing(own)).any() else [own]


def stored_cases(plan: Plan, own: EncoderPlan, storage: Storage, count: int) -> Iterator[Case]:
    """About `count` cases from all over the rows, and at least one from each group of `stored_slots`."""
    for reused in reused_plans(plan, own):
        groups = [slots for whole in stored_slots(reused).values() if len(slots := plan.ready(own, whole))]
        if not groups:
            continue
        chosen = [_spread(reused, slots, math.ceil(count / len(groups))) for slots in groups]
        for slot, case in _loaded(plan, reused, np.sort(np.concatenate(chosen))):
            try:
                stored = read_entry(storage, *reused.stored.place(int(reused.entries[slot])))
            except (CorruptCacheError, FileNotFoundError):  # damage is no evidence, and a gc may be running
                continue
            if reused is not own:
                stored = packed_entry(own.encoder, stored)
            yield case._replace(stored=unpacked_entry(own.encoder, stored))


def unstored_cases(plan: Plan, own: EncoderPlan, count: int) -> list[Case]:
    """Cases from all over the rows that have nothing to compare with yet."""
    slots = np.unique(np.linspace(0, own.starts[-1] - 1, count).astype(np.int64))
    return [case for _, case in _loaded(plan, own, plan.ready(own, slots))]


def has_clips(plan: Plan, own: EncoderPlan) -> bool:
    return own.encoder.framed and plan.rows.most_frames > 1


def _loaded(plan: Plan, own: EncoderPlan, slots: Array) -> Iterator[tuple[int, Case]]:
    """Each slot whose input can be read."""
    by_key = dict(zip(own.keys[slots].tolist(), slots.tolist(), strict=True))
    for work in plan.work({own: slots}):
        for row in range(len(work)):
            try:
                batches = decode(work.cut(row, row + 1)).batches[own.encoder.name]
            except (CorruptCacheError, FileNotFoundError):  # of a stored column that it reads
                continue
            for batch in batches:
                for entry, key in enumerate(batch.keys.tolist()):
                    yield by_key[key], Case(batch.ids[entry], batch[entry : entry + 1].arguments, {})


def _spread(own: EncoderPlan, slots: Array, count: int) -> Array:
    """Distinct entries. The empty caption's comes besides, as the shortest text and the one that every cache has."""
    distinct = np.sort(slots[np.unique(own.entries[slots], return_index=True)[1]])
    of_rows, rowless = np.split(distinct, [np.searchsorted(distinct, own.starts[-1])])
    places = np.linspace(0, len(of_rows) - 1, min(count, len(of_rows))).round().astype(np.int64)
    return np.concatenate([of_rows[places], rowless[-1:]])
