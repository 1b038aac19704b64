"""Listing a folder tree, without the litter that tools leave in it."""

import os
import stat
import time
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from prebake._file_state import entry_state
from prebake._threads import ahead
from prebake.errors import InputError, NotFoundError
from prebake.media import video
from prebake.media.text import storable
from prebake.sources.base import BATCH_ITEMS, Scan
from prebake.sources.inputs import File, Files, Input, VideoFile
from prebake.sources.paths import Place, Remote, full_name, object_stamp, place_at, stamp_of
from prebake.store.keys import KEY, digests_of, keys_of
from prebake.store.memo import file_stamp
from prebake.store.storage.base import BUILD_RECORD, MANIFEST, PathLike, local_path
from prebake.store.storage.objects import REQUESTS
from prebake.store.tensor import Array

# A relative stem, a lower-case extension, a relative path as an id spells it, the full path, and a stamp.
Found: TypeAlias = tuple[str, str, str, str, bytes | None]
_LITTER_FOLDERS = {"__MACOSX", "_latent_cache", "_t_e_cache", "_clip_vision_cache", "__pycache__", "@eaDir"}
_LITTER_FOLDERS |= {"$RECYCLE.BIN", "$Recycle.Bin", "System Volume Information"}  # at the root of a Windows drive
# These may hold pictures, so they get a warning.
_WORKING_FOLDERS = {"cache", "_controls", "workspace-cache", "wandb", "lightning_logs"}
_SAMPLE_FOLDERS = {"sample", "samples"}  # beside checkpoints
_MARKS = {MANIFEST, BUILD_RECORD}  # of a cache
_LITTER_FILES = {"Thumbs.db", "thumbs.db", "desktop.ini", "Desktop.ini", "metadata_cache.json"}


def existing_folder(what: str, path: PathLike) -> Place:
    folder = place_at(what, path)
    if not folder.exists():
        raise NotFoundError(f"{what}, {folder}, does not exist. Check the path.")
    if not folder.is_dir():
        raise InputError(f"{what}, {folder}, is a file. Give a folder.")
    return folder


def local_folder(what: str, path: PathLike) -> Path:
    return Path(existing_folder(what, local_path(what, path)))


def is_cache(folder: PathLike) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS)


def as_input(file: File, extension: str) -> Input:
    if extension not in video.EXTENSIONS:
        return file
    return VideoFile(file.path, video_stamp(file.path, file.stamp))


def video_stamp(path: str, stamp: bytes | None) -> bytes | None:
    """A video is worth a moment's wait for a stamp."""
    with suppress(OSError):  # reading it will say why
        return stamp or stamp_of(path, settled=True)
    return None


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


def stem_keys(stems: Iterable[str]) -> Array:
    """Stems are matched by their digests, which take a fraction of the memory."""
    return digests_of(map(str.encode, stems))


class FileList:
    """Collects files under one root in about 40 bytes each, besides their names."""

    def __init__(self, root: Place) -> None:
        self._root = f"{os.fspath(root)}/" if isinstance(root, Remote) else os.path.join(full_name(root), "")
        self._waiting: list[Found] = []
        self._names: list[Any] = []
        self._stems, self._stamps, self._videos = bytearray(), bytearray(), bytearray()
        self._odd_paths: dict[str, str] = {}

    def add(self, found: Found, is_video: bool = False) -> None:
        self._waiting.append(found)
        self._videos.append(is_video)
        if len(self._waiting) == BATCH_ITEMS:
            self._pack()

    def finish(self) -> tuple[Files, Array]:
        """The files, and the keys of their stems."""
        self._pack()
        names = pa.chunked_array(self._names, pa.large_string()).combine_chunks()
        self._names = [names]
        stamps, videos = np.frombuffer(self._stamps, KEY), np.frombuffer(self._videos, bool)
        return Files(self._root, names, stamps, videos, self._odd_paths), np.frombuffer(self._stems, KEY)

    def _pack(self) -> None:
        if self._waiting:
            stems, _, names, paths, stamps = zip(*self._waiting, strict=True)
            self._names.append(pa.array(names, pa.large_string()))
            self._stems += stem_keys(stems).tobytes()
            self._stamps += keys_of(stamps).tobytes()
            # Names are UTF-8, which a file's own bytes or the system's locale may not be.
            if "\\" in (joined := "".join(names)) or not joined.isascii():
                for name, path in zip(names, paths, strict=True):
                    if not path.replace(os.sep, "/").endswith(name):
                        self._odd_paths[name] = path
            self._waiting = []


class Tree:
    """The files under one folder, as (relative stem, lower-case extension, relative path, file)."""

    def __init__(self, root: Place, scan: Scan, skip: Iterable[Place | None] = ()) -> None:
        self._root, self._scan = root, scan
        self._skip = {os.path.realpath(path) for path in (*skip, scan.cache) if path is not None}
        self._now = time.time_ns()

    def __iter__(self) -> Iterator[tuple[str, str, str, File]]:
        return ((stem, extension, name, File(path, stamp)) for stem, extension, name, path, stamp in self.found())

    def found(self) -> Iterator[Found]:
        """The same with no object for each file."""
        files = self._objects(self._root) if isinstance(self._root, Remote) else self._files()
        for relative, path, stamp in files:
            stem, dot, extension = relative.rpartition(".")
            if not dot or "/" in extension:
                stem, extension = relative, ""
            if extension == "npz":
                self._scan.note("*.npz files are skipped, as another trainer's latents")
            else:
                yield stem if stem.isascii() else match_key(stem), extension.lower(), relative, path, stamp

    def _objects(self, root: Remote) -> Iterator[tuple[str, str, bytes | None]]:
        folders = [""]
        while folders:
            level, folders = folders, []
            listings = ahead(lambda prefix: (root / prefix).listing(), level, 0, threads=REQUESTS)
            for prefix, listing in zip(level, listings, strict=True):
                if prefix and listing.keys() & _MARKS:
                    continue
                for name, state in listing.items():
                    url, relative = os.fspath(root / (prefix + name)), prefix + storable(name)
                    if name[:1] in ("", ".") or name in _LITTER_FILES:
                        continue
                    if not state.folder:
                        yield relative, url, object_stamp(url, state)
                    elif self._enters(relative, os.path.realpath(url), ()):
                        folders.append(f"{prefix}{name}/")

    def _files(self) -> Iterator[tuple[str, str, bytes | None]]:
        above: tuple[str, ...] = (os.path.realpath(self._root),)
        pending = [("", os.path.abspath(self._root), above)]
        while pending:
            prefix, folder, ancestors = pending.pop()
            base = os.path.join(folder, "")
            for entry in self._entries(prefix, folder):
                name = entry.name
                if name[0] == "." or name in _LITTER_FILES:
                    continue
                relative, path = prefix + (name if name.isascii() else storable(name)), base + name
                try:
                    state = entry_state(entry)
                except OSError:  # a dangling link; reading it will say so
                    yield relative, path, None
                    continue
                if stat.S_ISREG(state.st_mode):
                    yield relative, path, file_stamp(path, state, self._now)
                elif not stat.S_ISDIR(state.st_mode):
                    self._scan.warn(relative, "ignored: not a regular file")
                elif self._enters(relative, real := os.path.realpath(path), ancestors):
                    pending.append((f"{relative}/", path, (*ancestors, real)))

    def _entries(self, prefix: str, folder: str) -> Iterator[os.DirEntry[str]]:
        try:
            with ExitStack() as stack:
                place: Any = folder
                if os.scandir in os.supports_fd:  # then a stat need not follow the whole path again
                    place = os.open(folder, os.O_RDONLY)
                    stack.callback(os.close, place)
                yield from stack.enter_context(os.scandir(place))
        except OSError as error:
            if not prefix:
                raise InputError(f"{self._root}: cannot be listed ({error.strerror}).") from error
            self._scan.reject(prefix, f"the folder cannot be listed ({error.strerror})")

    def _enters(self, relative: str, real: str, ancestors: tuple[str, ...]) -> bool:
        name = relative.rpartition("/")[2]
        if is_cache(real) or real in self._skip or name in _LITTER_FOLDERS:
            return False
        if any(Path(ancestor).is_relative_to(real) for ancestor in ancestors):
            self._scan.warn(f"{relative}/", "ignored: a link back to a folder that holds it")
            return False
        if name in _WORKING_FOLDERS or (name in _SAMPLE_FOLDERS and any(Path(real).parent.glob("*.safetensors"))):
            self._scan.warn(f"{relative}/", "ignored as another tool's working folder. Rename it to include it")
            return False
        return True
