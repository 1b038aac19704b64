"""One worker process a device.

They are plain subprocesses, since multiprocessing would run the user's script again in each.
"""

import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import torch

from prebake._processes import start_python
from prebake._threads import core_count
from prebake.builder.executors.chunks import Outcome
from prebake.builder.executors.worker import Worker, briefing
from prebake.builder.executors.workers import Workers
from prebake.builder.plan import Plan
from prebake.builder.run import terminate_gently
from prebake.encoders.models.precision import has_native_bf16
from prebake.errors import EncoderError, PrebakeError, gist

_log = logging.getLogger("prebake")


class Processes(Workers):
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.device, self._devices = devices[0], devices
        self._processes: list[subprocess.Popen[bytes]] = []
        self._listeners: list[threading.Thread] = []
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()

    def native_bf16(self) -> bool:
        return all(map(has_native_bf16, self._devices))

    def _start(self, plan: Plan) -> int:
        if not self._processes:
            brief = briefing(self._blueprint, self._storage, plan)
            _log.info("workers on %s", ", ".join(map(str, self._devices)))
            for number in range(len(self._devices)):
                self._processes.append(start_python(__name__))
                self._listeners.append(threading.Thread(target=self._listen, args=(number,), daemon=True))
                self._listeners[-1].start()
            for number, device in enumerate(self._devices):
                self._tell(number, (brief, str(device), max(1, core_count() // len(self._devices))))
        return len(self._processes)

    def _hand_out(self, work: Iterator[tuple[bytes, int]], allowed: float, advance: Callable[[int], None]) -> Outcome:
        total = Outcome()

        def give_work(number: int) -> bool:
            if chunk := next(work, None) if len(total.rejected) <= allowed else None:
                self._tell(number, chunk[0])
            return bool(chunk)

        busy = sum(map(give_work, range(len(self._processes))))
        while busy:
            number, reply = self._replies.get()
            if isinstance(reply, int):
                advance(reply)
            elif isinstance(reply, Outcome):
                total.add(reply)
                busy -= not give_work(number)
            else:
                raise reply or EncoderError(
                    f"The worker on {self._devices[number]} ended with status {self._processes[number].wait()} "
                    "(out of memory?). Run the build again: finished work is kept."
                )
        return total

    def _tell(self, number: int, message: Any) -> None:
        with suppress(OSError):  # its listener reports that it has ended
            _send(self._processes[number].stdin, message)

    def _listen(self, number: int) -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while pipe := self._processes[number].stdout:
                self._replies.put((number, pickle.load(pipe)))
        self._replies.put((number, None))

    def close(self) -> None:
        """A worker that is still busy seals what it has."""
        for process in self._processes:
            process.terminate()
            with suppress(OSError):  # for one that has its own handler
                assert process.stdin is not None
                process.stdin.close()
        for process, listener in zip(self._processes, self._listeners, strict=False):
            listener.join()
            with suppress(OSError), process:
                pass
        self._processes = []


def _send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pickle.dump(message, pipe)
    pipe.flush()


def _receive() -> Any:
    with suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(sys.stdin.buffer)
    return ()


def serve(replies: IO[bytes]) -> None:
    logging.basicConfig(format="%(message)s")
    with terminate_gently(), suppress(BrokenPipeError, SystemExit):  # the driver has gone, or says to stop
        try:
            worker = Worker(*_receive())
            while chunk := _receive():
                _send(replies, worker.run(chunk, lambda count: _send(replies, count)))
        except Exception as error:
            known = isinstance(error, PrebakeError)
            _send(replies, error if known else EncoderError(f"A worker raised {type(error).__name__}: {gist(error)}."))
    sys.stdout.flush()
    os._exit(0)  # torch takes a second to tear down
