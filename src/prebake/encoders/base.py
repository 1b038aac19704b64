"""The contract between encoders and the builder."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch

from prebake.encoders.models.loading import Model
from prebake.errors import InputError
from prebake.media.images import PREPROCESSING
from prebake.media.sizing import Size
from prebake.sources.base import References
from prebake.sources.inputs import InputSpec as InputSpec
from prebake.sources.inputs import Parent
from prebake.store.format.documents import digest_of
from prebake.store.format.schema import RESERVED, Normalisation, Varies
from prebake.store.format.shard import MAIN, NAME
from prebake.store.memo import Memo


@dataclass(frozen=True)
class Output:
    """One batch's results. A field is a batch, or a list of tensors whose shapes differ."""

    fields: Mapping[str, torch.Tensor | list[torch.Tensor]]
    lengths: list[int] | None = None  # how much of each row of the main field is not padding
    notes: list[str] | None = None  # a warning for each row, or ""


@dataclass(frozen=True)
class ColumnSpec:
    """What a snapshot says of a field, beyond its dtype and shape."""

    role: str
    normalisation: Normalisation | None = None
    unconditional: Literal["empty", "zeros"] | None = None
    trimmed: bool = False
    pad_to: int | None = None  # for trimmed entries whose consumer needs one length
    masked: bool = True  # whether the consumer of trimmed entries takes a mask
    views: bool = False


@dataclass(frozen=True)
class Environment:
    device: torch.device
    memo: Memo = field(default_factory=Memo)
    precisions: Mapping[str, str] = field(default_factory=dict)  # what the cache was built with
    native_bf16: Callable[[], bool] | None = None  # of the workers' devices, where those are not `device`


class FrameRule(NamedTuple):
    """A video model takes `first`, `first + step` and so on frames."""

    step: int
    first: int = 1
    usual: int | None = None

    def takes(self, frames: int) -> bool:
        return frames >= self.first and (frames - self.first) % self.step == 0


class Takes(NamedTuple):
    """How many references a family's denoiser takes."""

    family: str
    needs_one: bool
    most: int | None


class Offloadable(Protocol):
    """What the builder asks of a text encoder's `Fitted`."""

    @property
    def has_own_device(self) -> bool: ...

    @property
    def may_offload(self) -> bool:
        """Whether it is not offloaded yet, and the user has left that open."""

    def offload(self, reason: str) -> None: ...

    def remedies(self) -> list[str]: ...


Encode: TypeAlias = Callable[..., Output]
CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class PreparedEncoder:
    """An encoder with everything settled. Its model is not loaded until `open`."""

    name: str
    kind: str
    settings: Mapping[str, Any]  # all that decides its values, apart from its inputs
    reads: tuple[InputSpec, ...]
    open: Callable[[], AbstractContextManager[Encode]]
    columns: Mapping[str, ColumnSpec]  # by field; one that is not listed takes the main field's
    entry_bytes: Callable[[Size, int, str], int] | None = None  # an estimate, from a size, frames and a caption
    storage: torch.dtype | None = None  # what floating-point results are cast to
    codec: str = "raw"  # how they are then stored
    batch: int = 64
    batch_pixels: int = 1 << 24  # fewer pictures make a batch when they are large
    multiple: int = 1  # of a picture's sides
    frames: FrameRule | None = None
    takes: Takes | None = None
    native_size: Size | None = None
    models: tuple[Model, ...] = ()  # with their tokenizers and processors
    model_bytes: int = 0
    runs_outside_code: bool = False  # so that the same files and libraries do not promise the same values
    device: torch.device = CPU  # where it wants its batches
    fitted: Offloadable | None = None
    origin: str = ""
    folder: Path | None = None  # that its model came from, if that was not the hub
    about: Mapping[str, Any] = field(default_factory=dict)  # kept in its shards
    warnings: tuple[str, ...] = ()
    behaviour: int = 0  # numbers models that differ in nothing that can be hashed, and yet give other values
    kept_for: str | None = None  # if its model is elsewhere: the encoder that was asked for

    def behaving(self, behaviour: int) -> "PreparedEncoder":
        return replace(self, behaviour=behaviour)

    def plain(self) -> "PreparedEncoder":
        """Without its codec."""
        return replace(self, codec="raw")

    @property
    def unpacked_dtype(self) -> str:
        """What a reader gives of a field that is in the codec."""
        return self.identity["dtype"] or "float32"

    def is_packed(self, stored_dtype: str) -> bool:
        """Whether a field of this dtype is in the codec. Whole numbers and scalars never are."""
        return self.codec == stored_dtype == "int8"

    @property
    def named(self) -> bool:
        """Whether it has models, and all must be loaded from files."""
        return bool(self.models) and all(model.location for model in self.models)

    @property
    def may_offload(self) -> bool:
        return self.fitted is not None and self.fitted.may_offload

    def offload(self) -> None:
        """After running out of memory. What `open` gave goes on working."""
        assert self.fitted is not None
        self.fitted.offload(f"ran out of memory on {self.device}")

    @cached_property
    def identity(self) -> dict[str, Any]:
        framed = {"preprocessing": PREPROCESSING} if self.framed else {}
        dtype = self.storage and str(self.storage).removeprefix("torch.")
        behaviour = {"behaviour": self.behaviour} if self.behaviour else {}
        codec = {} if self.codec == "raw" else {"codec": self.codec}
        return {"kind": self.kind, "dtype": dtype, **framed, **self.settings, **behaviour, **codec}

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.identity)

    @property
    def framed(self) -> bool:
        return any(read.framed for read in self.reads)

    @property
    def references(self) -> list[InputSpec]:
        return [read for read in self.reads if read.sizing]

    @property
    def parents(self) -> list[Parent]:
        return [read.parent for read in self.reads if read.parent]

    @cached_property
    def varies(self) -> Varies:
        inherited = {parent.varies for parent in self.parents}
        by_picture = self.framed or bool(inherited & {"picture", "both"})
        if inherited & {"caption", "both"} or any(read.form == "caption" for read in self.reads):
            return "both" if by_picture else "caption"
        return "picture" if by_picture else "row"

    @property
    def encodes_empty(self) -> bool:
        """Whether the empty caption alone makes an entry, which caption dropout then uses."""
        return all(read.parent.encodes_empty if read.parent else read.form == "caption" for read in self.reads)

    def column(self, field: str) -> str:
        return self.name if field == MAIN else f"{self.name}_{field}"


class Encoder(ABC):
    """Encoders only describe the work, so making one is cheap and one may serve many builds."""

    name: str
    # The arguments of `from_pipeline`, for a cache to remember. `dataclasses.replace` leaves them behind.
    _made_by: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_name(self.name)

    @abstractmethod
    def _prepare(self, environment: Environment) -> PreparedEncoder: ...

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        """As far as that is known without its model. By default the picture named `input`, or else the caption."""
        input = getattr(self, "input", None)
        return (InputSpec(input, "picture") if input else InputSpec("caption", "caption"),)

    @property
    def _references(self) -> References:
        """Which of a source's second pictures it would have as references, unasked."""
        return References.NONE

    def _for_references(self, count: int) -> list["Encoder"]:
        """What takes its place in a build whose rows have up to `count` references."""
        return [self]


@dataclass(frozen=True)
class Wrapper(Encoder):
    """Another encoder under its own name, with something added."""

    encoder: Encoder

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.encoder.name

    def _prepare(self, environment: Environment) -> PreparedEncoder:
        return self.encoder._prepare(environment)

    @property
    def _reads(self) -> tuple[InputSpec, ...]:
        return self.encoder._reads


def check_name(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise InputError(
            f"{name!r} cannot name a column. Use up to 64 ASCII letters, digits, _ and -, starting with a letter."
        )
    if name in RESERVED:
        raise InputError(f"{name!r} cannot name a column, since batches use it already. Choose another name.")
