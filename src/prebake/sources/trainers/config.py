"""A config's tables: what they inherit, and which of their keys were read."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from prebake.errors import InputError, NotFoundError, gist
from prebake.media.limits import Unusable
from prebake.sources.base import Scan
from prebake.sources.captions.files import read_text
from prebake.sources.captions.json_text import parse_json
from prebake.sources.paths import Place, Remote, full_name, place_at, tidy

_Value = TypeVar("_Value", str, bool, int, float)
_KINDS = {str: "text in quotes", bool: "true or false", int: "a whole number", float: "a number"}


class _NamedError(InputError):
    """It names its config already."""


class Table:
    def __init__(self, file: Place, name: str, values: dict[str, Any], parent: "Table | None" = None) -> None:
        """`name` is as its header spells it. A key that it lacks is looked for in `parent`."""
        self.file, self._name, self._values, self._parent = file, name, values, parent
        self._read: set[str] = set()
        self._inner: list[Table] = []

    def __contains__(self, key: str) -> bool:
        return self.peek(key) is not None

    def peek(self, key: str) -> Any:
        """A value that is looked at, and not honoured."""
        return self._values.get(key, self._parent and self._parent.peek(key))

    def get(self, key: str, default: _Value) -> _Value:
        """A value of the default's type. It counts as read in the tables that this one overrules, too."""
        inherited = default if self._parent is None else self._parent.get(key, default)
        return self.own(key, inherited)

    def any(self, key: str) -> Any:
        """As `get`, for a value of any type, or None."""
        self._read.add(key)
        return self._values.get(key, self._parent and self._parent.any(key))

    def own(self, key: str, default: _Value) -> _Value:
        """One that the trainer does not let a table inherit."""
        self._read.add(key)
        value = self._values.get(key, default)
        kind = type(default)
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise self.error(f"{key} must be {_KINDS[kind]}, not {value!r}.")
        return value

    def error(self, reason: str) -> InputError:
        return _NamedError(f"{self.file}: {reason}")

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """For checks that do not know which file their values are from."""
        try:
            yield
        except _NamedError:
            raise
        except InputError as error:
            raise self.error(str(error)) from error

    def table(self, key: str) -> "Table":
        return self._adopt(key, [self._values.get(key, {})], None)[0]

    def tables(self, key: str, parent: "Table") -> list["Table"]:
        return self._adopt(key, self._values.get(key, []), parent)

    def _adopt(self, key: str, found: Any, parent: "Table | None") -> list["Table"]:
        name = f"{self._name}.{key}".lstrip(".")
        if not isinstance(found, list) or not all(isinstance(values, dict) for values in found):
            header = f"[{name}]" if parent is None else f"[[{name}]]"
            raise self.error(f"not a dataset config, since {name} is not written as {header}.")
        self._read.add(key)
        tables = [Table(self.file, name, values, parent) for values in found]
        self._inner += tables
        return tables

    def unread(self) -> Iterator[str]:
        """Its keys and those of the tables in it, with their tables' names."""
        yield from (f"{self._name}.{key}".lstrip(".") for key in self._values if key not in self._read)
        for inner in self._inner:
            yield from inner.unread()

    def place(self, name: str) -> Place | None:
        """Beside the config or, as the trainers have it, from the working folder. None for no name."""
        if not name:
            return None
        given = place_at(name, tidy(name) or ".")
        candidates = [given] if isinstance(given, Remote) else [self.file.parent / given.as_posix(), given]
        for path in candidates:
            if path.exists():
                return place_at(name, full_name(path))
        raise NotFoundError(f"{self.file}: {name} does not exist. Check the path.")


def read_config(path: Place, scan: Scan) -> Table:
    text = ""
    try:
        text = read_text(path, scan)
        values = parse_json(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except (tomllib.TOMLDecodeError, Unusable, RecursionError) as error:
        advice = " A path with backslashes goes in 'single quotes'." if "\\" in text else ""
        raise InputError(f"{path}: not a dataset config ({gist(error)}).{advice}") from error
    return Table(path, "", values if isinstance(values, dict) else {})
