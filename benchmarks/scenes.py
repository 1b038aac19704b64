"""Rendering scenes at 256x256: views a second on one core, a whole build on all cores, and its memory. Linux only."""

import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from harness import interleave, memory, scratch, timed

import prebake
from prebake.scenes import Scenes


def render(**options: object) -> None:
    for _ in Scenes(24, **options):
        pass


def one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before Embree starts its threads
    rivals = {kind: partial(render, kind=kind) for kind in ("room", "object")}
    for name, seconds in interleave(rivals | {"room, anti-aliased": partial(render, antialias=True)}, 3).items():
        rates = [96 / each for each in seconds]
        print(f"{name}: {statistics.median(rates):.1f} views a second on one core ({min(rates):.1f}-{max(rates):.1f})")


def build(cache: Path, count: int) -> None:
    seconds = timed(partial(prebake.build, Scenes(count), cache))
    print(f"a build of {count} rooms: {4 * count / seconds:.1f} views a second, peak {memory('VmHWM') >> 20} MiB")


if __name__ == "__main__":
    with scratch() as work:
        for job in (one_core, *(partial(build, work / str(count), count) for count in (50, 500))):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(job).result()
