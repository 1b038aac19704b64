"""JSON files that carry their own checksum, and the ways in which a cache's file can fail to be read.

Only a failed checksum proves damage. A file that passes, and is not understood, is a newer prebake's.
"""

import json
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import xxhash

from prebake.errors import CorruptCacheError, FaultKind, InputError, PrebakeError, gist, listed
from prebake.store.format import codecs
from prebake.store.storage.base import Storage

REMEDY = "Run `prebake verify --repair` and then the build, which encodes only what is lost."
DIGEST = "[0-9a-f]{32}"
MISREADINGS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_REMEDIES = {
    "damaged": REMEDY,
    "missing": f"If the cache is being copied, let the copy finish. If not: {REMEDY}",
    "unusable": "No checksum fails, so `prebake verify --repair` leaves it. Upgrade prebake, or build a new cache.",
}


class MismatchError(ValueError):
    """A file's bytes are not those that its checksum or its name vouches for."""


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def checked_digest(value: str) -> str:
    """Digests become file names, so one from a stranger's cache must not be a path."""
    if not re.fullmatch(DIGEST, value):
        raise ValueError(f"{value!r} is not a digest")
    return value


def damaged(storage: Storage, name: str, cause: str, kind: FaultKind = "damaged") -> CorruptCacheError:
    error = CorruptCacheError(f"{storage.describe(name)}: {cause}. {_REMEDIES[kind]}")
    error.file, error.cause, error._kind = name, cause, kind
    return error


def to_keep(error: CorruptCacheError) -> CorruptCacheError:
    """Without its traceback, whose frames would keep the damaged cache's files mapped."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


@contextmanager
def parsing(storage: Storage, name: str) -> Iterator[None]:
    """Report whatever goes wrong in reading a file as a fault of that file, of the right kind."""
    try:
        yield
    except PrebakeError:
        raise
    except FileNotFoundError as error:
        raise damaged(storage, name, "the file is missing", "missing") from error
    except MismatchError as error:
        raise damaged(storage, name, f"the file is damaged ({error})") from error
    except MISREADINGS as error:
        raise damaged(storage, name, f"the file cannot be used ({gist(error)})", "unusable") from error


@contextmanager
def understanding(place: str) -> Iterator[None]:
    """For making sense of a file whose checksum has held."""
    try:
        yield
    except PrebakeError:
        raise
    except MISREADINGS as error:
        raise InputError(
            f"{place}: the file is whole, but this prebake does not understand it ({gist(error)}). Upgrade prebake."
        ) from error


def newer_format(place: str, found: int, newest: int) -> InputError:
    return InputError(
        f"{place}: the cache has format {found}, and this prebake reads up to format {newest}. Upgrade prebake."
    )


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [str(name) for name in names if name not in known]:
        raise ValueError(f"unknown {what}: {listed(unknown)}")


def write_document(storage: Storage, name: str, body: dict[str, Any], format: int) -> None:
    storage.ensure(name, _signed({"format": format, **body}))


def read_document(storage: Storage, name: str) -> dict[str, Any]:
    with parsing(storage, name):
        content = storage.read(name)
        try:
            body = json.loads(content)
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise MismatchError("it is not JSON") from error
        if not isinstance(body, dict):
            raise MismatchError("it has no checksum")
        checksum, format = body.pop("checksum", None), body.get("format")
        # A newer format may have another kind of checksum.
        if type(format) is int and format > codecs.NEWEST and not _only_the_number_changed(body, content):
            raise newer_format(storage.describe(name), format, codecs.NEWEST)
        if checksum != digest_of(body):
            raise MismatchError("wrong checksum")
    with understanding(storage.describe(name)):
        if type(format) is not int or format < 1:
            raise ValueError(f"unknown format: {format!r}")
    return body


def _signed(body: dict[str, Any]) -> bytes:
    return json.dumps({**body, "checksum": digest_of(body)}, indent=1).encode() + b"\n"


def _only_the_number_changed(body: dict[str, Any], content: bytes) -> bool:
    """Whether this is a sound file of a known format, but for one byte of that number."""
    for format in range(1, codecs.NEWEST + 1):
        sound = _signed(body | {"format": format})
        if len(sound) == len(content) and sum(map(operator.ne, sound, content)) == 1:
            return True
    return False
