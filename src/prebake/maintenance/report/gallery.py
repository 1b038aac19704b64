"""A sample of the rows, as cards."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image

from prebake.errors import CorruptCacheError
from prebake.loading.cache import Cache
from prebake.loading.gather import Draws, Gatherer, Reading
from prebake.maintenance.names import bucket_name
from prebake.maintenance.report.markup import Html, tag
from prebake.maintenance.report.originals import Decoder, Originals
from prebake.maintenance.report.pictures import Palette, data_url, mask_overlay, some_of, spaced, to_image, token_grid
from prebake.maintenance.report.problems import Problems
from prebake.maintenance.report.scenes import scene_stage
from prebake.store.format.index import positions
from prebake.store.format.schema import SPLITS, Column
from prebake.store.format.snapshot import Snapshot

_RANKS = {"pixels": (3, 4), "mask": (2,), "latents": (3, 4), "features": (2, 3)}
_VIEW_RANKS = {"depth": (2,), "normal": (3,)}
_LONGEST_CAPTION, _MOST_CAPTIONS = 600, 8


def choose_rows(snapshot: Snapshot, problems: Problems, count: int) -> list[int]:
    """An even spread, after a few rows of each problem, split and bucket."""
    total = len(snapshot.rows)
    if total <= count:
        return list(range(total))
    ids = pa.array([id for _, some in problems.kinds.values() for id, _ in some[:3]], pa.large_string())
    wanted = [row for row in positions(ids, snapshot.rows.table()["id"].combine_chunks()).tolist() if row >= 0]
    for name in ("split", "bucket"):
        wanted += np.unique(snapshot.rows.numbers(name), return_index=True)[1].tolist()
    chosen = list(dict.fromkeys(wanted))[: count // 2]
    return sorted({*chosen, *spaced(total, count - len(chosen))})


def _shown(column: Column) -> bool:
    ranks = _VIEW_RANKS.get(column.name) if column.views and column.role == "tensor" else _RANKS.get(column.role)
    if ranks and column.views and column.dtype == "uint8":  # imported depth is a picture
        ranks = (3,)
    return len(column.view_shape) in (ranks or ())[: 1 if column.views else 2] and 0 not in column.shape


class Gallery:
    def __init__(
        self, snapshot: Snapshot, rows: list[int], originals: Originals, decoders: Mapping[str, Decoder]
    ) -> None:
        self._snapshot, self._rows, self._originals, self._decoders = snapshot, rows, originals, decoders
        self._columns = [each for each in snapshot.content.columns if _shown(each)]
        self.damage: list[tuple[str, str]] = []
        self._gatherer = Gatherer(snapshot, [column.name for column in self._columns], Reading("pread", copies=False))
        self.samples: dict[str, list[torch.Tensor]] = defaultdict(list)  # vectors, by column
        for row in rows:
            self._sample(row)
        self._palettes = {name: Palette(some) for name, some in self.samples.items()}

    def _read(self, row: int) -> dict[str, torch.Tensor]:
        draws = Draws(np.array([row]))
        lengths = {each.name: int(self._gatherer.lengths(each, draws)[0]) for each in self._columns if each.padding}
        return {name: values[0] for name, values in self._gatherer.batch(draws, lengths).items()}

    def _sample(self, row: int) -> None:
        try:
            tensors = self._read(row)
        except CorruptCacheError:
            return
        for column in self._columns:
            values = tensors[column.name]
            if column.role == "latents" and values.numel():
                self.samples[column.name].append(some_of(values.movedim(int(column.views), 0).flatten(1).T))

    def cards(self, problems: Problems) -> list[Html]:
        table = self._snapshot.rows.table()
        described = [table.slice(row, 1).to_pylist()[0] for row in self._rows]
        flags = problems.of_rows([row["id"] for row in described])
        return [self._card(number, row, flags[row["id"]]) for number, row in zip(self._rows, described, strict=True)]

    def _card(self, number: int, row: dict[str, Any], flags: list[str]) -> Html:
        content = self._snapshot.content
        try:
            stage = self._stage(self._read(number), row)
        except CorruptCacheError as error:
            stage, flags = None, [*flags, error.cause]
            self.damage.append((row["id"], str(error)))
        facts = [bucket_name(asdict(content.buckets[row["bucket"]]))]
        if "original_size" in row:
            facts.append("from {1}x{0}".format(*row["original_size"]))
        facts += [content.classes[label] for label in [row.get("label", -1)] if 0 <= label < len(content.classes)]
        facts += [f"{row['repeats']} repeats"] * (row["repeats"] != 1)
        captions = [text[:_LONGEST_CAPTION] + "…" * (len(text) > _LONGEST_CAPTION) for text in row["captions"] if text]
        others = captions[1:_MOST_CAPTIONS]
        more = tag("details", tag("summary", f"{len(captions) - 1} more"), (tag("p.caption", each) for each in others))
        return tag(
            "article.card",
            stage,
            tag("h3", tag("span.id", row["id"]), tag(f"span.split.{SPLITS[row['split']]}", SPLITS[row["split"]])),
            tag("p.facts", " · ".join(facts)),
            (tag("p.flag", flag) for flag in flags),
            (tag("p.caption", each) for each in captions[:1]),
            more if others else None,
            data_bucket=row["bucket"],
            data_split=SPLITS[row["split"]],
            data_flagged="" if flags else None,
        )

    def _stage(self, tensors: Mapping[str, torch.Tensor], row: Mapping[str, Any]) -> Html | None:
        size = self._snapshot.content.buckets[row["bucket"]].size
        if views := [each for each in self._columns if each.views]:
            shape = list(tensors["color"].shape[-2:]) if "color" in tensors else None
            return scene_stage(views, tensors, partial(self._encoded, size=shape))
        tiles: list[tuple[str, Image.Image, bool]] = []
        pixels = {each.name: tensors[each.name] for each in self._columns if each.role == "pixels"}
        inputs = {record.name: record.inputs for record in self._snapshot.content.encoders}
        if (
            not any("image" in inputs.get(name, ()) for name in pixels)
            and (crop := self._originals.crop(row)) is not None
        ):
            pixels = {"crop": crop} | pixels
        for name, values in pixels.items():
            clip = values if values.ndim == 4 else values[:, None]
            for frame in spaced(clip.shape[1]) if clip.numel() else ():
                tiles.append((name if clip.shape[1] == 1 else f"frame {frame}", to_image(clip[:, frame]), False))
        for column in self._columns:
            if column.role in ("latents", "features") and tensors[column.name].numel():
                tiles.append(self._encoded(column, tensors[column.name], size))
        masks = [mask_overlay(tensors[each.name]) for each in self._columns if each.role == "mask"]
        tiles = tiles or [("mask", Image.new("RGB", mask.size, "grey"), True) for mask in masks[:1]]
        if not tiles:
            return None
        overlays = [tag("img.mask", src=data_url(mask, True), alt="") for mask in masks]
        figures = [
            tag(
                "figure",
                tag("img.blocky" if blocky else "img", src=data_url(image, blocky), alt=label),
                overlays if at == 0 else None,
                tag("figcaption", label),
                style=f"--shape:{size[1] / size[0] if size else image.width / image.height:.4f}",
            )
            for at, (label, image, blocky) in enumerate(tiles)
        ]
        return tag("div.stage", tag("div.main", figures[0]), tag("div.side", figures[1:]) if figures[1:] else None)

    def _encoded(self, column: Column, values: torch.Tensor, size: list[int] | None) -> tuple[str, Image.Image, bool]:
        if column.role == "features":
            record = next(each for each in self._snapshot.content.encoders if each.name == column.encoder)
            width, height = record.identity.get("size") or (size or [1, 1])[::-1]
            grid = token_grid(values if values.ndim == 2 else values[0], width / height)
            # A picture's own components show its objects, where a whole set's show mostly position.
            return column.name, Palette([some_of(grid.flatten(1).T)]).paint(grid), True
        first = values if values.ndim == 3 else values[:, :1]
        if column.name in self._decoders:
            raw = Cache(self._snapshot, None).denormalize(first.float(), column.name)
            if (decoded := self._decoders[column.name].decode(raw if raw.ndim == 3 else raw[:, 0])) is not None:
                return f"{column.name}, decoded", to_image(decoded), False
        return column.name, self._palettes[column.name].paint(first if first.ndim == 3 else first[:, 0]), True
