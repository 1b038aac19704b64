"""One encoder's batches: formed by shape, and halved when memory runs out."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from prebake.builder.jobs import input_bytes
from prebake.builder.plan import Task
from prebake.builder.results import Results, batch_shape, encode_batch
from prebake.builder.sink import Sink
from prebake.builder.transfers import Uploader, is_out_of_memory, release_memory
from prebake.encoders.base import Encode, PreparedEncoder
from prebake.errors import EncoderError, PrebakeError, gist, listed
from prebake.store.format.writer import ShardWriter

_log = logging.getLogger("prebake")
BATCH_BYTES = 64 << 20  # of inputs, at which a batch is full unless the user has chosen its size
_MOST_SHAPES = 32  # whose batches fill at once
_WAITING_BYTES = 256 << 20  # in all of those


class Pending(NamedTuple):
    id: str | None  # None for the empty caption
    key: bytes
    arguments: tuple[Any, ...]
    row: int
    note: str  # on its input


def default_batch(encoder: PreparedEncoder, pixels: int) -> int:
    return max(1, min(encoder.batch, encoder.batch_pixels // pixels)) if encoder.framed else encoder.batch


class Lane:
    def __init__(
        self,
        task: Task,
        encode: Encode,
        writer: ShardWriter,
        sink: Sink,
        advance: Callable[[int], None],
    ) -> None:
        self.rejected: set[str] = set()
        self._task, self._encode, self._writer, self._sink, self._advance = task, encode, writer, sink, advance
        self._uploader = Uploader(task.encoder.device)
        self._waiting: dict[object, list[Pending]] = {}
        self._bytes: dict[object, int] = {}
        self._ceiling = 1 << 30

    def add(self, pending: Pending, rows: int, most_bytes: float) -> None:
        """Its batch is encoded once it has that many rows or bytes."""
        shape, size = batch_shape(pending.arguments), input_bytes(pending.arguments)
        waiting = self._waiting.setdefault(shape, [])
        waiting.append(pending)
        self._bytes[shape] = len(waiting) * size
        if len(waiting) >= min(rows, self._ceiling) or self._bytes[shape] >= most_bytes:
            self._flush(shape)
        while len(self._waiting) > 1 and (
            len(self._waiting) > _MOST_SHAPES or sum(self._bytes.values()) > _WAITING_BYTES
        ):
            self._flush(next(iter(self._waiting)))

    def reject(self, id: str | None, key: bytes, reason: str, lasting: bool) -> None:
        if lasting:
            self._sink.submit(partial(self._writer.reject, key, reason))
        elif id is not None:
            self._task.failed[id] = reason
        if id is not None:
            self.rejected.add(id)
        self._advance(1)

    def flush(self) -> None:
        for shape in list(self._waiting):
            self._flush(shape)

    def _flush(self, shape: object) -> None:
        del self._bytes[shape]
        self._encode_all(self._waiting.pop(shape))

    def _encode_all(self, waiting: list[Pending]) -> None:
        while waiting:
            batch = waiting[: self._ceiling]
            if self._run(batch):
                del waiting[: len(batch)]
            else:
                # Out here, because until the except block ends its traceback holds the batch's memory.
                release_memory()
                self._ceiling = len(batch) // 2
                _log.warning("%s ran out of memory; going on in batches of %d", self._task.encoder.name, self._ceiling)

    def _run(self, batch: list[Pending]) -> bool:
        encoder = self._task.encoder
        try:
            results = encode_batch(encoder, self._encode, self._uploader, [each.arguments for each in batch])
        except PrebakeError:
            raise
        except Exception as error:
            if is_out_of_memory(error) and len(batch) > 1:
                return False
            cause = f"{type(error).__name__}: {gist(error)}"
            if batch[0].id is None and encoder.kind == "function":
                # No row needs it, and a function need not expect it. Caption dropout will say so.
                self.reject(None, batch[0].key, f"{encoder.name} fails on the empty caption ({cause})", True)
                return True
            advice = "Use a smaller size or a larger device." if is_out_of_memory(error) else "Nothing was committed."
            ids = listed([each.id or "the empty caption" for each in batch], 3)
            raise EncoderError(f"{encoder.name} failed on {ids} ({cause}). {advice}") from error
        self._sink.submit(partial(self._write, [each._replace(arguments=()) for each in batch], results))
        self._advance(len(batch))
        return True

    def _write(self, batch: list[Pending], results: Results) -> None:
        for (id, key, _, row, remark), (tensors, note) in zip(batch, results, strict=True):
            if tensors is not None:
                self._writer.add(key, tensors, note or remark, row)
                self._task.encoded += 1
            else:
                self._writer.reject(key, note)
                if id is not None:
                    self.rejected.add(id)
