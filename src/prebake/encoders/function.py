"""Any function of the user's, as an encoder."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch

from prebake.encoders.base import ColumnSpec, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.models.precision import storage_dtype
from prebake.errors import EncoderError, InputError
from prebake.media.references import Sizing
from prebake.store.format.documents import digest_of
from prebake.store.format.schema import reference_number
from prebake.store.format.shard import MAIN, NAME

_KNOWN_INPUTS = {
    "image": InputSpec("image", "picture"),
    "control": InputSpec("control", "picture"),
    "mask": InputSpec("mask", "mask"),
    "caption": InputSpec("caption", "caption"),
}


@dataclass(frozen=True)
class Function(Encoder):
    """`fn` gets one batch for each of `inputs`, on the CPU, and returns a batch or a dict of batches.

    A picture is uint8 (B, 3, H, W), a clip (B, 3, F, H, W), a mask float32 (B, H, W) and a caption a list.
    `reference_0` and so on are pictures, where the source has references.
    A dict's key `k` becomes the column `name_k`. A list of tensors in place of a batch may differ in length by row.
    Entries are keyed on `name` and `version`, so change `version` when `fn` changes.
    """

    name: str
    fn: Callable[..., Any]
    inputs: Sequence[str] = ("image",)
    version: str = "1"
    _: KW_ONLY
    dtype: torch.dtype | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        storage_dtype(self.dtype)
        if not callable(self.fn):
            raise InputError(f"{self.name}: fn must be callable, not {type(self.fn).__name__}.")
        if not self.inputs:
            raise InputError(f"{self.name}: inputs must name at least one input, such as ('image',).")

    def _for_references(self, count: int) -> list[Encoder]:
        return [_ReadingReferences(self) if count else self]

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        inputs = [self.inputs] if isinstance(self.inputs, str) else list(self.inputs)
        column = ColumnSpec("text", unconditional="empty") if set(inputs) == {"caption"} else ColumnSpec("tensor")
        return PreparedEncoder(
            name=self.name,
            kind="function",
            settings={"function": self.name, "version": str(self.version), "inputs": inputs},
            reads=tuple(_KNOWN_INPUTS.get(name, InputSpec(name, "tensor")) for name in inputs),
            open=lambda: nullcontext(self._encode),
            traits={MAIN: column},
            storage=storage_dtype(self.dtype),
            batch=32,
            batch_pixels=1 << 22,
            about={"source": source_digest(self.fn)},
        )

    def _encode(self, *batches: Any) -> Output:
        result = self.fn(*map(_contiguous, batches))
        if not isinstance(result, Mapping):
            result = {self.name: result}
        if not result:
            raise EncoderError(f"{self.name}: the function returned an empty dict.")
        rows = len(batches[0])
        return Output({self._field(key): self._as_batch(value, rows) for key, value in result.items()})

    def _field(self, key: Any) -> str:
        if key == self.name:
            return MAIN
        if key == MAIN or not re.fullmatch(NAME, str(key)):
            raise EncoderError(f"{self.name}: the key {key!r} cannot name a column. Choose another.")
        return str(key)

    def _as_batch(self, value: Any, rows: int) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())
        if isinstance(value, list) and len(value) == rows:
            return [torch.as_tensor(row) for row in value]
        if isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
            return value
        found = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
        raise EncoderError(
            f"{self.name}: for a batch of {rows} the function returned {found}. "
            "It must return a tensor with the batch axis first, or a dict of them."
        )


@dataclass(frozen=True)
class _ReadingReferences(Encoder):
    """Without references, such a name is a tensor's."""

    function: Function

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.function.name)

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        prepared, sizing = self.function._prepare(environment), Sizing(optional=False)
        reads = [
            spec if reference_number(spec.input) is None else InputSpec(spec.input, "picture", sizing=sizing)
            for spec in prepared.reads
        ]
        return replace(prepared, reads=tuple(reads))


def _contiguous(batch: Any) -> Any:
    """So that `view` works on a picture batch as it does on any other tensor."""
    if not isinstance(batch, torch.Tensor) or batch.is_contiguous():
        return batch
    if batch.dtype == torch.uint8:  # numpy moves a picture's channels three times as fast
        return torch.from_numpy(np.ascontiguousarray(batch.numpy()))
    return batch.contiguous()


def source_digest(fn: Any) -> str | None:
    """It is in a `Family`'s keys. For a `Function` it only lets a build warn that the version was not changed."""
    fn = inspect.unwrap(getattr(fn, "func", fn))
    with suppress(OSError, TypeError):
        source = inspect.getsource(fn if inspect.isroutine(fn) else type(fn))
        return digest_of(source.split())
    # Typed at a prompt, so it has no file.
    code = getattr(fn, "__code__", None)
    if code is None:
        return None
    constants = [repr(constant) for constant in code.co_consts if not inspect.iscode(constant)]
    return digest_of([code.co_code.hex(), code.co_names, constants])
