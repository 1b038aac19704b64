"""Any `nn.Module`, as an encoder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import torch

from prebake.encoders.base import ColumnSpec, Encode, Encoder, Environment, InputSpec, Output, PreparedEncoder
from prebake.encoders.calling import ReadingReferences, as_output, contiguous, input_names, input_specs
from prebake.encoders.models.identity import module_identity
from prebake.encoders.models.loading import Description, Model
from prebake.encoders.models.precision import Placement, check_precision, choose_placement, storage_dtype
from prebake.encoders.models.weights import borrowed, model_bytes
from prebake.encoders.text import text_storage
from prebake.errors import EncoderError, InputError, gist, one_of
from prebake.store.format.shard import MAIN

# The numbers of axes that a row may have in each role, and how a message spells them.
_ROLES = {
    "latents": ((3, 4), "(channels, height, width)"),
    "features": ((2, 3), "(tokens, width)"),
    "features_pooled": ((1, 2), "(width,)"),
    "text": ((2, 3), "(tokens, width)"),
    "text_pooled": ((1,), "(width,)"),
    "pixels": ((3, 4), "(channels, height, width)"),
    "mask": ((2,), "(height, width)"),
}
_SECOND_FIELDS = {"latents": "std", "features": "pooled", "text": "pooled"}


@dataclass(frozen=True)
class Module(Encoder):
    """Any `nn.Module`, keyed on its weights, spot-checked, and run on the build's device.

    It is called as `module(*batches)`, or as `fn(module, *batches)`. Batches and results are as a `Function`'s.

    Args:
        inputs: Each is `image`, `mask`, `control`, `caption`, a reference, or the name of a stored column.
        role: What it returns: "latents", "features", "features_pooled", "text", "text_pooled", "pixels" or "mask".
            Transforms and the report go by this.
        pixel_range: Such as (0, 1) or (-1, 1), for pictures as floats. By default they are uint8.
        dtype: The storage. By default 16 bits for latents, features and text, and otherwise as it is returned.
        precision: The arithmetic, by default that of its weights.
        codec: "int8" stores 8 bits a value.
    """

    name: str
    module: torch.nn.Module
    inputs: Sequence[str] = ("image",)
    _: KW_ONLY
    fn: Callable[..., Any] | None = None
    role: str | None = None
    pixel_range: tuple[float, float] | None = None
    dtype: torch.dtype | str | None = None
    precision: str = "auto"
    codec: str = "raw"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_precision(self.precision, self.dtype, self.codec)
        input_names(self.name, self.inputs)
        if not isinstance(self.module, torch.nn.Module):
            raise InputError(
                f"{self.name}: module must be a torch.nn.Module, not {type(self.module).__name__}. "
                "A plain function goes in encoders.Function."
            )
        if self.fn is not None and not callable(self.fn):
            raise InputError(f"{self.name}: fn must be callable, not {type(self.fn).__name__}.")
        if self.role is not None:
            one_of("role", self.role, _ROLES)
        ends: Any = (0, 255) if self.pixel_range is None else self.pixel_range
        if not (isinstance(ends, tuple | list) and len(ends) == 2 and all(isinstance(end, Real) for end in ends)):
            raise InputError(f"{self.name}: pixel_range must be two numbers, such as (0, 1), not {ends!r}.")

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        return input_specs(input_names(self.name, self.inputs))

    def _for_references(self, count: int) -> list[Encoder]:
        return [ReadingReferences(self) if count else self]

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        model = Model.of_object(self.module)
        description = model.describe(environment.memo, "module", _inspect)
        # With no weights to go by, "auto" would come to the device's half precision.
        precision = "fp32" if self.precision == "auto" and model.loaded_dtype is None else self.precision
        placement = choose_placement(precision, self.name, {model: description}, environment)
        inputs = input_names(self.name, self.inputs)

        settings = {**description["identity"], "precision": placement.precision, "inputs": inputs}
        if self.fn is not None:
            settings["function"] = self.name  # two functions of one module must not share their entries
        if self.pixel_range is not None:
            settings["pixel_range"] = [float(end) for end in self.pixel_range]
        return PreparedEncoder(
            name=self.name,
            kind="module",
            settings=settings,
            reads=self._reads,
            open=lambda: self._open(model, placement),
            columns=self._columns(inputs),
            storage=self._storage(placement),
            codec=self.codec,
            batch=32,
            batch_pixels=1 << 22,
            models=(model,),
            model_bytes=description["bytes"],
            device=placement.device,
            origin=model.label,
            warnings=placement.warnings,
        )

    def _columns(self, inputs: Sequence[str]) -> dict[str, ColumnSpec]:
        role = self.role or ("text" if set(inputs) == {"caption"} else "tensor")
        columns = {MAIN: ColumnSpec(role, unconditional="empty")}
        if field := _SECOND_FIELDS.get(self.role or ""):
            columns[field] = ColumnSpec(f"{role}_{field}", unconditional="empty")
        return columns

    def _storage(self, placement: Placement) -> torch.dtype | None:
        if self.role in (None, "pixels", "mask"):
            return storage_dtype(self.dtype)
        return text_storage(self.dtype, placement.precision)

    @contextmanager
    def _open(self, model: Model, placement: Placement) -> Iterator[Encode]:
        # Autocast, and not a cast of float32 weights, since an unknown module may make float32 tensors of its own.
        module, is_half = model.take(), placement.precision != "fp32"
        dtype = placement.dtype if model.loaded_dtype not in (None, torch.float32) else torch.float32

        def encode(*batches: Any) -> Output:
            given = [self._argument(batch, dtype) for batch in batches]
            with torch.autocast(placement.device.type, placement.dtype) if is_half else nullcontext():
                output = as_output(self.name, self._call(module, given), len(batches[0]))
            self._check_role(output)
            return output

        # Channels-last weights would break a forward pass that calls `view`.
        with borrowed(module, placement.device, dtype, channels_last=False):
            yield encode

    def _argument(self, batch: Any, dtype: torch.dtype) -> Any:
        if not isinstance(batch, torch.Tensor):
            return batch
        batch = contiguous(batch)
        if self.pixel_range is not None and batch.dtype == torch.uint8:
            low, high = self.pixel_range
            batch = batch / 255 * (high - low) + low
        return batch.to(dtype) if batch.is_floating_point() else batch

    def _call(self, module: torch.nn.Module, batches: Sequence[Any]) -> Any:
        try:
            return module(*batches) if self.fn is None else self.fn(module, *batches)
        except RuntimeError as error:
            has_bytes = any(getattr(batch, "dtype", None) == torch.uint8 for batch in batches)
            if not (has_bytes and any(word in str(error) for word in ("Byte", "unsigned char", "uint8"))):
                raise
            raise EncoderError(
                f"{self.name} cannot take uint8 pictures ({gist(error)}). "
                "Say which floats it expects, such as pixel_range=(0, 1) or (-1, 1)."
            ) from error

    def _check_role(self, output: Output) -> None:
        if self.role is None or MAIN not in output.fields:
            return
        row, (ranks, spelled) = output.fields[MAIN][0], _ROLES[self.role]
        if row.ndim not in ranks:
            raise EncoderError(
                f"{self.name}: in the role {self.role} a row is {spelled}, and the module gives {tuple(row.shape)}. "
                "Reshape it in fn, or leave the role out."
            )


def _inspect(module: torch.nn.Module) -> Description:
    if any(torch.nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise InputError(f"{type(module).__name__} has lazy layers with no weights yet. Call it once first.")
    return {"identity": module_identity(module), "bytes": model_bytes(module)}
