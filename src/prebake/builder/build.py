"""`prebake.build`: rows, plan, encode, commit."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from prebake._processes import terminate_gently
from prebake.builder.behaviour import Behaviours, as_last_time
from prebake.builder.changes import Changes, last_snapshot
from prebake.builder.commit import commit
from prebake.builder.destination import Destination
from prebake.builder.executors import make_executor
from prebake.builder.executors.base import Executor
from prebake.builder.hashing import Hasher, hash_together, may_hold_cut_jpegs
from prebake.builder.metadata import Metadata
from prebake.builder.plan import Plan
from prebake.builder.recipe import Options, Recipe, check_names, flat_encoders, settle_encoders, settle_sizes
from prebake.builder.report import Report, check_rejections
from prebake.builder.request import describe_request
from prebake.builder.review import Review
from prebake.builder.row_making import list_items, make_rows, wanted_inputs
from prebake.builder.rows import Rows
from prebake.builder.seats import Seat, find_seat
from prebake.builder.splits import assign_splits
from prebake.builder.stored_rows import StoredMetadata, StoredRows
from prebake.builder.summary import Summary
from prebake.builder.team import Team
from prebake.encoders.base import Encoder, PreparedEncoder
from prebake.encoders.simple import states_meaning
from prebake.media.caption_rules import CaptionRules
from prebake.media.clips import Clips
from prebake.media.sizing import Buckets
from prebake.sources.base import References, Scan, Source
from prebake.sources.detect import as_source
from prebake.store.format.request import Request
from prebake.store.format.writer import SHARD_BYTES
from prebake.store.memo import reference_hint
from prebake.store.storage.base import PathLike, Storage
from prebake.store.storage.locate import storage_at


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
    reference_size: Literal["auto", "target", "own"] | int = "auto",
    caption_rules: CaptionRules | None = None,
    prompts: Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    caption_fixes: PathLike | Sequence[PathLike] = (),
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
            torch.distributed, torchrun, srun or a Slurm job array.
        wait: Whether one of several builders stays until the commit, or leaves the rest to the others.
        storage_options: For the fsspec file system of the cache's URL.
        reference_size: "auto" sizes references by the model's own rule, "target" crops them to their row's bucket,
            "own" leaves them unscaled, and a side gives each the bucket of its own shape at that side.
        caption_rules: A prefix and a suffix, and seeded variants of each caption.
        prompts: Texts to encode for validation, which `Cache.prompts` gives.
        exclude: Items to leave out: ids, folders, or patterns such as "drafts/*".
        caption_fixes: Tables of names and captions, which replace the captions of the items that they name.
    """
    options = Options(
        size=size,
        flip=flip,
        crops=crops,
        val=val,
        seed=seed,
        batch_size=batch_size,
        rehash=rehash,
        max_rejected=max_rejected,
        shard_bytes=shard_bytes,
        background=background,
        clips=clips,
        reference_size=reference_size,
        caption_rules=caption_rules,
        prompts=prompts,
        exclude=exclude,
        caption_fixes=caption_fixes,
    )
    origin, storage = as_source(source), storage_at(cache, storage_options)
    run = Run(device, executor, workers, rank, world_size, wait, dry_run)
    return run_build(origin, storage, flat_encoders(encoders), options, run)


@dataclass(frozen=True)
class Run:
    """The arguments of `build` that say where and whether the work is done."""

    device: str | torch.device | Sequence[str | torch.device] = "auto"
    executor: str = "local"
    workers: int | None = None
    rank: int | None = None
    world_size: int | None = None
    wait: bool = True
    dry_run: bool = False


def run_build(
    origin: Source | StoredRows,
    storage: Storage,
    wanted: Sequence[Encoder],
    options: Options,
    run: Run,
    review: Review | None = None,
) -> Report:
    check_names(encoder.name for encoder in wanted)
    runner, seat = make_executor(run.executor, run.device, run.workers), find_seat(run.rank, run.world_size)
    destination = Destination(storage, lone=seat.world_size == 1, dry_run=run.dry_run, rehash=options.rehash)
    # In this order, since the workers must end before the lock is let go.
    with terminate_gently(), destination, closing(runner), ExitStack() as resources:
        scan = Scan(destination.memo, storage.root, runner.cores, resources, wants_clips=options.clips is not None)
        scan.checks_jpegs = may_hold_cut_jpegs(storage, destination.memo)
        scan.keeps_masks = any(map(states_meaning, wanted))
        scan.has_size = options.has_size
        scan.references = max((encoder._references for encoder in wanted), default=References.NONE)
        context = _Context(options, destination, runner, seat, scan, run.dry_run)
        if review:
            review.begin(destination.last)
        if isinstance(origin, StoredRows):
            rows, recipe, prepared = _take_rows(context, origin, wanted)
        else:
            rows, recipe, prepared = _find_rows(context, origin, wanted)
        metadata = Metadata(rows, scan) if rows.stored is None else StoredMetadata(rows.metadata_names)
        request = describe_request(origin, recipe, scan.exclude, prepared)
        plan, summary = _make_plan(context, rows, prepared, review)
        if run.dry_run:
            return summary.conclude().report
        begin = partial(_begin, context, recipe, plan)
        finish = partial(_commit, context, recipe, plan, metadata, summary, request)
        if seat.world_size > 1:
            snapshot = Team(plan, storage, options, runner, seat, run.wait).work(begin, finish)
        else:
            begin()
            runner.encode(plan)
            snapshot = finish()
        encoded = {own.encoder.name: own.encoded for own in plan.encoders}
        return replace(summary.conclude().report, encoded=encoded, snapshot=snapshot, committed=snapshot is not None)


@dataclass(frozen=True)
class _Context:
    """What every step needs."""

    options: Options
    destination: Destination
    executor: Executor
    seat: Seat
    scan: Scan
    dry_run: bool


def _find_rows(
    context: _Context, source: Source, wanted: Sequence[Encoder]
) -> tuple[Rows, Recipe, list[PreparedEncoder]]:
    """List the items, settle the encoders, hash the inputs and place the crops."""
    options, scan, executor, seat = context.options, context.scan, context.executor, context.seat
    items = list_items(source, scan, options)
    precisions = context.destination.precisions()
    recipe, encoders = settle_encoders(options, wanted, items, scan, precisions, executor.device, executor.native_bf16)
    recipe = settle_sizes(recipe, encoders, items, scan)
    executor.bind(recipe, context.destination.storage)
    names, cores = list(wanted_inputs(items, encoders)), executor.hashing_cores()
    if seat.world_size > 1 and not context.dry_run:
        hash_together(items, names, scan.memo, cores, seat.rank, seat.world_size, scan.checks_jpegs)
    # Contents are kept only for decoding in this process.
    keeps = not context.dry_run and seat.world_size == 1 and executor.decodes_here
    hasher = Hasher(scan.memo, cores, items.count * len(names), keeps, scan.checks_jpegs)
    rows = make_rows(items, encoders, options, recipe.resolutions, scan, hasher)
    check_rejections(scan.rejected, options.max_rejected, rows.pictures)
    return rows, recipe, encoders


def _take_rows(
    context: _Context, stored: StoredRows, wanted: Sequence[Encoder]
) -> tuple[Rows, Recipe, list[PreparedEncoder]]:
    """Settle the encoders for a snapshot's own rows."""
    options, scan, executor = context.options, context.scan, context.executor
    items, precisions = stored.items(scan), context.destination.precisions()
    recipe, encoders = settle_encoders(options, wanted, items, scan, precisions, executor.device, executor.native_bf16)
    wanted_inputs(items, encoders)
    recipe = replace(recipe, description=stored.description(options, encoders, scan))
    executor.bind(recipe, context.destination.storage)
    return stored.rows(encoders, options, scan), recipe, encoders


def _make_plan(
    context: _Context, rows: Rows, encoders: Sequence[PreparedEncoder], review: Review | None
) -> tuple[Plan, Summary]:
    """Find what is missing, make sure of what is not, and tell the user."""
    options, destination, storage = context.options, context.destination, context.destination.storage
    encoders = [as_last_time(encoder, destination.last) for encoder in encoders]
    plan = Plan(rows, encoders, storage, context.scan, retry=options.rehash, prompts=options.prompts)
    behaviours = Behaviours(plan, storage, options, context.executor, context.dry_run)
    findings = behaviours.settle()
    # These fail now, and not after hours.
    check_rejections(plan.rejected, options.max_rejected, plan.living)
    assign_splits(plan, options.val, options.seed)
    if destination.lock():
        plan.refresh()
        findings = behaviours.settle()
    changes = Changes(plan, destination.last)
    if review:
        review.check(plan, changes)
    summary = Summary(plan, changes, options, findings)
    summary.announce(storage)
    return plan, summary


def _begin(context: _Context, recipe: Recipe, plan: Plan) -> None:
    places = {"": context.scan.root} | {own.encoder.name: own.encoder.folder for own in plan.encoders}
    places |= {reference_hint(number): place for number, place in enumerate(context.scan.reference_places)}
    context.destination.begin(recipe.precisions, places)


def _commit(
    context: _Context, recipe: Recipe, plan: Plan, metadata: Metadata, summary: Summary, request: Request
) -> str:
    """Under the lock. Returns the snapshot."""
    destination, storage = context.destination, context.destination.storage
    check_rejections(plan.rejected, context.options.max_rejected, plan.living)
    _, splits, problems = summary.conclude()
    last = destination.last if context.seat.world_size == 1 else last_snapshot(storage)
    destination.memo.save()
    previous = last.snapshot if last else None
    return commit(plan, metadata, splits, dict(recipe.description), problems, storage, previous, request)
