"""Looking at a file while another process puts a new one in its place."""

import errno
import sys
import time
from collections.abc import Callable
from typing import TypeVar

PAUSES = (0.0, 0.01, 0.05, 0.2, 0.5, 1.0, 2.0)  # seconds between attempts
# NFS calls the old file's handle stale, and Windows denies access for the moment.
_PASSING = (errno.ESTALE, errno.EACCES) if sys.platform == "win32" else (errno.ESTALE,)
_Out = TypeVar("_Out")


def despite_replacing(attempt: Callable[[], _Out]) -> _Out:
    """`attempt` must find the file by its name each time."""
    return retried(attempt, lambda error: error.errno in _PASSING)


def retried(attempt: Callable[[], _Out], may_pass: Callable[[OSError], bool]) -> _Out:
    for pause in PAUSES:
        try:
            return attempt()
        except OSError as error:
            if not may_pass(error):
                raise
        time.sleep(pause)
    return attempt()
