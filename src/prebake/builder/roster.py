"""Whether a builder that does not wait can leave shares to the tasks of its Slurm array that have yet to start.

They may be bound for this cache, or each for its own, and nothing in the environment says which. Tasks start in
order, so a later one can tell by whether any other has been here. The first cannot. It leaves a note beside the job's
output, where the others look whatever their cache, and one that goes elsewhere fails in its name.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from prebake.builder.seats import Seat
from prebake.errors import IncompleteCacheError, listed
from prebake.store.format.documents import digest_of
from prebake.store.storage.base import TEMPORARY, Storage

_RECORD = re.compile(r"(came|left)-([0-9a-f]+)-(\d+)")


class Roster:
    def __init__(self, storage: Storage, team: str, seat: Seat) -> None:
        self._storage, self._seat = storage, seat
        job = os.environ.get("SLURM_ARRAY_JOB_ID", "")
        self._cache = os.path.realpath(storage.root) if storage.root else storage.label
        self._place = digest_of([self._cache, team])
        self._arrival = f"task-{team}-{digest_of(job)}-"
        self._folder = Path(os.environ.get("SLURM_SUBMIT_DIR", ""), f".prebake-array-{job}").absolute() if job else None
        self._is_heard = False  # by tasks at other caches
        self._unanswered: list[str] = []  # notes of tasks that count on this one in vain
        self._abandoned: set[str] = set()  # the caches that they name

    def arrive(self, may_leave: bool) -> None:
        """Under the cache's lock."""
        self._storage.write(f"{TEMPORARY}/{self._arrival}{self._seat.task}.json", [b"{}"])
        if not may_leave:
            return
        # A task writes before it reads, here and in `leave_to`, so of two at least one sees the other.
        self._is_heard = self._write("came")
        here, visits = self._here(), self._records("came")
        for place, task in self._records("left"):
            # A script may build several caches in turn. And one path may lead to a disk of each machine.
            parted = (place, self._seat.task) not in visits and (self._place, task) not in visits
            if task not in here and (parted or place == self._place):
                self._unanswered.append(f"left-{place}-{task}")

    def expected(self) -> set[int]:
        """The later tasks that have yet to come here, and can be expected to."""
        own, here = self._seat.task, self._here()
        elsewhere = {task for _, task in self._records("came")} - here - {own}
        # Release 1 committed a cache for each task's torchrun, so such a task takes nothing on trust.
        may_trust = own == 0 and not elsewhere and self._is_heard and not self._seat.grouped
        if here - {own} or may_trust:
            return set(range(own + 1, self._seat.tasks)) - elsewhere - here
        return set()

    def leave_to(self, tasks: set[int]) -> bool:
        """Tell these tasks that they are counted on. False if they cannot be after all."""
        self._is_heard = self._write("left")
        if tasks <= self.expected():
            return True
        self._take(f"left-{self._place}-{self._seat.task}")
        return False

    def clear(self) -> None:
        """After the commit, under the lock. Visits are kept for as long as a task may yet ask who came here."""
        self._take_unanswered()
        if self._folder is None:
            return
        visitors = {task for place, task in self._records("came") if place == self._place}
        kinds = ("left", "came") if len(visitors) == self._seat.tasks else ("left",)
        with suppress(OSError):
            for kind in kinds:
                for file in self._folder.glob(f"{kind}-{self._place}-*"):
                    file.unlink(missing_ok=True)
            self._folder.rmdir()

    def raise_for_abandoned(self) -> None:
        """At the end of the build, by when a task that saw this one in time has withdrawn its note."""
        self._take_unanswered()
        if self._abandoned:
            raise IncompleteCacheError(
                f"{listed(sorted(self._abandoned))}: another task of this array did its share there and left the "
                f"rest to the others, but this task does a different build, of {self._storage.label}. So nothing will "
                "commit it. Run that build again with --world-size 1 (world_size=1), as every task should whose cache "
                "is its own: finished work is kept."
            )

    def _take_unanswered(self) -> None:
        self._abandoned.update(filter(None, map(self._take, self._unanswered)))

    def _here(self) -> set[int]:
        arrival = re.compile(rf"{self._arrival}(\d+)\.json")
        return {int(found[1]) for name in self._storage.names(TEMPORARY) if (found := arrival.fullmatch(name))}

    def _write(self, kind: str) -> bool:
        """False if the others cannot be told. Without a job the variables were set by hand, to number builders."""
        if self._folder is None:
            return True
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            (self._folder / f"{kind}-{self._place}-{self._seat.task}").write_bytes(os.fsencode(self._cache))
            return True
        return False

    def _records(self, kind: str) -> set[tuple[str, int]]:
        """Each is a place and a task."""
        with suppress(OSError):
            matches = map(_RECORD.fullmatch, os.listdir(self._folder) if self._folder else ())
            return {(found[2], int(found[3])) for found in matches if found and found[1] == kind}
        return set()

    def _take(self, name: str) -> str | None:
        """Remove a note. Only one task gets the cache that it names."""
        with suppress(OSError):
            if self._folder:
                cache = os.fsdecode((self._folder / name).read_bytes())
                (self._folder / name).unlink()
                return cache
        return None
