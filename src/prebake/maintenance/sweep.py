"""What a garbage collection would rewrite and delete: a pure function of the shards' tables."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prebake.store.format.index import Keys, key_array, key_bytes, positions
from prebake.store.format.shard import Shard
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.writer import Place, shard_entry_bytes
from prebake.store.tensor import Array

SMALL_SHARD = 32 << 20


@dataclass(frozen=True)
class Group:
    """Shards that are replaced together."""

    shards: list[Shard]
    places: list[Place]  # the entries to carry over, in the order of the rows
    rejected: dict[bytes, str]

    @cached_property
    def carried_bytes(self) -> int:
        sizes = {shard.path: shard_entry_bytes(shard).tolist() for shard in self.shards}
        return int(sum(sizes[shard.path][number] for shard, number in self.places))

    @property
    def freed_bytes(self) -> int:
        return sum(shard.size for shard in self.shards) - self.carried_bytes


@dataclass(frozen=True)
class Sweep:
    groups: list[Group]
    originals: list[Place]  # entries that stay where they are, and whose copies go
    dead: bytes  # every key that is stored and may go, whether or not its shard is worth rewriting now
    spent: set[str]  # the groups' shards that hold only dead entries, and so need only deleting

    @property
    def freed(self) -> int:
        return sum(group.freed_bytes for group in self.groups)


def snapshot_keys(snapshots: Sequence[Snapshot]) -> bytes:
    records = {record.keys: (each, record) for each in snapshots for record in each.content.encoders}
    return b"".join(key_bytes(snapshot.keys(record)) for snapshot, record in records.values())


def plan_sweep(shards: Sequence[Shard], live: Keys, dropped: Keys | None) -> Sweep:
    """Of the entries that are not `live`, the `dropped` may go; or all, if that is None."""
    shards = sorted(shards, key=lambda shard: (-shard.size, shard.path))
    keys = key_array(b"".join(shard.keys.tobytes() for shard in shards))
    starts = np.cumsum([0, *(len(shard.keys) for shard in shards)])
    order, firsts = positions(keys, live), positions(keys, keys)
    dead = (order < 0) & (True if dropped is None else positions(keys, dropped) >= 0)
    kept = ~dead & (firsts == np.arange(len(keys)))
    spans = {shard.path: np.arange(start, stop) for shard, start, stop in zip(shards, starts, starts[1:], strict=False)}
    in_use = {shard.fingerprint for shard in shards if kept[spans[shard.path]].any()}

    def places(numbers: Array) -> list[Place]:
        homes = np.searchsorted(starts, numbers, "right") - 1
        return [
            (shards[home], number)
            for home, number in zip(homes.tolist(), (numbers - starts[homes]).tolist(), strict=True)
        ]

    groups, moved = [], np.zeros(len(keys), bool)
    for chosen in _worth_rewriting(shards, {path: kept[span] for path, span in spans.items()}, in_use):
        numbers = np.concatenate([spans[shard.path] for shard in chosen])
        moved[numbers] = True
        numbers = numbers[kept[numbers]]
        numbers = numbers[np.argsort(order[numbers].astype(np.uint64), kind="stable")]  # -1 sorts last
        rejected = {key: why for shard in chosen for key, why in shard.rejected.items() if shard.fingerprint in in_use}
        groups.append(Group(chosen, places(numbers), rejected))
    copies = moved & ~dead & ~kept
    spent = {path for path, span in spans.items() if len(span) and dead[span].all()}
    return Sweep(groups, places(np.unique(firsts[copies])), key_bytes(keys.filter(dead)), spent)


def _worth_rewriting(shards: Sequence[Shard], kept: dict[str, Array], in_use: set[str]) -> list[list[Shard]]:
    alike: dict[str, list[tuple[Shard, bool]]] = defaultdict(list)
    for shard in shards:
        sizes = shard_entry_bytes(shard)
        mostly_dead = shard.fingerprint not in in_use or 2 * sizes[~kept[shard.path]].sum() >= max(sizes.sum(), 1)
        if mostly_dead or shard.size < SMALL_SHARD:
            layout = sorted((name, table.dtype, table.shapes.shape[1]) for name, table in shard.fields.items())
            alike[repr((shard.fingerprint, shard.about, layout))].append(
                (shard, mostly_dead or not kept[shard.path].all())
            )
    return [[shard for shard, _ in some] for some in alike.values() if len(some) > 1 or some[0][1]]
