"""The system's own locks, which it releases when their process dies. Some shared file systems have none."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
# Lustre's and NFS's mount options under which a lock succeeds, and other machines do not see it.
_LOCAL_ONLY = {"localflock", "nolock", "local_lock=flock", "local_lock=all"}


@contextmanager
def file_lock(path: str, wait: bool) -> Iterator[bool]:
    """Yields False where the file system has no locks. Without `wait`, one that is held raises BlockingIOError."""
    if sys.platform == "win32":
        import filelock

        try:
            held = filelock.FileLock(path).acquire(poll_interval=0.01, blocking=wait)
        except filelock.Timeout as error:
            raise BlockingIOError from error
        with held:
            yield True
    else:
        # filelock waits by polling, and each of its versions does something else where there is no flock.
        import fcntl

        with open(path, "a+b", buffering=0) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                locked = True
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                locked = False
            try:
                yield locked
            finally:
                if locked:
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once the process has forked


def locks_stay_local(folder: Path) -> bool:
    """Whether other machines that mount this folder would be blind to a `file_lock` in it."""
    if sys.platform != "linux":
        return False
    place = Path(os.path.realpath(folder))
    # Of mounts at one place, the last covers the others.
    options = {Path(mount.mountpoint): mount.opts for mount in psutil.disk_partitions(all=True)}
    nearest = next((options[above] for above in (place, *place.parents) if above in options), "")
    return not _LOCAL_ONLY.isdisjoint(nearest.split(","))
