"""What a snapshot says about itself. These classes are the JSON of docs/format.md."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field, StrictBool, StrictFloat, StrictInt

from prebake.store.tensor import Array

Varies: TypeAlias = Literal["row", "picture", "caption", "both"]
# For a plain int, float or bool, pydantic would also take "1" or true, and convert it.
Count: TypeAlias = Annotated[StrictInt, Field(ge=0, lt=1 << 48)]
Number: TypeAlias = StrictFloat | StrictInt


# Fields that came after format 1, with the values at which they are left out, so that older releases read the rest.
_LATER_FIELDS: tuple[tuple[str, object], ...] = (
    ("channel_last", False),
    ("optional", False),
    ("prompt_keys", []),
    ("prompts", []),
    ("dropout_caption", None),
)
SIZE_IN_ID = r"@[0-9x]+(#[0-9]+)?$"  # in a cache of several. The group is a chunk's number
_REFERENCE = re.compile(r"reference_(\d+)(_.+)?")


def as_json(document: Any) -> dict[str, Any]:
    """One of this module's classes, as it is written and digested."""
    return asdict(document, dict_factory=lambda pairs: dict(pair for pair in pairs if pair not in _LATER_FIELDS))


@dataclass(frozen=True)
class Slots:
    """Slots run by row, then by caption, then by picture variant."""

    rows: int
    variants: int
    caption_starts: Array | None  # rows + 1 offsets; None when every row has one caption

    @classmethod
    def of(cls, caption_counts: Array, variants: int) -> "Slots":
        if (caption_counts == 1).all():
            return cls(len(caption_counts), variants, None)
        return cls(len(caption_counts), variants, np.concatenate([[0], np.cumsum(caption_counts)]))

    def slot(self, varies: Varies, rows: Array, captions: Array | None, variants: Array | None) -> Array:
        """The slot of each row's given caption and variant, or of its first where these are None."""
        if varies == "row":
            return rows
        if varies != "picture" and self.caption_starts is not None:
            rows = self.caption_starts[rows] if captions is None else self.caption_starts[rows] + captions
        if varies == "caption" or self.variants == 1:
            return rows
        return rows * self.variants if variants is None else rows * self.variants + variants

    def starts(self, varies: Varies) -> Array:
        """Each row's first slot, and then the number of slots."""
        return self.slot(varies, np.arange(self.rows + 1), None, None)

    def count(self, varies: Varies) -> int:
        return int(self.slot(varies, np.array([self.rows]), None, None)[0])

    def locate(self, varies: Varies, slots: Array) -> tuple[Array, Array, Array]:
        """The row, caption and variant of each slot."""
        rows, variants = np.divmod(slots, self.variants if varies in ("picture", "both") else 1)
        if varies in ("row", "picture") or self.caption_starts is None:
            return rows, np.zeros_like(rows), variants
        owners = np.searchsorted(self.caption_starts, rows, "right") - 1
        return owners, rows - self.caption_starts[owners], variants

    def caption_counts(self, rows: Array) -> Array:
        if self.caption_starts is None:
            return np.ones_like(rows)
        counts: Array = self.caption_starts[rows + 1] - self.caption_starts[rows]
        return counts


SPLITS = ("train", "val", "test")
# Keys of a batch that no column may take.
RESERVED = frozenset(
    {"id", "caption", "valid", "weight", "dropped", "source", "split", "repeats", "bucket", "captions"}
    | {"original_size", "crop_top_left", "target_size", "resized_size", "flipped"}
)


def prompt_id(number: int) -> str:
    """What messages call a validation prompt."""
    return f"prompt {number + 1}"


def reference_name(number: int) -> str:
    """Of a row's input. Its columns' names start with this."""
    return f"reference_{number}"


def reference_latents(columns: Container[str]) -> list[str]:
    """The columns of the references' latents, up to the first that is missing, since their order has meaning."""
    names: list[str] = []
    while (name := f"{reference_name(len(names))}_latents") in columns:
        names.append(name)
    return names


def reference_number(name: str) -> int | None:
    """Of a reference, or of one of its columns."""
    found = _REFERENCE.fullmatch(name)
    return int(found[1]) if found else None


def is_reference(name: str) -> bool:
    """Whether it names that input, and not one of its columns."""
    found = _REFERENCE.fullmatch(name)
    return found is not None and found[2] is None


def reference_count(shapes: Mapping[str, Sequence[int]]) -> int:
    """Of the rows of a bucket with these shapes."""
    return len({reference_number(name) for name, shape in shapes.items() if 0 not in shape} - {None})


def role_by_name(name: str) -> str:
    """The role of a tensor that came with nothing but a name."""
    known = ("latents", "latents_std", "features", "pixels", "mask")
    return name if name in known else "pixels" if name in ("image", "images") else "tensor"


@dataclass(frozen=True)
class Padding:
    """How entries of unequal length along `axis` are batched: zeros are added at the end."""

    length: Count  # the longest entry, or the length that the consumer needs
    exact: StrictBool  # pad to `length` even where a batch's longest entry is shorter
    mask: str | None  # the bool column that marks real positions, if the consumer takes one
    axis: Count = 0


@dataclass(frozen=True)
class Normalisation:
    """stored = (raw - shift) * scale, with one value for all channels or one for each.

    Before that, each `fold` x `fold` block of raw was moved into the channels, as `pixel_unshuffle` does. With
    `channel_last`, the channels then go by the block's row, its column and raw's channel, and not by the channel first.
    """

    shift: list[Number]
    scale: list[Number]
    fold: Count = 1
    channel_last: StrictBool = False


@dataclass(frozen=True)
class Column:
    name: str
    encoder: str
    field: str
    dtype: str
    shape: list[Count | None]  # None where rows differ
    role: str
    varies: Varies
    padding: Padding | None = None
    normalisation: Normalisation | None = None
    unconditional: Literal["empty", "zeros"] | None = None
    codec: str = "raw"
    views: StrictBool = False  # its first axis is a scene's views
    optional: StrictBool = False  # some rows lack it. Their entry has no values, and their batches no such column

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
    slots: Count  # the rows', then the prompts', and last the empty caption's
    empty_key: str | None
    prompt_keys: list[str] = field(default_factory=list)

    @property
    def rowless_keys(self) -> list[str]:
        """Those of the slots that follow the rows'."""
        return [*self.prompt_keys, self.empty_key] if self.empty_key else self.prompt_keys


@dataclass(frozen=True)
class Bucket:
    size: list[Count] | None  # (height, width) of the pictures
    frames: Count | None  # in a cache of clips
    shapes: dict[str, list[Count]]  # of every column that is not ragged
    rows: Count

    def present_shapes(self) -> dict[str, list[int]]:
        """Without the references that its rows lack."""
        return {name: shape for name, shape in self.shapes.items() if 0 not in shape or reference_number(name) is None}


@dataclass(frozen=True)
class Part:
    digest: str
    splits: list[Count]  # rows in each of SPLITS


@dataclass(frozen=True)
class Content:
    """All that the snapshot's id covers. It holds no locations."""

    recipe: dict[str, Any]
    encoders: list[EncoderRecord]
    columns: list[Column]
    buckets: list[Bucket]
    flips: list[StrictBool]  # one for each picture variant
    classes: list[str]
    metadata: list[str]
    captions: Count  # in all rows together; a row with none has one, ""
    captioned: StrictBool
    repeated: StrictBool
    parts: list[Part]
    prompts: list[str] = field(default_factory=list)
    # If it is set, each row's last caption is never drawn, and is what caption dropout gives that row.
    dropout_caption: Literal["empty", "trigger"] | None = None

    @property
    def drawn_captions(self) -> int:
        """In all rows together."""
        return self.captions - sum(self.split_sizes().values()) if self.dropout_caption else self.captions

    @property
    def pipeline_class(self) -> str | None:
        """The name of the class whose `encode_prompt` made the text. SD 1 and 2 have none, and Kontext has Flux's."""
        names = (record.identity.get("family") for record in self.encoders if record.kind == "text")
        return next((name for name in names if name), None)

    def picture_id(self, row_id: str) -> str:
        """The id of a row's item: without the @512 of several sizes, and the #3 of a video's chunks."""
        if "sizes" in self.recipe:
            row_id = re.sub(SIZE_IN_ID, r"\1", row_id)
        clips = self.recipe.get("clips")
        has_chunks = isinstance(clips, dict) and clips.get("take") == "chunks"
        return re.sub(r"#[0-9]+\Z", "", row_id) if has_chunks else row_id

    def split_sizes(self) -> dict[str, int]:
        return {name: sum(part.splits[code] for part in self.parts) for code, name in enumerate(SPLITS)}


@dataclass(frozen=True)
class Notes:
    """About the build. The snapshot's id does not cover them."""

    origins: dict[str, str]  # the model's name, by encoder
    rejected: Count
    warnings: Count
    problems: str  # the digest of the part that lists them
