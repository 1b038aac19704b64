"""The encoders that need no model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch

from prebake.encoders.base import (
    ColumnSpec,
    Encoder,
    Environment,
    InputSpec,
    Output,
    PreparedEncoder,
    Wrapper,
    check_name,
)
from prebake.encoders.models.precision import storage_dtype
from prebake.encoders.references import with_twins
from prebake.errors import EncoderError, whole_number
from prebake.geometry import gaussian_pyramid, laplacian_pyramid
from prebake.media.meaning import parse_meaning
from prebake.store.format.shard import MAIN

SUPPLIED = "supplied"
EMPTY_MASK = "its mask is empty within the crop"


@dataclass(frozen=True, kw_only=True)
class Pixels(Encoder):
    """uint8 pixels, channels first."""

    name: str = "pixels"
    input: str = "image"

    def _for_references(self, count: int) -> list[Encoder]:
        return with_twins(self, count)

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        return PreparedEncoder(
            name=self.name,
            kind="pixels",
            settings={},
            reads=self._reads,
            open=lambda: nullcontext(_unchanged),
            columns={MAIN: ColumnSpec("pixels")},
            entry_bytes=lambda size, frames, _: 3 * frames * size[0] * size[1],
            batch_pixels=1 << 20,
        )


def _unchanged(batch: torch.Tensor) -> Output:
    return Output({MAIN: batch})


@dataclass(frozen=True)
class Mask(Encoder):
    """The share of each `stride` x `stride` cell that the mask covers, 0 to 1. A missing mask is zeros.

    `values` says what the masks hold: "labels", of which all but the `background` cover fully; "weights", from 0 to
    the largest value of their type; or "auto" for a guess at each file. `background` is one or several class numbers
    or colours such as "#ffffff". It is 0 by default, and giving it means labels.
    """

    stride: int = 8
    _: KW_ONLY
    name: str = "mask"
    input: str = "mask"
    values: Literal["auto", "labels", "weights"] = "auto"
    background: int | str | Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("stride", self.stride)
        parse_meaning(self.values, self.background)

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        meaning = parse_meaning(self.values, self.background)
        settings: dict[str, Any] = {"stride": self.stride}
        if meaning is not None:
            settings["values"] = "labels" if meaning.is_labels else "weights"
            settings["background"] = [*meaning.numbers, *(f"#{bytes(colour).hex()}" for colour in meaning.colours)]
        return PreparedEncoder(
            name=self.name,
            kind="mask",
            settings=settings,
            reads=(InputSpec(self.input, "mask", self.stride, meaning),),
            open=lambda: nullcontext(_encode_mask),
            columns={MAIN: ColumnSpec("mask")},
            entry_bytes=lambda size, *_: 4 * size[0] * size[1] // self.stride**2,
            multiple=self.stride,
        )


def states_meaning(encoder: Encoder) -> bool:
    """Whether it is a `Mask` that has been told what the masks hold."""
    if isinstance(encoder, Wrapper):
        return states_meaning(encoder.encoder)
    return isinstance(encoder, Mask) and parse_meaning(encoder.values, encoder.background) is not None


def _encode_mask(cells: torch.Tensor) -> Output:
    covered = cells.flatten(1).any(dim=1).tolist()
    return Output({MAIN: cells}, notes=["" if some else EMPTY_MASK for some in covered])


@dataclass(frozen=True)
class Pyramid(Encoder):
    """`pyramid_0`, the finest level, `pyramid_1` and so on, of the pixels scaled to 0 to 1."""

    levels: int = 4
    _: KW_ONLY
    laplacian: bool = False
    name: str = "pyramid"
    input: str = "image"
    dtype: torch.dtype | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("levels", self.levels)
        storage_dtype(self.dtype)

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        storage = storage_dtype(self.dtype) or torch.float16
        pixel_bytes = 3 * storage.itemsize * sum(0.25**level for level in range(self.levels))
        return PreparedEncoder(
            name=self.name,
            kind="pyramid",
            settings={"levels": int(self.levels), "laplacian": bool(self.laplacian)},
            reads=self._reads,
            open=lambda: nullcontext(self._encode),
            columns={MAIN: ColumnSpec("pyramid")},
            entry_bytes=lambda size, frames, _: round(pixel_bytes * frames * size[0] * size[1]),
            storage=storage,
            batch_pixels=1 << 20,
        )

    def _encode(self, pictures: torch.Tensor) -> Output:
        levels = (laplacian_pyramid if self.laplacian else gaussian_pyramid)(pictures / 255, self.levels)
        if len(levels) < self.levels:
            size = f"{pictures.shape[-1]}x{pictures.shape[-2]}"
            raise EncoderError(f"{self.name}: a picture of {size} has only {len(levels)} levels. Ask for fewer.")
        return Output({str(number): level for number, level in enumerate(levels)})


def supplied(name: str, column: ColumnSpec, row_bytes: int, batch: int, imported: str = "") -> PreparedEncoder:
    """Stores a source's own tensor as it is."""
    check_name(name)
    return PreparedEncoder(
        name=name,
        kind=SUPPLIED,
        # The type and shape are in each input's digest, so equal tensors under two names could share
        # entries. They do not, because a column's shards then hold that column alone.
        settings={"column": name} | ({"imported": imported} if imported else {}),
        reads=(InputSpec(name, "tensor"),),
        open=lambda: nullcontext(_unchanged),
        columns={MAIN: column},
        entry_bytes=lambda *_: row_bytes,
        batch=batch,
        origin=imported and f"imported from {imported}",
    )


@dataclass(frozen=True)
class IfPresent(Wrapper):
    """An encoder that is wanted only if the source turns out to have its input."""

    input: str
