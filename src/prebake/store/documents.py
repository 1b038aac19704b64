"""Digests of JSON values, and JSON files that carry their own checksum."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import xxhash

from prebake.errors import CorruptCacheError, InputError, PrebakeError, gist
from prebake.store.storage import Storage

REMEDY = "Run `prebake verify --repair` and then the build, which encodes only what is lost."
FORMAT = 1
DIGEST = "[0-9a-f]{32}"


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def checked_digest(value: str) -> str:
    """Digests become file names, so one from a stranger's cache must not be a path."""
    if not re.fullmatch(DIGEST, value):
        raise ValueError(f"{value!r} is not a digest")
    return value


def damaged(storage: Storage, name: str, cause: str) -> CorruptCacheError:
    error = CorruptCacheError(f"{storage.describe(name)}: {cause}. {REMEDY}")
    error.file, error.cause = name, cause
    return error


@contextmanager
def parsing(storage: Storage, name: str) -> Iterator[None]:
    """Report whatever goes wrong in making sense of a file as damage to that file."""
    try:
        yield
    except PrebakeError:
        raise
    except FileNotFoundError as error:
        raise damaged(storage, name, "the file is missing") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise damaged(storage, name, f"the file is damaged ({gist(error)})") from error


def write_document(storage: Storage, name: str, body: dict[str, Any]) -> None:
    body = {"format": FORMAT, **body}
    storage.ensure(name, json.dumps({**body, "checksum": digest_of(body)}, indent=1).encode() + b"\n")


def read_document(storage: Storage, name: str) -> dict[str, Any]:
    with parsing(storage, name):
        body: dict[str, Any] = json.loads(storage.read(name))
        if type(body["format"]) is int and body["format"] > FORMAT:
            raise InputError(
                f"{storage.describe(name)}: the cache has format {body['format']}, and this prebake reads "
                f"up to format {FORMAT}. Upgrade prebake."
            )
        if body.pop("checksum") != digest_of(body):
            raise ValueError("wrong checksum")
        return body
