"""Keeping writers apart, by small files that show who is alive on any machine. No two clocks are compared."""

import json
import os
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from prebake.errors import CorruptCacheError
from prebake.store.storage.base import TEMPORARY, Storage

BEAT_SECONDS = 5.0
SILENCE_SECONDS = 120.0  # after which a writer on another machine counts as dead
# Beacons, and the other notes that builders leave for each other.
NOTE = re.compile(r"(lock|builder|share|task|committed)-[0-9a-f-]+\.json")


def _machine() -> str:
    """Equal only where process ids mean the same."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return f"{socket.gethostname()} {uuid.getnode()}"


def _has_ended(pid: int) -> bool:
    try:
        if os.name == "posix":  # clusters hide other users' processes, which psutil would call gone
            os.kill(pid, 0)
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except (PermissionError, psutil.AccessDenied):
        return False
    except (ProcessLookupError, psutil.NoSuchProcess, OverflowError, ValueError):
        return True


class Beacon:
    """Rewritten every few seconds until the block ends. It is then removed, unless it was given an `error`."""

    def __init__(self, storage: Storage, kind: str, **facts: Any) -> None:
        self.token = uuid.uuid4().hex
        self.name = f"{TEMPORARY}/{kind}-{self.token}.json"
        self._storage = storage
        self._stop = threading.Event()
        self._lock = threading.Lock()
        self._facts = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "beat": 0, **facts}
        self._thread = threading.Thread(target=self._beat, name="prebake-beacon", daemon=True)

    def __enter__(self) -> "Beacon":
        self.update()
        self._thread.start()
        return self

    def update(self, **facts: Any) -> None:
        with self._lock:
            self._facts |= {**facts, "beat": self._facts["beat"] + 1}
            self._storage.write(self.name, [json.dumps(self._facts).encode()])

    def _beat(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            with suppress(OSError):
                self.update()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        with suppress(OSError):  # then it falls silent, which says the same later
            if "error" not in self._facts:
                self._storage.delete(self.name)


@dataclass
class Sighting:
    facts: dict[str, Any]
    since: float
    lived: bool  # it was alive at some time after the watcher's first look
    dead: bool = False


class Watcher:
    def __init__(self, storage: Storage, kind: str) -> None:
        self._storage = storage
        self._kind = kind
        self._machine = _machine()
        self._seen: dict[str, Sighting] | None = None

    def look(self) -> dict[str, Sighting]:
        names = [
            name for name in self._storage.names(TEMPORARY) if name.startswith(self._kind) and NOTE.fullmatch(name)
        ]
        paths, found = [f"{TEMPORARY}/{name}" for name in names], {}
        for path, facts in zip(paths, self._storage.each(self._read, paths), strict=True):
            if facts is not None:
                seen = (self._seen or {}).get(path)
                if seen is None or seen.facts != facts:
                    seen = Sighting(facts, time.monotonic(), self._seen is not None)
                here = facts.get("machine") == self._machine and type(facts.get("pid")) is int
                ended = "error" in facts or (here and _has_ended(facts["pid"]))
                seen.dead = ended or time.monotonic() - seen.since > SILENCE_SECONDS
                seen.lived |= here and not ended
                found[path] = seen
        self._seen = found
        return found

    def sweep(self) -> list[str]:
        """Remove the dead, and return the living."""
        found = self.look()
        for path in (path for path, seen in found.items() if seen.dead):
            self._storage.delete(path)
        return [path for path, seen in found.items() if not seen.dead]

    def _read(self, path: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._storage.read(path)))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, RecursionError):
            return {"error": "its file is damaged"}


@contextmanager
def beacon_lock(storage: Storage, quiet: bool = False, wait: bool = True) -> Iterator[None]:
    """A lock of plain files. Each claimant writes first and lists second, so of any two at least one sees the other.

    Without `wait`, one that is held raises BlockingIOError.
    """
    watcher, pause = Watcher(storage, "lock"), 0.05
    while True:
        if not watcher.sweep():
            with Beacon(storage, "lock") as beacon:
                if watcher.sweep() == [beacon.name]:
                    yield
                    return
        if not wait:
            raise BlockingIOError
        storage.announce_wait(quiet)
        quiet, pause = True, min(2 * pause, 3.0)
        time.sleep(pause * random.SystemRandom().random())


@contextmanager
def alone(storage: Storage) -> Iterator[None]:
    """The lock, taken when no builder is at work. One of several builders needs it only to begin and to commit."""
    watcher, quiet = Watcher(storage, "builder"), False
    while True:
        with storage.lock(quiet):
            # The dead are left to be found by those who wait for them.
            if all(seen.dead for seen in watcher.look().values()) and not watcher.sweep():
                yield
                return
        storage.announce_wait(quiet)
        quiet = True
        time.sleep(0.5)


_Out = TypeVar("_Out")
_SAME_FAILURES = 3


def despite_writers(look: Callable[[], _Out]) -> _Out:
    """Call `look` again if a file goes from under it.

    A file that has gone is not listed again, so only a real fault keeps giving the same error.
    """
    failures: list[str] = []
    while True:
        try:
            return look()
        except (FileNotFoundError, CorruptCacheError) as error:  # a dropped snapshot is the first too
            failures.append(str(error))
            if failures[-_SAME_FAILURES:] == [str(error)] * _SAME_FAILURES:
                raise
