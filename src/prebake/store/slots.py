"""Slots: the numbering of one encoder's keys over all rows and their variants."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from prebake.store.tensor import Array

Varies: TypeAlias = Literal["row", "picture", "caption", "both"]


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
