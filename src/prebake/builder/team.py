"""Independent builders of one plan, which meet only through small files in the cache."""

import json
import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

import numpy as np
import xxhash

from prebake.builder.executors.base import Executor
from prebake.builder.hashing import share_length
from prebake.builder.plan import EncoderPlan, Plan
from prebake.builder.recipe import Options
from prebake.builder.roster import Roster
from prebake.builder.seats import Seat
from prebake.errors import IncompleteCacheError, gist, listed
from prebake.store.format.documents import digest_of
from prebake.store.keys import first_places
from prebake.store.storage.base import TEMPORARY, Storage
from prebake.store.storage.locks import NOTE, Beacon, Sighting, Watcher
from prebake.store.tensor import Array

GRACE_SECONDS = 10.0  # for the others to appear, before their shares are taken over
_log = logging.getLogger("prebake")


class Shares:
    """How builders divide a plan. Each works it out alone, whenever it starts, and all agree.

    An entry is the share of the first row that has its key, whatever has since been stored or rejected.
    """

    def __init__(self, plan: Plan, count: int) -> None:
        length = share_length(len(plan.rows), count)
        self._plan = plan
        self._shares = {
            own: (own.owners(first_places(own.keys)) // length % count).astype(np.int32) for own in plan.encoders
        }

    def missing(self, shares: Collection[int], own: EncoderPlan) -> Array:
        slots = self._plan.missing(own)
        return np.compress(np.isin(self._shares[own][slots], list(shares)), slots)

    def unfinished(self) -> set[int]:
        shares = [self._shares[own][self._plan.missing(own)] for own in self._plan.encoders]
        return set(np.unique(np.concatenate(shares)).tolist())


def _team_id(plan: Plan, options: Options, world_size: int) -> str:
    """Not of the rows, so that builders still meet if a file comes or goes between their plans."""
    chosen = options.size, options.flip, options.crops, options.val, options.seed, options.background, options.clips
    later = options.reference_size, options.caption_rules, options.prompts, options.exclude
    encoders = [(own.encoder.name, own.encoder.fingerprint) for own in plan.encoders]
    return digest_of([repr(chosen + later), encoders, world_size])


def _plan_digest(plan: Plan) -> str:
    hasher = xxhash.xxh3_128()
    for own in plan.encoders:
        hasher.update(own.keys.view(np.uint8).data)
    for _, part in plan.rows:
        hasher.update(repr((part.items.id_list(), part.items.caption_lists())).encode())
        for numbers in (part.items.splits, part.items.labels, part.items.repeats):
            hasher.update(numbers.tobytes())
    return hasher.hexdigest()


class Team:
    def __init__(
        self, plan: Plan, storage: Storage, options: Options, executor: Executor, seat: Seat, wait: bool
    ) -> None:
        self._plan, self._storage, self._options, self._executor, self._seat = plan, storage, options, executor, seat
        self._id, self._shares = _team_id(plan, options, seat.world_size), Shares(plan, seat.world_size)
        self._watcher, self._beacon = Watcher(storage, f"builder-{self._id}"), Beacon(storage, f"builder-{self._id}")
        self._waits = wait
        self._roster = Roster(storage, self._id, seat) if seat.tasks > 1 else None

    def work(self, begin: Callable[[], None], commit: Callable[[], str]) -> str | None:
        """Returns the snapshot, whoever commits it. `begin` and `commit` are called under the lock."""
        self._watcher.look()  # whoever is dead by now belongs to an earlier run
        with self._beacon:
            try:
                snapshot = self._work(begin, commit)
            except BaseException as error:
                # One that merely saw another fail leaves quietly, so that the rest name the real cause.
                with suppress(OSError):
                    if not isinstance(error, IncompleteCacheError):
                        self._beacon.update(error=gist(error) if isinstance(error, Exception) else "interrupted")
                raise
        if self._roster:
            self._roster.raise_for_abandoned()
        return snapshot

    def _work(self, begin: Callable[[], None], commit: Callable[[], str]) -> str | None:
        with self._storage.lock(quiet=True):
            begin()
            if self._roster:
                self._roster.arrive(may_leave=not self._waits)
            self._storage.delete(self._done_path(self._seat.rank))
            mine = self._claim({self._seat.rank}, 1)
        self._plan.refresh()
        due, known, taken = time.monotonic() + GRACE_SECONDS, None, 1
        while True:
            self._encode(mine)
            # In this order: a builder marks its share before it leaves, and announces a commit before it clears up.
            seen, marked, mine = self._watcher.look(), self._done(), set()
            if snapshot := self._committed():
                return snapshot
            if marked != known:
                pending = self._unfinished() - marked
                if known is None and self._waits and pending:
                    _log.info("waiting for builders %s", _numbers(pending))
                known = marked
            if not pending:
                with self._storage.lock(quiet=True):
                    return self._committed() or self._commit(commit)
            if self._waits:
                absent = pending - self._check(seen, pending)
            elif not (absent := self._unprovided(pending - _held(seen))):
                _log.info("not committed yet: builders %s have still to finish", _numbers(pending))
                return None
            if absent and time.monotonic() > due:
                even = math.ceil(len(absent) / max(len(_living(seen)), 1))
                # One that would rather leave takes few at first, in case the others are only late.
                mine = self._take_over(absent, even if self._waits else min(even, taken))
                taken += len(mine)
            else:
                time.sleep(min(0.1 * self._seat.world_size, 10))

    def _unprovided(self, shares: set[int]) -> set[int]:
        """Of shares that nobody is at work on, those that nobody can be expected to come for."""
        if not (shares and self._seat.inferred):
            return set()
        if self._roster is None:
            return shares
        expected, task_of = self._roster.expected(), self._seat.task_of
        if unexpected := {share for share in shares if task_of(share) not in expected}:
            return unexpected
        return set() if self._roster.leave_to(set(map(task_of, shares))) else shares

    def _encode(self, shares: set[int]) -> None:
        if shares:
            self._executor.encode(self._plan, partial(self._shares.missing, shares))
        for share in shares:
            self._storage.write(self._done_path(share), [b"{}"])

    def _unfinished(self) -> set[int]:
        self._plan.refresh()
        # Under rehash, the shards cannot show whether a rejected file has been tried again.
        return set(range(self._seat.world_size)) if self._options.rehash else self._shares.unfinished()

    def _take_over(self, absent: set[int], most: int) -> set[int]:
        with self._storage.lock(quiet=True):
            mine = self._claim(absent - self._done(), most)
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
        for builder in seen.values():
            if (
                builder.dead
                and builder.lived
                and (lost := pending.intersection(builder.facts.get("shares", ())) - held)
            ):
                how = f"failed ({builder.facts['error']})" if "error" in builder.facts else "has died"
                host = builder.facts.get("host")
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
        self._plan.settle()
        # What another builder could not read, or did not see, is tried once more.
        self._executor.encode(self._plan)
        snapshot = commit()
        failed = [own.failed for own in self._plan.encoders]
        notice = json.dumps({"snapshot": snapshot, "failed": failed, "plan": _plan_digest(self._plan)}).encode()
        for path in set(self._watcher.sweep()) - {self._beacon.name}:
            self._storage.write(_notice_path(path), [notice])
        if self._roster:
            self._roster.clear()
        for name in self._storage.names(TEMPORARY):
            if name.startswith((f"share-{self._id}", f"task-{self._id}")) and NOTE.fullmatch(name):
                self._storage.delete(f"{TEMPORARY}/{name}")
        return snapshot

    def _committed(self) -> str | None:
        if not self._storage.is_file(path := _notice_path(self._beacon.name)):
            return None
        notice = json.loads(self._storage.read(path))
        if notice["plan"] != _plan_digest(self._plan):
            _log.warning("The builder that committed saw other files than this one did. Run the build again.")
        for own, failed in zip(self._plan.encoders, notice["failed"], strict=True):
            own.failed = failed
        self._plan.settle()
        for name in (path, self._done_path(self._seat.rank)):
            self._storage.delete(name)
        return str(notice["snapshot"])


def _numbers(shares: set[int]) -> str:
    return listed([str(share) for share in sorted(shares)])


def _notice_path(beacon: str) -> str:
    return beacon.replace("/builder-", "/committed-")


def _held(seen: dict[str, Sighting]) -> set[int]:
    return {share for builder in _living(seen).values() if builder.lived for share in builder.facts.get("shares", ())}


def _living(seen: dict[str, Sighting]) -> dict[str, Sighting]:
    return {path: builder for path, builder in seen.items() if not builder.dead}
