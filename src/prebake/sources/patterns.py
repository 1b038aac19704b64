"""Lists of files, from paths, folders, globs and brace ranges."""

import glob
import os
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from braceexpand import braceexpand

from prebake.errors import InputError, NotFoundError
from prebake.sources.base import Scan
from prebake.sources.paths import Place, Remote, place_at
from prebake.sources.walk import Tree, shared_folder
from prebake.store.storage.base import PathLike

Paths: TypeAlias = PathLike | Sequence[PathLike]


def expand_braces(pattern: str) -> Iterator[str]:
    """`{08..10}` and `{a,b}`, as a shell has them."""
    try:
        return braceexpand(pattern, escape=False)  # a backslash is Windows' separator
    except ValueError:
        return iter([pattern])  # an unbalanced brace is part of a name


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
