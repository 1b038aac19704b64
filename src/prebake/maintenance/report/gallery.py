"""A sample of the rows, as cards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from prebake.errors import CorruptCacheError
from prebake.loading.cache import Cache
from prebake.loading.columns import Draws, Gatherer, Reading
from prebake.maintenance.names import bucket_name
from prebake.maintenance.report.captions import CaptionReader, Captions
from prebake.maintenance.report.marks import exact_pattern
from prebake.maintenance.report.originals import Decoder, Originals
from prebake.maintenance.report.pictures import SIDE, Palette, mask_overlay, some_of, spaced, to_image, token_grid
from prebake.maintenance.report.problems import Problems
from prebake.maintenance.report.scenes import scene_stage
from prebake.maintenance.report.sizes import without_size
from prebake.maintenance.report.stage import Figure, Stage, Tile, own_figure, picture_stage
from prebake.store.format.index import positions
from prebake.store.format.schema import SPLITS, Column, is_reference
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.values import python_records

# The numbers of axes that can be drawn, by role. The second is a clip's.
_RANKS = {"pixels": (3, 4), "mask": (2,), "latents": (3, 4), "features": (2, 3)}
_VIEW_RANKS = {"depth": (2,), "normal": (3,)}  # by name


@dataclass(frozen=True)
class SizeTile:
    """One of a picture's rows."""

    suffix: str  # of its id
    size: str
    figure: Figure | None
    scale: float  # against the largest


@dataclass(frozen=True)
class Card:
    id: str
    split: str
    buckets: list[int]  # one for each of its rows
    stage: Stage | None
    sizes: list[SizeTile]  # in a cache of several
    facts: list[str]
    flags: list[str]  # its problems
    captions: Captions
    pattern: str  # that excludes its picture, or the whole video
    is_chunk: bool

    @property
    def is_flagged(self) -> bool:
        return bool(self.flags) or any(caption.warnings for caption in self.captions.shown)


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


class Gallery:
    def __init__(
        self, snapshot: Snapshot, pictures: list[list[int]], originals: Originals, decoders: Mapping[str, Decoder]
    ) -> None:
        """`pictures` has the rows of each card."""
        self._snapshot = snapshot
        self._pictures = pictures
        self._originals = originals
        self._decoders = decoders
        self._columns = [column for column in snapshot.content.columns if _can_be_drawn(column)]
        inputs = {record.name: record.inputs[0] for record in snapshot.content.encoders if record.inputs}
        read = {column.name: inputs.get(column.encoder, "") for column in self._columns}
        self._references = {name: input for name, input in read.items() if is_reference(input)}
        self.damage: list[tuple[str, str]] = []
        self._gatherer = Gatherer(snapshot, [column.name for column in self._columns], Reading("pread", copies=False))
        self.samples: dict[str, list[torch.Tensor]] = defaultdict(list)  # vectors, by column of latents
        for row in chain.from_iterable(pictures):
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
            values = tensors.get(column.name)
            if column.role == "latents" and values is not None and values.numel():
                channels_first = values.movedim(1, 0) if column.views else values
                self.samples[column.name].append(some_of(channels_first.flatten(1).T))

    def cards(self, problems: Problems) -> list[Card]:
        table = self._snapshot.rows.table()
        described = {row: python_records(table.slice(row, 1))[0] for rows in self._pictures for row in rows}
        ids = [row["id"] for row in described.values()]
        flags = problems.of_rows([*ids, *(without_size(id, self._snapshot.content) for id in ids)])
        captions = CaptionReader(self._snapshot, list(described))
        return [self._card({row: described[row] for row in rows}, flags, captions) for rows in self._pictures]

    def _card(self, rows: Mapping[int, dict[str, Any]], flags: Mapping[str, list[str]], reader: CaptionReader) -> Card:
        """Of one picture, whose largest size is shown in full."""
        number, row = list(rows.items())[-1]
        id = without_size(row["id"], self._snapshot.content)
        captions = reader.of_row(row)
        told = {warning for caption in captions.shown for warning in caption.warnings}
        reasons = [reason for name in (id, *(own["id"] for own in rows.values())) for reason in flags[name]]
        reasons = [reason for reason in dict.fromkeys(reasons) if reason not in told]
        try:
            stage = self._stage(self._read(number), row)
            sizes = [self._size(*pair, largest=row) for pair in rows.items()] if id != row["id"] else []
        except CorruptCacheError as error:
            stage, sizes = None, []
            reasons.append(error.cause)
            self.damage.append((row["id"], str(error)))
        picture = self._snapshot.content.picture_id(row["id"])
        return Card(
            id=id,
            split=SPLITS[row["split"]],
            buckets=[own["bucket"] for own in rows.values()],
            stage=stage,
            sizes=sizes,
            facts=self._facts(row),
            flags=reasons,
            captions=captions,
            pattern=exact_pattern(picture),
            is_chunk=picture != id,
        )

    def _size(self, number: int, row: Mapping[str, Any], largest: Mapping[str, Any]) -> SizeTile:
        buckets = self._snapshot.content.buckets
        size = buckets[row["bucket"]].size or [1, 1]
        most = buckets[largest["bucket"]].size or [1, 1]
        tile = next(self._tiles(self._read(number), row), None)
        figure = replace(own_figure(tile, SIDE // 3), caption=None, aspect=size[1] / size[0]) if tile else None
        return SizeTile(
            suffix=f"@{row['id'].rpartition('@')[2]}",
            size=f"{size[1]}x{size[0]}",
            figure=figure,
            scale=min(max(size) / max(most), 1),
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
        masks = [mask_overlay(tensors[column.name]) for column in self._columns if column.role == "mask"]
        stage = picture_stage(list(self._tiles(tensors, row)), masks, size)
        references = (self._reference_tile(input, tensors, row) for input in dict.fromkeys(self._references.values()))
        return stage and replace(stage, references=[own_figure(tile) for tile in references if tile])

    def _tiles(self, tensors: Mapping[str, torch.Tensor], row: Mapping[str, Any]) -> Iterator[Tile]:
        """Of the row's own picture, the plainest first."""
        yield from self._pixel_tiles(tensors, row)
        for column in self._columns:
            is_own = column.name not in self._references
            if is_own and column.role in ("latents", "features") and tensors[column.name].numel():
                yield self._encoded(column, tensors[column.name], self._snapshot.content.buckets[row["bucket"]].size)

    def _reference_tile(self, input: str, tensors: Mapping[str, torch.Tensor], row: Mapping[str, Any]) -> Tile | None:
        """Its stored pixels, or else its file's, or else its latents. None if the row lacks it."""
        columns = {
            own.role: own for own in self._columns if self._references.get(own.name) == input and own.name in tensors
        }
        label = input.replace("_", " ")
        if "pixels" in columns:
            pixels = tensors[columns["pixels"].name]
            return Tile(label, to_image(pixels[:, 0] if pixels.ndim == 4 else pixels))
        if "latents" not in columns:
            return None
        if (original := self._originals.reference(row, input)) is not None:
            return Tile(label, to_image(original))
        return self._latents_tile(columns["latents"], tensors[columns["latents"].name])

    def _pixel_tiles(self, tensors: Mapping[str, torch.Tensor], row: Mapping[str, Any]) -> list[Tile]:
        """The stored pixels, after the source's own crop if they do not show it already."""
        own = [column for column in self._columns if column.name not in self._references]
        pixels = {column.name: tensors[column.name] for column in own if column.role == "pixels"}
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
