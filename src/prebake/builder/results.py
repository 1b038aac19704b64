"""From an encoder's output to entries: cast, checked for finite values, and cut into rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from prebake.builder.transfers import Downloader, Uploader
from prebake.encoders.base import Encode, Output, PreparedEncoder
from prebake.encoders.simple import SUPPLIED
from prebake.sources.tensors import raw_tensor
from prebake.store.format.shard import MAIN
from prebake.store.tensor import RawTensor

_NOT_FINITE, _OVERFLOW = 2, 1


class Results:
    """Made on the model's thread, which it never blocks; read on the writer's."""

    def __init__(self, encoder: PreparedEncoder, output: Output) -> None:
        self._encoder, self._lengths, self._notes = encoder, output.lengths, output.notes
        downloader = Downloader()
        self._fields: dict[str, list[torch.Tensor]] = {}
        self._faults: dict[str, list[torch.Tensor]] = {}
        for name, value in output.fields.items():
            batches = [row[None] for row in value] if isinstance(value, list) else [value]
            stored = [self._cast(batch) for batch in batches]
            self._fields[name] = [downloader.copy(batch) for batch in stored]
            if encoder.kind != SUPPLIED and stored[0].is_floating_point():
                lengths = output.lengths if name == MAIN else None
                faults = (_faults(*pair, lengths) for pair in zip(batches, stored, strict=True))
                self._faults[name] = [downloader.copy(each) for each in faults]
        self._wait = downloader.finish()

    def _cast(self, batch: torch.Tensor) -> torch.Tensor:
        storage = self._encoder.storage
        return batch.detach().to(storage) if storage and batch.is_floating_point() else batch.detach()

    def __iter__(self) -> Iterator[tuple[dict[str, RawTensor] | None, str]]:
        """Each row's tensors and its note, or None and why it is rejected."""
        self._wait()
        fields = {
            name: [row for batch in batches for row in raw_tensor(self._encoder.column(name), batch).rows()]
            for name, batches in self._fields.items()
        }
        faults = {name: [code for each in codes for code in each.tolist()] for name, codes in self._faults.items()}
        for row in range(len(next(iter(fields.values())))):
            tensors = {name: rows[row] for name, rows in fields.items()}
            if self._lengths is not None:
                tensors[MAIN] = _head(tensors[MAIN], self._lengths[row])
            bad = next((name for name, codes in faults.items() if codes[row]), None)
            if bad is None:
                yield tensors, self._notes[row] if self._notes else ""
            else:
                yield None, self._reason(bad, faults[bad][row], tensors[bad].dtype)

    def _reason(self, field: str, fault: int, dtype: str) -> str:
        column, precision = self._encoder.column(field), self._encoder.settings.get("precision", "fp32")
        if fault == _OVERFLOW:
            return f"its {column} has a value too large for {dtype}. Store it as bfloat16 or float32 (dtype)"
        advice = "" if precision == "fp32" else f", computed in {precision}. Try the precision fp32"
        return f"its {column} ({dtype}) came out as NaN or infinity{advice}"


def batch_shape(arguments: Sequence[Any]) -> object:
    """Equal for rows whose arguments stack."""
    return tuple((argument.shape, argument.dtype) for argument in arguments if not isinstance(argument, str))


def encode_batch(
    encoder: PreparedEncoder, encode: Encode, uploader: Uploader, rows: Sequence[Sequence[Any]]
) -> Results:
    """`rows` has each row's arguments."""
    columns = zip(encoder.reads, zip(*rows, strict=True), strict=True)
    with torch.no_grad():
        return Results(encoder, encode(*(uploader.batch(read, values) for read, values in columns)))


def _faults(computed: torch.Tensor, stored: torch.Tensor, lengths: list[int] | None) -> torch.Tensor:
    if not stored.numel():
        return torch.zeros(len(stored), dtype=torch.int64)

    def broken(values: torch.Tensor) -> torch.Tensor:
        # A maximum passes NaN on, and is several times quicker than isfinite over every element.
        if lengths is None:
            return ~values.abs().reshape(len(values), -1).amax(1).isfinite()
        peaks = values.abs().reshape(*values.shape[:2], -1).amax(2)
        real = torch.arange(peaks.shape[1]) < torch.tensor(lengths)[:, None]
        return (~peaks.isfinite() & real.to(peaks.device, non_blocking=True)).any(1)

    after = broken(stored)
    return torch.where(after if computed.dtype == stored.dtype else broken(computed), _NOT_FINITE, after * _OVERFLOW)


def _head(tensor: RawTensor, length: int) -> RawTensor:
    size = len(tensor.data) // max(tensor.shape[0], 1) * length
    return RawTensor(tensor.dtype, (length, *tensor.shape[1:]), tensor.data[:size])
