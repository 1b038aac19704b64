"""Lists of files, from paths, folders, globs and brace ranges."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from prebake.errors import InputError, NotFoundError
from prebake.sources.base import Scan
from prebake.sources.walk import Tree
from prebake.store.storage import PathLike, local_path

Paths: TypeAlias = PathLike | Sequence[PathLike]
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", re.ASCII)


def expand_braces(pattern: str) -> Iterator[str]:
    """`{08..10}` and `{a,b}`, as a shell has them."""
    found = _BRACES.search(pattern)
    if found is None:
        yield pattern
        return
    if found[3] is None:
        first, last = int(found[1]), int(found[2])
        width = max(len(found[1]), len(found[2])) if any(re.match(r"0\d", end) for end in found.group(1, 2)) else 0
        step = 1 if first <= last else -1
        choices: Iterator[str] = (str(number).zfill(width) for number in range(first, last + step, step))
    else:
        choices = iter(found[3].split(","))
    for choice in choices:
        for rest in expand_braces(pattern[found.end() :]):
            yield pattern[: found.start()] + choice + rest


def find_files(paths: Paths, endings: tuple[str, ...], scan: Scan) -> dict[str, Path]:
    """The files, by their path below the folder that they share. A folder gives those with one of `endings`."""
    found: list[Path] = []
    for given in paths if isinstance(paths, list | tuple) else [paths]:
        whole = local_path("The source", given)  # type: ignore[arg-type]
        for path in [whole] if whole.exists() else map(Path, expand_braces(str(whole))):
            if path.is_dir():
                inner = sorted(file.path for *_, file in Tree(path, scan) if file.path.lower().endswith(endings))
            else:
                inner = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
            if not inner:
                raise NotFoundError(f"{path} is not a {endings[0]} file, and holds or matches none. Check the path.")
            found += (Path(each).absolute() for each in inner)
    if not found:
        raise InputError("No files were given.")
    root = os.path.commonpath([path.parent for path in found])
    return {path.relative_to(root).as_posix(): path for path in found}


def label_of(paths: Paths) -> str:
    if not isinstance(paths, list | tuple):
        return str(paths)
    return ", ".join(map(str, paths[:2])) + ", ..." * (len(paths) > 2)
