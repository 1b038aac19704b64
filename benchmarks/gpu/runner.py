"""Running each check in a process of its own, so that a crash, a hang or a spoilt CUDA context hides no other."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

_MARKS = {True: "ok", False: "FAILED", None: "note"}


class Finding(NamedTuple):
    text: str
    holds: bool | None = None  # None for what is only reported


class Step(NamedTuple):
    name: str
    check: Callable[[], Iterable[Finding]]
    seconds: float  # at most


def run_steps(steps: Sequence[Step], deadline: float, start_method: str) -> list[str]:
    """Returns the names of those that failed, or had no time."""
    failed = []
    for step in steps:
        print(step.name, flush=True)
        began = time.monotonic()
        problem = _problem_of(step, min(step.seconds, deadline - began), start_method)
        print(f"  {problem or 'passed'} ({time.monotonic() - began:.0f} s)", flush=True)
        if problem:
            failed.append(step.name)
    return failed


def _problem_of(step: Step, seconds: float, start_method: str) -> str | None:
    if seconds <= 0:
        return "NOT RUN, for lack of time"
    process = multiprocessing.get_context(start_method).Process(target=_report, args=(step.check,))
    process.start()
    process.join(seconds)
    if process.is_alive():
        process.kill()
        process.join()
        return "FAILED: it ran out of time"
    return f"FAILED with status {process.exitcode}" if process.exitcode else None


def _report(check: Callable[[], Iterable[Finding]]) -> None:
    status = 0
    for finding in check():
        print(f"  {_MARKS[finding.holds]:6} {finding.text}", flush=True)
        if finding.holds is False:
            status = 1
    sys.exit(status)
