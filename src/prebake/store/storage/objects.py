"""Object stores and web servers, through fsspec, with retries. Every failure is an OSError."""

import errno
import io
import logging
import os
import random
import re
import sys
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import IO, Any, NamedTuple, TypeVar

from prebake.errors import InputError, MissingExtraError, gist, printable
from prebake.store.storage.hub import Hub

REQUESTS = 16  # at once
PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds between attempts
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "xet_hash", "mtime", "LastModified", "last_modified", "created")
_Out = TypeVar("_Out")
_log = logging.getLogger("prebake")
_systems: dict[object, Any] = {}


def _forget_parents_loop() -> None:
    """Before 2025.3.2, fsspec in a forked process waits for ever on the parent's thread."""
    if asyn := sys.modules.get("fsspec.asyn"):
        asyn.reset_lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_parents_loop)


class Stat(NamedTuple):
    size: int | None
    version: str | None  # changes whenever the content does
    folder: bool = False


def is_remote(path: object) -> bool:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    return isinstance(text, str) and "://" in text and not text.startswith("file://")


def without_secrets(url: str) -> str:
    """A name without a password is a token on the web, but Azure's container elsewhere."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|(?:(?<=http://)|(?<=https://))[^/@\s]+@", "", url)


def _stat(info: Mapping[str, Any]) -> Stat:
    version = next((str(info[key]) for key in _VERSIONS if info.get(key)), None)
    return Stat(info.get("size"), version, info.get("type") == "directory")


def _is_final(error: BaseException) -> bool:
    # Over HTTP, fsspec calls a file missing whatever went wrong in asking for it.
    status = getattr(error, "status", None) or getattr(error.__cause__, "status", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)  # the hub's
    if status is not None:
        return 400 <= status < 500 and status not in (408, 429)
    if isinstance(error, FileNotFoundError):
        return not isinstance(error.__cause__, ConnectionError | TimeoutError) and not _is_http(error.__cause__)
    final = PermissionError | FileExistsError | IsADirectoryError | NotADirectoryError | NotImplementedError | TypeError
    refused = getattr(error, "errno", None) in (errno.ENOSYS, errno.ENOSPC) or is_conflict(error)
    refused |= _s3_code(error) in ("InvalidRange", "416")
    return refused or isinstance(error, final) or bool(re.search("Credential|ParamValid", type(error).__name__))


def _is_http(error: BaseException | None) -> bool:
    return type(error).__module__.startswith("aiohttp")


def _s3_code(error: BaseException) -> str | None:
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def is_conflict(error: BaseException) -> bool:
    """Whether a conditional write found its condition false."""
    return isinstance(error, FileExistsError) or _s3_code(error) in ("PreconditionFailed", "412")


@cache
def _warn_of_whole_files(host: str) -> None:
    _log.warning("%s ignores Range requests, so reading part of a file fetches all of it.", printable(host))


def retried(attempt: Callable[[], _Out]) -> _Out:
    for pause in (*PAUSES, None):
        try:
            return attempt()
        except Exception as error:  # each store's library has errors of its own
            if pause is not None and not _is_final(error):
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
            elif _is_http(cause := error.__cause__) and getattr(cause, "status", None) not in (404, 410):
                raise OSError(errno.EIO, without_secrets(gist(cause or error))) from error
            elif isinstance(error, OSError):
                raise
            else:
                raise OSError(errno.EIO, without_secrets(gist(error))) from error
    raise AssertionError


class Objects:
    """What lies at and below one URL. `name` is relative to it."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.url = url.rstrip("/")
        self._options = dict(options or {})
        self.protocol = url.partition("://")[0].lower()
        self.web = self.protocol in ("http", "https")

    @property
    def system(self) -> Any:
        """Made anew in a forked process, and when the settings in the environment have changed."""
        import fsspec

        settings = [os.environ.get(f"AWS_{name}") for name in ("ENDPOINT_URL", "PROFILE", "ACCESS_KEY_ID")]
        place = self.url.split("/")[2]
        key = repr((os.getpid(), self.protocol, place, self._options, fsspec.config.conf, settings))
        if key not in _systems:
            fresh = {"use_listings_cache": False, "skip_instance_cache": True}
            try:
                system = fsspec.core.url_to_fs(self.url, **fresh | self._options)[0]
            except ImportError as error:
                extra = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http"}.get(self.protocol)
                remedy = f'Run: pip install "prebake[{extra}]"' if extra else f"{gist(error)}."
                raise MissingExtraError(f"{self.protocol}:// needs another package. {remedy}") from error
            except (ValueError, TypeError) as error:
                raise InputError(f"{without_secrets(self.url)} cannot be opened ({gist(error)}).") from error
            _systems[key] = Hub(system) if self.protocol == "hf" else system
        return _systems[key]

    def _call(self, method: str, name: str, *arguments: Any, **options: Any) -> Any:
        function, url = getattr(self.system, method), f"{self.url}/{name}".rstrip("/")
        return retried(lambda: function(url, *arguments, **options))

    def stat(self, name: str = "") -> Stat:
        return _stat(self._call("info", name))

    def listing(self, name: str = "") -> dict[str, Stat]:
        own = self.system._strip_protocol(f"{self.url}/{name}").rstrip("/")
        found = ((info["name"].rstrip("/"), info) for info in self._call("ls", name, detail=True))
        return {path.rpartition("/")[2]: _stat(info) for path, info in found if path != own}

    def matches(self) -> list[str]:
        return [] if self.web else [self.system.unstrip_protocol(path) for path in self._call("glob", "")]

    def read(self, name: str = "", start: int = 0, length: int = -1) -> bytes:
        """Short only where the file ends."""
        if not length:
            return b""
        if length < 0:
            return bytes(self._call("cat_file", name)[start:])
        try:
            content = self._call("cat_file", name, start=start, end=start + length)
        except OSError:
            if start < (self.stat(name).size or 0):
                raise
            return b""
        # A plain web server sends the whole file, whatever range it is asked for.
        whole = self.web and len(content) != length and len(content) == self.stat(name).size
        if whole and len(content) > length:
            _warn_of_whole_files(without_secrets(self.url).split("/")[2])
        return bytes(content[start : start + length] if whole else content)

    def download(self, name: str, path: str) -> None:
        self._call("get_file", name, path)

    def upload(self, name: str, path: str) -> None:
        system = self.system
        retried(lambda: system.put_file(path, f"{self.url}/{name}"))

    def write(self, name: str, content: bytes, **conditions: str) -> None:
        self._call("pipe_file", name, content, **conditions)

    def delete(self, name: str) -> None:
        self._call("rm_file", name)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Ranges(self), 1 << 22)


class _Ranges(io.RawIOBase):
    def __init__(self, file: Objects) -> None:
        self._file = file
        self._size = file.stat().size or 0
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self._size)[whence] + offset, 0)
        return self._at

    def readall(self) -> bytes:
        return self.read(max(self._size - self._at, 0)) or b""

    def readinto(self, target: Any) -> int:
        content = self._file.read("", self._at, max(min(len(target), self._size - self._at), 0))
        target[: len(content)] = content
        self._at += len(content)
        return len(content)
