"""What a snapshot says about itself. These classes are the JSON of docs/format.md."""

from dataclasses import dataclass
from typing import Any, Literal

from prebake.store.slots import Varies

SPLITS = ("train", "val", "test")
# Keys of a batch that no column may take.
RESERVED = frozenset(
    {"id", "caption", "valid", "weight", "dropped", "source", "split", "repeats", "bucket", "captions"}
    | {"original_size", "crop_top_left", "target_size", "resized_size", "flipped"}
)


def role_by_name(name: str) -> str:
    """The role of a tensor that came with nothing but a name."""
    known = ("latents", "latents_std", "features", "pixels", "mask")
    return name if name in known else "pixels" if name in ("image", "images") else "tensor"


@dataclass(frozen=True)
class Padding:
    """How entries of unequal length along `axis` are batched: zeros are added at the end."""

    length: int  # the longest entry, or the length that the consumer needs
    exact: bool  # pad to `length` even where a batch's longest entry is shorter
    mask: str | None  # the bool column that marks real positions, if the consumer takes one
    axis: int = 0


@dataclass(frozen=True)
class Normalisation:
    """stored = (raw - shift) * scale, with one value for all channels or one for each.

    Before that, each `fold` x `fold` block of raw was moved into the channels, as `pixel_unshuffle` does.
    """

    shift: list[float]
    scale: list[float]
    fold: int = 1


@dataclass(frozen=True)
class Column:
    name: str
    encoder: str
    field: str
    dtype: str
    shape: list[int | None]  # None where rows differ
    role: str
    varies: Varies
    padding: Padding | None = None
    normalisation: Normalisation | None = None
    unconditional: Literal["empty", "zeros"] | None = None
    codec: str = "raw"
    views: bool = False  # its first axis is a scene's views

    @property
    def textual(self) -> bool:
        """Whether caption dropout must replace it. Imported text has no captions to vary with."""
        return self.varies in ("caption", "both") or self.role in ("text", "text_pooled")

    @property
    def view_shape(self) -> list[int | None]:
        return self.shape[self.views :]


@dataclass(frozen=True)
class EncoderRecord:
    name: str
    kind: str
    fingerprint: str
    identity: dict[str, Any]  # what the fingerprint is the digest of
    inputs: list[str]
    varies: Varies
    keys: str  # the digest of its keys in slot order, which names its index
    slots: int  # with the empty caption's, which is the last
    empty_key: str | None


@dataclass(frozen=True)
class Bucket:
    size: list[int] | None  # (height, width) of the pictures
    frames: int | None  # in a cache of clips
    shapes: dict[str, list[int]]  # of every column that is not ragged
    rows: int


@dataclass(frozen=True)
class Part:
    digest: str
    splits: list[int]  # rows in each of SPLITS


@dataclass(frozen=True)
class Content:
    """All that the snapshot's id covers. It holds no locations."""

    recipe: dict[str, Any]
    encoders: list[EncoderRecord]
    columns: list[Column]
    buckets: list[Bucket]
    flips: list[bool]  # one for each picture variant
    classes: list[str]
    metadata: list[str]
    captions: int  # in all rows together; a row with none has one, ""
    captioned: bool
    repeated: bool
    parts: list[Part]

    def split_sizes(self) -> dict[str, int]:
        return {name: sum(part.splits[code] for part in self.parts) for code, name in enumerate(SPLITS)}


@dataclass(frozen=True)
class Notes:
    """About the build. The snapshot's id does not cover them."""

    origins: dict[str, str]  # the model's name, by encoder
    rejected: int
    warnings: int
    problems: str  # the digest of the part that lists them
