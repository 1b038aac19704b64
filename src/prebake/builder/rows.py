"""A build's rows. They wait on disk, but for a few bytes each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prebake._spool import Spool
from prebake.builder.placing import Placements, RowInput
from prebake.sources.base import NO_LABEL, ItemBatch, is_resident
from prebake.sources.inputs import InputColumn
from prebake.store.format.index import positions
from prebake.store.format.schema import SIZE_IN_ID, EncoderRecord, Slots
from prebake.store.tensor import Array

SOURCE_NEEDED = "Say where the source is now (--source)."


@dataclass(frozen=True)
class RowPart:
    """Some consecutive rows."""

    items: ItemBatch  # each row's item, without its inputs
    inputs: Mapping[str, RowInput]  # the first is the picture, if there is one
    identities: Array  # equal for duplicates, which must not straddle the split
    has_sizes: bool = False  # whether ids end in one
    dropout_captions: Any = None  # Arrow text, if each row has its own
    stored: Any = None  # a snapshot's keys and metadata, if the rows are its own

    def __len__(self) -> int:
        return len(self.items)

    @property
    def placements(self) -> Placements | None:
        """The picture's, which decide a row's bucket."""
        return next((own.placements for own in self.inputs.values()), None)

    def first_sizes(self) -> Array:
        """A mask of one row for each picture or clip."""
        if not self.has_sizes:
            return np.ones(len(self), bool)
        names = pc.replace_substring_regex(self.items.ids, SIZE_IN_ID, r"\1")
        firsts: Array = positions(names, names) == np.arange(len(self))
        return firsts

    def captions(self) -> Any:
        """As a snapshot has them: a row with none has the empty one, and any dropout caption comes last."""
        drawn = self._drawn_captions()
        if self.dropout_captions is None:
            return drawn
        texts = drawn.flatten()
        starts = drawn.offsets.to_numpy() - drawn.offsets[0].as_py()
        order = np.insert(np.arange(len(texts)), starts[1:], len(texts) + np.arange(len(self)))
        joined = pa.concat_arrays([texts, self.dropout_captions]).take(order)
        return pa.LargeListArray.from_arrays(starts + np.arange(len(starts)), joined)

    def _drawn_captions(self) -> Any:
        counts = self.items.caption_counts()
        if counts.all():
            return self.items.captions
        starts = np.concatenate([[0], np.cumsum(np.maximum(counts, 1))])
        given = np.repeat(counts > 0, np.diff(starts))
        texts = self.items.captions.flatten().take(pa.array(np.cumsum(given) - 1, mask=~given))
        return pa.LargeListArray.from_arrays(starts, texts.fill_null(""))


class Rows:
    """All of a build's rows. Row numbers run through the parts."""

    def __init__(
        self,
        parts: Iterator[tuple[RowPart, Mapping[str, InputColumn]]],
        cache: Path | None,
        dropout_caption: Literal["empty", "trigger"] | None,
    ) -> None:
        self.dropout_caption = dropout_caption
        self._parts: Spool[RowPart] = Spool(cache)
        self._sources: Spool[Mapping[str, InputColumn]] = Spool(cache)
        self.starts = [0]  # each part's first row, and then the number of rows
        self.pictures = 0  # the rows, with a picture's several sizes as one
        self.flips = [False]  # of each picture variant
        self.most_pixels = self.most_frames = 1  # of one variant
        self.metadata_names: dict[str, None] = {}
        # For a snapshot's own rows, whose inputs cannot be loaded:
        self.stored: dict[str, EncoderRecord] | None = None  # the encoders whose keys still hold, by name
        self.is_split = False  # whether `val` has been applied already
        for part, sources in parts:
            self._parts.append(part)
            self._sources.append(sources, resident=is_resident(sources))
            self.starts.append(self.starts[-1] + len(part))
            if part.items.packed_metadata:
                self.metadata_names |= dict.fromkeys(name for own in part.items.metadata() for name in own or ())
            if placements := part.placements:
                self.flips = placements.flips
                self.most_pixels = max(self.most_pixels, int(placements.pixels.max()))
                self.most_frames = max(self.most_frames, int(placements.frames.max()))
            self.pictures += int(part.first_sizes().sum())
        self.caption_counts = self.column(lambda part: part.items.caption_counts().astype(np.int32))
        self.slots = Slots.of(np.maximum(self.caption_counts, 1) + (1 if dropout_caption else 0), len(self.flips))

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[tuple[slice, RowPart]]:
        """Each part, with its place among the rows."""
        return zip((slice(*ends) for ends in pairwise(self.starts)), self._parts, strict=True)

    def part(self, number: int) -> RowPart:
        return self._parts[number]

    def sources(self, number: int) -> Mapping[str, InputColumn]:
        """What loads a part's inputs."""
        return self._sources[number]

    def column(self, of_part: Callable[[RowPart], Array]) -> Array:
        return np.concatenate([of_part(part) for part in self._parts] or [np.zeros(0)])

    def in_parts(self, rows: Array) -> Iterator[tuple[RowPart, Array]]:
        """Each part that has some of these rows, which are in order, with their numbers within it."""
        for number, (start, stop) in enumerate(pairwise(np.searchsorted(rows, self.starts).tolist())):
            if start < stop:
                yield self.part(number), rows[start:stop] - self.starts[number]

    def pick(self, rows: Array | Sequence[int], of_part: Callable[[RowPart, Array], Sequence[Any]]) -> list[Any]:
        """A value for each of `rows`. `of_part` gives those of some rows of one part."""
        rows = np.asarray(rows, np.int64)
        order = np.argsort(rows, kind="stable")
        values = [value for part, some in self.in_parts(rows[order]) for value in of_part(part, some)]
        return [values[place] for place in np.argsort(order).tolist()]

    def ids(self, rows: Array | Sequence[int]) -> list[str]:
        return self.pick(rows, lambda part, some: part.items.ids.take(some).to_pylist())

    def labelled(self) -> Array:
        return self.column(lambda part: part.items.labels != NO_LABEL)


def id_hashes(ids: Any) -> Array:
    """Enough to match the rows of two builds, for telling what changed."""
    texts = pc.cast(ids, pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
