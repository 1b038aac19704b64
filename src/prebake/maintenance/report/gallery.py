"""A sample of the rows, as cards."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from prebake.errors import CorruptCacheError
from prebake.loading.cache import Cache
from prebake.loading.columns import Draws, Gatherer, Reading
from prebake.maintenance.names import bucket_name
from prebake.maintenance.report.originals import Decoder, Originals
from prebake.maintenance.report.pictures import Palette, mask_overlay, some_of, spaced, to_image, token_grid
from prebake.maintenance.report.problems import Problems
from prebake.maintenance.report.scenes import scene_stage
from prebake.maintenance.report.stage import Stage, Tile, picture_stage
from prebake.store.format.index import positions
from prebake.store.format.schema import SPLITS, Column
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.values import python_records

# The numbers of axes that can be drawn, by role. The second is a clip's.
_RANKS = {"pixels": (3, 4), "mask": (2,), "latents": (3, 4), "features": (2, 3)}
_VIEW_RANKS = {"depth": (2,), "normal": (3,)}  # by name
_LONGEST_CAPTION = 600
_MOST_CAPTIONS = 8


@dataclass(frozen=True)
class Card:
    id: str
    split: str
    bucket: int
    stage: Stage | None
    facts: list[str]
    flags: list[str]  # its problems
    captions: list[str]  # the first few
    caption_count: int


def choose_rows(snapshot: Snapshot, problems: Problems, count: int) -> list[int]:
    """An even spread, after a few rows of each problem, split and bucket."""
    total = len(snapshot.rows)
    if total <= count:
        return list(range(total))
    ids = pa.array([id for _, examples in problems.kinds.values() for id, _ in examples[:3]], pa.large_string())
    found = positions(ids, snapshot.rows.table()["id"].combine_chunks())
    wanted = [row for row in found.tolist() if row >= 0]
    for name in ("split", "bucket"):
        _, firsts = np.unique(snapshot.rows.numbers(name), return_index=True)
        wanted += firsts.tolist()
    chosen = list(dict.fromkeys(wanted))[: count // 2]
    return sorted({*chosen, *spaced(total, count - len(chosen))})


def _can_be_drawn(column: Column) -> bool:
    if 0 in column.shape:
        return False
    rank = len(column.view_shape)
    if not column.views:
        return rank in _RANKS.get(column.role, ())
    ranks = _VIEW_RANKS.get(column.name) if column.role == "tensor" else _RANKS.get(column.role)
    if ranks is None:
        return False
    if column.dtype == "uint8":  # imported depth is a picture
        return rank == 3
    return rank == ranks[0]


def _shortened(caption: str) -> str:
    return caption if len(caption) <= _LONGEST_CAPTION else caption[:_LONGEST_CAPTION] + "…"


class Gallery:
    def __init__(
        self, snapshot: Snapshot, rows: list[int], originals: Originals, decoders: Mapping[str, Decoder]
    ) -> None:
        self._snapshot = snapshot
        self._rows = rows
        self._originals = originals
        self._decoders = decoders
        self._columns = [column for column in snapshot.content.columns if _can_be_drawn(column)]
        self.damage: list[tuple[str, str]] = []
        self._gatherer = Gatherer(snapshot, [column.name for column in self._columns], Reading("pread", copies=False))
        self.samples: dict[str, list[torch.Tensor]] = defaultdict(list)  # vectors, by column of latents
        for row in rows:
            self._sample(row)
        self._palettes = {name: Palette(vectors) for name, vectors in self.samples.items()}

    def _read(self, row: int) -> dict[str, torch.Tensor]:
        draws = Draws(np.array([row]))
        padded = [column for column in self._columns if column.padding]
        lengths = {column.name: int(self._gatherer.lengths(column, draws)[0]) for column in padded}
        return {name: values[0] for name, values in self._gatherer.batch(draws, lengths).items()}

    def _sample(self, row: int) -> None:
        try:
            tensors = self._read(row)
        except CorruptCacheError:
            return
        for column in self._columns:
            values = tensors[column.name]
            if column.role == "latents" and values.numel():
                channels_first = values.movedim(1, 0) if column.views else values
                self.samples[column.name].append(some_of(channels_first.flatten(1).T))

    def cards(self, problems: Problems) -> list[Card]:
        table = self._snapshot.rows.table()
        described = [python_records(table.slice(row, 1))[0] for row in self._rows]
        flags = problems.of_rows([row["id"] for row in described])
        return [self._card(number, row, flags[row["id"]]) for number, row in zip(self._rows, described, strict=True)]

    def _card(self, number: int, row: dict[str, Any], flags: list[str]) -> Card:
        try:
            stage = self._stage(self._read(number), row)
        except CorruptCacheError as error:
            stage = None
            flags = [*flags, error.cause]
            self.damage.append((row["id"], str(error)))
        captions = [caption for caption in row["captions"] if caption]
        return Card(
            id=row["id"],
            split=SPLITS[row["split"]],
            bucket=row["bucket"],
            stage=stage,
            facts=self._facts(row),
            flags=flags,
            captions=[_shortened(caption) for caption in captions[:_MOST_CAPTIONS]],
            caption_count=len(captions),
        )

    def _facts(self, row: Mapping[str, Any]) -> list[str]:
        content = self._snapshot.content
        facts = [bucket_name(asdict(content.buckets[row["bucket"]]))]
        if "original_size" in row:
            height, width = row["original_size"]
            facts.append(f"from {width}x{height}")
        label = row.get("label", -1)
        if 0 <= label < len(content.classes):
            facts.append(content.classes[label])
        if row["repeats"] != 1:
            facts.append(f"{row['repeats']} repeats")
        return facts

    def _stage(self, tensors: Mapping[str, torch.Tensor], row: Mapping[str, Any]) -> Stage | None:
        if of_views := [column for column in self._columns if column.views]:
            view_size = list(tensors["color"].shape[-2:]) if "color" in tensors else None
            return scene_stage(of_views, tensors, partial(self._encoded, size=view_size))
        size = self._snapshot.content.buckets[row["bucket"]].size
        tiles = self._pixel_tiles(tensors, row)
        for column in self._columns:
            if column.role in ("latents", "features") and tensors[column.name].numel():
                tiles.append(self._encoded(column, tensors[column.name], size))
        masks = [mask_overlay(tensors[column.name]) for column in self._columns if column.role == "mask"]
        return picture_stage(tiles, masks, size)

    def _pixel_tiles(self, tensors: Mapping[str, torch.Tensor], row: Mapping[str, Any]) -> list[Tile]:
        """The stored pixels, after the source's own crop if they do not show it already."""
        pixels = {column.name: tensors[column.name] for column in self._columns if column.role == "pixels"}
        inputs = {record.name: record.inputs for record in self._snapshot.content.encoders}
        if not any("image" in inputs.get(name, ()) for name in pixels):
            crop = self._originals.crop(row)
            if crop is not None:
                pixels = {"crop": crop} | pixels
        tiles = []
        for name, values in pixels.items():
            if not values.numel():
                continue
            clip = values if values.ndim == 4 else values[:, None]
            frames = clip.shape[1]
            for frame in spaced(frames):
                tiles.append(Tile(name if frames == 1 else f"frame {frame}", to_image(clip[:, frame])))
        return tiles

    def _encoded(self, column: Column, values: torch.Tensor, size: list[int] | None) -> Tile:
        if column.role == "features":
            return self._features_tile(column, values, size)
        return self._latents_tile(column, values)

    def _features_tile(self, column: Column, values: torch.Tensor, size: list[int] | None) -> Tile:
        record = next(record for record in self._snapshot.content.encoders if record.name == column.encoder)
        height, width = size or (1, 1)
        if record.identity.get("size"):  # the model saw the crop at a size of its own
            width, height = record.identity["size"]
        grid = token_grid(values if values.ndim == 2 else values[0], width / height)
        # A picture's own components show its objects, where a whole set's show mostly position.
        palette = Palette([some_of(grid.flatten(1).T)])
        return Tile(column.name, palette.paint(grid), blocky=True)

    def _latents_tile(self, column: Column, values: torch.Tensor) -> Tile:
        """Of a clip, the first frame."""
        is_clip = values.ndim == 4
        if column.name in self._decoders:
            first = values[:, :1] if is_clip else values
            raw = Cache(self._snapshot, None).denormalize(first.float(), column.name)
            decoded = self._decoders[column.name].decode(raw[:, 0] if raw.ndim == 4 else raw)
            if decoded is not None:
                return Tile(f"{column.name}, decoded", to_image(decoded))
        planes = values[:, 0] if is_clip else values
        return Tile(column.name, self._palettes[column.name].paint(planes), blocky=True)
