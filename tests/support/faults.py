"""Stopping whatever writes to a local cache, at any of its steps."""

import errno
import io
import os
import random
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from prebake.errors import StorageError
from prebake.store.storage import local
from prebake.store.storage.local import LocalStorage


class Crash(BaseException):
    pass


@contextmanager
def failing(at, mode):
    """After a crash nothing more reaches the disk. A full disk still allows deletion, and renaming in place."""
    steps, synced, struck = count(), set(), []

    def step(frees=False):
        if next(steps) >= at and not (frees and mode == "full disk"):
            struck.append(True)
            raise OSError(errno.ENOSPC, "No space left on device") if mode == "full disk" else Crash

    class File(io.FileIO):
        def write(self, data):
            fresh = not struck
            try:
                step()
            except BaseException:
                if fresh and mode != "crash":
                    super().write(data[: random.Random(at).randrange(len(data) + 1)])
                raise
            return super().write(data)

    class Spool(io.BytesIO):
        def write(self, data):
            step()
            return super().write(data)

    def fsync(descriptor):
        step()
        synced.add((os.fstat(descriptor).st_ino, os.fstat(descriptor).st_size))

    def replace(source, target, real=os.replace):
        step()
        assert (os.stat(source).st_ino, os.stat(source).st_size) in synced, "a power cut could empty this file"
        real(source, target)

    def rename(source, target, real=os.rename):
        step(frees=True)
        real(source, target)

    def unlink(path, real=os.unlink):
        if os.path.exists(path) and not str(path).endswith(".lock"):
            step(frees=True)
        real(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "open", lambda path, how: File(path, "x") if how == "xb" else io.FileIO(path), False)
        patch.setattr(LocalStorage, "spool", lambda _: Spool())
        for function in (fsync, replace, rename, unlink):
            patch.setattr(os, function.__name__, function)
        with suppress(Crash, StorageError):
            yield struck
