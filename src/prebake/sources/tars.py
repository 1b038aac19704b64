"""The members of a tar file, plain or gzipped, read where they lie."""

import gzip
import json
import os
import tarfile
import threading
import zlib
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import IO, Any, NamedTuple

from prebake._threads import ahead
from prebake.errors import InputError, gist
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.text import decode_text, storable
from prebake.sources.base import Scan, derived_stamp
from prebake.sources.inputs import Home, Input, failure, home_of_path
from prebake.sources.paths import Place, open_file, read_range, stamp_of, state_of

_SPACING = 1 << 20
_GZIP = 16 + zlib.MAX_WBITS


class GzipRanges:
    """Keeps the inflater's state every megabyte, so that a read starts near its offset."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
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
                    at = at + len(plain)
                    data = inflater.unused_data
                with self._lock:
                    if not data and at >= self._marks[-1][0] + _SPACING:
                        self._marks.append((at, file.tell(), inflater.copy()))
        return b"".join(pieces)


_SECONDS_A_TAR = 1.0  # to list one of the usual size
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, ValueError, RecursionError)


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    fault: str | None = None
    text: str | None = None  # of a caption, a label or JSON
    warning: str | None = None  # on that text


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


def _unpacked(raw: IO[bytes]) -> tuple[Any, bool]:
    """What tarfile may read, and whether the file is gzipped."""
    packed = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    return _Guarded(gzip.GzipFile(fileobj=raw) if packed else raw), packed


def read_tars(paths: Sequence[Place], scan: Scan, is_text: Callable[[str], bool]) -> Generator[Tar, None, None]:
    """Each one's listing, texts included, is remembered. Many new ones are listed in several processes."""
    new = 0

    def looked_up() -> Iterator[tuple[Place, bytes | None, bytes | None, int]]:
        nonlocal new
        for number, path in enumerate(paths):
            stamp = None
            with suppress(OSError):  # listing it will say why
                stamp = stamp_of(path, settled=True)
            listing = scan.memo.get(_listing_key(stamp))
            processes = 0
            if listing is None and home_of_path(os.fspath(path)) == Home.DISK:
                new += 1
                processes = scan.cores.processes_for(_expected_seconds(path) * len(paths) * new / (number + 1))
            yield path, stamp, listing, processes

    def listed(found: tuple[Place, bytes | None, bytes | None, int]) -> tuple[Tar, bytes | None]:
        path, stamp, known, processes = found
        try:
            listing = known or (scan.cores.call(_listing, path, is_text) if processes else _listing(path, is_text))
        except OSError as error:
            return Tar(os.fspath(path), None, False, [], failure(error)), None
        packed, members, fault = json.loads(listing)
        tar = Tar(os.fspath(path), stamp, packed, [Member(*member) for member in members], fault)
        return tar, None if known else listing

    with closing(ahead(listed, looked_up(), 0, threads=scan.cores.count)) as tars:
        for tar, listing in tars:
            if listing:
                scan.memo.put(_listing_key(tar.stamp), listing)
            yield tar


def member_names(path: str) -> Iterator[str]:
    """As far as they are asked for, and can be read."""
    with suppress(OSError, *_DAMAGE), open_file(path) as raw:
        file, _ = _unpacked(raw)
        with tarfile.open(fileobj=file, mode="r:") as archive:
            yield from (member.name for member in archive)


def _listing_key(stamp: bytes | None) -> bytes | None:
    return derived_stamp(stamp, "members and texts")


def _expected_seconds(path: Place) -> float:
    with suppress(OSError):
        return min(os.path.getsize(path) / 1e7, _SECONDS_A_TAR)
    return 0.0


def _listing(path: Place, is_text: Callable[[str], bool]) -> bytes:
    return json.dumps(_list(path, is_text)).encode()


def _list(path: Place, is_text: Callable[[str], bool]) -> tuple[bool, list[Member], str | None]:
    members: list[Member] = []
    with open_file(path) as raw:
        magic = raw.read(6)
        raw.seek(0)
        if magic.startswith((b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
            raise InputError(f"{path}: only plain and gzipped tars can be read in place. Decompress it to a .tar.")
        file, packed = _unpacked(raw)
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
            member = Member(name, info.offset_data, info.size)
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
                member = _with_text(member, file.read(info.size))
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


def _with_text(member: Member, content: bytes) -> Member:
    try:
        text, warning = decode_text(_inflated(content) if member.name.lower().endswith(".gz") else content)
    except Unusable as error:
        return member._replace(fault=str(error))
    return member._replace(text=text, warning=warning)


def _inflated(content: bytes) -> bytes:
    inflater = zlib.decompressobj(_GZIP)
    try:
        content = inflater.decompress(content, limits.CAPTION_BYTES)
    except zlib.error as error:
        raise Unusable(f"it is damaged ({error})") from error
    if not inflater.eof:
        raise Unusable(f"it is cut off, or unpacks to more than {limits.CAPTION_BYTES:,} bytes")
    return content
