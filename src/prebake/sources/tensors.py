"""Tensors that are in memory already."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.errors import InputError
from prebake.media.limits import Unusable
from prebake.media.records import REASON, RECORD, Records, make_record
from prebake.sources.base import ItemBatch, Scan, Source, batch_ranges
from prebake.sources.fields import caption_tuple
from prebake.sources.inputs import Held, Home, InputColumn, Inputs
from prebake.store.format.schema import role_by_name
from prebake.store.keys import KEY, NO_KEY
from prebake.store.tensor import DTYPES, Array, RawTensor


def raw_tensor(name: str, value: Any) -> RawTensor:
    """A torch tensor, or whatever numpy takes, as raw bytes. Shares memory where it can."""
    if hasattr(value, "detach"):
        import torch

        dtype = str(value.dtype).removeprefix("torch.")
        if dtype in DTYPES:
            flat = value.detach().cpu().contiguous().reshape(-1)
            # A single element keeps whatever stride it had, which a view as bytes refuses.
            flat = flat.as_strided(flat.shape, (1,))
            return RawTensor(dtype, tuple(value.shape), flat.view(torch.uint8).numpy())
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError) as error:
            raise InputError(f"{name}: cannot be made into a tensor ({error}).") from error
        if (dtype := array.dtype.name) in DTYPES:
            return RawTensor.of(array)
    raise InputError(f"{name}: the dtype {dtype} cannot be stored. Use one of {', '.join(DTYPES)}.")


class TensorRows(InputColumn):
    """Rows of one tensor in memory."""

    home = Home.MEMORY

    def __init__(self, tensor: RawTensor) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return self._tensor.shape[0]

    def inputs(self) -> list[Held]:
        return [Held(row) for row in self._tensor.rows()]

    def take(self, rows: Array) -> InputColumn:
        if len(rows) and (np.diff(rows) == 1).all():
            return TensorRows(self._tensor.take(slice(rows[0], rows[-1] + 1)))
        views = self._tensor.by_row()  # a copy would double the memory of all the rows that wait
        return Inputs([Held(RawTensor(self._tensor.dtype, self._tensor.shape[1:], views[row])) for row in rows])

    def known_records(self) -> Records:
        """They differ only in their digests."""
        template = make_record(self._tensor.take(slice(1)).rows()[0], NO_KEY)
        values = np.frombuffer(template, RECORD, 1).repeat(len(self))
        values["digest"] = np.frombuffer(self._tensor.row_digests(), KEY)
        reason = template[REASON].decode()
        return Records(values, dict.fromkeys(range(len(self)), reason) if reason else {})

    def largest_bytes(self) -> int:
        return int(self._tensor.by_row().shape[1])

    def stacked(self) -> RawTensor:
        return self._tensor


class Tensors(Source):
    """Rows from tensors that share their first axis, each stored as it is under its own name.

    A list of tensors may differ in length from row to row. `caption` is a list of texts (or of lists of
    them), and a uint8 `image` of (N, 3, H, W) is what picture encoders read. Ids are "0", "1" and so on.
    """

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        if not isinstance(tensors, Mapping) or not tensors:
            raise InputError("Tensors takes a dict of tensors, such as Tensors({'x': x, 'label': y}).")
        lengths = {}
        for name, values in tensors.items():
            if isinstance(values, str) or not (isinstance(values, Sequence) or getattr(values, "shape", None)):
                raise InputError(f"{name}: needs a first axis, with one element for each row.")
            lengths[name] = len(values)
        if len(set(lengths.values())) > 1:
            raise InputError(f"The tensors must agree in their first axis, but have {lengths}.")
        self._tensors = dict(tensors)
        self._count = max(lengths.values())

    def __str__(self) -> str:
        return f"Tensors({', '.join(map(str, self._tensors))})"

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        columns = {name: _column(name, values) for name, values in self._tensors.items() if name != "caption"}
        scan.stored = {name: role_by_name(name) for name in columns}
        for rows in batch_ranges(self._count):
            ids = pa.array(rows).cast(pa.large_string())
            batch = ItemBatch.plain(ids, {name: column.take(rows) for name, column in columns.items()})
            yield self._captioned(batch, rows, scan) if "caption" in self._tensors else batch

    def _captioned(self, batch: ItemBatch, rows: Array, scan: Scan) -> ItemBatch:
        captions: list[tuple[str, ...]] = []
        rejected = []
        for place, row in enumerate(rows.tolist()):
            try:
                captions.append(caption_tuple(self._tensors["caption"][row]))
            except Unusable as error:
                scan.reject(str(row), str(error))
                captions.append(())
                rejected.append(place)
        return batch.with_captions(captions).without(rejected)


def _column(name: str, values: Any) -> InputColumn:
    if isinstance(values, Sequence) and any(hasattr(value, "shape") for value in values[:1]):
        return Inputs([Held(raw_tensor(name, value)) for value in values])
    return TensorRows(raw_tensor(name, values))
