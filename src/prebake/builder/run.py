"""Encoding what is missing: decode ahead, run the models, write behind."""

import math
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from prebake._progress import Progress
from prebake._threads import ahead_within
from prebake.builder.inputs import load
from prebake.builder.jobs import WINDOW, Job, ordered_jobs
from prebake.builder.lane import BATCH_BYTES, Lane, Pending, default_batch
from prebake.builder.plan import Plan, Task
from prebake.builder.recipe import Recipe
from prebake.builder.sink import Sink
from prebake.builder.transfers import on_device
from prebake.encoders.base import Encode
from prebake.encoders.simple import SUPPLIED
from prebake.sources.base import Held
from prebake.store.format.writer import ShardWriter
from prebake.store.storage.base import Storage
from prebake.store.tensor import Array

_DECODED_BYTES = 128 << 20  # ahead of the models


def pass_progress(missing: Mapping[Task, Array]) -> Progress:
    return Progress(", ".join(task.encoder.name for task in missing), sum(map(len, missing.values())))


def run_pass(
    plan: Plan,
    missing: Mapping[Task, Array],
    encodes: Mapping[Task, Encode],
    storage: Storage,
    recipe: Recipe,
    device: torch.device,
    allowed: float,
    advance: Callable[[int], None],
) -> set[str]:
    """Returns the rows that were rejected. It stops early once there are over `allowed`."""
    writers = {
        task: ShardWriter(storage, each.name, each.fingerprint, each.about, recipe.shard_bytes)
        for task in missing
        for each in [task.encoder]
    }
    with ExitStack() as stack:
        stack.enter_context(on_device(device))
        sink = stack.enter_context(Sink(list(writers.values())))
        lanes = {task: Lane(task, encodes[task], writers[task], sink, advance) for task in missing}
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
    return {id for lane in lanes.values() for id in lane.rejected}


def _loaded(plan: Plan, missing: Mapping[Task, Array], recipe: Recipe) -> Generator[Job, None, None]:
    jobs, work = ordered_jobs(plan, missing), partial(load, plan.survey)
    encoders, inputs = [task.encoder for task in missing], plan.survey.items[0].inputs
    reads = [read for encoder in encoders for read in encoder.reads if read.form != "caption"]
    scaled = any(frame.size != frame.placements[0].resized for frame in plan.survey.frames)
    if all(not (read.framed and scaled) and isinstance(inputs.get(read.input), Held) for read in reads):
        return (work(job) for job in jobs)  # nothing to decode, so threads would only slow it
    pixels = max((frame.pixels for frame in plan.survey.frames), default=1)
    batches = [recipe.batch_size or default_batch(each, pixels) for each in encoders if each.kind != SUPPLIED]
    return ahead_within(work, jobs, 2 * max(batches, default=1), _DECODED_BYTES, lambda job: job.nbytes)


def _feed(plan: Plan, job: Job, lanes: Mapping[Task, Lane], recipe: Recipe) -> None:
    id = None if job.row is None else plan.survey.items[job.row].id
    for want in job.wants:
        encoder = want.task.encoder
        if job.faults and (fault := next(filter(None, map(job.faults.get, encoder.reads)), None)):
            lanes[want.task].reject(id, want.key, *fault)
            continue
        pixels = plan.survey.frame(job.row).pixels if encoder.framed and job.row is not None else 1
        note = next(filter(None, map(job.notes.get, encoder.reads)), "") if job.notes else ""
        pending = Pending(id, want.key, job.arguments(want), job.row or 0, note)
        if recipe.batch_size:
            lanes[want.task].add(pending, recipe.batch_size, math.inf)
        else:
            lanes[want.task].add(pending, default_batch(encoder, pixels), BATCH_BYTES)


@contextmanager
def terminate_gently() -> Iterator[None]:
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
