"""What each format can hold. A feature that an older release would misread says so here, and nowhere else."""

from typing import TypeVar

from prebake.store.format.schema import Column, Content
from prebake.store.tensor import Array

NEWEST = 2  # that this prebake reads
# The format that brought each value in. A value that is not listed is a newer prebake's.
CODECS = {"raw": 1, "int8": 2}
ROLES = {
    "latents": 1,
    "latents_std": 1,
    "text": 1,
    "text_pooled": 1,
    "features": 1,
    "features_pooled": 1,
    "pixels": 1,
    "mask": 1,
    "pyramid": 1,
    "condition": 1,
    "tensor": 1,
}


BLOCK = 32  # values that share a scale, in the int8 codec
_SCALE_BYTES = 2

_Widths = TypeVar("_Widths", int, Array)


def unpacked_width(packed: _Widths) -> _Widths:
    """How many values an int8 vector of so many bytes holds."""
    blocks = -(-packed // (BLOCK + _SCALE_BYTES))
    width: _Widths = packed - _SCALE_BYTES * blocks
    return width


def packed_share(itemsize: int) -> float:
    """Of the bytes that values of this size would take."""
    return (BLOCK + _SCALE_BYTES) / (BLOCK * itemsize)


def stored_dtype(column: Column) -> str:
    """What the shards hold. The column's own dtype and shape are what a reader gives."""
    return "int8" if column.codec == "int8" else column.dtype


def needed_format(content: Content) -> int:
    """The oldest format that can hold a snapshot, so that a cache stays readable by as many releases as can be."""
    least = 2 if content.prompts or content.dropout_caption else 1
    return max([least, *map(_format_of, content.columns)])


def _format_of(column: Column) -> int:
    channel_last = column.normalisation is not None and column.normalisation.channel_last
    return max(CODECS[column.codec], ROLES[column.role], 2 if channel_last or column.optional else 1)
