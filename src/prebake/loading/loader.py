"""`prebake.Loader`: its options, its loops over epochs, and its saved state."""

import logging
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from prebake._devices import resolve_device
from prebake.errors import InputError, fraction, one_of, rank_within, whole_number
from prebake.loading import dropout
from prebake.loading.accelerate import AcceleratedLoop, check_accelerator
from prebake.loading.batch_sizes import BatchSize, sizes_by_bucket
from prebake.loading.batches import Combiner, Steps
from prebake.loading.cache import Readable
from prebake.loading.columns import Reading, chosen_names, packed_dtypes
from prebake.loading.labels import label_dropout_of
from prebake.loading.lightning import EpochFollower
from prebake.loading.order import LARGEST_BLOCK, Blocks, Epoch, step_counts
from prebake.loading.position import Cursor, Loop, position_in, state_of
from prebake.loading.prefetch import Mover, ReadAhead, prefetched, takes_threads
from prebake.store.format.schema import Column, Content
from prebake.store.format.snapshot import Snapshot
from prebake.store.storage.remote import RemoteStorage
from prebake.store.tensor import Array
from prebake.transforms.base import NO_POSTERIOR, Batch, BatchFunction, Roles, Transform

_log = logging.getLogger("prebake")
_EMPTY_EPOCHS = 1000  # after which a mix is taken never to fill a batch


class Loader:
    """Batches from a cache, the same for a given seed and global batch size at any number of ranks.

    Args:
        cache: From `prebake.open` or `prebake.mix`.
        batch_size: Rows for each rank, or a function that gives them for a bucket, by its `width`, `height`,
            `frames`, `pixels` (their product), `references` and `shapes`. It is called once for each.
        shuffle: True, False, or "blocks" for a remote cache that outgrows the local disk. Variants and dropout
            are drawn in any case.
        seed: Decides the order and every draw. Give all ranks the same.
        drop_last: Leave out each bucket's short last batch.
        caption_dropout: The chance that a row's text is replaced by the unconditional value.
        unconditional: "empty" (the empty caption's embedding), "zeros", or "auto" for the model's own, or for
            the trigger if the cache was built to keep it.
        transforms: Functions `(batch, random) -> batch`, applied in order on `device`.
        columns: Read only these. Metadata comes only when it is named here.
        device: Where batches are delivered. "cuda" and "auto" are this rank's own GPU.
        dtype: What encoders' floating-point outputs are cast to, after the transforms.
        preload: Hold all the tensors on `device`.
        rank: By default torch.distributed's, as is `world_size`.
        read: "mmap", "pread", or "auto" to map a cache that fits in memory.
        checksums: Check each entry the first time that it is read.
        prefetch: Batches made ahead, on threads. With 0, each is made when it is asked for.
        block_bytes: How much "blocks" shuffles together, and how far a remote cache is read ahead. By default a
            quarter of the cache's `local_bytes`, and at most 4 GiB.
        dropout_values: What a dropped row gets, by column: a number, one row's tensor, or None to leave it as it is.
            For text that a source supplied as tensors.
        accelerator: accelerate's `Accelerator`, which is then told where each epoch ends, so that gradient
            accumulation steps there. Its device is the default `device`.
        label_dropout: The chance that a row's `label` is replaced by the null class, `len(cache.classes)`. Rows with
            no label then always get that.
    """

    def __init__(
        self,
        cache: Readable,
        batch_size: BatchSize,
        *,
        shuffle: bool | Literal["blocks"] = True,
        seed: int = 0,
        drop_last: bool = False,
        caption_dropout: float = 0.0,
        unconditional: str = "auto",
        transforms: Sequence[BatchFunction] = (),
        columns: Sequence[str] | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        preload: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        read: str = "auto",
        checksums: bool = True,
        prefetch: int = 4,
        block_bytes: int | None = None,
        dropout_values: Mapping[str, torch.Tensor | float | None] | None = None,
        accelerator: Any = None,
        label_dropout: float = 0.0,
    ) -> None:
        if not isinstance(cache, Readable):
            raise InputError(f"Loader takes what prebake.open or prebake.mix returns, not {type(cache).__name__}.")
        cache._require_split()
        self.cache = cache
        self._epochs_under_way: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
        self.batch_size = batch_size if callable(batch_size) else whole_number("batch_size", batch_size)
        self._bucket_sizes = sizes_by_bucket(batch_size, cache._buckets) if callable(batch_size) else []
        self._shuffle = one_of("shuffle", shuffle, ["blocks"]) if isinstance(shuffle, str) else bool(shuffle)
        self._block_bytes = _block_bytes(block_bytes, cache._snapshots)
        self._seed = whole_number("seed", seed, 0)
        self._drop_last = bool(drop_last)
        self._dropout = fraction("caption_dropout", caption_dropout)
        self._unconditional = one_of("unconditional", unconditional, ("auto", "empty", "zeros"))
        self._accelerator = accelerator
        if accelerator is not None:
            check_accelerator(accelerator)
            if device is None:  # its bare "cuda" is torch's current GPU, where it puts the model
                device = torch.empty(0, device=accelerator.device).device
        self._device = None if device is None else resolve_device(device)
        self._given_ranks = (rank, world_size)
        _ranks(*self._given_ranks)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        if preload and not takes_threads(self._device):
            self._prefetch = 0  # all that is left to do is the device's work
        method = one_of("read", read, ("auto", "mmap", "pread"))
        names = chosen_names(cache._snapshots, columns)
        self._packed = packed_dtypes(cache._contents, names)
        reading = Reading(method, checksums, unconditional, packed=list(self._packed))
        self._combiner = Combiner(cache._snapshots, names, reading, cache._mixed)
        read_columns = self._combiner.columns
        flagged = "dropped" in (columns or ())
        values = dropout.replacements(cache._contents, names, unconditional, dropout_values)
        self._replacer = dropout.Replacer(values, read_columns) if values and self._dropout else None
        if self._dropout:
            dropout.check_replaceable(cache._contents, names, unconditional, values)
            dropout.warn_if_idle(cache._contents, names, unconditional, values, flagged)
        self._label_dropout = label_dropout_of(label_dropout, cache._content, names)
        captioned = "caption" in names and any(snapshot.content.captioned for snapshot in cache._snapshots)
        texts = any(column.textual for column in read_columns)
        self._reports_dropped = bool(self._dropout or captioned or texts or flagged)
        transforms = [transforms] if callable(transforms) else list(transforms)
        self._transforms = _bind_transforms(transforms, read_columns, cache._content)
        # A user's function may keep state, so it sees the batches in order and on one thread.
        self._threads = 2 if all(isinstance(transform, Transform) for transform in transforms) else 1
        self._casts = {name: cast for content in cache._contents for name, cast in _casts(dtype, content).items()}
        if preload and len(cache):
            self._combiner.preload(cache._reachable, self._device or torch.device("cpu"))
            if self._device is not None and self._device.type == "cuda":
                torch.cuda.synchronize(self._device)  # a loop may run under another stream than this
        if self._shuffle is True and "extents" in self._combiner.remote:
            _log.warning('The cache is larger than local_bytes, so each row costs requests. Try shuffle="blocks".')
        derived = self._shuffle == "blocks" and block_bytes is None and self._block_bytes < LARGEST_BLOCK
        if derived and _ranks(*self._given_ranks)[1] > 1:
            _log.warning("The order follows from local_bytes here. Give block_bytes, so that all ranks surely agree.")
        self._blocks = None
        if self._shuffle == "blocks" or self._combiner.remote:
            self._blocks = Blocks.of(cache._snapshots, cache._reachable, self._block_bytes)
        self._cursor = Cursor()
        self.batch_sampler = EpochFollower(self._cursor, self._length)
        self._continued: Loop | None = None
        self._grouped: tuple[int, list[Array]] | None = None
        self._warned_at: int | list[int] | None = None
        self._warned_of_rival = False
        self._closed = False
        cache._add_holder(self)
        if drop_last:
            len(self)  # warns now of buckets that can never fill a batch

    def __len__(self) -> int:
        """Batches for each rank in an epoch. For a mix with buckets, that varies a little by epoch."""
        return self._length(self._cursor.upcoming(self._length).epoch)

    def __iter__(self) -> Iterator[Batch]:
        """The next epoch or, after `load_state_dict`, the rest of the saved one."""
        # A generator, so that an iterator which is made but never used does not cost an epoch.
        self.cache._require_open()
        cursor = self._cursor
        loop = self._continued or cursor.begin(self._length, endless=False)
        self._continued = None
        try:
            while True:
                with closing(self._batches(loop.epoch, loop.batch)) as batches:
                    self._epochs_under_way.add(batches)
                    for batch in batches:
                        if self._closed:  # by another thread, while this batch was being made
                            break
                        cursor.count(loop)
                        yield batch
                        if loop.displaced:
                            break
                self.cache._require_open()  # closing it ends the batches early
                if not loop.displaced:
                    break
                cursor.rejoin(loop)
            cursor.finish(loop)
        finally:
            if not loop.endless:
                cursor.leave(loop)

    def _let_go(self) -> None:
        self._closed = True
        for batches in list(self._epochs_under_way):
            if not batches.gi_running:  # type: ignore[attr-defined]
                batches.close()
        vars(self).pop("_combiner", None)

    def _batches(self, number: int, first: int) -> Generator[Batch, None, None]:
        """Epoch `number`, from its batch `first`."""
        rank, world_size = _ranks(*self._given_ranks)
        epoch = self._epoch(number)
        mover = Mover(self._device, side_stream=self._prefetch > 0)
        with ExitStack() as stack:
            ahead = None
            if self._combiner.remote:
                ahead = ReadAhead(partial(self._combiner.expect, dropout=bool(self._dropout)), epoch, rank * 0.618 % 1)
                stack.callback(ahead.close)
            steps = Steps(
                combiner=self._combiner,
                epoch=epoch,
                seed=self._seed,
                rank=rank,
                world_size=world_size,
                dropout=self._dropout,
                replacer=self._replacer,
                reports_dropped=self._reports_dropped,
                label_dropout=self._label_dropout,
                transforms=self._transforms,
                packed=self._packed,
                casts=self._casts,
                device=self._device,
                mover=mover,
                read_ahead=ahead,
                threads=max(min(self._threads, self._prefetch), 1),
            )
            stack.callback(steps.close)
            remaining = range(first, len(epoch))
            made = stack.enter_context(closing(self._made(steps, remaining)))
            accelerated = None
            if self._accelerator is not None:
                accelerated = stack.enter_context(closing(AcceleratedLoop(self._accelerator)))
            for step, (batch, mark) in enumerate(made, first):
                if mark is not None:
                    mover.receive(batch, mark)
                if accelerated and step == remaining[-1]:
                    accelerated.reach_end()
                yield batch

    def _made(self, steps: Steps, remaining: range) -> Generator[tuple[Batch, Any], None, None]:
        if takes_threads(self._device) or not self._prefetch:
            return prefetched(steps.make, remaining, self._prefetch, self._threads)
        return self._finished_here(steps, remaining)

    def _finished_here(self, steps: Steps, remaining: range) -> Generator[tuple[Batch, None], None, None]:
        """Threads only read, and the caller's does the device's work."""
        with closing(prefetched(steps.read, remaining, self._prefetch, self._threads)) as batches:
            for step, batch in zip(remaining, batches, strict=True):
                yield steps.finish(batch, step), None

    def _epoch(self, number: int) -> Epoch:
        groups = self._groups(number)
        places, blocks = [], []
        if not self._shuffle and len(groups) > 1:
            places = self.cache._places(self._seed, number)
        if self._blocks and self._shuffle == "blocks":
            blocks = self._blocks.deal(groups, self._seed, number)
        return Epoch(
            groups=groups,
            places=places,
            sizes=self._group_sizes(groups),
            shuffle=bool(self._shuffle),
            drop_last=self._drop_last,
            seed=self._seed,
            number=number,
            blocks=blocks,
            windows=self._blocks.count if self._blocks else 1,
        )

    def forever(self) -> Iterator[Batch]:
        """Epoch after epoch, without end. If it is left, the next loop goes on from there."""
        self._require_batches()
        return self._forever()

    def _forever(self) -> Iterator[Batch]:
        loop = self._cursor.begin(self._length, endless=True)
        checked_size = None
        try:
            while True:
                if checked_size != self._global_size():  # the process group may have started since
                    checked_size = self._global_size()
                    self._require_batches()
                # Through __iter__, which a subclass may have wrapped.
                self._continued = loop
                yield from self
        finally:
            self._cursor.leave(loop)

    def _require_batches(self) -> None:
        # A mix draws afresh, so one epoch that fills no batch says little about the next.
        size = self._global_size()
        varies = self.cache._mixed and len(self.cache) >= np.min(size)
        if not len(self) and not (varies and any(map(self._length, range(_EMPTY_EPOCHS)))):
            raise InputError(
                f"The loader has no batches: no bucket of its {len(self.cache)} rows fills one of "
                f"{_as_range(size)}. Lower batch_size, or turn drop_last off."
            )

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop this epoch. A position just loaded within that epoch is kept."""
        self._cursor.set_epoch(whole_number("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """JSON-able, and the same on every rank. It counts batches consumed, not those prefetched."""
        position, rival = self._cursor.position, self._cursor.rival
        if rival is not None and not self._warned_of_rival:
            self._warned_of_rival = True
            _log.warning(
                "This state is at epoch %d, batch %d, but another loop on the loader is open at epoch %d, batch %d. "
                "Delete an iterator that you no longer need, or give it a Loader of its own.",
                position.epoch,
                position.batch,
                rival.epoch,
                rival.batch,
            )
        return state_of(position, self._settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The running loop, or else the next, goes on from the saved batch. The global batch size must be as it was."""
        position = position_in(state, self._settings(), self._length)
        if position.ended and position.batch < (length := self._length(position.epoch)):
            _log.warning(
                "The saved loop had been left after %d of its %d batches, so the next loop is the next epoch. "
                "To go on from that batch instead, call set_epoch(%d).",
                position.batch,
                length,
                position.epoch,
            )
        self._cursor.load(position)

    def _settings(self) -> dict[str, Any]:
        return {
            **self.cache._identity,
            "global_batch_size": self._global_size(),
            "seed": self._seed,
            "shuffle": self._shuffle,
            **({"block_bytes": self._block_bytes} if self._shuffle == "blocks" else {}),
            "drop_last": self._drop_last,
            "caption_dropout": self._dropout,
            "unconditional": self._unconditional,
            "label_dropout": self._label_dropout.chance if self._label_dropout else 0.0,
        }

    def _global_size(self) -> int | list[int]:
        """A list has one for each bucket, if they differ."""
        # Asked for each time, since frameworks start the process group after the loader is made.
        world_size = _ranks(*self._given_ranks)[1]
        if not callable(self.batch_size):
            return self.batch_size * world_size
        sizes = [size * world_size for size in self._bucket_sizes]
        return sizes if len(set(sizes)) > 1 else sizes[0]

    def _group_sizes(self, groups: Sequence[Array]) -> list[int]:
        size = self._global_size()
        if isinstance(size, int):
            return [size] * len(groups)
        return [size[self.cache._row_buckets[rows[0]]] for rows in groups]

    def _groups(self, epoch: int) -> list[Array]:
        key = epoch if self.cache._mixed else 0
        if self._grouped is None or self._grouped[0] != key:
            self._grouped = key, self.cache._groups(self._seed, epoch)
        return self._grouped[1]

    def _length(self, epoch: int) -> int:
        groups, size = self._groups(epoch), self._global_size()
        sizes = self._group_sizes(groups)
        small = [len(rows) for rows, full in zip(groups, sizes, strict=True) if len(rows) < full]
        if self._drop_last and small and self._warned_at != size:
            self._warned_at = size
            _log.warning(
                "drop_last leaves out %d row(s) in %d bucket(s) too small for a batch of %s.",
                sum(small),
                len(small),
                _as_range(size),
            )
        return sum(step_counts(groups, sizes, self._drop_last))


def _as_range(size: int | list[int]) -> str:
    return str(size) if isinstance(size, int) else f"{min(size)} to {max(size)}"


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
    if world_size is None:
        world_size = torch.distributed.get_world_size() if grouped else 1
    world_size = whole_number("world_size", world_size)
    if rank is None:
        if world_size > 1 and not grouped:
            raise InputError("world_size needs a rank too, since torch.distributed is not running.")
        rank = torch.distributed.get_rank() if world_size > 1 else 0
    return rank_within(rank, world_size)


def _block_bytes(given: int | None, snapshots: Sequence[Snapshot]) -> int:
    """The local copies must hold the last block, this one and the next, and what they share."""
    if given is not None:
        return whole_number("block_bytes", given)
    limits = [
        snapshot.storage.disk_cache.limit for snapshot in snapshots if isinstance(snapshot.storage, RemoteStorage)
    ]
    return min([LARGEST_BLOCK, *(max(limit // 4, 1) for limit in limits)])


def _bind_transforms(transforms: Sequence[Any], columns: Sequence[Column], content: Content) -> list[BatchFunction]:
    for transform in transforms:
        if not callable(transform) or isinstance(transform, type):
            raise InputError(
                f"A transform must be a function or an instance, such as SamplePosterior(), not {transform!r}."
            )
    roles = Roles({column.name: column.role for column in columns}, [column.name for column in columns if column.views])
    for record in content.encoders:
        if record.identity.get("posterior") == "none" and record.name in roles:
            roles[f"{record.name}_std"] = NO_POSTERIOR
    return [transform._bind(roles) if isinstance(transform, Transform) else transform for transform in transforms]


def _casts(dtype: Any, content: Content) -> dict[str, torch.dtype]:
    """What a source supplied, such as poses or depth, keeps its precision. Its pixels are fair game."""
    if dtype is None:
        return {}
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise InputError(f"dtype must be a floating-point torch dtype, such as torch.bfloat16, not {dtype!r}.")
    supplied = {record.name for record in content.encoders if record.kind == "supplied"}
    return {
        column.name: dtype for column in content.columns if column.encoder not in supplied or column.role != "tensor"
    }
