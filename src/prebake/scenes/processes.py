"""Rendering in other processes, since shading holds the GIL.

They are plain subprocesses: multiprocessing would import the user's script, and torch with it, in each.
"""

import json
import math
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import IO, Any

import numpy as np

from prebake._processes import start_python
from prebake.errors import EncoderError
from prebake.scenes.layout import Settings
from prebake.scenes.render import render_sample, sample_layout
from prebake.scenes.textures import Picture
from prebake.store.tensor import Array


class Renderers:
    """For use from many threads. A process starts when it is first needed, and ends with its input."""

    def __init__(self, settings: Settings, processes: int) -> None:
        self._settings, self._processes = settings, processes
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(processes):
            self._idle.put(None)
        self._last = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Renderers, (self._settings, 1)  # a builder's workers are the parallel processes already

    def sample(self, index: int) -> dict[str, Array]:
        """One thread asks for each of a row's tensors in turn, so it keeps its last sample."""
        if getattr(self._last, "index", None) != index:
            self._last.sample, self._last.index = self._render(index), index
        sample: dict[str, Array] = self._last.sample
        return sample

    def _render(self, index: int) -> dict[str, Array]:
        process = self._idle.get()
        try:
            if self._processes == 1:
                return render_sample(self._settings, index)
            process = process or self._start()
            with suppress(OSError, EOFError):
                return self._ask(process, index)
            status, process = _end(process), None
            render_sample(self._settings, index)  # raises here whatever the process died of, if that recurs
            raise EncoderError(f"The process rendering scene {index} ended with status {status}. Run the build again.")
        finally:
            self._idle.put(process)

    def _start(self) -> "subprocess.Popen[bytes]":
        process = start_python(__name__, quiet=True, env={"OPENBLAS_NUM_THREADS": "1"})
        with suppress(OSError):
            _send(process.stdin, asdict(self._settings))
        return process

    def _ask(self, process: Any, index: int) -> dict[str, Array]:
        _send(process.stdin, index)
        sample = {}
        for name, (dtype, shape) in sample_layout(self._settings).items():
            size = math.prod(shape) * np.dtype(dtype).itemsize
            if len(content := process.stdout.read(size)) != size:
                raise EOFError
            sample[name] = np.frombuffer(content, dtype).reshape(shape)
        return sample

    def close(self) -> None:
        for process in filter(None, [self._idle.get() for _ in range(self._processes)]):
            _end(process)


def _send(pipe: IO[bytes] | None, message: Any) -> None:
    assert pipe is not None
    pipe.write(json.dumps(message, default=bytes.hex).encode() + b"\n")
    pipe.flush()


def _end(process: "subprocess.Popen[bytes]") -> int:
    with suppress(OSError):
        process.communicate()
    return process.wait()


def serve(replies: IO[bytes]) -> None:
    given = json.loads(sys.stdin.readline())
    pictures = tuple(Picture(bytes.fromhex(digest), path) for digest, path in given.pop("pictures"))
    settings = Settings(**given, pictures=pictures)
    for line in sys.stdin:
        sample = render_sample(settings, int(line))
        for name in sample_layout(settings):
            replies.write(sample[name].data)
        replies.flush()
