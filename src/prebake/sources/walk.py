"""Listing a folder tree, without the litter that tools leave in it."""

import os
import time
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from prebake._threads import ahead
from prebake.errors import InputError, NotFoundError
from prebake.media import video
from prebake.media.text import storable
from prebake.sources.base import File, Input, Scan, VideoFile
from prebake.sources.paths import Place, Remote, object_stamp, place_at, stamp_of
from prebake.store.memo import file_stamp
from prebake.store.storage.base import BUILD_RECORD, MANIFEST, PathLike, local_path
from prebake.store.storage.objects import REQUESTS

_LITTER_FOLDERS = {"__MACOSX", "_latent_cache", "_t_e_cache", "_clip_vision_cache", "__pycache__", "@eaDir"}
_MARKS = {MANIFEST, BUILD_RECORD}  # of a cache
_LITTER_FILES = {"Thumbs.db", "desktop.ini", "metadata_cache.json"}


def existing_folder(what: str, path: PathLike) -> Place:
    folder = place_at(what, path)
    if not folder.exists():
        raise NotFoundError(f"{what}, {folder}, does not exist. Check the path.")
    if not folder.is_dir():
        raise InputError(f"{what}, {folder}, is a file. Give a folder.")
    return folder


def local_folder(what: str, path: PathLike) -> Path:
    return Path(existing_folder(what, local_path(what, path)))


def as_input(file: File, extension: str) -> Input:
    if extension not in video.EXTENSIONS:
        return file
    with suppress(OSError):  # reading it will say why
        file.stamp = file.stamp or stamp_of(file.path, settled=True)
    return VideoFile(file.path, file.stamp)


def file_at(path: Place) -> Input:
    file = File(os.fspath(path), None)
    with suppress(OSError):
        file.stamp = stamp_of(file.path)
    return as_input(file, path.suffix[1:].lower())


def match_key(name: str) -> str:
    """macOS spells an accent in a file's name as two characters, and most other tools as one."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def shared_folder(names: Collection[str]) -> str:
    """The folder that holds all of these, with its closing slash, or ""."""
    folder, last = min(names, default=""), max(names, default="")
    while not last.startswith(folder := folder[: folder.rfind("/", 0, -1) + 1]):
        pass
    return folder


def _found(name: str, relative: str, file: File) -> list[tuple[str, str, str, File]]:
    stem, _, extension = relative.rpartition(".") if "." in name else (relative, "", "")
    return [] if extension == "npz" else [(match_key(stem), extension.lower(), relative, file)]


class Tree:
    """The files under one folder, as (relative stem, lower-case extension, relative path, file)."""

    def __init__(self, root: Place, scan: Scan, skip: Iterable[Place | None] = ()) -> None:
        self._root, self._scan = root, scan
        self._skip = {os.path.realpath(path) for path in (*skip, scan.cache) if path is not None}
        self._now = time.time_ns()

    def __iter__(self) -> Iterator[tuple[str, str, str, File]]:
        return self._objects(self._root) if isinstance(self._root, Remote) else self._files()

    def _objects(self, root: Remote) -> Iterator[tuple[str, str, str, File]]:
        folders = [""]
        while folders:
            level, folders = folders, []
            listings = ahead(lambda prefix: (root / prefix).listing(), level, 0, threads=REQUESTS)
            for prefix, listing in zip(level, listings, strict=True):
                for name, stat in listing.items() if not prefix or not listing.keys() & _MARKS else ():
                    url, relative = os.fspath(root / (prefix + name)), prefix + storable(name)
                    if name[:1] in ("", ".") or name in _LITTER_FILES:
                        continue
                    if not stat.folder:
                        yield from _found(name, relative, File(url, object_stamp(url, stat)))
                    elif self._enters(relative, os.path.realpath(url), ()):
                        folders.append(f"{prefix}{name}/")

    def _files(self) -> Iterator[tuple[str, str, str, File]]:
        above: tuple[str, ...] = (os.path.realpath(self._root),)
        pending = [("", os.path.abspath(self._root), above)]
        while pending:
            prefix, folder, ancestors = pending.pop()
            for entry in self._entries(prefix, folder):
                name = entry.name
                if name[0] == "." or name in _LITTER_FILES:
                    continue
                relative = prefix + name if name.isascii() else prefix + storable(name)
                try:
                    regular = entry.is_file()
                    stamp = file_stamp(entry.path, entry.stat(), self._now)
                except OSError:  # a dangling link; reading it will say so
                    regular, stamp = True, None
                if regular:
                    yield from _found(name, relative, File(entry.path, stamp))
                elif not entry.is_dir():
                    self._scan.warnings.append((relative, "ignored: not a regular file"))
                elif self._enters(relative, real := os.path.realpath(entry.path), ancestors):
                    pending.append((f"{relative}/", entry.path, (*ancestors, real)))

    def _entries(self, prefix: str, folder: str) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return list(entries)
        except OSError as error:
            if not prefix:
                raise InputError(f"{self._root}: cannot be listed ({error.strerror}).") from error
            self._scan.rejected.append((prefix, f"the folder cannot be listed ({error.strerror})"))
            return []

    def _enters(self, relative: str, real: str, ancestors: tuple[str, ...]) -> bool:
        name = relative.rpartition("/")[2]
        ours = any(os.path.exists(os.path.join(real, mark)) for mark in _MARKS)
        if ours or real in self._skip or name in _LITTER_FOLDERS:
            return False
        if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
            self._scan.warnings.append((f"{relative}/", "ignored: a link back to a folder that holds it"))
            return False
        if name == "cache":
            self._scan.warnings.append((f"{relative}/", "ignored as another tool's cache. Rename it to include it"))
            return False
        return True
