"""The errors that prebake raises."""

import operator
import re
from collections.abc import Collection, Sequence
from importlib import import_module
from typing import Any, Literal, TypeAlias

__all__ = [
    "CorruptCacheError",
    "EncoderError",
    "IncompleteCacheError",
    "InputError",
    "MissingExtraError",
    "NotFoundError",
    "PrebakeError",
    "StorageError",
]

# A checksum fails; the file is not there; or it cannot be used, though no checksum fails.
FaultKind: TypeAlias = Literal["damaged", "missing", "unusable"]

# Control codes, direction overrides and lone surrogates: each can redraw or break a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class PrebakeError(Exception):
    """The base of every error that prebake raises."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class InputError(PrebakeError, ValueError):
    """An argument, a file or a model cannot be used as given."""


class NotFoundError(InputError, FileNotFoundError):
    """A path or a model does not exist."""


class CorruptCacheError(PrebakeError, OSError):
    """A file of the cache is damaged or missing. `file` is its name within the cache, where it is known."""

    file: str | None = None
    cause = "the cache is damaged"
    _kind: FaultKind = "unusable"


class IncompleteCacheError(PrebakeError, FileNotFoundError):
    """No build of this cache has finished."""


class StorageError(PrebakeError, OSError):
    """The disk refused a read or a write."""


class EncoderError(PrebakeError, RuntimeError):
    """An encoder raised, or returned something that cannot be stored."""


class MissingExtraError(PrebakeError, ImportError):
    """An optional dependency is not installed."""


# The wording and the checks that errors share. None of these is public.


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled as an escape."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(printable(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def gist(error: BaseException) -> str:
    """The first line of another library's error."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return operator.index(value)


def rank_within(rank: Any, world_size: Any) -> tuple[int, int]:
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise InputError(f"rank is {rank}, but must be below world_size, {world_size}.")
    return rank, world_size


def fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__") or not 0 < value < float("inf"):
        raise InputError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}, which did not import ({gist(error)}). Run: pip install "prebake[{extra}]"'
        ) from error
