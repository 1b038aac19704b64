"""What a cache and a mix of caches have in common."""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from prebake.errors import InputError, listed
from prebake.loading.combine import Combiner
from prebake.loading.gather import Draws, Reading, default_names
from prebake.loading.order import group
from prebake.store.format.schema import Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array
from prebake.transforms.base import Batch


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
    @abstractmethod
    def _identity(self) -> dict[str, Any]:
        """What a loader's saved state must agree on."""

    @abstractmethod
    def _draws(self, seed: int, epoch: int) -> Array:
        """The rows of one epoch, with their repeats."""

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
        masks = [each.padding.mask for each in self._content.columns if each.padding and each.padding.mask]
        return default_names(self._contents) + masks + ["source"] * self._mixed

    def to_dict(self) -> Batch:
        """All rows' first variants as one batch. They must be of one bucket."""
        if len(np.unique(self._row_buckets[self._rows])) != 1:
            raise InputError("to_dict needs rows of one size. Use select to take one bucket of `table`.")
        return self._read(self._rows)

    def denormalize(self, latents: torch.Tensor, column: str | None = None) -> torch.Tensor:
        """Undo a latent column's normalisation, for the VAE's decoder. Takes one row or a batch."""
        known = {each.name: each for each in self._content.columns if each.normalisation}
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
        return raw if fold == 1 else torch.pixel_shuffle(raw.movedim(-rank, -3), fold).movedim(-3, -rank)

    def _read(self, rows: Array) -> Batch:
        return self._combiner.batch(Draws(rows.astype(np.int64)), self._combiner.longest)

    @cached_property
    def _combiner(self) -> Combiner:
        return Combiner(self._snapshots, default_names(self._contents), Reading(), self._mixed)

    def __getstate__(self) -> dict[str, Any]:
        # A DataLoader's worker opens the files for itself.
        return {name: value for name, value in vars(self).items() if name not in ("_combiner", "_row_buckets")}
