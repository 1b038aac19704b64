"""From a source and encoders to a plan, and telling the user what it is."""

import gc
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.filesize import decimal

from prebake.builder.explain import estimate_bytes, why_missing
from prebake.builder.frames import IS_VIDEO
from prebake.builder.losses import find_losses
from prebake.builder.plan import BEHAVIOURS, Plan
from prebake.builder.recipe import Recipe, check_names
from prebake.builder.rejections import check_rejections
from prebake.builder.report import Problem, Report, log_problems
from prebake.builder.splits import assign_splits
from prebake.builder.survey import take_survey
from prebake.encoders.base import ColumnSpec, PreparedEncoder
from prebake.encoders.simple import supplied
from prebake.errors import (
    CorruptCacheError,
    IncompleteCacheError,
    InputError,
    NotFoundError,
    counted,
    printable,
)
from prebake.media.limits import Unusable
from prebake.media.sizing import Framing
from prebake.sources.base import Promised, Scan, Source, VideoFile
from prebake.store.format.index import read_key_indexes
from prebake.store.format.shard import Shard
from prebake.store.format.snapshot import Snapshot, open_snapshot
from prebake.store.storage.base import MANIFEST, Storage
from prebake.store.storage.locks import despite_writers
from prebake.store.tensor import RawTensor

_NEVER = 1 << 30
_log = logging.getLogger("prebake")


@contextmanager
def full_collections_put_off() -> Iterator[None]:
    """Planning keeps millions of small objects, which a full collection walks in vain. Young garbage is still freed."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], _NEVER)
    try:
        yield
    finally:
        if thresholds[2] != _NEVER:  # or else a build on another thread will put them back
            gc.set_threshold(*thresholds)


def previous_snapshot(storage: Storage) -> Snapshot | None:
    def read() -> Snapshot:
        snapshot = open_snapshot(storage)
        snapshot.rows.table()
        return snapshot

    try:
        return despite_writers(read) if storage.exists(MANIFEST) else None
    except (NotFoundError, IncompleteCacheError):
        return None
    except CorruptCacheError:
        _log.warning("%s: the last snapshot is damaged. This build makes it anew.", printable(storage.label))
        return None


def scan_source(source: Source, scan: Scan, recipe: Recipe) -> list[PreparedEncoder]:
    """Fill `scan`. Returns the encoders that store the source's own tensors."""
    source._scan(scan)
    _log.info("%s: %s", printable(str(source)), counted(len(scan.items) + len(scan.rejected), "item"))
    for note in scan.notes:
        _log.info("  %s", printable(note))
    if not scan.items and not scan.rejected:
        log_problems("warning:", sorted(scan.warnings))
        raise InputError(f"{source} holds nothing to cache. Check the path, and the kinds of file in it.")
    if not scan.items:
        check_rejections(scan, recipe.max_rejected, 0)

    def row_bytes(name: str) -> int:
        first = scan.items[0].inputs.get(name)
        if isinstance(first, Promised):
            return first.size
        with suppress(OSError, Unusable):
            return len(content.data) if first and isinstance(content := first.load(), RawTensor) else 0
        return 0

    # One batch size for all, or an interrupted build would hold rows that lack only their smallest tensor.
    sizes = {name: row_bytes(name) for name in scan.stored}
    batch = min(4 if scan.views else 1024, max(1, (4 << 20) // (sum(sizes.values()) or 1 << 17)))
    return [
        supplied(
            name,
            ColumnSpec(role, views=bool(scan.views) and name not in scan.viewless),
            sizes[name],
            batch,
            scan.imported,
        )
        for name, role in scan.stored.items()
    ]


def make_plan(
    scan: Scan, encoders: Sequence[PreparedEncoder], framing: Framing | None, recipe: Recipe, storage: Storage
) -> Plan:
    if not encoders:
        raise InputError("Nothing to encode. Name an encoder: --model, --vae, --text, --features or --pixels.")
    names = [each.column(field) for each in encoders for field in each.traits]
    check_names(names + ["label"] * bool(scan.classes))
    if framing and not framing.clips:
        _leave_out_videos(scan)
    survey = take_survey(scan, encoders, framing)
    check_rejections(scan, recipe.max_rejected, len(survey.items))
    shards: dict[str, Shard | None] = {}
    fingerprints = {encoder.fingerprint for encoder in encoders}
    fingerprints |= {each.behaving(n).fingerprint for each in encoders if each.models for n in range(BEHAVIOURS)}
    catalogs, unreadable = read_key_indexes(storage, fingerprints, shards)
    scan.warnings += [
        (path, "this shard is damaged and not used. `prebake verify --repair` saves its good entries")
        for path in unreadable
    ]
    scan.warnings += [(encoder.name, warning) for encoder in encoders for warning in encoder.warnings]
    return Plan(scan, survey, encoders, catalogs, recipe.rehash, shards)


def check_plan(plan: Plan, recipe: Recipe) -> None:
    """Fail now, and not after hours, if too much is rejected or no training rows are left."""
    check_rejections(plan.scan, recipe.max_rejected, int(plan.alive.sum()))
    assign_splits(plan, recipe.val, recipe.seed)


def _leave_out_videos(scan: Scan) -> None:
    """Phones keep a short video beside many a photo, which should not count as half the items rejected."""
    videos = [item.id for item in scan.items if type(item.inputs.get("image")) is VideoFile]
    if len(videos) == len(scan.items):
        raise InputError(f"{printable(videos[0])}: {IS_VIDEO}.")
    if videos:
        scan.warnings += [(id, f"ignored: {IS_VIDEO}") for id in videos]
        scan.items = [item for item in scan.items if type(item.inputs.get("image")) is not VideoFile]


def announce(plan: Plan, storage: Storage, previous: Snapshot | None, findings: list[Problem]) -> Report:
    """Log the plan, and return the report of a build that went just so. Its warnings are those that were logged."""
    encoded, reused, reasons, total = {}, {}, {}, 0
    for task in plan.tasks:
        name, missing = task.encoder.name, plan.missing(task)
        encoded[name], reused[name] = len(missing), plan.present(task)
        reasons[name] = why_missing(plan, task, missing, previous)
        total += (size := estimate_bytes(plan, task, missing))
        why = ", ".join(
            f"{count:,} {reason}" if len(reasons[name]) > 1 else reason for reason, count in reasons[name].items()
        )
        work = f"{len(missing):,} to encode ({why})" if len(missing) else "nothing to encode"
        details = [f"about {decimal(size)}"] * bool(size) + [f"{reused[name]:,} reused"] * bool(reused[name])
        precision = task.encoder.settings.get("precision")
        _log.info("%s%s: %s", name, f" ({precision})" if precision else "", ", ".join([work, *details]))
    with suppress(OSError, StopIteration):
        disk = next(each for each in ((storage.root, *storage.root.parents) if storage.root else ()) if each.exists())
        if total > (free := shutil.disk_usage(disk).free):
            _log.warning("This needs about %s, and the disk has %s free.", decimal(total), decimal(free))
    rows, warnings = int(plan.alive.sum()), findings + find_losses(plan, previous).warnings
    log_problems("warning:", warnings)
    return Report(
        rows=rows,
        encoded=encoded,
        reused=reused,
        rejected=[],
        warnings=warnings,
        found=rows + len(plan.scan.rejected),
        splits={},
        reasons=reasons,
        estimated_bytes=total,
        snapshot=None,
        committed=False,
    )
