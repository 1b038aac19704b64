"""`prebake.build`."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from prebake.builder.behaviour import Behaviours, as_last_time
from prebake.builder.blueprint import Blueprint
from prebake.builder.executors import make_executor
from prebake.builder.executors.base import Executor
from prebake.builder.losses import find_losses
from prebake.builder.passes import encode_missing
from prebake.builder.plan import Plan
from prebake.builder.planning import (
    announce,
    check_plan,
    full_collections_put_off,
    make_plan,
    previous_snapshot,
    scan_source,
)
from prebake.builder.publish import publish
from prebake.builder.recipe import Recipe, check_names, flat_encoders
from prebake.builder.rejections import check_rejections
from prebake.builder.report import Report, log_problems
from prebake.builder.shares import find_seat
from prebake.builder.splits import assign_splits, split_warnings
from prebake.builder.team import Team
from prebake.encoders.base import Encoder, PreparedEncoder
from prebake.encoders.simple import IfPresent, Pixels
from prebake.media.clips import Clips
from prebake.media.sizing import Buckets
from prebake.sources.base import Scan, Source
from prebake.sources.dataset import Dataset
from prebake.sources.detect import as_source
from prebake.store.destination import check_destination, claim, recorded_precisions
from prebake.store.format.recognition import is_cache
from prebake.store.format.schema import SPLITS
from prebake.store.format.snapshot import Snapshot
from prebake.store.format.writer import SHARD_BYTES
from prebake.store.memo import Memo, relative_hints
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at
from prebake.store.storage.locks import alone
from prebake.store.tensor import Array


def build(
    source: Source | PathLike,
    cache: PathLike,
    *,
    encoders: Encoder | Sequence[Encoder | Sequence[Encoder]] = (),
    size: int | tuple[int, int] | Buckets | Literal["auto"] | None = None,
    clips: Clips | None = None,
    flip: bool = False,
    crops: int = 1,
    val: float = 0,
    seed: int = 0,
    device: str | torch.device | Sequence[str | torch.device] = "auto",
    batch_size: int | None = None,
    executor: Literal["local", "ray"] = "local",
    dry_run: bool = False,
    rehash: bool = False,
    max_rejected: float = 0.25,
    background: str | tuple[int, int, int] = "white",
    shard_bytes: int = SHARD_BYTES,
    workers: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    wait: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Bring `cache` up to date with `source`, encoding only what it lacks.

    Args:
        source: A path or URL, whose layout is detected, or one of `prebake.sources`.
        cache: A folder or URL that is new, empty or a cache already.
        encoders: What to store, from `prebake.encoders`.
        size: A side or (width, height) to scale and crop to, `Buckets`, "auto" for the model's own size,
            or None to keep the pictures' one size.
        clips: How videos become rows. A video model has its own default; otherwise videos are left out.
        flip: Also encode each picture's mirror image, as a variant.
        crops: Above 1, that many seeded random crops as variants, in place of the centre.
        val: The fraction, or the number, of training rows that become the validation split.
        seed: Decides the split and the random crops.
        device: Where models run. Several, such as "cuda:0,cuda:1" or "all", get a worker process each.
        batch_size: For every encoder, in place of its own choice. It is halved when memory runs out.
        executor: "ray" encodes on the running Ray, the cluster at RAY_ADDRESS, or else a local Ray.
        dry_run: Report the plan, and write nothing.
        rehash: Read every file again whatever its times say, and try rejected ones again.
        max_rejected: The share of items that may be rejected before the build fails.
        background: What shows through a transparent picture.
        shard_bytes: The size at which a shard is sealed.
        workers: How many processes or Ray actors encode. By default one for each device.
        rank: This builder's number among `world_size` that share the work. Both default to those of
            torch.distributed, torchrun or a Slurm job array.
        wait: Whether one of several builders stays until the commit, or leaves when its share is done.
        storage_options: For the fsspec file system of the cache's URL.
    """
    recipe = Recipe(size, flip, crops, val, seed, batch_size, rehash, max_rejected, shard_bytes, background, clips)
    origin, storage, wanted = as_source(source), storage_at(cache, storage_options), flat_encoders(encoders)
    check_names(encoder.name for encoder in wanted)
    runner, seat = make_executor(executor, device, workers), find_seat(rank, world_size)
    check_destination(storage)
    with ExitStack() as stack:
        # A new cache is made only once its plan stands, so that a mistyped command leaves nothing behind.
        lone = seat.world_size == 1 and not dry_run
        if locked := lone and is_cache(storage):
            stack.enter_context(alone(storage))
        previous = previous_snapshot(storage)
        scan = Scan(Memo() if rehash else Memo.load(storage), storage.root)
        stack.enter_context(scan.resources)
        stack.enter_context(closing(runner))
        prepared = _prepare(origin, wanted, scan, recipe, storage, previous, runner)
        framing = recipe.framing(prepared)
        with full_collections_put_off():
            plan = make_plan(scan, [as_last_time(each, previous) for each in prepared], framing, recipe, storage)
        behaviours = Behaviours(plan, storage, recipe, runner, dry_run)
        findings = behaviours.settle()
        check_plan(plan, recipe)
        if lone and not locked:
            stack.enter_context(alone(storage))
            stack.enter_context(closing(runner))  # its workers must end before the lock is let go
            if is_cache(storage):  # another first build got here before this one
                previous = previous_snapshot(storage)
                plan.refresh(storage)
                findings = behaviours.settle()
        scan.warnings += findings
        report = announce(plan, storage, previous, findings)

        def begin() -> None:
            places = {"": scan.root} | {each.name: each.folder for each in prepared}
            claim(storage, _settled(prepared), relative_hints(storage, places))
            if not seat.rank:
                scan.memo.save(storage)

        @functools.cache
        def conclude() -> tuple[Report, Array]:
            splits = assign_splits(plan, recipe.val, recipe.seed)
            return _conclude(report, plan, splits, recipe, previous), splits

        def commit() -> str:
            check_rejections(scan, recipe.max_rejected, int(plan.alive.sum()))
            with full_collections_put_off():
                final, splits = conclude()
                last = previous if lone else previous_snapshot(storage)
                return publish(plan, splits, recipe.describe(framing), final.warnings, storage, last)

        if dry_run:
            return conclude()[0]
        if lone:
            begin()
            encode_missing(plan, runner, recipe.max_rejected)
        snapshot = commit() if lone else Team(plan, storage, recipe, runner, seat).work(begin, commit, wait)
        encoded = {task.encoder.name: task.encoded for task in plan.tasks}
        return replace(conclude()[0], encoded=encoded, snapshot=snapshot, committed=snapshot is not None)


def _prepare(
    source: Source,
    wanted: list[Encoder],
    scan: Scan,
    recipe: Recipe,
    storage: Storage,
    previous: Snapshot | None,
    runner: Executor,
) -> list[PreparedEncoder]:
    """Scan the source and settle the encoders, which `runner` is then told of."""
    with nullcontext() if isinstance(source, Dataset) else full_collections_put_off():
        supplied = scan_source(source, scan, recipe)
    precisions = _precisions(storage, previous)
    blueprint = Blueprint(_applicable(wanted, scan), supplied, scan.views, recipe, precisions, scan.memo.branch())
    prepared = blueprint.prepare(runner.device, runner.native_bf16)
    runner.bind(replace(blueprint, precisions=_settled(prepared), memo=scan.memo.merge(blueprint.memo)), storage)
    return prepared


def _settled(encoders: Sequence[PreparedEncoder]) -> dict[str, str]:
    return {each.name: each.settings["precision"] for each in encoders if "precision" in each.settings}


def _applicable(wanted: list[Encoder], scan: Scan) -> list[Encoder]:
    kept = [
        each
        for each in wanted
        if not isinstance(each, IfPresent) or any(each.input in item.inputs for item in scan.items)
    ]
    return kept or [Pixels()] * scan.pixels_by_default


def _precisions(storage: Storage, previous: Snapshot | None) -> dict[str, str]:
    records = previous.content.encoders if previous else []
    built = {each.name: each.identity["precision"] for each in records if "precision" in each.identity}
    return recorded_precisions(storage) | built


def _conclude(report: Report, plan: Plan, splits: Array, recipe: Recipe, previous: Snapshot | None) -> Report:
    scan, losses = plan.scan, find_losses(plan, previous)
    warnings = scan.warnings + losses.warnings + [note for task in plan.tasks for note in plan.notes(task)]
    warnings += split_warnings(plan, splits, recipe.val, previous)
    old = previous.content.classes if previous else []
    if scan.classes and scan.classes[: len(old)] != old:
        warnings.append(("label", "the classes are numbered differently from the last build's"))
    rejected, gone = sorted(scan.rejected), {id for id, _ in scan.rejected}
    warnings = sorted({pair for pair in warnings if pair[0] not in gone})
    log_problems("rejected", rejected)
    log_problems("warning:", [warning for warning in warnings if warning not in report.warnings])
    counts = np.bincount(splits[plan.alive], minlength=len(SPLITS)).tolist()
    sizes = dict(zip(SPLITS, counts, strict=True))
    return replace(
        report,
        rows=sum(counts),
        rejected=rejected,
        warnings=warnings,
        splits=sizes,
        dropped_columns=losses.columns,
        removed_rows=losses.rows,
    )
