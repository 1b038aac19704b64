"""Bringing an export's folder up to date, so that a stop at any moment leaves nothing wrong to train on.

The config is put aside first and written last. The record lists each file before it exists, and until it is gone.
"""

import logging
import os
import posixpath
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from prebake._progress import Progress
from prebake.compat.exporters import _config
from prebake.compat.exporters._config import CONFIG
from prebake.compat.exporters._layout import File, Layout
from prebake.compat.exporters._record import Record, Written, read_record, write_record
from prebake.errors import InputError, counted, listed, printable
from prebake.store.format.recognition import LEFTOVER, PARTIAL
from prebake.store.storage.base import LOCK, TEMPORARY, PathLike, Storage, local_path
from prebake.store.storage.local import LocalStorage

_PUT_ASIDE = f"{CONFIG}.unfinished"
_RECORD_EVERY = 30.0  # seconds: the most work that a hard kill loses
_log = logging.getLogger("prebake")


class Changes(NamedTuple):
    written: int
    kept: int
    removed: int


class ExportFolder(LocalStorage):
    def __init__(self, folder: PathLike, trainer: str) -> None:
        super().__init__(local_path("The export's folder", folder))
        self.root = Path(os.path.realpath(self.root))
        self._trainer = trainer
        if printable(str(self.root)) != str(self.root):
            raise InputError(f"{self.root} has characters that a trainer's config cannot hold. Give another folder.")

    def announce_wait(self, quiet: bool = False) -> None:
        _log.warning("%s: another export is running. Waiting for it.", printable(self.label))

    def require_outside(self, cache: Storage) -> None:
        if cache.root and self.root.is_relative_to(os.path.realpath(cache.root)):
            raise InputError(f"{self.label} is within the cache, which holds only its own files. Give another folder.")

    def bring_up_to_date(self, layout: Layout) -> Changes:
        # A first look, without the lock: that is a file too, and must not land in a folder that is refused.
        record = self._own_record()
        current = self._current(record, layout)
        if len(current) == len(layout.files) and current == record.files and self._is_finished(record, layout):
            return Changes(written=0, kept=len(current), removed=0)
        with self.lock():
            record = self._own_record()
            self._refuse_to_replace_others(record, layout)
            current = self._current(record, layout)
            missing = [file for file in layout.files if file.name not in current]
            write_record(self, record)
            if self.exists(CONFIG):
                self.rename(CONFIG, _PUT_ASIDE)
            removed = self._remove_stale(record, current, {file.name for file in missing})
            record.files = {**current, **dict.fromkeys(file.name for file in missing)}
            self._write_files(record, missing)
            self._write_config(record, layout)
            self._tidy()
        return Changes(written=len(missing), kept=len(current), removed=removed)

    def warn_of_foreign_files(self, layout: Layout) -> None:
        """Those that the trainer would read with ours. They are named, and left alone."""
        own = {file.name for file in layout.files}
        folders = sorted({posixpath.dirname(name) for name in own})
        names = [posixpath.join(folder, name) for folder in folders for name in self.names(folder) if name[0] != "."]
        foreign = [name for name in names if name not in own and layout.is_read(name)]
        if foreign:
            _log.warning(
                "warning: the trainer would also read %s in %s that prebake did not write: %s. Move away any that you "
                "do not mean to train on.",
                counted(len(foreign), "file"),
                printable(self.label),
                listed(foreign),
            )

    def _own_record(self) -> Record:
        """Refuses a folder that is someone else's."""
        if self.exists("") and not self.root.is_dir():
            raise InputError(f"{self.label} is a file. Give a new or empty folder.")
        # Listed first, since another export may be starting, and its record comes before its other files.
        names = [name for name in self.names() if not self._is_scratch(name)]
        record = read_record(self)
        if record is None:
            if names:
                raise InputError(
                    f"{self.label} is not empty ({listed(names, 3)}), and is not an export of prebake's, so it is left "
                    "as it is. Give a new or empty folder."
                )
            return Record(self._trainer)
        if record.to != self._trainer:
            raise InputError(f"{self.label} holds an export to {record.to}. Give another folder, or delete this one.")
        return record

    def _refuse_to_replace_others(self, record: Record, layout: Layout) -> None:
        new = [file.name for file in layout.files if file.name not in record.files]
        if taken := [name for name in new if os.path.lexists(self.path(name))]:
            raise InputError(
                f"{self.label} has files that prebake did not write, under names that the export needs: "
                f"{listed(taken)}. Move them away."
            )

    def _is_scratch(self, name: str) -> bool:
        """All that an export leaves if it is killed before its first record."""
        if name == TEMPORARY and os.path.isdir(self.path(name)):
            return all(map(LEFTOVER.fullmatch, self.names(name)))
        return name == LOCK

    def _current(self, record: Record, layout: Layout) -> dict[str, Written]:
        """The files that are wanted, and are still as they were written."""
        current = {}
        for file in layout.files:
            written = record.files.get(file.name)
            if written and written.stamp == file.stamp and self._is_intact(file.name, written):
                current[file.name] = written
        return current

    def _is_intact(self, name: str, written: Written) -> bool:
        with suppress(FileNotFoundError), self.reading(name):
            state = os.stat(self.path(name))
            if stat.S_ISREG(state.st_mode) and state.st_size == written.size:
                # A copy of the folder has new times, and only then are its files read.
                return state.st_mtime_ns == written.modified or xxh3_64_hexdigest(self.read(name)) == written.checksum
        return False

    def _remove_stale(self, record: Record, current: dict[str, Written], coming: set[str]) -> int:
        """Before any writing, since a trainer may be given a copy of the config. Counts those that go for good."""
        stale = [name for name in record.files if name not in current]
        removed = sum(name not in coming and self.exists(name) for name in stale)
        for name in stale:
            self.delete(name)
        for folder in set(map(posixpath.dirname, stale)) - {""}:
            with suppress(OSError):  # it is not empty
                os.rmdir(self.path(folder))
        return removed

    def _write_files(self, record: Record, files: list[File]) -> None:
        write_record(self, record)
        recorded = time.monotonic()
        try:
            with Progress("exporting", len(files)) as progress:
                for file in files:
                    content = file.content()
                    self.write(file.name, [content])
                    with self.reading(file.name):
                        modified = os.stat(self.path(file.name)).st_mtime_ns
                    record.files[file.name] = Written(file.stamp, len(content), modified, xxh3_64_hexdigest(content))
                    progress.advance(1)
                    if time.monotonic() - recorded > _RECORD_EVERY:
                        write_record(self, record)
                        recorded = time.monotonic()
        except BaseException:
            with suppress(OSError):  # a full disk must not hide the first error
                write_record(self, record)
            raise

    def _is_finished(self, record: Record, layout: Layout) -> bool:
        if self._partial_files() or self.exists(_PUT_ASIDE) or not self.is_file(CONFIG):
            return False
        config = _config.parsed(self.read(CONFIG))
        if config is None:
            return False
        return _config.digest_of_own_part(config) == record.config == _config.digest_of_layout(layout)

    def _write_config(self, record: Record, layout: Layout) -> None:
        before = self.read(_PUT_ASIDE) if self.is_file(_PUT_ASIDE) else b""
        earlier = _config.parsed(before)
        content = _config.rendered(layout, earlier)
        digest = _config.digest_of_layout(layout)
        found = None if earlier is None else _config.digest_of_own_part(earlier)
        if found == digest:  # so the user's comments stay too
            self.rename(_PUT_ASIDE, CONFIG)
        else:
            was_cut_short = content.startswith(before)
            if not was_cut_short and (found is None or found != record.config):
                self._keep_edits(before)
            self.write(CONFIG, [content])
            self.delete(_PUT_ASIDE)
        record.config = digest
        write_record(self, record)

    def _keep_edits(self, content: bytes) -> None:
        name = f"{CONFIG}.edited-{xxh3_64_hexdigest(content)[:8]}"
        self.write(name, [content])
        _log.warning(
            "warning: %s was changed outside [general], or is not TOML, and is written anew. Yours is now %s.",
            printable(self.describe(CONFIG)),
            name,
        )

    def _partial_files(self) -> list[str]:
        """Of an export that was killed."""
        return [f"{TEMPORARY}/{name}" for name in self.names(TEMPORARY) if PARTIAL.fullmatch(name)]

    def _tidy(self) -> None:
        for name in self._partial_files():
            self.delete_unless_busy(name)
        with suppress(OSError):
            os.rmdir(self.path(TEMPORARY))
