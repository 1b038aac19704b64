"""One pass of encoding, in this process: decode ahead, run the models, write behind."""

import math
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain
from types import TracebackType
from typing import NamedTuple, Self

import numpy as np
import torch

from prebake._cores import Cores
from prebake._threads import ahead_within
from prebake.builder.batcher import Batcher, Outcome, default_batch
from prebake.builder.decode import NO_ROW, Decoded, Work, decode
from prebake.builder.devices import on_device
from prebake.builder.recipe import Options
from prebake.encoders.base import Encode, PreparedEncoder
from prebake.encoders.simple import SUPPLIED
from prebake.sources.inputs import Home, beyond_reach
from prebake.store.format.writer import ShardWriter
from prebake.store.storage.base import Storage

# Rows are reordered only within windows that all encoders share, so a run of rows touches few shards.
WINDOW = 4096
_DECODED_BYTES = 128 << 20  # ahead of the models
_RUN_SECONDS = 0.1  # of decoding in one call
# Rows in one call. Those that may be slow to load are few, so that Ctrl-C does not wait long for them.
_LONGEST_RUN = {Home.DISK: 256, Home.ADDRESS: 64, Home.RECIPE: 4, Home.MEMORY: WINDOW, Home.OBJECT: 16}


@dataclass(frozen=True)
class Pass:
    encodes: Mapping[PreparedEncoder, Encode]
    storage: Storage
    options: Options
    device: torch.device
    cores: Cores

    def run(
        self, works: Iterable[Work], entries: int, allowed: float, advance: Callable[[int], None]
    ) -> dict[str, Outcome]:
        """`works` have that many entries. It stops early once an encoder has rejected over `allowed` rows."""
        writers = {
            encoder: ShardWriter(
                self.storage, encoder.name, encoder.fingerprint, encoder.about, self.options.shard_bytes
            )
            for encoder in self.encodes
        }
        with ExitStack() as stack:
            stack.enter_context(on_device(self.device))
            behind = stack.enter_context(_WriterThread(list(writers.values()))).submit
            batchers = {
                encoder.name: Batcher(encoder, encode, self.options.batch_size, writers[encoder], behind, advance)
                for encoder, encode in self.encodes.items()
            }
            window = 0
            for decoded in stack.enter_context(closing(self._decoded(iter(works), entries))):
                if decoded.first_row // WINDOW != window or decoded.first_row == NO_ROW:
                    window = decoded.first_row // WINDOW
                    _flush(batchers.values())
                _feed(decoded, batchers)
                if any(len(batcher.outcome.rejected) > allowed for batcher in batchers.values()):
                    break
            _flush(batchers.values())
        return {name: batcher.outcome for name, batcher in batchers.items()}

    def _decoded(self, works: Iterator[Work], entries: int) -> Generator[Decoded, None, None]:
        """The first work is taken to be like the rest."""
        first = next(works)
        works, cost = chain([first], works), _cost(first)
        if not first.sources and not first.storage:
            return (decode(_by_caption_length(work)) for work in works)
        if cost.home == Home.MEMORY and not cost.scaled:  # nothing to decode, so threads would only slow it
            return (decode(run) for work in works for run in _runs(work, 1))
        processes = 0
        if cost.portable:
            processes = self.cores.processes_for(cost.seconds * len(first) * entries / first.entries)

        def decode_elsewhere(run: Work) -> Decoded:
            if not _cost(run).portable:
                return decode(run)
            return self.cores.call(decode, run.loading_here(beyond_reach(self.cores)))

        threads = self.cores.threads_for(processes, waits=cost.home == Home.ADDRESS)
        runs = (run for work in works for run in _runs(work, threads))
        models = [encoder for encoder in self.encodes if encoder.kind != SUPPLIED]
        batch = max((self.options.batch_size or default_batch(encoder, cost.pixels) for encoder in models), default=1)
        return ahead_within(
            decode_elsewhere if processes else decode,
            runs,
            depth=2 * math.ceil(batch / _run_length(first, threads)),
            budget=_DECODED_BYTES,
            weigh=lambda decoded: decoded.nbytes,
            threads=threads,
        )


def _feed(decoded: Decoded, batchers: Mapping[str, Batcher]) -> None:
    for name, batches in decoded.batches.items():
        for fault in decoded.faults[name]:
            batchers[name].reject(fault)
        for batch in batches:
            batchers[name].add(batch)


def _flush(batchers: Iterable[Batcher]) -> None:
    for batcher in batchers:
        batcher.flush()


def _by_caption_length(work: Work) -> Work:
    """So that a batch needs little padding."""
    wanted = {
        name: own.take(np.argsort(list(map(len, own.captions or ())), kind="stable"))
        for name, own in work.wanted.items()
    }
    return Work(work.rows, work.ids, work.inputs, work.sources, wanted)


class _Cost(NamedTuple):
    """Of decoding one row, roughly."""

    seconds: float
    bytes: float  # of the results, at most; infinite if that is unknown
    pixels: int  # of one variant, at most
    home: Home
    scaled: bool
    portable: bool  # whether another process can be left to do it


def _cost(work: Work) -> _Cost:
    seconds, size, pixels, scaled = 0.0, 0.0, 1, False
    for name, known in work.inputs.items():
        if placements := known.placements:
            largest = int(placements.pixels.max())
            seconds += 1e-4 + 1.2e-8 * float((placements.original.prod(axis=1) * placements.frames).mean())
            size += 4 * largest * placements.numbers.shape[1]
            pixels = max(pixels, largest)
            scaled |= bool((placements.original != placements.resized).any())
        else:
            tensor_bytes = work.sources[name].largest_bytes()
            size += math.inf if tensor_bytes is None else tensor_bytes
    columns = work.sources.values()
    portable = all(
        column.home == Home.DISK or (column.home != Home.RECIPE and not column.videos().any()) for column in columns
    )
    homes = [column.home for column in columns]
    if work.storage:
        stored = [own for wanted in work.wanted.values() for column in wanted.columns.values() for own in column]
        size += sum(own.size for own in stored) / len(work)
        homes.append(Home.DISK if work.storage.root else Home.ADDRESS)
    return _Cost(seconds, size, pixels, max(homes, default=Home.MEMORY), scaled, portable)


def _run_length(work: Work, threads: int) -> int:
    """Long enough that handing a run over costs little, and short enough that many fit ahead of the models."""
    cost = _cost(work)
    lengths = [
        _LONGEST_RUN[cost.home],
        _DECODED_BYTES / max(32, 2 * threads) / max(cost.bytes, 1),
        _RUN_SECONDS / max(cost.seconds, 1e-9),
    ]
    if threads > 1:
        lengths.append(len(work) / (4 * threads))
    return max(1, int(min(lengths)))


def _runs(work: Work, threads: int) -> Iterator[Work]:
    length, start = _run_length(work, threads), 0
    while start < len(work):
        yield (run := work.cut(start, work.end_of_picture(start + length)))
        start += len(run)


class _WriterThread:
    """Runs writes behind the model, in order. However the block is left, what was finished is sealed first."""

    def __init__(self, writers: Sequence[ShardWriter]) -> None:
        self._writers = writers
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(4)
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="prebake-write", daemon=True)
        self._done = threading.Event()

    def __enter__(self) -> Self:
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
