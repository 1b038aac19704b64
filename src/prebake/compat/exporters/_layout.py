"""What a trainer's export consists of. It is known in full before any tensor is read or any file is touched."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from prebake.store.format.documents import digest_of

_VERSION = 1  # raise it when the same entries would give other files


@dataclass(frozen=True)
class File:
    name: str  # within the export's folder
    stamp: str  # changes whenever its content would
    content: Callable[[], bytes]


@dataclass(frozen=True, kw_only=True)
class Layout:
    family: str
    files: list[File]
    datasets: list[dict[str, Any]]  # the config's [[datasets]]
    general: dict[str, Any]  # its [general] table, until the user changes that
    is_read: Callable[[str], bool]  # whether the trainer would read a file of this name, whoever wrote it
    script: str
    flags: list[str]
    notes: list[str]
    has_flips: bool = False
    has_text: bool = True


def stamp_of(*facts: Any) -> str:
    """`facts` are all that decide a file: the keys of its entries, and whatever else goes into it."""
    return digest_of([_VERSION, *facts])


def covering_side(sizes: Iterable[tuple[int, int]]) -> int:
    """Of a square with at least the area of each size. Under that resolution, both trainers leave a size as it is."""
    side = math.sqrt(max(width * height for width, height in sizes))
    return max(256, 64 * math.ceil(side / 64))
