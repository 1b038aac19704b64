"""Captions in text files that share a picture's stem."""

import math
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from prebake._problems import Kind
from prebake._threads import ahead
from prebake.errors import counted
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.text import decode_text, split_captions
from prebake.sources.base import ItemBatch, Scan
from prebake.sources.inputs import File, Files, Home, failure
from prebake.sources.paths import Place
from prebake.sources.walk import FileList, Found, match_key, stem_keys
from prebake.store.keys import KEY, KeyTable, first_places, halves, is_set
from prebake.store.storage.objects import REQUESTS
from prebake.store.tensor import Array

LINES = {
    "alternatives": "each line is an alternative caption",
    "first": "only the first line is used",
    "whole": "all the lines are one caption",
}
ENDINGS = (".txt", ".caption")
_DECODED = 1  # turns a file's stamp into the key of its text. It changes whenever decoding does
_SECONDS_A_FILE = 1e-4


class Sidecars:
    """A walk offers files to `claim`. Then come `match`, `caption` for each batch of the pictures, and `finish`."""

    def __init__(self, root: Place, scan: Scan, lines: str, endings: Sequence[str] = ENDINGS) -> None:
        """Of two files for one picture, that with the earlier of `endings` is used."""
        self._endings = tuple(ending.lower() for ending in endings)
        self._found = FileList(root)
        self._scan, self._lines = scan, lines
        self._captioned = self._multiline = self._structured = 0

    def claim(self, found: Found) -> bool:
        """Takes the file if it has a caption file's name."""
        _, extension, relative, path, stamp = found
        if f".{extension}" in self._endings:
            self._found.add(found)
            return True
        for ending in self._endings:  # such as .tags.txt
            if relative.lower().endswith(ending):
                self._found.add((match_key(relative[: -len(ending)]), extension, relative, path, stamp))
                return True
        return False

    def match(self, ids: Any, stems: Array) -> Array:
        """The number of each picture's caption file, or -1."""
        self._files, own_stems = self._found.finish()
        self._unread = len(self._files)
        self._chosen = self._choose(own_stems)
        table = KeyTable(own_stems)
        firsts = table.find(stems)
        if len(self._files):
            # Some captioning tools keep the picture's extension: a.jpg.txt.
            bare = np.flatnonzero(firsts < 0)
            spelled = map(os.path.splitext, ids.take(bare).to_pylist())
            firsts[bare] = table.find(stem_keys(match_key(stem) + extension for stem, extension in spelled))
        return np.concatenate([self._chosen, [-1]])[firsts]

    def _choose(self, stems: Array) -> Array:
        """For the first file of each stem, the one that is used. For the others, -1."""
        firsts = first_places(stems)
        chosen = np.where(firsts == np.arange(len(firsts)), firsts, -1)
        for other in np.flatnonzero(chosen < 0).tolist():
            rivals = {self._name(number): number for number in (int(chosen[firsts[other]]), other)}
            used, *unused = sorted(rivals, key=lambda name: (not name.lower().endswith(self._endings[0]), name))
            self._scan.warn_all(unused, f"ignored: {used} is used instead", Kind.SECOND_FILE)
            chosen[firsts[other]] = rivals[used]
        return chosen

    def _name(self, number: int) -> str:
        return str(self._files.names[number].as_py())

    def caption(self, batch: ItemBatch, numbers: Array) -> tuple[ItemBatch, dict[int, str]]:
        """The batch with the captions of these files, and the rows whose file is unusable, with the reasons."""
        rows = np.flatnonzero(numbers >= 0).tolist()
        faults = {}
        if not rows:
            return batch, {}
        ids = batch.ids
        captions = batch.caption_lists()
        for row, value in zip(rows, self._texts(self._files.take(numbers[rows])), strict=True):
            warning, separator, text = value.partition("\0")
            if warning:
                reason = f"its caption file {self._name(numbers[row])}: {warning}"
                if not separator:
                    faults[row] = reason
                    continue
                self._scan.warn(ids[row].as_py(), reason, Kind.TEXT_ENCODING)
            found = split_captions(text, self._lines)
            if "\n" in text:
                is_structured = self._lines != "whole" and found == (text,)
                self._structured += is_structured
                self._multiline += not is_structured
            if not captions[row]:
                captions[row] = found
                self._captioned += bool(found)
            elif found and found != captions[row]:
                self._scan.warn(ids[row].as_py(), "its own caption file differs, and is not used")
        return batch.with_captions(captions), faults

    def _texts(self, files: Files) -> list[str]:
        """What `_read` gives for each, from the memo where that has it."""
        stamped = is_set(files.stamps())
        keys = (halves(files.stamps()) ^ np.uint64(_DECODED)).view(KEY).ravel()
        values: list[Any] = self._scan.memo.get_many(keys).to_numpy(zero_copy_only=False).tolist()
        unknown = np.array([row for row, value in enumerate(values) if value is None], np.int64)
        with closing(self._read_all(files, unknown)) as results:
            for rows, contents in results:
                for row, content in zip(rows.tolist(), contents, strict=True):
                    values[row] = content
                pairs = zip(keys[rows].tolist(), contents, stamped[rows].tolist(), strict=True)
                self._scan.memo.put_many((key, value) for key, value, trusted in pairs if trusted and b"\0" in value)
        self._unread -= len(files)
        return [value.decode(errors="replace") for value in values]

    def _read_all(self, files: Files, rows: Array) -> Generator[tuple[Array, list[bytes]], None, None]:
        cores = self._scan.cores

        def read(some: Array) -> tuple[Array, list[bytes]]:
            return some, _read(files.take(some))

        def read_elsewhere(some: Array) -> tuple[Array, list[bytes]]:
            return some, cores.call(_read, files.take(some))

        def runs(length: int) -> Iterator[Array]:
            return (rows[start : start + length] for start in range(0, len(rows), length))

        if files.home != Home.DISK:
            return ahead(read, runs(1), 0, threads=REQUESTS)
        if processes := cores.processes_for(self._unread * len(rows) / len(files) * _SECONDS_A_FILE):
            return ahead(read_elsewhere, runs(math.ceil(len(files) / (2 * processes))), processes, threads=processes)
        return (read(some) for some in runs(512))  # threads would only slow small local files

    def finish(self, ids: Any, numbers: Array) -> None:
        """Tell of what was odd. The arguments are those of `match`, and its result."""
        scan = self._scan
        matched = np.flatnonzero(numbers >= 0)
        first_readers = np.full(len(self._files), len(numbers))
        np.minimum.at(first_readers, numbers[matched], matched)
        for row in matched[first_readers[numbers[matched]] != matched].tolist():
            reason = f"shares the caption file {self._name(numbers[row])} with {ids[first_readers[numbers[row]]]}"
            scan.warn(ids[row].as_py(), reason, Kind.SHARED_CAPTION)
        used = self._chosen[self._chosen >= 0]
        strays = self._files.names.take(used[first_readers[used] == len(numbers)])
        scan.warn_all(strays.to_pylist(), "ignored: a caption file without a picture")
        if self._captioned:
            scan.note(f"{counted(self._captioned, 'caption file')} with a picture's stem")
        if self._structured:
            scan.note(f"{counted(self._structured, 'structured caption')} of several lines, kept whole")
        if self._multiline and self._lines in LINES:
            scan.note(f"in caption files of several lines, {LINES[self._lines]} (see --lines)")


def endings_for(extension: str | None) -> tuple[str, ...]:
    """What an option's value stands for, which may lack its dot."""
    if not extension:
        return ENDINGS
    return (extension if extension[0] in "._-" else f".{extension}",)


def _read(files: Files) -> list[bytes]:
    """For each a warning, a zero byte and the text; or just the reason why there is none."""
    values = []
    for file in files.inputs():
        assert isinstance(file, File)
        try:
            if (content := file.read(limits.CAPTION_BYTES)) is None:
                raise Unusable(f"it is larger than {limits.CAPTION_BYTES:,} bytes. Shorten it")
            text, warning = decode_text(content)
            values.append(f"{warning or ''}\0{text.strip()}".encode())
        except (OSError, Unusable) as error:
            values.append(failure(error).encode(errors="replace"))
    return values
