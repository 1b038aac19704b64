"""Fetching one file, whole and checked or not at all."""

import hashlib
import http.client
import logging
import os
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

from prebake.errors import InputError, StorageError, gist, printable

_log = logging.getLogger("prebake")


def download(url: str, target: Path, md5: str) -> None:
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    hasher = hashlib.md5(usedforsecurity=False)
    _log.warning("downloading %s to %s", printable(url), printable(str(target)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=60) as reply, open(partial, "xb") as file:
            while chunk := reply.read(1 << 20):
                hasher.update(chunk)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        if hasher.hexdigest() == md5.lower():
            os.replace(partial, target)
            return
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise StorageError(f"{url}: cannot be downloaded ({gist(error)}). Fetch it by hand to {target}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
    raise InputError(f"{url}: its MD5 checksum is {hasher.hexdigest()}, not {md5} (half a download?). Try again.")
