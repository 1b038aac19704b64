"""Tensors that are in memory already."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from prebake.errors import InputError
from prebake.media.limits import Unusable
from prebake.sources.base import Held, Item, Scan, Source
from prebake.sources.fields import caption_tuple
from prebake.store.format.schema import role_by_name
from prebake.store.tensor import DTYPES, RawTensor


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
        self._tensors, self._count = dict(tensors), max(lengths.values())

    def __str__(self) -> str:
        return f"Tensors({', '.join(map(str, self._tensors))})"

    def _scan(self, scan: Scan) -> None:
        columns = {name: _rows(name, values) for name, values in self._tensors.items() if name != "caption"}
        scan.stored = {name: role_by_name(name) for name in columns}
        captions = self._tensors.get("caption")
        for row in range(self._count):
            try:
                texts = () if captions is None else caption_tuple(captions[row])
            except Unusable as error:
                scan.rejected.append((str(row), str(error)))
                continue
            scan.items.append(Item(str(row), {name: Held(rows[row]) for name, rows in columns.items()}, texts))


def _rows(name: str, values: Any) -> list[RawTensor]:
    if isinstance(values, Sequence) and any(hasattr(value, "shape") for value in values[:1]):
        return [raw_tensor(name, value) for value in values]
    return raw_tensor(name, values).rows()
