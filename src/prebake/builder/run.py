"""Encoding what is missing: decode ahead, run the models, write behind."""

import signal
import threading
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from prebake._progress import Progress
from prebake._threads import ahead
from prebake.builder.inputs import load
from prebake.builder.jobs import WINDOW, Job, ordered_jobs, passes
from prebake.builder.lane import Lane, Pending, default_batch
from prebake.builder.plan import Plan, Task
from prebake.builder.recipe import Recipe
from prebake.builder.rejections import check_rejections
from prebake.builder.sink import Sink
from prebake.builder.transfers import is_out_of_memory, release_memory
from prebake.encoders.base import Encode, Prepared
from prebake.encoders.supplied import SUPPLIED
from prebake.errors import EncoderError
from prebake.sources.base import Held
from prebake.store.storage import Storage
from prebake.store.tensor import Array
from prebake.store.writer import ShardWriter

# A build that is sure to fail goes on this far, so that one run names most of the bad files.
_PATIENCE = 100
_DECODED_BYTES = 2 << 30  # ahead of the models; one long clip can take hundreds of megabytes


def encode_missing(plan: Plan, storage: Storage, recipe: Recipe, device: torch.device) -> None:
    for tasks in passes(plan.tasks):
        missing = {task: slots for task in tasks if len(slots := plan.missing(task))}
        if missing:
            with _terminate_gently():
                _run_pass(plan, missing, storage, recipe, device)
            release_memory()
            plan.drop_rejected(missing)
            check_rejections(plan.scan, recipe.max_rejected, int(plan.alive.sum()))


def _run_pass(
    plan: Plan, missing: Mapping[Task, Array], storage: Storage, recipe: Recipe, device: torch.device
) -> None:
    writers = {
        task: ShardWriter(storage, each.name, each.fingerprint, each.about, recipe.shard_bytes)
        for task in missing
        for each in [task.encoder]
    }
    allowed = max(_PATIENCE, recipe.max_rejected * (len(plan.scan.rejected) + plan.alive.sum()))
    with ExitStack() as stack:
        encodes = {task: _open(task.encoder, stack, device) for task in missing}
        label = ", ".join(task.encoder.name for task in missing)
        progress = stack.enter_context(Progress(label, sum(map(len, missing.values()))))
        sink = stack.enter_context(Sink(list(writers.values())))
        lanes = {task: Lane(task, encodes[task], device, writers[task], sink, progress.advance) for task in missing}
        window = 0
        for job in stack.enter_context(closing(_loaded(plan, missing, recipe))):
            if job.row is None or job.row // WINDOW != window:
                window = (job.row or 0) // WINDOW
                for lane in lanes.values():
                    lane.flush()
            _feed(plan, job, lanes, recipe)
            if any(len(lane.rejected) > allowed for lane in lanes.values()):
                break
        for lane in lanes.values():
            lane.flush()
    for task, writer in writers.items():
        task.absorb(writer.sealed)


def _open(encoder: Prepared, stack: ExitStack, device: torch.device) -> Encode:
    try:
        return stack.enter_context(encoder.open())
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise EncoderError(f"{encoder.name} does not fit on {device}. Use bf16 or a larger device.") from error


def _loaded(plan: Plan, missing: Mapping[Task, Array], recipe: Recipe) -> Generator[Job, None, None]:
    jobs, work = ordered_jobs(plan, missing), partial(load, plan.survey)
    encoders, inputs = [task.encoder for task in missing], plan.survey.items[0].inputs
    reads = [read for encoder in encoders for read in encoder.reads if read.form != "caption"]
    scaled = any(frame.size != frame.placements[0].resized for frame in plan.survey.frames)
    if all(not (read.framed and scaled) and isinstance(inputs.get(read.input), Held) for read in reads):
        return (work(job) for job in jobs)  # nothing to decode, so threads would only slow it
    pixels = max((frame.pixels for frame in plan.survey.frames), default=1)
    batches = [recipe.batch_size or default_batch(each, pixels) for each in encoders if each.kind != SUPPLIED]
    return ahead(work, jobs, 2 * max(batches, default=1), max(2, _DECODED_BYTES // (3 * pixels * plan.slots.variants)))


def _feed(plan: Plan, job: Job, lanes: Mapping[Task, Lane], recipe: Recipe) -> None:
    id = None if job.row is None else plan.survey.items[job.row].id
    for want in job.wants:
        encoder = want.task.encoder
        if job.faults and (fault := next(filter(None, map(job.faults.get, encoder.reads)), None)):
            lanes[want.task].reject(id, want.key, *fault)
            continue
        pixels = plan.survey.frame(job.row).pixels if encoder.framed and job.row is not None else 1
        lanes[want.task].add(
            Pending(id, want.key, job.arguments(want)), recipe.batch_size or default_batch(encoder, pixels)
        )


@contextmanager
def _terminate_gently() -> Iterator[None]:
    """Make SIGTERM unwind as Ctrl-C does, so that finished work is sealed. The program's own handler wins."""
    ours = threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    if ours:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
