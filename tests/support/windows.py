"""How the tests differ on Windows, and Windows' rules for files that are in use, on Linux."""

import errno
import os
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
# Files are some ten times slower under Wine, so there an exhaustive test takes one case in this many.
STRIDE = 7 if WINDOWS else 1


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def _open_files():
    paths = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            paths.add(os.readlink(link))
    return paths


def _mapped_files():
    return {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}


def held(folder):
    """The files in `folder` that this process has open or mapped."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    if not WINDOWS:
        in_use = _open_files() | _mapped_files()
        return sorted(path for path in files if os.path.realpath(path) in in_use)
    return sorted(path for path in files if not _can_be_replaced(path))


def _can_be_replaced(path):
    """Wine, unlike Windows, deletes a mapped file. Neither replaces one."""
    (copy := path.with_name("copy")).write_bytes(path.read_bytes())
    try:
        os.replace(copy, path)
    except PermissionError:
        copy.unlink()
        return False
    return True


@contextmanager
def strict_files():
    """An open file cannot be renamed, replaced or deleted. A mapped one can only be renamed."""

    def refuse_if(path, in_use):
        if os.path.realpath(path) in in_use:
            raise OSError(errno.EBUSY, "It is being used by another process", os.fspath(path))

    def moving(real):
        def move(source, target):
            refuse_if(source, _open_files())
            refuse_if(target, _open_files() | _mapped_files())
            real(source, target)

        return move

    def unlink(path, *, real=os.unlink, **options):
        refuse_if(path, _open_files() | _mapped_files())
        real(path, **options)

    with pytest.MonkeyPatch.context() as patch:
        if not WINDOWS:
            patch.setattr(os, "rename", moving(os.rename))
            patch.setattr(os, "replace", moving(os.replace))
            patch.setattr(os, "unlink", unlink)
        yield
