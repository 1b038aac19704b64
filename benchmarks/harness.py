"""Timing rivals in turn, so that a machine's drift falls on all of them alike."""

import gc
import os
import platform
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(rivals: Mapping[str, Callable[[], object]], rounds: int, warm: bool = True) -> dict[str, list[float]]:
    """Each rival's seconds in each round. The order turns from round to round."""
    names = list(rivals)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    if warm:
        for name in names:
            rivals[name]()
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            seconds[name].append(timed(rivals[name]))
    return seconds


def rate(count: float, seconds: list[float]) -> float:
    return count / statistics.median(seconds)


def ratio(ours: list[float], theirs: list[float]) -> str:
    """How many times as fast as theirs ours ran: the median over the rounds, and the range."""
    each = [other / own for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(each):.2f} ({min(each):.2f}-{max(each):.2f})"


@contextmanager
def scratch() -> Iterator[Path]:
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}"
    )
    with tempfile.TemporaryDirectory(prefix="prebake-bench-") as folder:
        yield Path(folder)


def release_1(work: Path) -> Path:
    """The first release's source, from git."""
    archive = work / "release-1.tar"
    subprocess.run(["git", "-C", Path(__file__).parent.parent, "archive", "-o", archive, "3457282", "src"], check=True)
    with tarfile.open(archive) as files:
        files.extractall(work / "release-1", filter="data")
    return work / "release-1" / "src"


def run_python(code: str, arguments: list[object], source: Path | None = None) -> str:
    """What it prints in a new process, which takes prebake from `source` if that is given."""
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def evict(folder: Path) -> None:
    gc.collect()  # pages stay while they are mapped
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def memory(field: str, pid: str = "self") -> int:
    """Bytes, from /proc: VmHWM is the peak, and RssAnon what is private now."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
