"""How much memory this process may have."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def total_memory() -> int:
    """In bytes: the machine's or, if that is less, the limit of the job or the container."""
    total: int = psutil.virtual_memory().total
    for file in _limit_files():
        with suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
            total = min(total, int(file.read_text()))
    return total


def _limit_files() -> Iterator[Path]:
    """Slurm limits the job, some levels above the task's own group. A container sees its group as the root."""
    try:
        lines = _MEMBERSHIP.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # version 2
                yield _CGROUPS / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / level / "memory.limit_in_bytes"
