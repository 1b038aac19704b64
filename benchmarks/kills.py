"""Real kill -9s of builds, collections and repairs, at seeded random moments. POSIX only.

After each kill the last snapshot must read as it should, and a rerun must give what an undisturbed run gives.
"""

import argparse
import logging
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import scratch

import prebake
from prebake.maintenance.gc import collect
from prebake.maintenance.repair import verify


def build(cache: Path, first: int) -> prebake.Report:
    values = torch.arange(first, first + 300)[:, None].repeat(1, 512)
    return prebake.build(prebake.sources.Tensors({"x": values}), cache, shard_bytes=40_000)


def first_value(cache: Path) -> int:
    values = prebake.open(cache).to_dict()["x"]
    assert torch.equal(values, torch.arange(values[0, 0], values[0, 0] + 300)[:, None].expand(-1, 512))
    return int(values[0, 0])


def run_and_kill(act: Callable[[], object], delay: float | None) -> tuple[bool, float]:
    """Whether the kill found it still running, and how long it ran."""
    start = time.perf_counter()
    if not (child := os.fork()):
        try:
            act()
            os._exit(0)
        finally:
            os._exit(1)
    if delay is not None:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0, time.perf_counter() - start


def main(kills: int) -> None:
    chance, landed, seconds, first = random.Random(0), Counter(), {}, 0
    with scratch() as work:
        cache = work / "cache"
        build(cache, first)
        while landed.total() < kills:
            kind = min(("build", "gc", "repair"), key=lambda each: landed[each])
            before, first = first, first + 200
            act: Callable[[], object] = partial(build, cache, first)
            if kind != "build":
                act()
                before, act = first, partial(collect, cache, keep=1)
            if kind == "repair":
                newest = max(cache.glob("shards/x/*"), key=lambda path: path.stat().st_mtime_ns)
                newest.write_bytes(newest.read_bytes()[:-9] + b"damaged!!")
                act = partial(verify, cache, repair=True)
            hit, took = run_and_kill(act, chance.uniform(0, seconds[kind]) if kind in seconds else None)
            seconds.setdefault(kind, took)
            landed[kind] += hit
            if kind != "repair":
                assert verify(cache).ok
                assert first_value(cache) in (before, first)
            act()
            assert build(cache, first).encoded == {"x": int(kind == "repair")}
            assert verify(cache).ok
            assert first_value(cache) == first
            collect(cache, keep=1)
    print(f"{landed.total()} kills landed ({dict(landed)}), and every check held")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    logging.disable()
    main(parser.parse_args().kills)
