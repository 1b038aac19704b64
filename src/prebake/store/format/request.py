"""How a build was asked for, as its snapshot remembers it. It is data: names, numbers and paths, and no secret."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from prebake.store.format.checks import parse_as
from prebake.store.format.documents import understanding
from prebake.store.format.schema import Count
from prebake.store.format.snapshot import Snapshot, snapshot_path
from prebake.store.storage.base import Storage

DETECTED = "detected"  # the type of a source that was given as a path
PLACES = ("source", "path", "paths", "images", "root")  # each layout's first argument

_PATH = "$path"
# A password or a token before the host, which in Azure's URLs may be a container, or a signature after the path.
_SECRET = re.compile(r"^(?!(abfss?|az)://[^/:@]*@)[^/]*://[^/]*@|\?.*=")


@dataclass(frozen=True)
class Call:
    """Of one of prebake's own sources or encoders. A local path is a `Path`."""

    type: str
    arguments: dict[str, Any]

    @property
    def place_name(self) -> str:
        """Of the argument that says where a source is."""
        return next((name for name in PLACES if name in self.arguments), PLACES[0])

    @property
    def place(self) -> Any:
        return self.arguments.get(self.place_name)


@dataclass(frozen=True)
class Asked:
    """One encoder, as the build was given it."""

    name: str
    call: Call | None = None  # None if it was given code, or a loaded model
    part: str | None = None  # which of a pipeline's encoders it is
    input: str | None = None  # if that is not the call's own
    codec: str = "raw"
    if_present: str | None = None  # the input without which it is left out
    references: Count = 0  # which second pictures it takes for references, unasked
    became: list[str] = field(default_factory=list)  # the snapshot's encoders: itself, and those of references


@dataclass(frozen=True)
class Needs:
    """What an encoder asks of the rows. With this, they can be made while its model is elsewhere."""

    multiple: Count = 1
    native_size: tuple[Count, Count] | None = None
    frames: tuple[Count, Count, Count | None] | None = None  # a FrameRule
    takes: tuple[str, bool, Count | None] | None = None  # a Takes
    sizing: tuple[str | None, Count, Count | None, bool] | None = None  # a Sizing, with the name of its rule


@dataclass(frozen=True)
class Request:
    source: Call | None  # None if it was made in Python, or cannot be found without a secret
    options: dict[str, Any]  # of `prebake.build`, where they are not at their defaults
    encoders: list[Asked]
    inputs: list[str]  # that the items had
    needs: dict[str, Needs] = field(default_factory=dict)  # by the snapshot's encoder
    layout: str | None = None  # that the source was found to have
    is_guess: bool = False  # whether the source is one of release 1's, whose options were not recorded


def holds_secret(url: str) -> bool:
    return bool(_SECRET.search(url))


def as_data(value: Any) -> Any:
    """In JSON's own types, and `Path`. Raises TypeError for what has no such form."""
    if value is None or isinstance(value, bool | str | Path):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple | range):
        return [as_data(member) for member in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) and key != _PATH for key in value):
        return {key: as_data(member) for key, member in value.items()}
    raise TypeError(f"{type(value).__name__} is not data")


def request_json(request: Request, storage: Storage) -> dict[str, Any]:
    """Paths are relative to a cache in a folder, so that a project can move as a whole."""

    def written(value: Any) -> Any:
        if not isinstance(value, Path):
            return value
        path = os.path.abspath(value)
        with suppress(ValueError):  # on another drive
            path = os.path.relpath(path, storage.root) if storage.root else path
        return {_PATH: Path(path).as_posix()}

    described: dict[str, Any] = _mapped(asdict(request), written)
    return described


def recorded_request(snapshot: Snapshot) -> Request | None:
    """None for a snapshot of release 1."""
    if snapshot.build is None:
        return None

    def read(value: Any) -> Any:
        if not (isinstance(value, dict) and _PATH in value):
            return value
        return Path(os.path.abspath(os.path.join(snapshot.storage.root or "", value[_PATH])))

    with understanding(snapshot.storage.describe(snapshot_path(snapshot.id))):
        return parse_as(Request, _mapped(snapshot.build, read))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(member, change) for member in value]
    if isinstance(value, dict) and _PATH not in value:
        return {key: _mapped(member, change) for key, member in value.items()}
    return change(value)


def paths_in(call: Call) -> list[Path]:
    values = [member for value in call.arguments.values() for member in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, Path)]
