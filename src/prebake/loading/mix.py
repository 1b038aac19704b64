"""`prebake.mix`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.errors import InputError, counted, listed, whole_number
from prebake.loading.cache import Cache, Readable, selection
from prebake.loading.metadata import JoinedMetadata, metadata_names
from prebake.loading.order import permutation, row_offsets
from prebake.loading.precisions import PRECISION_SETTINGS, common_dtypes, is_float, widened
from prebake.store.format.schema import Bucket, Content, reference_number
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array
from prebake.transforms.base import Batch

_log = logging.getLogger("prebake")


def mix(
    caches: Sequence[Cache],
    weights: Sequence[float] | None = None,
    length: int | None = None,
    *,
    any_precision: bool = False,
) -> "Mix":
    """Several caches as one. Batches carry `source`, the index of each row's cache.

    `weights` are shares of the draws, by default the caches' sizes, and `length` is the draws in an epoch,
    by default their total size. Each cache goes through all its rows before it repeats any, across epochs.
    `any_precision` accepts one model at several precisions. A column whose dtypes differ then comes as float32.
    """
    if not isinstance(caches, list | tuple) or not caches or not all(isinstance(cache, Cache) for cache in caches):
        raise InputError("mix takes a list of caches from prebake.open. List a mix's caches, not the mix.")
    require_alike(caches, any_precision)
    sizes = [len(cache._draws(0, 0)) for cache in caches]
    shares = list(sizes if weights is None else weights)
    if len(shares) != len(caches) or not all(_is_share(share) for share in shares) or not sum(shares):
        raise InputError(f"weights must be {len(caches)} numbers, 0 or more and not all 0, not {shares!r}.")
    total = sum(sizes) if length is None else whole_number("length", length)
    if any(share and not size for share, size in zip(shares, sizes, strict=True)):
        raise InputError("A cache with no rows cannot have a share of the draws. Give it the weight 0.")
    return Mix(list(caches), [float(share) / float(sum(shares)) for share in shares], total)


def _is_share(value: Any) -> bool:
    return hasattr(value, "__float__") and math.isfinite(value) and value >= 0


def require_alike(caches: Sequence[Cache], any_precision: bool, verb: str = "mixed") -> None:
    """Raise unless their rows can share batches."""
    contents = [cache._content for cache in caches]
    widest = 0  # the first may lack references that later ones have
    for number, content in enumerate(contents[1:], 1):
        for earlier in sorted({0, widest}):
            if difference := _difference(contents[earlier], content, any_precision):
                raise InputError(f"Caches {earlier} and {number} cannot be {verb}: they differ in {difference}")
        if len(content.encoders) > len(contents[widest].encoders):
            widest = number
    _warn_of_behaviours(caches)


def _difference(first: Content, other: Content, any_precision: bool) -> str | None:
    """The first that matters, with its remedy."""
    # Precision comes last, so that its option is named only where that would help.
    for exactly in (False,) if any_precision else (False, True):
        ours, theirs = _traits(first, other, exactly), _traits(other, first, exactly)
        for trait in ours | theirs:
            if ours.get(trait) == theirs.get(trait):
                continue
            owner, setting = trait
            advice = "Build both with the same encoders and options."
            if exactly:
                advice = "Only their precision differs. To accept that, pass any_precision=True (--any-precision)."
            elif setting == "behaviour":
                advice = "One's model changed outside its weights. If both have the same model now, build new caches."
            name = f"{owner}'s {setting}" if owner else setting
            return f"{name} ({ours.get(trait)!r:.200} and {theirs.get(trait)!r:.200}). {advice}"
    return None


def _traits(content: Content, other: Content, with_precision: bool) -> dict[tuple[str, str], Any]:
    """What `content` must have in common with `other`, by the encoder or column that has it, if any, and its name."""
    # One may have more references than the other, since a batch has only those of its bucket.
    unshared = {record.name for record in content.encoders} - {record.name for record in other.encoders}
    spared = {name for name in unshared if reference_number(name) is not None}
    # Where either has buckets, those keep shapes apart. A copy may have kept just one of its original's.
    fixed = all(own.buckets[0].size is None and len(own.buckets) == 1 for own in (content, other))
    columns = [column for column in content.columns if column.encoder not in spared]
    traits: dict[tuple[str, str], Any] = {("", "columns"): sorted(column.name for column in columns)}
    for record in content.encoders:
        for key, value in record.identity.items():
            if record.name not in spared and (with_precision or key not in PRECISION_SETTINGS):
                traits[record.name, key] = value
    for column in columns:
        padding = column.padding
        general = replace(
            column,
            dtype=column.dtype if with_precision or not is_float(column.dtype) else "floating point",
            shape=column.shape if fixed or padding else [None] * len(column.shape),
            padding=replace(padding, length=0) if padding and not padding.exact else padding,
            optional=False,
        )
        for key, value in vars(general).items():
            # An encoder's dtype is a setting, which need not be that of its column.
            traits[column.name, "stored dtype" if key == "dtype" else key] = value
    return traits | {("", "classes"): content.classes}


def _warn_of_behaviours(caches: Sequence[Cache]) -> None:
    """Each cache numbers a model's behaviours for itself, so equal numbers prove nothing."""
    changed = [record.name for record in caches[0]._content.encoders if "behaviour" in record.identity]
    if changed and len({cache._snapshot.storage.label for cache in caches}) > 1:
        _log.warning(
            "In these caches, the model of %s changed outside its weights. mix cannot tell that it changed alike.",
            listed(changed),
        )


def quotas(shares: Sequence[float], total: int) -> list[int]:
    """`total` draws dealt out as near to the shares as whole numbers allow."""
    counts, left, rest = [], total, 1.0
    for number, share in enumerate(shares):
        # Each takes its part of what the earlier ones left, so no count ever falls as `total` grows.
        last = not any(shares[number + 1 :])
        counts.append(left if last else min(left, math.floor(left * share / rest + 0.5)))
        left, rest = left - counts[-1], max(rest - share, 1e-12)
    return counts


class Mix(Readable):
    """Indexing gives one epoch's draws, cache by cache; a loader draws afresh for each epoch."""

    _mixed = True

    def __init__(self, caches: list[Cache], shares: list[float], length: int) -> None:
        self._caches = caches
        self._shares = shares
        self._length = length

    def __repr__(self) -> str:
        return f"mix({self._caches}, weights={self._shares}, length={self._length})"

    def __len__(self) -> int:
        return self._length

    @property
    def table(self) -> Any:
        """As a cache's, with `source`."""
        views = self._views(self._rows)
        table = pa.concat_tables(
            [view.table.drop_columns(view._content.metadata) for view in views], promote_options="permissive"
        )
        for name in metadata_names(self._contents):
            table = table.append_column(name, JoinedMetadata(self._snapshots, name).column(self._rows))
        return table.append_column("source", pa.array(np.repeat(np.arange(len(views)), list(map(len, views)))))

    def select(self, indices_or_mask: Any) -> "Mix":
        """A mix of just these draws, grouped by cache."""
        views = self._views(self._rows[selection(indices_or_mask, len(self))])
        total = sum(map(len, views))
        if not total:
            raise InputError(f"The selection leaves none of the mix's {counted(len(self), 'row')}.")
        return mix(views, any_precision=True)  # they have been accepted once

    def prompts(self, *, unconditional: bool = False) -> Batch:
        """Those of the first cache that has any."""
        return widened(super().prompts(unconditional=unconditional), common_dtypes(self._contents))

    def _views(self, rows: Array) -> list[Cache]:
        offsets, views = row_offsets(self._snapshots), []
        for cache, low, high in zip(self._caches, offsets, offsets[1:], strict=False):
            own = rows[(low <= rows) & (rows < high)] - low
            views.append(Cache(cache._snapshot, cache._split, own).repeat(1))
        return views

    @property
    def _snapshots(self) -> Sequence[Snapshot]:
        return [cache._snapshot for cache in self._caches]

    @cached_property
    def _rows(self) -> Array:
        return self._draws(0, 0)

    @property
    def _reachable(self) -> Array:
        offsets = row_offsets(self._snapshots)
        return np.concatenate([cache._rows + offset for cache, offset in zip(self._caches, offsets, strict=False)])

    @property
    def _buckets(self) -> list[Bucket]:
        return list({_likeness(bucket): bucket for content in self._contents for bucket in content.buckets}.values())

    @cached_property
    def _row_buckets(self) -> Array:
        numbers = {_likeness(bucket): number for number, bucket in enumerate(self._buckets)}
        pieces = []
        for cache in self._caches:
            shared = np.array([numbers[_likeness(bucket)] for bucket in cache._buckets], np.int32)
            pieces.append(shared[cache._row_buckets])
        return np.concatenate(pieces)

    @property
    def _identity(self) -> dict[str, Any]:
        identities = [cache._identity for cache in self._caches]
        return {name: [identity[name] for identity in identities] for name in identities[0]} | {
            "weights": self._shares,
            "length": self._length,
        }

    def _draws(self, seed: int, epoch: int) -> Array:
        starts, stops = (quotas(self._shares, self._length * count) for count in (epoch, epoch + 1))
        pieces = [np.zeros(0, np.int64)]
        for number, offset in enumerate(row_offsets(self._snapshots)[:-1]):
            rows = self._caches[number]._draws(seed, epoch)
            if stops[number] > starts[number]:
                pieces.append(_laps(rows, starts[number], stops[number], (seed, "mix", number)) + offset)
        return np.concatenate(pieces)


def _likeness(bucket: Bucket) -> str:
    """Equal for buckets whose rows stack."""
    return repr((bucket.size, bucket.frames, sorted(bucket.present_shapes().items())))


def _laps(rows: Array, start: int, stop: int, key: tuple[object, ...]) -> Array:
    """Part of an endless series of passes over `rows`. Only a pass that is cut needs shuffling."""
    pieces, count = [], len(rows)
    for lap in range(start // count, -(-stop // count)):
        low, high = max(start - lap * count, 0), min(stop - lap * count, count)
        pieces.append(rows if high - low == count else rows[np.sort(permutation(count, *key, lap)[low:high])])
    return np.concatenate(pieces).astype(np.int64)
