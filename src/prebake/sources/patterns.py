"""Lists of files, from paths, folders, globs and brace ranges."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from prebake.errors import InputError, NotFoundError
from prebake.sources.base import Scan
from prebake.sources.paths import Place, Remote, place_at
from prebake.sources.walk import Tree, shared_folder
from prebake.store.storage.base import PathLike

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


def find_files(paths: Paths, endings: tuple[str, ...], scan: Scan) -> dict[str, Place]:
    """The files, by their path below the folder that they share. A folder gives those with one of `endings`."""
    found: list[Place] = []
    for given in paths if isinstance(paths, list | tuple) else [paths]:
        whole = place_at("The source", given)  # type: ignore[arg-type]
        spelled = [os.fspath(whole)] if whole.exists() else expand_braces(os.fspath(whole))
        for path in (place_at("The source", each) for each in spelled):
            if path.is_dir():
                inner = sorted(file.path for *_, file in Tree(path, scan) if file.path.lower().endswith(endings))
            else:
                inner = [os.fspath(path)] if path.exists() else sorted(_matches(path))
            if not inner:
                raise NotFoundError(f"{path} is not a {endings[0]} file, and holds or matches none. Check the path.")
            found += (place_at("The source", each).absolute() for each in inner)
    if not found:
        raise InputError("No files were given.")
    names = [os.fspath(path).replace(os.sep, "/") for path in found]
    shared = shared_folder(names)
    return {name.removeprefix(shared): path for name, path in zip(names, found, strict=True)}


def _matches(pattern: Place) -> list[str]:
    return pattern.matches() if isinstance(pattern, Remote) else glob.glob(str(pattern), recursive=True)


def label_of(paths: Paths) -> str:
    if not isinstance(paths, list | tuple):
        return str(paths)
    return ", ".join(map(str, paths[:2])) + (", ..." if len(paths) > 2 else "")
