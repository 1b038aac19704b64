"""What encoders read: one input, and a column of them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from prebake._cores import Cores
from prebake.media import formats, limits
from prebake.media.images import Content
from prebake.media.limits import Unusable
from prebake.media.meaning import Meaning
from prebake.media.records import ABSENT, Records
from prebake.media.references import Sizing
from prebake.media.text import storable
from prebake.media.video import Video
from prebake.sources.paths import open_file, read_range
from prebake.store.format.schema import Varies
from prebake.store.keys import keys_of
from prebake.store.memo import stamp_now
from prebake.store.storage.objects import is_remote
from prebake.store.tensor import Array, RawTensor


class Parent(NamedTuple):
    """The encoder and field of a stored column that is read."""

    encoder: str
    field: str
    varies: Varies
    encodes_empty: bool
    unpacked: str | None  # the dtype of its values, if it has the int8 codec


class InputSpec(NamedTuple):
    """The input that an encoder asks for, and the form of its batch.

    picture: uint8 (B, 3, H, W), or (B, 3, F, H, W) in a build of clips. mask: float32 (B, H / stride, W / stride).
    caption: a list. tensor and column: stacked.
    """

    input: str
    form: Literal["picture", "mask", "caption", "tensor", "column"]
    stride: int = 1
    meaning: Meaning | None = None  # of a mask, if it is stated
    sizing: Sizing | None = None  # of a reference, which has a size of its own
    parent: Parent | None = None  # of a column

    @property
    def from_source(self) -> bool:
        """Whether it must be hashed and loaded. Captions are among the rows, and columns in the cache."""
        return self.form not in ("caption", "column")

    @property
    def framed(self) -> bool:
        return self.form in ("picture", "mask")


class Home(IntEnum):
    """Where an input's content is, which decides who may load it. Each is harder to hand on than the one before."""

    DISK = 0  # any process of this machine
    ADDRESS = 1  # a URL, or a place in a file that is best read through once; this process, or a worker
    RECIPE = 2  # it is made on demand, here or by a worker
    MEMORY = 3  # it is loaded already
    OBJECT = 4  # only this process can ask for it


class Input(ABC):
    __slots__ = ()
    is_exact: ClassVar[bool] = False  # of a mask whose faint values are meant, and so get no warning

    @property
    @abstractmethod
    def home(self) -> Home: ...

    @abstractmethod
    def load(self) -> Content | Video:
        """May raise OSError or Unusable. Called from several threads."""

    def stamped(self) -> bytes | None:
        """Equal stamps promise equal content, so that it need not be loaded again. None promises nothing."""
        return None

    def known_record(self) -> bytes | None:
        """Its record, if the source has that without loading it."""
        return None

    def known_bytes(self) -> int | None:
        """How large it is once loaded, if that is known."""
        return None


def home_of_path(path: str) -> Home:
    return Home.ADDRESS if is_remote(path) else Home.DISK


@dataclass(slots=True)
class File(Input):
    path: str
    stamp: bytes | None
    kept: bytes | None = None  # what it held when it was hashed

    @property
    def home(self) -> Home:
        return home_of_path(self.path)

    def stamped(self) -> bytes | None:
        return self.stamp

    def load(self) -> bytes:
        if self.kept is not None and (is_remote(self.path) or stamp_now(self.path) == self.stamp):
            return self.kept
        if (content := self.read(limits.PICTURE_BYTES)) is None:
            raise Unusable(f"the file is larger than {limits.PICTURE_BYTES >> 20:,} MiB. Scale it down")
        return content

    def read(self, most: int) -> bytes | None:
        """None if there is more."""
        if is_remote(self.path):
            content = read_range(self.path, 0, most + 1)
            return None if len(content) > most else content
        with open(self.path, "rb", buffering=0) as file:
            return None if os.fstat(file.fileno()).st_size > most else file.readall()


@dataclass(slots=True)
class VideoFile(Input):
    path: str
    stamp: bytes | None

    @property
    def home(self) -> Home:
        return home_of_path(self.path)

    def stamped(self) -> bytes | None:
        return self.stamp

    def is_picture(self) -> bool:
        """Whatever its name says."""
        return formats.is_picture(read_range(self.path, 0, formats.HEAD_BYTES))

    def load(self) -> bytes | Video:
        return File(self.path, self.stamp).load() if self.is_picture() else Video(self.path, open_file)


@dataclass(slots=True)
class Held(Input):
    """Content that is in memory already, or the error that loading it gave."""

    content: Content | Video | OSError | Unusable

    @property
    def home(self) -> Home:
        return Home.MEMORY

    def load(self) -> Content | Video:
        if isinstance(self.content, Exception):
            raise self.content
        return self.content

    def known_bytes(self) -> int | None:
        return len(self.content.data) if isinstance(self.content, RawTensor) else None


class Promised(Input):
    """A tensor that is a pure function of a recipe. It is keyed on that, so that planning need not make it."""

    __slots__ = ()

    @property
    @abstractmethod
    def digest(self) -> bytes: ...

    @property
    def home(self) -> Home:
        return Home.RECIPE

    def known_record(self) -> bytes:
        return self.digest.ljust(len(ABSENT), b"\0")


class InputColumn(ABC):
    """One named input of each of some items. Large sources have kinds that need no object for each."""

    home: Home

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def inputs(self) -> Sequence[Input | None]:
        """None where an item lacks it."""

    @abstractmethod
    def take(self, rows: Array) -> "InputColumn": ...

    def present(self) -> Array:
        return np.ones(len(self), bool)

    def videos(self) -> Array:
        """Which are files that have a video's extension."""
        return np.zeros(len(self), bool)

    def stamps(self) -> Array:
        """Zeros where there is none."""
        return keys_of([None] * len(self))

    def known_records(self) -> Records | list[bytes | None] | None:
        """If the source has them without the memo."""
        return None

    def largest_bytes(self) -> int | None:
        return None

    def stacked(self) -> RawTensor | None:
        """All of them, if they are the rows of one tensor in memory."""
        return None

    def keeping(self, contents: Sequence[bytes | None]) -> "InputColumn":
        """With the contents of some, so that their files need not be read a second time."""
        return self


class Inputs(InputColumn):
    """A column of any inputs."""

    def __init__(self, inputs: Sequence[Input | None]) -> None:
        self._inputs = inputs
        self.home = max((source.home for source in inputs if source is not None), default=Home.DISK)

    def __len__(self) -> int:
        return len(self._inputs)

    def inputs(self) -> Sequence[Input | None]:
        return self._inputs

    def take(self, rows: Array) -> "Inputs":
        return Inputs([self._inputs[row] for row in rows.tolist()])

    def present(self) -> Array:
        return np.array([source is not None for source in self._inputs], bool)

    def videos(self) -> Array:
        return np.array([type(source) is VideoFile for source in self._inputs], bool)

    def stamps(self) -> Array:
        return keys_of([None if source is None else source.stamped() for source in self._inputs])

    def known_records(self) -> list[bytes | None] | None:
        if self.home <= Home.ADDRESS:
            return None
        return [None if source is None else source.known_record() for source in self._inputs]

    def largest_bytes(self) -> int | None:
        sizes = {source.known_bytes() for source in self._inputs if source is not None}
        return None if None in sizes else max(filter(None, sizes), default=0)

    def keeping(self, contents: Sequence[bytes | None]) -> "Inputs":
        pairs = zip(self._inputs, contents, strict=True)
        return Inputs([replace(source, kept=kept) if type(source) is File else source for source, kept in pairs])


@dataclass(frozen=True)
class Files(InputColumn):
    """Files under one folder."""

    root: str  # with its closing separator
    names: Any  # an Arrow array of relative paths, as ids spell them
    file_stamps: Array
    is_video: Array
    odd_paths: Mapping[str, str]  # by name, where the file system spells it in another way
    kept: Sequence[bytes | None] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "home", home_of_path(self.root))

    def __len__(self) -> int:
        return len(self.names)

    def inputs(self) -> list[File | VideoFile]:
        separator = os.sep if self.home == Home.DISK else "/"
        names: list[str] = self.names.to_pylist()  # `to_numpy` would import pandas in each decoding process
        paths = [self.odd_paths.get(name) or self.root + name.replace("/", separator) for name in names]
        stamps = [stamp if any(stamp) else None for stamp in self.file_stamps.tolist()]
        facts = zip(paths, stamps, self.kept or [None] * len(self), self.is_video.tolist(), strict=True)
        return [VideoFile(path, stamp) if video else File(path, stamp, kept) for path, stamp, kept, video in facts]

    def take(self, rows: Array) -> "Files":
        names = self.names.take(rows)
        odd_paths = {}
        if self.odd_paths:
            odd_paths = {name: self.odd_paths[name] for name in names.to_pylist() if name in self.odd_paths}
        kept = self.kept and [self.kept[row] for row in rows.tolist()]
        return Files(self.root, names, self.file_stamps[rows], self.is_video[rows], odd_paths, kept)

    def videos(self) -> Array:
        return self.is_video

    def stamps(self) -> Array:
        return self.file_stamps

    def keeping(self, contents: Sequence[bytes | None]) -> "Files":
        return replace(self, kept=contents)


def beyond_reach(cores: Cores) -> list[Home]:
    """The inputs that must be loaded here for those processes. On one machine, each would read the same row group."""
    return [Home.ADDRESS, Home.OBJECT] if cores.is_local else [Home.OBJECT]


def preloaded(columns: Mapping[str, InputColumn], homes: Sequence[Home]) -> dict[str, InputColumn]:
    """The columns for another process, with those that are in one of `homes` loaded here."""
    inputs = {name: list(column.inputs()) for name, column in columns.items() if column.home in homes}
    # Row by row, since a data set makes all of a sample's inputs at once.
    for row in range(max(map(len, inputs.values()), default=0)):
        for column in inputs.values():
            if (source := column[row]) is not None:
                column[row] = _held(source)
    return {**columns, **{name: Inputs(column) for name, column in inputs.items()}}


def _held(source: Input) -> Held:
    try:
        return Held(source.load())
    except (OSError, Unusable) as error:
        return Held(error)


def loaded_bytes(source: Input | None) -> int:
    """Of a tensor, for estimates."""
    if source is None:
        return 0
    if (size := source.known_bytes()) is not None:
        return size
    with suppress(OSError, Unusable):
        if isinstance(content := source.load(), RawTensor):
            return len(content.data)
    return 0


def input_label(spec: InputSpec, source: Input | None) -> str:
    """For messages. A row's id does not tell which file a reference is."""
    if spec.sizing and isinstance(source, File | VideoFile):
        return f"{spec.input}, {storable(os.path.basename(source.path))}"
    return spec.input


def failure(error: OSError | Unusable) -> str:
    """Why an input could not be had, as the reason of a rejection."""
    if isinstance(error, Unusable):
        return str(error)
    return f"it cannot be read ({error.strerror or error}). The next build tries again"
