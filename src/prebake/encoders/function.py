"""Any function of the user's, as an encoder."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from prebake.encoders.base import ColumnSpec, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.calling import ReadingReferences, as_output, contiguous, input_names, input_specs
from prebake.encoders.models.precision import storage_dtype
from prebake.errors import InputError
from prebake.store.format.documents import digest_of
from prebake.store.format.shard import MAIN


@dataclass(frozen=True)
class Function(Encoder):
    """`fn` gets one batch for each of `inputs`, on the CPU, and returns a batch or a dict of batches.

    A picture is uint8 (B, 3, H, W), a clip (B, 3, F, H, W), a mask float32 (B, H, W) and a caption a list.
    `reference_0` and so on are pictures, where the source has references. An input may name a stored column.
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
        input_names(self.name, self.inputs)

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        return input_specs(input_names(self.name, self.inputs))

    def _for_references(self, count: int) -> list[Encoder]:
        return [ReadingReferences(self) if count else self]

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        inputs = input_names(self.name, self.inputs)
        column = ColumnSpec("text", unconditional="empty") if set(inputs) == {"caption"} else ColumnSpec("tensor")
        return PreparedEncoder(
            name=self.name,
            kind="function",
            settings={"function": self.name, "version": str(self.version), "inputs": inputs},
            reads=self._reads,
            open=lambda: nullcontext(self._encode),
            columns={MAIN: column},
            storage=storage_dtype(self.dtype),
            batch=32,
            batch_pixels=1 << 22,
            about={"source": source_digest(self.fn)},
        )

    def _encode(self, *batches: Any) -> Output:
        return as_output(self.name, self.fn(*map(contiguous, batches)), len(batches[0]))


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
