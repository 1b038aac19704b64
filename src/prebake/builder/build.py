"""`prebake.build`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from prebake._devices import resolve_device
from prebake.builder.plan import Plan
from prebake.builder.planning import announce, collector_paused, make_plan, previous_snapshot, scan_source
from prebake.builder.publish import publish
from prebake.builder.recipe import Recipe, check_names, flat_encoders
from prebake.builder.report import Report, log_problems
from prebake.builder.run import encode_missing
from prebake.builder.splits import assign_splits, split_warnings
from prebake.encoders.base import Encoder, Setup
from prebake.encoders.optional import IfPresent
from prebake.encoders.pixels import Pixels
from prebake.media.clips import Clips
from prebake.media.sizing import Buckets
from prebake.sources.base import Scan, Source
from prebake.sources.detect import as_source
from prebake.store.destination import check_destination, claim, is_cache, recorded_precisions
from prebake.store.hints import relative_hints
from prebake.store.memo import Memo
from prebake.store.schema import SPLITS
from prebake.store.snapshot import Snapshot
from prebake.store.storage import PathLike, Storage
from prebake.store.tensor import Array
from prebake.store.writer import SHARD_BYTES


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
    device: str | torch.device = "auto",
    batch_size: int | None = None,
    dry_run: bool = False,
    rehash: bool = False,
    max_rejected: float = 0.25,
    background: str | tuple[int, int, int] = "white",
    shard_bytes: int = SHARD_BYTES,
) -> Report:
    """Bring `cache` up to date with `source`, encoding only what it lacks.

    Args:
        source: A path, whose layout is detected, or one of `prebake.sources`.
        cache: A folder that is new, empty or a cache already.
        encoders: What to store, from `prebake.encoders`.
        size: A side or (width, height) to scale and crop to, `Buckets`, "auto" for the model's own size,
            or None to keep the pictures' one size.
        clips: How videos become rows. A video model has its own default; otherwise videos are left out.
        flip: Also encode each picture's mirror image, as a variant.
        crops: Above 1, that many seeded random crops as variants, in place of the centre.
        val: The fraction, or the number, of training rows that become the validation split.
        seed: Decides the split and the random crops.
        device: Where models run.
        batch_size: For every encoder, in place of its own choice. It is halved when memory runs out.
        dry_run: Report the plan, and write nothing.
        rehash: Read every file again whatever its times say, and try rejected ones again.
        max_rejected: The share of items that may be rejected before the build fails.
        background: What shows through a transparent picture.
        shard_bytes: The size at which a shard is sealed.
    """
    recipe = Recipe(size, flip, crops, val, seed, batch_size, rehash, max_rejected, shard_bytes, background, clips)
    origin, storage, wanted = as_source(source), Storage(cache), flat_encoders(encoders)
    check_names(encoder.name for encoder in wanted)
    target = resolve_device(device)
    check_destination(storage)
    with ExitStack() as stack:
        # A new cache is made only once its plan stands, so that a mistyped command leaves nothing behind.
        if locked := not dry_run and is_cache(storage):
            stack.enter_context(storage.lock())
        previous = previous_snapshot(storage)
        with collector_paused():
            scan = Scan(Memo() if rehash else Memo.load(storage), storage.root)
            stack.enter_context(scan.resources)
            prepared = scan_source(origin, scan, recipe)
        setup = Setup(target, scan.memo, _precisions(storage, previous))
        wanted = _applicable(wanted, scan)
        prepared = [encoder._prepare(setup) for encoder in wanted] + prepared
        if scan.views:
            prepared = recipe.for_views(prepared, scan.views)
        framing = recipe.framing(prepared)
        with collector_paused():
            plan = make_plan(scan, prepared, framing, recipe, storage)
            if not dry_run and not locked:
                stack.enter_context(storage.lock())
                if is_cache(storage):  # another first build got here before this one
                    previous = previous_snapshot(storage)
                    plan.refresh(storage)
            report = announce(plan, storage, previous)
        if not dry_run:
            precisions = {each.name: each.settings["precision"] for each in prepared if "precision" in each.settings}
            places = {"": scan.root} | {each.name: each.folder for each in prepared}
            claim(storage, precisions, relative_hints(storage, places))
            scan.memo.save(storage)
            encode_missing(plan, storage, recipe, target)
        with collector_paused():
            splits = assign_splits(plan, recipe.val, recipe.seed)
            report = _conclude(report, plan, splits, recipe, previous)
            if dry_run:
                return report
            snapshot = publish(plan, splits, recipe.describe(framing), report.warnings, storage, previous)
        encoded = {task.encoder.name: task.encoded for task in plan.tasks}
        return replace(report, encoded=encoded, snapshot=snapshot, committed=True)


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
    scan = plan.scan
    warnings = scan.warnings + [note for task in plan.tasks for note in plan.notes(task)]
    warnings += split_warnings(plan, splits, recipe.val, previous)
    old = previous.content.classes if previous else []
    if scan.classes and scan.classes[: len(old)] != old:
        warnings.append(("label", "the classes are numbered differently from the last build's"))
    rejected, gone = sorted(scan.rejected), {id for id, _ in scan.rejected}
    warnings = sorted({pair for pair in warnings if pair[0] not in gone})
    log_problems("rejected", rejected)
    log_problems("warning:", warnings)
    counts = np.bincount(splits[plan.alive], minlength=len(SPLITS)).tolist()
    sizes = dict(zip(SPLITS, counts, strict=True))
    return replace(report, rows=sum(counts), rejected=rejected, warnings=warnings, splits=sizes)
