"""The thread that writes shards behind the model."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType

from prebake.store.format.writer import ShardWriter


class Sink:
    """Runs writes in order. However the block is left, what was finished is sealed first."""

    def __init__(self, writers: Sequence[ShardWriter]) -> None:
        self._writers = writers
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(4)
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="prebake-write", daemon=True)
        self._done = threading.Event()

    def __enter__(self) -> "Sink":
        self._thread.start()
        return self

    def submit(self, write: Callable[[], None]) -> None:
        if self._error is not None:
            raise self._error
        self._queue.put(write)

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._finish()
        except (KeyboardInterrupt, SystemExit):
            # The first interrupt waits for the seal, even if it falls just here. A second does not.
            if not isinstance(error, KeyboardInterrupt | SystemExit):
                self._finish()
            raise
        if error is None and self._error is not None:
            raise self._error

    def _finish(self) -> None:
        self._queue.put(None)
        self._done.wait()
        self._thread.join()

    def _work(self) -> None:
        while True:
            with suppress(queue.Empty):
                # Waking up lets a shard be sealed on time while the model is busy with a slow batch.
                write = self._queue.get(timeout=0.5)
                if write is None:
                    break
                if self._error is None:
                    self._attempt(write)
            for writer in self._writers:
                if self._error is None:
                    self._attempt(writer.seal_if_due)
        for writer in self._writers:
            if self._error is None:
                self._attempt(writer.seal)
            writer.discard()
        self._done.set()

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except BaseException as error:
            self._error = error
