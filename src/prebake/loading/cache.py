"""`prebake.open` and `Cache`, and what a cache has in common with a mix."""

import logging
import operator
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from torch.utils.data import Dataset

from prebake.errors import InputError, counted, listed, one_of, printable
from prebake.loading.batches import Combiner
from prebake.loading.columns import Reading, default_names, mask_names
from prebake.loading.metadata import for_table
from prebake.loading.prompts import read_prompts
from prebake.loading.stats import Stats, channel_stats
from prebake.store.format.parts import group
from prebake.store.format.schema import SPLITS, Bucket, Content
from prebake.store.format.snapshot import Snapshot, open_snapshot
from prebake.store.format.values import encoding_of
from prebake.store.holders import Holder
from prebake.store.storage.base import PathLike
from prebake.store.storage.disk_cache import LOCAL_BYTES
from prebake.store.storage.locate import storage_at
from prebake.store.tensor import Array
from prebake.transforms.base import Batch

_log = logging.getLogger("prebake")
_ADVICE = {
    "train": " Name a split, or build it with --no-splits to train on them.",
    "val": " Build it with val= (--val) to make some.",
    "test": "",
}


class Readable(Dataset[Batch]):
    """Rows of one or more snapshots, which are numbered through those snapshots in turn."""

    _mixed = False

    @property
    @abstractmethod
    def _snapshots(self) -> Sequence[Snapshot]: ...

    @property
    @abstractmethod
    def _rows(self) -> Array:
        """The rows that indexing gives."""

    @property
    @abstractmethod
    def _row_buckets(self) -> Array:
        """The bucket of every row of the snapshots."""

    @property
    def _buckets(self) -> Sequence[Bucket]:
        """What `_row_buckets` indexes."""
        return self._content.buckets

    @property
    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What a loader's saved state must agree on."""

    @abstractmethod
    def _draws(self, seed: int, epoch: int) -> Array:
        """The rows of one epoch, with their repeats."""

    def _lack(self) -> str:
        return ""

    def _require_split(self) -> None:
        if lack := self._lack():
            raise InputError(lack)

    @property
    def _reachable(self) -> Array:
        """Every row that some epoch may draw."""
        return self._rows

    @property
    def _content(self) -> Content:
        return self._snapshots[0].content

    @property
    def _contents(self) -> list[Content]:
        return [snapshot.content for snapshot in self._snapshots]

    def _groups(self, seed: int, epoch: int) -> list[Array]:
        draws = self._draws(seed, epoch)
        return group(draws, self._row_buckets[draws])

    def _places(self, seed: int, epoch: int) -> list[Array]:
        """Where each row of `_groups` stands among the draws."""
        draws = self._draws(seed, epoch)
        return group(np.arange(len(draws)), self._row_buckets[draws])

    def close(self) -> None:
        """Let go of every file. Its loaders close with it, as do all views of the same `prebake.open`."""
        for snapshot in self._snapshots:
            snapshot.close()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _require_open(self) -> None:
        for snapshot in self._snapshots:
            snapshot.require_open()

    def _add_holder(self, holder: Holder) -> None:
        self._require_open()
        for snapshot in self._snapshots:
            snapshot.holders.add(holder)

    def _let_go(self) -> None:
        vars(self).pop("_combiner", None)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        """A row's first variants. Ragged columns are padded to one length, so that rows collate."""
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"There is no row {position} in a cache of {len(self)}.")
        return {name: values[0] for name, values in self._read(self._rows[[position]]).items()}

    def __iter__(self) -> Iterator[Batch]:
        """Each row in turn."""
        return (self[index] for index in range(len(self)))

    @property
    def classes(self) -> list[str]:
        """The names that `label` indexes."""
        return list(self._content.classes)

    @property
    def columns(self) -> list[str]:
        """The keys of a row."""
        names = [*default_names(self._contents), *mask_names(self._content)]
        if self._mixed:
            names.append("source")
        return names

    def to_dict(self) -> Batch:
        """All rows' first variants as one batch. They must be of one bucket."""
        if len(np.unique(self._row_buckets[self._rows])) != 1:
            raise InputError("to_dict needs rows of one size. Use select to take one bucket of `table`.")
        return self._read(self._rows)

    def prompts(self, *, unconditional: bool = False) -> Batch:
        """The build's validation prompts as one batch: `caption`, and the text columns with their masks.

        With `unconditional`, each row is instead what the model's generation takes for its negative prompt.
        """
        for snapshot in self._snapshots:
            if snapshot.content.prompts:
                return read_prompts(snapshot, unconditional)
        raise InputError("This cache has no validation prompts. Build it with prompts= (--prompts FILE).")

    def stats(self, column: str, *, axis: int | None = None) -> Stats:
        """A tensor column's exact `.mean` and `.std` over these rows: float64, with a value for each channel.

        Channels are the first axis of latents and pixels, and the last of tokens. `axis` names another axis of a row.
        A row counts as often as an epoch draws it, and its variants share that equally. Padding does not count.
        """
        self._require_split()
        stats = channel_stats(self._snapshots, self._draws(0, 0), column, axis)
        if stats is None:
            raise InputError(f"No row that is drawn here has any values of {column}. Select other rows.")
        return stats

    def denormalize(self, latents: torch.Tensor, column: str | None = None) -> torch.Tensor:
        """Undo a latent column's normalisation, for the VAE's decoder. Takes one row or a batch."""
        known = {own.name: own for content in self._contents for own in content.columns if own.normalisation}
        chosen = known.get(column or ("latents" if len(known) != 1 else next(iter(known))))
        if chosen is None or chosen.normalisation is None:
            raise InputError(f"Name a normalised column. This cache has {listed(list(known)) or 'none'}.")
        rank, channels = len(chosen.view_shape), chosen.view_shape[0]
        if latents.ndim < rank or latents.shape[-rank] != channels:
            raise InputError(f"Expected {channels} channels and then {rank - 1} axes, not {tuple(latents.shape)}.")
        shift, scale = (
            torch.tensor(values, device=latents.device).view(-1, *[1] * (rank - 1))
            for values in (chosen.normalisation.shift, chosen.normalisation.scale)
        )
        raw, fold = (latents / scale + shift).to(latents.dtype), chosen.normalisation.fold
        if chosen.normalisation.channel_last:
            blocks = torch.unflatten(raw, -rank, (fold**2, -1))
            raw = blocks.transpose(-rank - 1, -rank).flatten(-rank - 1, -rank)
        return raw if fold == 1 else torch.pixel_shuffle(raw.movedim(-rank, -3), fold).movedim(-3, -rank)

    def _read(self, rows: Array) -> Batch:
        return self._combiner.first_variants(rows.astype(np.int64))

    @cached_property
    def _combiner(self) -> Combiner:
        self._add_holder(self)
        return Combiner(self._snapshots, default_names(self._contents), Reading(), self._mixed)

    def __getstate__(self) -> dict[str, Any]:
        # A DataLoader's worker opens the files for itself.
        return {name: value for name, value in vars(self).items() if name not in ("_combiner", "_row_buckets")}


def open(
    cache: PathLike,
    split: str | None = "train",
    snapshot: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    local_cache: PathLike | None = None,
    local_bytes: int = LOCAL_BYTES,
) -> "Cache":
    """One split of a cache, or every row if `split` is None. Later builds do not change an open cache.

    A cache that is all held out gives an empty `train`, with a warning. Any other split that it lacks is an error.

    Args:
        cache: A folder, or a URL such as s3://bucket/cache or https://host/cache.
        snapshot: An id, or its first few characters.
        storage_options: For the URL's fsspec file system.
        local_cache: The folder for copies of a remote cache's files. By default ~/.cache/prebake.
        local_bytes: The most that this folder may hold.
    """
    opened = open_snapshot(storage_at(cache, storage_options, local_cache, local_bytes), snapshot)
    view = Cache(opened, split if split is None else one_of("split", split, SPLITS))
    if split != "train":
        view._require_split()
    elif lack := view._lack():  # a cache of held-out data alone still opens by default, for its classes and columns
        _log.warning("%s", printable(lack))
    return view


class Cache(Readable):
    """The rows of one snapshot, as a torch Dataset. Made by `prebake.open`."""

    def __init__(
        self, snapshot: Snapshot, split: str | None, chosen: Array | None = None, counts: Array | None = None
    ) -> None:
        self._snapshot = snapshot
        self._split = split
        self._chosen = chosen
        self._counts = counts

    def __repr__(self) -> str:
        where = f"{self._snapshot.storage.label!r}, split={self._split!r}, snapshot={self.snapshot[:12]!r}"
        return f"Cache({where}, {counted(len(self), 'row')})"

    def __len__(self) -> int:
        if self._chosen is not None:
            return len(self._chosen)
        return len(self._snapshot.rows) if self._split is None else self._content.split_sizes()[self._split]

    def _lack(self) -> str:
        """What to say if the snapshot has no rows of this split."""
        sizes = self._content.split_sizes()
        if self._split is None or sizes[self._split]:
            return ""
        have = ", ".join(f"{name} ({count:,})" for name, count in sizes.items() if count)
        return f"{self._snapshot.storage.label} has no {self._split} rows, only {have}.{_ADVICE[self._split]}"

    @property
    def snapshot(self) -> str:
        """The id that `prebake.open` takes to give these very rows again."""
        return self._snapshot.id

    @property
    def table(self) -> Any:
        """A pyarrow table with a row for each of this cache's: all that is known of it but its tensors."""
        stored = self._snapshot.rows.table()
        if self._chosen is not None or len(self) < len(stored):
            stored = stored.take(self._rows)
        captions = stored["captions"]
        if self._content.dropout_caption:
            captions = pa.chunked_array(map(_without_last, captions.chunks), captions.type)
        columns = {
            "id": stored["id"],
            "caption": pc.list_element(captions, 0),
            "captions": captions,
            "split": pa.array(SPLITS).take(stored["split"]),
            "bucket": stored["bucket"],
            "repeats": stored["repeats"] if self._counts is None else pa.array(self._counts),
        }
        if self._content.classes:
            columns["label"] = stored["label"]
        if self._content.buckets[0].size:
            sizes = pa.array([bucket.size for bucket in self._content.buckets], pa.list_(pa.int32(), 2))
            columns |= {"original_size": stored["original_size"], "target_size": sizes.take(stored["bucket"])}
        for name in self._content.metadata:
            is_json = encoding_of(stored.schema.field(f"meta:{name}")) is not None
            columns[name] = for_table(stored[f"meta:{name}"], is_json)
        return pa.table(columns)

    def select(self, indices_or_mask: Any) -> "Cache":
        """A view of some rows: a slice, indices in any order, or a boolean for each row."""
        places = selection(indices_or_mask, len(self))
        return Cache(
            self._snapshot, self._split, self._rows[places], None if self._counts is None else self._counts[places]
        )

    def repeat(self, counts: Any) -> "Cache":
        """A view whose rows a loader draws `counts` times an epoch: one number, or one for each row."""
        values = _as_array(counts)
        if values.dtype.kind not in "iu" or values.shape not in ((), (len(self),)) or (values < 0).any():
            raise InputError(f"counts must be one whole number, 0 or more, or {len(self)} of them.")
        return Cache(self._snapshot, self._split, self._chosen, np.broadcast_to(values, len(self)).astype(np.int32))

    @property
    def _snapshots(self) -> Sequence[Snapshot]:
        return [self._snapshot]

    @cached_property
    def _rows(self) -> Array:
        if self._chosen is not None:
            return self._chosen
        total = len(self._snapshot.rows)
        rows = np.arange(total, dtype=np.int32 if total < 1 << 31 else np.int64)
        if self._split is None or len(self) == total:
            return rows
        return np.compress(self._snapshot.rows.numbers("split") == SPLITS.index(self._split), rows)

    @property
    def _row_buckets(self) -> Array:
        if len(self._content.buckets) == 1:
            return np.broadcast_to(np.int8(0), len(self._snapshot.rows))
        return self._snapshot.rows.numbers("bucket")

    @cached_property
    def _identity(self) -> dict[str, Any]:
        views = [
            None if array is None else xxhash.xxh3_64_hexdigest(array.astype("<i8").data)
            for array in (self._chosen, self._counts)
        ]
        return {"snapshot": self.snapshot, "split": self._split, "selection": views[0], "repeats": views[1]}

    def _draws(self, seed: int, epoch: int) -> Array:
        if self._counts is not None:
            return np.repeat(self._rows, self._counts)
        if self._content.repeated:
            return np.repeat(self._rows, self._snapshot.rows.numbers("repeats")[self._rows])
        return self._rows


def _without_last(lists: Any) -> Any:
    offsets = lists.offsets.to_numpy() - lists.offsets[0].as_py()
    kept = np.delete(np.arange(offsets[-1]), offsets[1:] - 1)
    return pa.LargeListArray.from_arrays(offsets - np.arange(len(offsets)), lists.flatten().take(kept))


def _as_array(values: Any) -> Array:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def selection(chosen: Any, count: int) -> Array:
    if isinstance(chosen, slice):
        return np.arange(count)[chosen]
    if isinstance(chosen, pa.Array | pa.ChunkedArray) and pa.types.is_boolean(chosen.type):
        chosen = chosen.fill_null(False)  # as Arrow's own filter has it
    values = _as_array(chosen)
    if values.dtype == bool and values.shape == (count,):
        return np.flatnonzero(values)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise InputError(f"select takes a list of indices, a slice, or {count} booleans.")
    if values.size and not -count <= values.min() <= values.max() < count:
        raise InputError(f"select was given indices from {values.min()} to {values.max()}, in a cache of {count}.")
    return values.astype(np.int64)
