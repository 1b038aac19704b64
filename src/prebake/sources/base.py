"""The contract between sources and the builder."""

import os
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import xxhash

from prebake.media import limits
from prebake.media.images import Content
from prebake.media.limits import Unusable
from prebake.media.video import Video
from prebake.sources.paths import Place, open_file, read_range
from prebake.store.memo import Memo
from prebake.store.storage.objects import is_remote


class Input(Protocol):
    """Something that an encoder can read."""

    @property
    def stamp(self) -> bytes | None:
        """Equal stamps promise equal content, so that it need not be loaded again. None promises nothing."""

    def load(self) -> Content | Video:
        """May raise OSError or Unusable. Called from several threads."""


@dataclass(slots=True)
class File:
    path: str
    stamp: bytes | None

    def load(self) -> bytes:
        if (content := self.read(limits.PICTURE_BYTES)) is None:
            raise Unusable(f"the file is larger than {limits.PICTURE_BYTES >> 20:,} MiB. Scale it down")
        return content

    def read(self, most: int) -> bytes | None:
        """None if there is more."""
        if is_remote(self.path):
            content = read_range(self.path, 0, most + 1)
            return None if len(content) > most else content
        with open(self.path, "rb") as file:
            return None if os.fstat(file.fileno()).st_size > most else file.read()


@dataclass(slots=True)
class VideoFile:
    path: str
    stamp: bytes | None

    def load(self) -> Video:
        return Video(self.path, open_file)


@dataclass(slots=True)
class Held:
    """Content that is in memory already."""

    content: Content
    stamp: None = None

    def load(self) -> Content:
        return self.content


class Promised(ABC):
    """A tensor that is a pure function of a recipe. It is keyed on that, so that planning need not make it."""

    __slots__ = ()
    stamp = None

    @property
    @abstractmethod
    def digest(self) -> bytes: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """In bytes."""

    @abstractmethod
    def load(self) -> Content: ...


@dataclass(slots=True)
class Item:
    id: str
    inputs: dict[str, Input]
    captions: tuple[str, ...] = ()
    split: str = "train"
    label: int | None = None  # an index into the scan's classes
    repeats: int = 1
    metadata: dict[str, Any] | None = None


@dataclass
class Scan:
    """What a source found. Each thing found ends up in `items` or in `rejected`."""

    memo: Memo = field(default_factory=Memo)
    cache: Path | None = None  # if it is local, since it must never be read as data
    items: list[Item] = field(default_factory=list)
    rejected: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # how the layout was understood
    classes: list[str] = field(default_factory=list)
    root: Place | None = None  # the folder that ids are relative to, if they are
    pixels_by_default: bool = False  # with no encoder named, store the pictures themselves
    stored: dict[str, str] = field(default_factory=dict)  # inputs to store as they are, and their roles
    views: tuple[int, ...] | None = None  # the shape of `color`, if all of `stored` have an axis of views first
    viewless: set[str] = field(default_factory=set)  # the exceptions to that
    imported: str = ""  # the tool that made `stored`, if it was another
    resources: ExitStack = field(default_factory=ExitStack)  # closed when the build ends

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class UniqueIds:
    """Names as ids. One that is taken is put under its container's name, and then numbered."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, name: str, container: str) -> str:
        id = name if name not in self._counts else f"{container}/{name}"
        while id in self._counts:
            self._counts[id] += 1
            id = f"{id} ({self._counts[id]})"
        self._counts[id] = 1
        return id


def derived_stamp(stamp: bytes | None, *parts: object) -> bytes | None:
    """The stamp of something that is made from, or lies in, a stamped file."""
    return stamp and xxhash.xxh3_128_digest(stamp + repr(parts).encode())


class Source(ABC):
    @abstractmethod
    def _scan(self, scan: Scan) -> None:
        """Fill `scan`, with the items in the order that the rows will have."""

    @abstractmethod
    def __str__(self) -> str:
        """What messages call it."""


def failure(error: OSError | Unusable) -> str:
    """Why an input could not be had, as the reason of a rejection."""
    if isinstance(error, Unusable):
        return str(error)
    return f"it cannot be read ({error.strerror or error}). The next build tries again"
