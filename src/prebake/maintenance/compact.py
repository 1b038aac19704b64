"""Replacing shards by fewer and smaller ones, as far as the disk has room."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from prebake.errors import StorageError
from prebake.maintenance.inventory import rewrite_indexes
from prebake.maintenance.sweep import Group
from prebake.store.format.shard import Shard, shard_paths
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.writer import Place, rewrite
from prebake.store.storage.base import Storage, is_full


def if_room(write: Callable[[], object]) -> bool:
    """Whether `write` went through. Any failure but a full disk is raised."""
    try:
        write()
    except StorageError as error:
        if not is_full(error):
            raise
        return False
    return True


class Compactor:
    """An entry is always written to its new shard before its old one is deleted."""

    def __init__(self, storage: Storage, snapshots: Sequence[Snapshot], shards: Sequence[Shard]) -> None:
        self._storage, self._snapshots = storage, snapshots
        self.shards = {shard.path: shard for shard in shards}  # those on the disk

    def compact(self, groups: Sequence[Group]) -> list[Group]:
        """Returns what there was no room to rewrite, one group for each shard."""
        left: list[Group] = []
        going = {shard.path for group in groups for shard in group.shards}
        new = self._write(groups)
        if new is None:
            left = self._one_by_one(groups)
        else:
            shards = {path: shard for path, shard in self.shards.items() if path not in going} | new
            indexed = self._index(list(shards.values()), going)
            self._replace(going, new)
            if indexed:
                return []
        # A reader that finds an index out of date goes to the shards, so this may fail too.
        self._index(list(self.shards.values()), going - self.shards.keys())
        return left

    def _one_by_one(self, groups: Sequence[Group]) -> list[Group]:
        """The one that needs least room goes first, and each makes room for the next."""
        singles = [single for group in groups for single in _singles(group) if single.shards[0].path in self.shards]
        singles.sort(key=lambda single: single.carried_bytes)
        left, full = [], False
        for single in singles:
            (shard,) = single.shards
            frees_nothing = len(single.places) == len(shard.keys)
            new = None if full or frees_nothing else self._write([single])
            if new is None:
                left.append(single)
                full |= not frees_nothing
            else:
                self._replace({shard.path}, new)
        return left

    def _write(self, groups: Sequence[Group]) -> dict[str, Shard] | None:
        """The new shards, or None, with nothing left behind, if they do not all fit."""
        before = set(shard_paths(self._storage))
        new: list[Shard] = []

        def write() -> None:
            for group in groups:
                new.extend(rewrite(self._storage, group.shards[0], group.places, group.rejected))

        if if_room(write):
            return {shard.path: shard for shard in new}
        for path in set(shard_paths(self._storage)) - before:
            self._storage.delete(path)
        return None

    def _index(self, shards: list[Shard], going: set[str]) -> bool:
        return if_room(lambda: rewrite_indexes(self._storage, self._snapshots, shards, going))

    def _replace(self, going: set[str], new: dict[str, Shard]) -> None:
        for path in sorted(going - new.keys()):
            self._storage.delete(path)
            self.shards.pop(path, None)
        self.shards |= new


def _singles(group: Group) -> list[Group]:
    places: dict[str, list[Place]] = defaultdict(list)
    for shard, number in group.places:
        places[shard.path].append((shard, number))
    return [
        Group([shard], places[shard.path], {key: why for key, why in shard.rejected.items() if key in group.rejected})
        for shard in group.shards
    ]
