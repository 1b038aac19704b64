"""Lists of files, from paths, folders, globs and brace ranges."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from braceexpand import braceexpand

from prebake.errors import InputError, NotFoundError
from prebake.sources.base import Scan, as_list
from prebake.sources.paths import Place, Remote, place_at
from prebake.sources.walk import Tree, shared_folder
from prebake.store.storage.base import PathLike

Paths: TypeAlias = PathLike | Sequence[PathLike]
_RANGE = re.compile(r"\{(-?\d{1,99})\.\.(-?\d{1,99})(?=\}|\.\.)")
_LONGEST_RANGE = 5_000_000  # braceexpand holds a whole range in memory
_TRIED_OF_A_LONGER = 1000


def expand_braces(pattern: str) -> Iterator[str]:
    """`{08..10}` and `{a,b}`, as a shell has them."""
    bounded = _RANGE.sub(_bounded_range, pattern)
    try:
        names = braceexpand(bounded, escape=False)  # a backslash is Windows' separator
    except ValueError:
        names = iter([pattern])  # an unbalanced brace is part of a name
    yield from names
    if bounded != pattern:
        raise InputError(f"{pattern} has a range of more than {_LONGEST_RANGE:,} files. Check its ends.")


def _bounded_range(found: re.Match[str]) -> str:
    """Of a range that is too long, only the start, among which the caller can name the first missing file."""
    first, last = int(found[1]), int(found[2])
    if abs(last - first) <= _LONGEST_RANGE:
        return found[0]
    end = first + _TRIED_OF_A_LONGER if first < last else first - _TRIED_OF_A_LONGER
    return f"{{{found[1]}..{end}"


class Shards(NamedTuple):
    files: dict[str, Place]  # by their path below the folder that they share
    within: str | None  # that folder's path below the source, if the source is one folder
    others: dict[str, str]  # the relative names of the folders' other files, by full path


def find_shards(paths: Paths, endings: tuple[str, ...], scan: Scan) -> Shards:
    """A folder gives its files that have one of `endings`."""
    found: list[Place] = []
    others: dict[str, str] = {}
    relatives: list[str] = []
    sources = 0
    for given in as_list(paths):
        whole = place_at("The source", given)
        spelled = [os.fspath(whole)] if whole.exists() else expand_braces(os.fspath(whole))
        for path in (place_at("The source", name) for name in spelled):
            sources += 1
            if path.is_dir():
                names = {file.path: relative for *_, relative, file in Tree(path, scan)}
                inner = sorted((file for file in names if file.lower().endswith(endings)), key=with_slashes)
                relatives += map(names.pop, inner)
                others |= names
            else:
                inner = [os.fspath(path)] if path.exists() else sorted(_matches(path), key=with_slashes)
            if not inner:
                raise NotFoundError(f"{path} is not a {endings[0]} file, and holds or matches none. Check the path.")
            found += (place_at("The source", file).absolute() for file in inner)
    if not found:
        raise InputError("No files were given.")
    spellings = [with_slashes(path) for path in found]
    shared = shared_folder(spellings)
    files = {name.removeprefix(shared): path for name, path in zip(spellings, found, strict=True)}
    return Shards(files, shared_folder(relatives) if sources == 1 and relatives else None, others)


def with_slashes(path: PathLike) -> str:
    """Paths are sorted in this spelling, since a backslash comes after the digits and a slash before them."""
    return os.fspath(path).replace(os.sep, "/")


def _matches(pattern: Place) -> list[str]:
    return pattern.matches() if isinstance(pattern, Remote) else glob.glob(str(pattern), recursive=True)


def label_of(paths: Paths) -> str:
    if not isinstance(paths, list | tuple):
        return str(paths)
    return ", ".join(map(str, paths[:2])) + (", ..." if len(paths) > 2 else "")
