"""Opening a video's file, and nothing that it names."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from prebake.errors import MissingExtraError, gist, import_extra
from prebake.media import formats, limits
from prebake.media.limits import Unavailable, Unusable

EXTENSIONS = frozenset({"mp4", "m4v", "mov", "qt", "3gp", "3g2", "3gpp", "f4v", "mj2", "mkv", "webm", "avi", "divx"})
EXTENSIONS |= {"ts", "mts", "m2ts", "m2t", "tod", "mod", "mpg", "mpeg", "mpe", "m1v", "m2v", "vob", "flv", "wmv", "asf"}
EXTENSIONS |= {"ogv", "mxf", "dv", "y4m", "ivf", "nut", "rm", "rmvb", "h264", "264", "h265", "265", "hevc"}
# Source code has these too, so only the content can tell.
AMBIGUOUS_EXTENSIONS = frozenset({"ts", "mts", "mod", "nut"})
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_ESSENTIAL_BOXES = (b"moov", b"mdat", b"moof")
_BEYOND_ANY_FILE = 1 << 40


@dataclass(frozen=True, slots=True)
class Video:
    """A file that is never read whole, or the bytes of one that came in an archive."""

    source: str | bytes
    opener: Callable[[str], IO[bytes]] = lambda path: open(path, "rb")  # noqa: SIM115

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.opener(self.source)


def as_video(content: object) -> Video | None:
    if not isinstance(content, bytes):
        return content if isinstance(content, Video) else None
    format = formats.identify(content)
    return Video(content) if format and format.kind == "video" else None


def import_av() -> Any:
    try:
        return import_extra("av", "video")
    except MissingExtraError as error:
        raise Unavailable('it is a video. To read it, run: pip install "prebake[video]"') from error


@contextmanager
def opened(video: Video) -> Iterator[Any]:
    """Gives its video stream. ffmpeg's failures in the block become Unusable."""
    with video.open() as file:
        demuxer = _demuxer(file.read(formats.HEAD_BYTES))
        av = import_av()
        if _stated_size(file, demuxer) > file.seek(0, io.SEEK_END):
            raise Unusable(formats.CUT)
        file.seek(0)
        # Left to itself, ffmpeg would take a playlist under any name and fetch what it lists.
        guards = {"format_whitelist": ",".join(formats.DEMUXERS), "protocol_whitelist": "none"}
        container = None
        try:
            with av.open(file, format=demuxer, container_options=guards, metadata_errors="replace") as container:
                yield _video_stream(container, av.stream.Disposition.attached_pic)
        except av.FFmpegError as error:
            if container is None and demuxer is None:
                raise Unusable(formats.UNKNOWN) from error
            cause = getattr(error, "strerror", None) or gist(error)
            raise Unusable(f"the video cannot be decoded ({cause}). Replace or remove it") from error


def _demuxer(head: bytes) -> str | None:
    """None leaves it to ffmpeg, which can find a stream's start further in."""
    if not head:
        raise Unusable(formats.EMPTY)
    format = formats.identify(head)
    if format and format.reader not in formats.DEMUXERS:
        raise Unusable(format.refusal)
    return format.reader if format else None


def _video_stream(container: Any, cover: Any) -> Any:
    stream = next((stream for stream in container.streams.video if not stream.disposition & cover), None)
    if stream is None or stream.codec_context is None:
        raise Unusable("it has no video stream that can be decoded")
    if stream.codec_context.width * stream.codec_context.height > limits.PICTURE_PIXELS:
        raise Unusable(f"its frames have more than {limits.PICTURE_PIXELS:,} pixels. Scale it down")
    return stream


def _stated_size(file: IO[bytes], demuxer: str | None) -> int:
    """Where the file's outermost elements say that it ends, or 0. ffmpeg plays a cut file without a word."""
    file.seek(0)
    if demuxer == "matroska":
        return _end_of_segment(file)
    if demuxer == "mov":
        return _end_of_boxes(file)
    if demuxer == "avi":
        size = int.from_bytes(file.read(8)[4:], "little")
        return 0 if size >= 0x7FFF_FFFF else size  # one that was written to a pipe states the most that it can
    return 0


def _end_of_boxes(file: IO[bytes]) -> int:
    """Of the last one that playing needs. Apps append notes of their own, which are no boxes at all."""
    place = end = 0
    while len(head := file.read(16)) >= 8:
        size = int.from_bytes(head[:4], "big")
        if size == 1:  # the true size follows, in 64 bits
            size = int.from_bytes(head[8:], "big")
        if size < 8:
            break
        place = file.seek(min(place + size, _BEYOND_ANY_FILE))
        if head[4:8] in _ESSENTIAL_BOXES:
            end = place
    return end


def _end_of_segment(file: IO[bytes]) -> int:
    file.seek(4)
    file.seek(_element_size(file) + file.tell())
    if file.read(4) != _MATROSKA_SEGMENT:
        return 0
    size = _element_size(file)
    return size + file.tell() if size else 0


def _element_size(file: IO[bytes]) -> int:
    """0 for the unknown size of a live recording."""
    first = file.read(1) or b"\x80"
    length = min(9 - first[0].bit_length(), 8)
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(first + file.read(length - 1), "big") & unknown
    return 0 if size == unknown else min(size, _BEYOND_ANY_FILE)
