"""One encoder's batches: formed by shape, halved when memory runs out, and turned into entries."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch

from prebake._devices import is_out_of_memory
from prebake.builder.codec import in_codec
from prebake.builder.decode import EMPTY_CAPTION, NO_ROW, Arguments, Batch, Fault, batch_shape
from prebake.builder.devices import Downloader, Uploader, release_memory
from prebake.builder.memory import advice_for_encoding
from prebake.encoders.base import Encode, Output, PreparedEncoder
from prebake.encoders.simple import SUPPLIED
from prebake.errors import EncoderError, PrebakeError, gist, listed
from prebake.sources.tensors import raw_tensor
from prebake.store.format.shard import MAIN, Shard
from prebake.store.format.writer import ShardWriter
from prebake.store.tensor import RawTensor

_log = logging.getLogger("prebake")
_BATCH_BYTES = 64 << 20  # of inputs, at which a batch is full unless the user has chosen its size
_MOST_SHAPES = 32  # whose batches fill at once
_WAITING_BYTES = 256 << 20  # in all of those
_NO_CEILING = 1 << 30
_NOT_FINITE, _OVERFLOW = 2, 1


@dataclass
class Outcome:
    """What became of one encoder's entries in a pass."""

    encoded: int = 0
    sealed: list[Shard] = field(default_factory=list)
    rejected: set[int] = field(default_factory=set)  # rows
    failed: dict[str, str] = field(default_factory=dict)  # by id, the reasons that no shard records


def default_batch(encoder: PreparedEncoder, pixels: int) -> int:
    return max(1, min(encoder.batch, encoder.batch_pixels // max(pixels, 1))) if encoder.framed else encoder.batch


@dataclass
class _Waiting:
    """Entries of one shape."""

    full: int  # how many make a batch
    entry_bytes: int
    pieces: deque[Batch] = field(default_factory=deque)
    count: int = 0

    def first(self, count: int) -> list[Batch]:
        found = []
        for piece in self.pieces:
            found.append(piece if len(piece) <= count else piece[:count])
            if (count := count - len(piece)) <= 0:
                break
        return found

    def drop(self, count: int) -> None:
        self.count -= count
        while count:
            piece = self.pieces.popleft()
            if len(piece) > count:
                self.pieces.appendleft(piece[count:])
            count -= min(count, len(piece))


class Batcher:
    def __init__(
        self,
        encoder: PreparedEncoder,
        encode: Encode,
        batch_size: int | None,
        writer: ShardWriter,
        behind: Callable[[Callable[[], None]], None],
        advance: Callable[[int], None],
    ) -> None:
        """`behind` runs each use of the writer on that one's thread."""
        self.outcome = Outcome(sealed=writer.sealed)
        self._encoder, self._encode, self._batch_size = encoder, encode, batch_size
        self._writer, self._behind, self._advance = writer, behind, advance
        self._uploader = Uploader(encoder.device)
        self._waiting: dict[object, _Waiting] = {}
        self._ceiling = _NO_CEILING

    def add(self, piece: Batch) -> None:
        shape = batch_shape(piece.arguments)
        if shape not in self._waiting:
            entry_bytes = piece.nbytes // len(piece)
            fitting = math.ceil(_BATCH_BYTES / max(entry_bytes, 1))
            full = self._batch_size or min(default_batch(self._encoder, piece.pixels), fitting)
            self._waiting[shape] = _Waiting(full, entry_bytes)
        waiting = self._waiting[shape]
        waiting.pieces.append(piece)
        waiting.count += len(piece)
        while waiting.count >= min(waiting.full, self._ceiling):
            self._encode_one(waiting)
        if not waiting.count:
            del self._waiting[shape]
        while len(self._waiting) > 1 and self._holds_too_much():
            self._flush(next(iter(self._waiting)))

    def _holds_too_much(self) -> bool:
        held = sum(waiting.count * waiting.entry_bytes for waiting in self._waiting.values())
        return len(self._waiting) > _MOST_SHAPES or held > _WAITING_BYTES

    def reject(self, fault: Fault) -> None:
        if fault.lasting:
            self._behind(partial(self._writer.reject, fault.key, fault.reason))
        else:
            self.outcome.failed[fault.id] = fault.reason
        if fault.row != NO_ROW:
            self.outcome.rejected.add(fault.row)
        self._advance(1)

    def flush(self) -> None:
        for shape in list(self._waiting):
            self._flush(shape)

    def _flush(self, shape: object) -> None:
        waiting = self._waiting.pop(shape)
        while waiting.count:
            self._encode_one(waiting)

    def _encode_one(self, waiting: _Waiting) -> None:
        count = min(waiting.count, waiting.full, self._ceiling)
        if self._run(waiting.first(count), count):
            waiting.drop(count)
            return
        # Out here, because until the except block ends its traceback holds the batch's memory.
        release_memory()
        if count == 1:
            self._encoder.offload()
            self._ceiling = _NO_CEILING
            return
        self._ceiling = count // 2
        _log.warning("%s ran out of memory; going on in batches of %d", self._encoder.name, self._ceiling)

    def _run(self, pieces: list[Batch], count: int) -> bool:
        """False if a smaller batch, or offloading, may do."""
        encoder, first = self._encoder, pieces[0]
        try:
            results = encode_batch(encoder, self._encode, self._uploader, [piece.arguments for piece in pieces])
        except PrebakeError:
            raise
        except Exception as error:
            if is_out_of_memory(error) and (count > 1 or encoder.may_offload):
                return False
            cause = f"{type(error).__name__}: {gist(error)}"
            if first.ids == [EMPTY_CAPTION] and first.rows == [NO_ROW] and encoder.kind in ("function", "module"):
                # No row needs it, and a function need not expect it. Caption dropout will say so.
                reason = f"{encoder.name} fails on the empty caption ({cause})"
                self.reject(Fault(NO_ROW, first.ids[0], bytes(first.keys[0]), reason, lasting=True))
                return True
            advice = advice_for_encoding(encoder) if is_out_of_memory(error) else "Nothing was committed."
            ids = listed([id for piece in pieces for id in piece.ids], 3)
            raise EncoderError(f"{encoder.name} failed on {ids} ({cause}). {advice}") from error
        self._behind(partial(self._write, [replace(piece, arguments=()) for piece in pieces], results))
        self._advance(count)
        return True

    def _write(self, pieces: list[Batch], results: "Results") -> None:
        keys = np.concatenate([piece.keys for piece in pieces])
        rows = [row for piece in pieces for row in piece.rows]
        remarks = [note for piece in pieces for note in piece.notes]
        is_real = pieces[0].pixels > 0 or self._encoder.varies != "picture"  # and not a reference that a row lacks
        if (stacked := results.stacked()) is not None:
            self._writer.add_batch(keys.tobytes(), stacked, remarks, rows)
            self.outcome.encoded += len(rows) if is_real else 0
            return
        for key, row, remark, (tensors, note) in zip(keys.tolist(), rows, remarks, results, strict=True):
            if tensors is not None:
                self._writer.add(key, tensors, note or remark, row)
                self.outcome.encoded += 1
            else:
                self._writer.reject(key, note)
                if row != NO_ROW:
                    self.outcome.rejected.add(row)


class Results:
    """An output, cast and checked. Made on the model's thread, which it never blocks, and read on the writer's."""

    def __init__(self, encoder: PreparedEncoder, output: Output) -> None:
        self._encoder, self._lengths, self._notes = encoder, output.lengths, output.notes
        downloader = Downloader()
        self._fields: dict[str, list[torch.Tensor]] = {}
        self._faults: dict[str, list[torch.Tensor]] = {}
        for name, value in output.fields.items():
            batches = [row[None] for row in value] if isinstance(value, list) else [value]
            stored = [self._cast(batch) for batch in batches]
            self._fields[name] = [downloader.copy(in_codec(encoder, name, batch)) for batch in stored]
            if encoder.kind != SUPPLIED and stored[0].is_floating_point():
                lengths = output.lengths if name == MAIN else None
                faults = (_faults(*pair, lengths) for pair in zip(batches, stored, strict=True))
                self._faults[name] = [downloader.copy(codes) for codes in faults]
        self._wait = downloader.finish()

    def _cast(self, batch: torch.Tensor) -> torch.Tensor:
        storage = self._encoder.storage
        return batch.detach().to(storage) if storage and batch.is_floating_point() else batch.detach()

    def stacked(self) -> dict[str, RawTensor] | None:
        """Each field as one tensor, unless some row needs handling of its own."""
        self._wait()
        if self._lengths is not None or any(self._notes or ()):
            return None
        if any(len(batches) > 1 for batches in self._fields.values()):
            return None
        if any(codes.numpy().any() for (codes,) in self._faults.values()):
            return None
        return {name: raw_tensor(self._encoder.column(name), batch) for name, (batch,) in self._fields.items()}

    def __iter__(self) -> Iterator[tuple[dict[str, RawTensor] | None, str]]:
        """Each row's tensors and its note, or None and why it is rejected."""
        self._wait()
        fields = {
            name: [row for batch in batches for row in raw_tensor(self._encoder.column(name), batch).rows()]
            for name, batches in self._fields.items()
        }
        faults = {name: torch.cat(codes).tolist() for name, codes in self._faults.items()}
        for row in range(len(next(iter(fields.values())))):
            tensors = {name: rows[row] for name, rows in fields.items()}
            if self._lengths is not None:
                tensors[MAIN] = _head(tensors[MAIN], self._lengths[row])
            bad = next((name for name, codes in faults.items() if codes[row]), None)
            if bad is None:
                yield tensors, self._notes[row] if self._notes else ""
            else:
                yield None, self._reason(bad, faults[bad][row], _stored_as(self._encoder, tensors[bad]))

    def _reason(self, field: str, fault: int, dtype: str) -> str:
        column, precision = self._encoder.column(field), self._encoder.settings.get("precision", "fp32")
        if fault == _OVERFLOW:
            return f"its {column} has a value too large for {dtype}. Store it as bfloat16 or float32 (dtype)"
        advice = "" if precision == "fp32" else f", computed in {precision}. Try the precision fp32"
        return f"its {column} ({dtype}) came out as NaN or infinity{advice}"


def _stored_as(encoder: PreparedEncoder, tensor: RawTensor) -> str:
    return encoder.unpacked_dtype if encoder.is_packed(tensor.dtype) else tensor.dtype


def encode_batch(encoder: PreparedEncoder, encode: Encode, uploader: Uploader, pieces: Sequence[Arguments]) -> Results:
    """The pieces are joined into one batch."""
    columns = zip(encoder.reads, zip(*pieces, strict=True), strict=True)
    with torch.no_grad():
        return Results(encoder, encode(*(uploader.batch(spec, values) for spec, values in columns)))


def _faults(computed: torch.Tensor, stored: torch.Tensor, lengths: list[int] | None) -> torch.Tensor:
    if not stored.numel():
        return torch.zeros(len(stored), dtype=torch.int64)

    def broken(values: torch.Tensor) -> torch.Tensor:
        # A maximum passes NaN on, and is several times quicker than isfinite over every element.
        if lengths is None:
            return ~values.abs().reshape(len(values), -1).amax(1).isfinite()
        peaks = values.abs().reshape(*values.shape[:2], -1).amax(2)
        real = torch.arange(peaks.shape[1]) < torch.tensor(lengths)[:, None]
        # MPS would read `real` later, when it may have been freed.
        return (~peaks.isfinite() & real.to(peaks.device, non_blocking=peaks.is_cuda)).any(1)

    after = broken(stored)
    return torch.where(after if computed.dtype == stored.dtype else broken(computed), _NOT_FINITE, after * _OVERFLOW)


def _head(tensor: RawTensor, length: int) -> RawTensor:
    size = len(tensor.data) // max(tensor.shape[0], 1) * length
    return RawTensor(tensor.dtype, (length, *tensor.shape[1:]), tensor.data[:size])
