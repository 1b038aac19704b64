"""One of several builders of a plan, which meet only through small files in the cache."""

import json
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import xxhash

from prebake.builder.executors.base import Executor
from prebake.builder.passes import encode_missing
from prebake.builder.plan import Plan
from prebake.builder.recipe import Recipe
from prebake.builder.run import terminate_gently
from prebake.builder.shares import Seat, Shares
from prebake.errors import IncompleteCacheError, gist, listed
from prebake.store.format.documents import digest_of
from prebake.store.format.index import key_bytes
from prebake.store.storage.base import TEMPORARY, Storage
from prebake.store.storage.locks import NOTE, Beacon, Sighting, Watcher

GRACE_SECONDS = 10.0  # for the others to appear, before their shares are taken over
_log = logging.getLogger("prebake")


def _team_id(plan: Plan, recipe: Recipe, world_size: int) -> str:
    """Not of the rows, so that builders still meet if a file comes or goes between their plans."""
    options = recipe.size, recipe.flip, recipe.crops, recipe.val, recipe.seed, recipe.background, recipe.clips
    encoders = [(task.encoder.name, task.encoder.fingerprint) for task in plan.tasks]
    return digest_of([repr(options), encoders, world_size])


def _plan_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for task in plan.tasks:
        hasher.update(key_bytes(task.keys))
    for item in plan.survey.items:
        hasher.update(repr((item.id, item.captions, item.split, item.label, item.repeats)).encode())
    return hasher.hexdigest()


class Team:
    def __init__(self, plan: Plan, storage: Storage, recipe: Recipe, executor: Executor, seat: Seat) -> None:
        self._plan, self._storage, self._recipe, self._executor, self._seat = plan, storage, recipe, executor, seat
        self._id, self._shares = _team_id(plan, recipe, seat.world_size), Shares(plan, seat.world_size)
        self._watcher, self._beacon = Watcher(storage, f"builder-{self._id}"), Beacon(storage, f"builder-{self._id}")

    def work(self, begin: Callable[[], None], commit: Callable[[], str], wait: bool) -> str | None:
        """Returns the snapshot, whoever commits it. `begin` and `commit` are called under the lock."""
        self._watcher.look()  # whoever is dead by now belongs to an earlier run
        with terminate_gently(), self._beacon:
            try:
                return self._work(begin, commit, wait)
            except BaseException as error:
                # One that merely saw another fail leaves quietly, so that the rest name the real cause.
                with suppress(OSError):
                    if not isinstance(error, IncompleteCacheError):
                        self._beacon.update(error=gist(error) if isinstance(error, Exception) else "interrupted")
                raise

    def _work(self, begin: Callable[[], None], commit: Callable[[], str], wait: bool) -> str | None:
        with self._storage.lock(quiet=True):
            begin()
            self._storage.delete(self._done_path(self._seat.rank))
            mine = self._claim({self._seat.rank}, 1)
        self._plan.refresh(self._storage)
        due, known = time.monotonic() + GRACE_SECONDS, None
        while True:
            self._encode(mine)
            # In this order: a builder marks its share before it leaves, and announces a commit before it clears up.
            seen, marked, mine = self._watcher.look(), self._done(), set()
            if snapshot := self._committed():
                return snapshot
            if marked != known:
                pending = self._unfinished() - marked
                if known is None and wait and pending:
                    _log.info("waiting for builders %s", _numbers(pending))
                known = marked
            if not pending:
                with self._storage.lock(quiet=True):
                    return self._committed() or self._commit(commit)
            if not wait:
                return None
            if (absent := pending - self._check(seen, pending)) and time.monotonic() > due:
                mine = self._take_over(absent, len(_living(seen)))
            else:
                time.sleep(min(0.1 * self._seat.world_size, 10))

    def _encode(self, shares: set[int]) -> None:
        if shares:
            encode_missing(self._plan, self._executor, self._recipe.max_rejected, partial(self._shares.missing, shares))
        for share in shares:
            self._storage.write(self._done_path(share), [b"{}"])

    def _unfinished(self) -> set[int]:
        self._plan.refresh(self._storage)
        # Under rehash, the shards cannot show whether a rejected file has been tried again.
        return set(range(self._seat.world_size)) if self._recipe.rehash else self._shares.unfinished()

    def _take_over(self, absent: set[int], present: int) -> set[int]:
        with self._storage.lock(quiet=True):
            mine = self._claim(absent - self._done(), math.ceil(len(absent) / max(present, 1)))
        if mine:
            _log.info("builders %s have not come, so this one does their part", _numbers(mine))
        return mine

    def _claim(self, wanted: set[int], most: int) -> set[int]:
        mine = sorted(wanted - _held(self._watcher.look()))[:most]
        self._beacon.update(shares=mine)
        return set(mine)

    def _check(self, seen: dict[str, Sighting], pending: set[int]) -> set[int]:
        """The shares that living builders have. Raises if one that is needed died with its builder."""
        held = _held(seen)
        for each in seen.values():
            if each.dead and each.lived and (lost := pending.intersection(each.facts.get("shares", ())) - held):
                how = f"failed ({each.facts['error']})" if "error" in each.facts else "has died"
                host = each.facts.get("host")
                raise IncompleteCacheError(
                    f"{self._storage.label}: builder {min(lost)} of {self._seat.world_size}, on {host}, "
                    f"{how}, so nothing was committed. Run the build again: finished work is kept."
                )
        return held

    def _done_path(self, share: int) -> str:
        return f"{TEMPORARY}/share-{self._id}-{share}.json"

    def _done(self) -> set[int]:
        names = {f"{TEMPORARY}/{name}" for name in self._storage.names(TEMPORARY)}
        return {share for share in range(self._seat.world_size) if self._done_path(share) in names}

    def _commit(self, commit: Callable[[], str]) -> str:
        self._plan.settle(self._storage)
        # What another builder could not read, or did not see, is tried once more.
        encode_missing(self._plan, self._executor, self._recipe.max_rejected)
        snapshot = commit()
        failed = [task.failed for task in self._plan.tasks]
        notice = json.dumps({"snapshot": snapshot, "failed": failed, "plan": _plan_digest(self._plan)}).encode()
        for path in set(self._watcher.sweep()) - {self._beacon.name}:
            self._storage.write(_notice_path(path), [notice])
        for name in self._storage.names(TEMPORARY):
            if name.startswith(f"share-{self._id}") and NOTE.fullmatch(name):
                self._storage.delete(f"{TEMPORARY}/{name}")
        return snapshot

    def _committed(self) -> str | None:
        if not self._storage.is_file(path := _notice_path(self._beacon.name)):
            return None
        notice = json.loads(self._storage.read(path))
        if notice["plan"] != _plan_digest(self._plan):
            _log.warning("The builder that committed saw other files than this one did. Run the build again.")
        for task, failed in zip(self._plan.tasks, notice["failed"], strict=True):
            task.failed = failed
        self._plan.settle(self._storage)
        for name in (path, self._done_path(self._seat.rank)):
            self._storage.delete(name)
        return str(notice["snapshot"])


def _numbers(shares: set[int]) -> str:
    return listed([str(share) for share in sorted(shares)])


def _notice_path(beacon: str) -> str:
    return beacon.replace("/builder-", "/committed-")


def _held(seen: dict[str, Sighting]) -> set[int]:
    return {share for each in _living(seen).values() if each.lived for share in each.facts.get("shares", ())}


def _living(seen: dict[str, Sighting]) -> dict[str, Sighting]:
    return {path: each for path, each in seen.items() if not each.dead}
