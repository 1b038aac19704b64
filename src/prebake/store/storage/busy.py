"""Windows refuses to delete or replace a file that any process has open or mapped. So do some shared disks."""

import errno
import filecmp
import os
from collections.abc import Callable
from pathlib import Path

from prebake.store.storage.stale import retried

_WINDOWS_ERRORS = (5, 32, 1224)  # access denied, a sharing violation, and a mapped section
_KEPT_BY_READERS = (".safetensors", ".arrow")


def is_busy(error: BaseException | None) -> bool:
    return getattr(error, "winerror", None) in _WINDOWS_ERRORS or getattr(error, "errno", None) == errno.EBUSY


def patiently(change: Callable[[], None]) -> None:
    """Readers of small files, and virus scanners, soon let go."""
    retried(change, is_busy)


def remove(path: Path) -> None:
    """It is no use waiting for a file that a reader keeps, also once `replace` has set it aside as a partial one."""
    if path.suffix in (*_KEPT_BY_READERS, ".partial"):
        os.unlink(path)
    else:
        patiently(lambda: os.unlink(path))


def replace(new: Path, target: Path, aside: Path) -> None:
    """A mapped file can still be renamed, so it goes to `aside`. A reader that then misses it asks the shards."""

    def attempt() -> None:
        try:
            os.replace(new, target)
        except OSError as error:
            if not (is_busy(error) and target.suffix in _KEPT_BY_READERS and target.exists()):
                raise
            if not filecmp.cmp(new, target, shallow=False):
                os.rename(target, aside)
                os.replace(new, target)

    patiently(attempt)
