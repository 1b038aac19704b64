"""Making an encoder's entries from those that it stored without its codec, which takes no model."""

import json
import math
from collections.abc import Callable

import numpy as np

from prebake._progress import Progress
from prebake.builder.codec import packed_entry
from prebake.builder.plan import EncoderPlan, Plan
from prebake.store.format.shard import Shard
from prebake.store.format.writer import ShardWriter, read_entry
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_AT_ONCE = 4096  # entries whose places are held as Python objects


def convert(plan: Plan, own: EncoderPlan, slots: Array, storage: Storage, shard_bytes: int) -> None:
    """Store these slots, all of which `own.plain` has, and tell the plan."""
    assert own.plain is not None
    encoder = own.encoder
    writers: dict[str, ShardWriter] = {}

    def writer_for(shard: Shard) -> ShardWriter:
        """Entries keep their lineage, so that a spot check still samples each."""
        about = json.dumps(shard.about)
        if about not in writers:
            writers[about] = ShardWriter(storage, encoder.name, encoder.fingerprint, shard.about, shard_bytes)
        return writers[about]

    try:
        with Progress(f"converting {encoder.name}", len(slots)) as progress:
            _write(own, own.plain, slots, storage, writer_for, progress.advance)
        for writer in writers.values():
            writer.seal()
    finally:
        for writer in writers.values():
            writer.discard()
    plan.absorb(own, [shard for writer in writers.values() for shard in writer.sealed])


def _write(
    own: EncoderPlan,
    plain: EncoderPlan,
    slots: Array,
    storage: Storage,
    writer_for: Callable[[Shard], ShardWriter],
    advance: Callable[[int], None],
) -> None:
    # They would go with the plain shards, and only the model could then find them again.
    for slot, reason in plain.refusals().items():
        writer_for(plain.stored.place(int(plain.entries[slots[0]]))[0]).reject(own.keys[slot].tobytes(), reason)
    for some in np.array_split(slots, math.ceil(len(slots) / _AT_ONCE)):
        places = plain.stored.places(plain.entries[some])
        for slot, (shard, number) in zip(some.tolist(), places, strict=True):
            entry = packed_entry(own.encoder, read_entry(storage, shard, number))
            writer_for(shard).add(own.keys[slot].tobytes(), entry, shard.notes[number], slot)
            advance(1)
