"""The sizes of a build, and which of them each item gets a row at."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.media.records import Records
from prebake.media.sizing import Buckets, Framing, size_label
from prebake.sources.base import ItemBatch
from prebake.store.tensor import Array


@dataclass(frozen=True)
class Resolutions:
    framings: tuple[Framing, ...]  # they differ only in their size, and the smallest is first
    chosen: tuple[tuple[int, ...], ...]  # for each of the source's treatments, or for all items: which framings
    named: bool  # whether ids end in their size
    multiple: int  # that the encoders need of each side

    @property
    def first(self) -> Framing:
        return self.framings[0]

    def labels(self) -> list[str]:
        return [size_label(framing.size) for framing in self.framings if framing.size]

    def describe(self) -> dict[str, Any]:
        """For a recipe. Sizes that differ in more than their side, as a trainer's config may give, are only named."""
        sizes = [framing.size for framing in self.framings]
        described: dict[str, Any] = {"size": None, "buckets": None}
        if not self.named and isinstance(sizes[0], tuple):
            described["size"] = list(sizes[0])
        elif not self.named and sizes[0]:
            described["buckets"] = vars(sizes[0])
        elif self.named:
            described["sizes"] = list(dict.fromkeys(self.labels()))
            buckets = [size for size in sizes if isinstance(size, Buckets)]
            if len(buckets) == len(sizes) and len({size.upscale for size in buckets}) == 1:
                steps = {size.step for size in buckets}
                step = steps.pop() if len(steps) == 1 else None
                described["buckets"] = vars(buckets[0]) | {"side": [size.side for size in buckets], "step": step}
        return described

    def spread(self, batch: ItemBatch, pictures: Records, faulty: Container[int]) -> tuple[ItemBatch, Array, Array]:
        """Each sound item once for each of its sizes; and for each of those, its place in `batch` and its framing."""
        ids = batch.id_list()
        sizes = pictures.values["size"].tolist()
        treatments = batch.treatment_numbers().tolist() if len(self.chosen) > 1 else [0] * len(batch)
        items: list[int] = []
        numbers: list[int] = []
        for item, treatment in enumerate(treatments):
            if item in faulty:
                continue
            for number in self.chosen[treatment]:
                # By id, since a trainer's config may give one picture as an item for each size.
                has_row = bool(items) and ids[items[-1]] == ids[item]
                if not has_row or self.framings[number].is_filled_by(tuple(sizes[item])):
                    items.append(item)
                    numbers.append(number)
        labels = self.labels()
        places = np.array(items, np.int64)
        named = [f"{ids[item]}@{labels[number]}" for item, number in zip(items, numbers, strict=True)]
        batch = replace(batch.take(places), ids=pa.array(named, pa.large_string()))
        return batch, places, np.array(numbers, np.int64)
