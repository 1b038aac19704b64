"""Reading a gzip file at any offset, without unpacking it."""

import threading
import zlib
from bisect import bisect_right
from operator import itemgetter
from typing import Any

from prebake.sources.places import open_file

_SPACING = 1 << 20
_GZIP = 16 + zlib.MAX_WBITS


class GzipRanges:
    """Keeps the inflater's state every megabyte, so that a read starts near its offset."""

    def __init__(self, path: str) -> None:
        self._path, self._lock = path, threading.Lock()
        self._marks: list[tuple[int, int, Any]] = [(0, 0, zlib.decompressobj(_GZIP))]  # unpacked, packed, state

    def read(self, start: int, size: int) -> bytes:
        """Short if the file is. Raises OSError or zlib.error."""
        with self._lock:
            at, packed, inflater = self._marks[bisect_right(self._marks, start, key=itemgetter(0)) - 1]
            inflater = inflater.copy()
        pieces = []
        with open_file(self._path) as file:
            file.seek(packed)
            # Small bites, since one can swell a thousandfold.
            while at < start + size and (data := file.read(1 << 14)):
                while data and at < start + size:
                    if inflater.eof:  # gzip files may be joined end to end
                        inflater = zlib.decompressobj(_GZIP)
                    plain = inflater.decompress(data)
                    pieces.append(plain[max(start - at, 0) : start + size - at])
                    at, data = at + len(plain), inflater.unused_data
                with self._lock:
                    if not data and at >= self._marks[-1][0] + _SPACING:
                        self._marks.append((at, file.tell(), inflater.copy()))
        return b"".join(pieces)
