"""The members of a tar file, read where they lie."""

import gzip
import json
import os
import tarfile
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import IO, Any, NamedTuple

from prebake.errors import InputError, gist
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.text import storable
from prebake.sources.base import Scan, derived_stamp
from prebake.sources.inputs import Home, Input, failure, home_of_path
from prebake.sources.paths import Place, open_file, read_range, stamp_of, state_of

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


_DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, ValueError, RecursionError)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    content: str | None  # of a small text member, in Latin-1
    fault: str | None


@dataclass(frozen=True)
class Tar:
    path: str
    stamp: bytes | None
    packed: bool
    members: list[Member]
    fault: str | None  # why the listing stopped early


@dataclass(slots=True)
class Packed(Input):
    """A member as an input."""

    path: str
    gzipped: bool
    offset: int
    size: int
    archive: bytes | None  # its stamp

    @classmethod
    def of(cls, tar: Tar, member: Member) -> "Packed":
        return cls(tar.path, tar.packed, member.offset, member.size, tar.stamp)

    @property
    def home(self) -> Home:
        return Home.ADDRESS if self.gzipped else home_of_path(self.path)

    def stamped(self) -> bytes | None:
        return derived_stamp(self.archive, self.offset)

    def load(self) -> bytes:
        if not self.gzipped:
            return read_range(self.path, self.offset, self.size)
        try:
            return _ranges(self.path, state_of(self.path) or self.archive).read(self.offset, self.size)
        except zlib.error as error:
            raise Unusable(f"its archive is damaged ({error})") from error


@lru_cache(maxsize=2)
def _ranges(path: str, _: object) -> GzipRanges:
    return GzipRanges(path)


class _Guarded:
    """tarfile reads an extended header whole, however large it claims to be."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 4 * limits.CAPTION_BYTES:
            raise tarfile.HeaderError(f"a header claims {size:,} bytes")
        return self._file.read(size)


def read_tar(path: Place, scan: Scan, is_text: Callable[[str], bool]) -> Tar:
    try:
        stamp = stamp_of(path, settled=True)
        listing = scan.memo.recall(derived_stamp(stamp, "members"), lambda: json.dumps(_list(path, is_text)).encode())
    except OSError as error:
        return Tar(os.fspath(path), None, False, [], failure(error))
    packed, members, fault = json.loads(listing)
    return Tar(os.fspath(path), stamp, packed, [Member(*each) for each in members], fault)


def _list(path: Place, is_text: Callable[[str], bool]) -> tuple[bool, list[Member], str | None]:
    members: list[Member] = []
    with open_file(path) as raw:
        magic = raw.read(6)
        raw.seek(0)
        if magic.startswith((b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
            raise InputError(f"{path}: only plain and gzipped tars can be read in place. Decompress it to a .tar.")
        packed = magic.startswith(b"\x1f\x8b")
        file: Any = _Guarded(gzip.GzipFile(fileobj=raw) if packed else raw)
        try:
            _read_members(file, is_text, members)
        except (*_DAMAGE, Unusable) as error:
            place = f"after {members[-1].name}" if members else "at its start"
            return packed, members, f"the archive cannot be read {place} ({gist(error)}). Replace it"
    return packed, members, None


def _read_members(file: Any, is_text: Callable[[str], bool], members: list[Member]) -> None:
    by_name: dict[str, Member] = {}
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for info in archive:
            name = storable(info.name).replace("\\", "/").removeprefix("./")
            member = Member(name, info.offset_data, info.size, None, None)
            if info.islnk() and info.linkname in by_name:
                member = by_name[info.linkname]._replace(name=name)
            elif info.isdir():
                continue
            elif not info.isfile() or info.issparse():
                member = member._replace(fault="it is a link or a special file, which is never followed")
            elif info.size > (limit := limits.CAPTION_BYTES if is_text(name) else limits.MEMBER_BYTES):
                member = member._replace(fault=f"it is larger than the limit of {limit >> 20:,} MiB")
            elif is_text(name):
                file.seek(info.offset_data)
                member = member._replace(content=file.read(info.size).decode("latin-1"))
            by_name[info.name] = member
            members.append(member)
        # tarfile takes a cut or damaged header for the end.
        file.seek(archive.offset)
        ended = False
        while chunk := file.read(1 << 20):
            if chunk.strip(b"\0"):
                raise ValueError("it is damaged, or another archive is joined to it")
            ended = True
        if not ended:
            raise EOFError("it ends early")
