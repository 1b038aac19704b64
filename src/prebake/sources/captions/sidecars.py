"""Captions in text files that share a picture's stem."""

import os
from contextlib import suppress

from prebake._threads import ahead
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.text import decode_text, split_captions
from prebake.sources.base import File, Scan, failure
from prebake.store.storage.objects import REQUESTS, is_remote

LINES = {
    "alternatives": "each line is an alternative caption",
    "first": "only the first line is used",
    "whole": "all the lines are one caption",
}


class Sidecars:
    def __init__(self, scan: Scan, lines: str, extension: str | None = None) -> None:
        self.extensions = (extension.lstrip(".").lower(),) if extension else ("txt", "caption")
        self._scan, self._lines = scan, lines
        self._files: dict[str, tuple[str, File]] = {}
        self._readers: dict[str, str] = {}
        self._multiline = 0

    def __len__(self) -> int:
        return len(self._files)

    def add(self, stem: str, relative: str, file: File) -> None:
        if stem in self._files:
            both = [self._files[stem], (relative, file)]
            both.sort(key=lambda pair: (not pair[0].lower().endswith(".txt"), pair[0]))
            self._scan.warnings.append((both[1][0], f"ignored: {both[0][0]} is used instead"))
            relative, file = both[0]
        self._files[stem] = relative, file

    def fetch(self) -> None:
        """Read remote caption files many at a time, into the memo."""

        def attempt(file: File) -> None:
            with suppress(OSError, Unusable):  # `read` will say why
                self._load(file)

        files = [file for _, file in self._files.values() if file.stamp and is_remote(file.path)]
        list(ahead(attempt, [file for file in files if self._scan.memo.get(file.stamp) is None], 0, threads=REQUESTS))

    def has(self, stem: str, id: str) -> bool:
        return stem in self._files or stem + os.path.splitext(id)[1] in self._files

    def read(self, stem: str, id: str) -> tuple[str, ...]:
        """The captions of the picture `id`. Raises Unusable."""
        found = self._files.get(stem)
        if found is None:
            # Some captioning tools keep the picture's extension: a.jpg.txt.
            stem += os.path.splitext(id)[1]
            found = self._files.get(stem)
            if found is None:
                return ()
        relative, file = found
        if (first := self._readers.setdefault(stem, id)) != id:
            self._scan.warnings.append((id, f"shares the caption file {relative} with {first}"))
        try:
            content = self._scan.memo.get(file.stamp)
            text, warning = decode_text(self._load(file) if content is None else content)
        except (OSError, Unusable) as error:
            raise Unusable(f"its caption file {relative}: {failure(error)}") from error
        if warning:
            self._scan.warnings.append((id, f"its caption file {relative}: {warning}"))
        self._multiline += "\n" in text.strip()
        return split_captions(text, self._lines)

    def _load(self, file: File) -> bytes:
        if (content := file.read(limits.CAPTION_BYTES)) is None:
            raise Unusable(f"it is larger than {limits.CAPTION_BYTES:,} bytes. Shorten it")
        self._scan.memo.put(file.stamp, content)
        return content

    def finish(self) -> None:
        for stem in self._files.keys() - self._readers.keys():
            self._scan.warnings.append((self._files[stem][0], "ignored: a caption file without a picture"))
        if self._multiline:
            self._scan.notes.append(f"in caption files of several lines, {LINES[self._lines]} (see --lines)")
