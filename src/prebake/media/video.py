"""Video files, through PyAV: probed without decoding them, and decoded a clip at a time."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from PIL import Image

from prebake.errors import MissingExtraError, gist, import_extra
from prebake.media import limits
from prebake.media.clips import Clip, Timing
from prebake.media.limits import Unavailable, Unusable
from prebake.media.orientation import turned, upright
from prebake.media.sizing import Placement, Size
from prebake.store.tensor import Array

EXTENSIONS = frozenset({"mp4", "m4v", "mov", "mkv", "webm"})
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_PICTURE_BRANDS = (b"avi", b"hei", b"hev", b"mif", b"msf")  # AVIF and HEIC begin as MP4 does
_CUT = "the file ends early (half a download?). Replace or remove it"
# The signs of a display matrix, as EXIF orientations.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_SCALING = 0x200 | 0x2000 | 0x40000  # swscale's Lanczos, with full chroma and exact rounding
_HDR_CURVES = (16, 18)  # PQ and HLG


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
    movie = content[4:8] == b"ftyp" and not content[8:12].startswith(_PICTURE_BRANDS)
    return Video(content) if movie or content.startswith(_MATROSKA) else None


@contextmanager
def _opened(video: Video) -> Iterator[tuple[Any, Any, IO[bytes]]]:
    try:
        av = import_extra("av", "video")
    except MissingExtraError as error:
        raise Unavailable('it is a video. To read it, run: pip install "prebake[video]"') from error
    with video.open() as file:
        # The format is named, since ffmpeg would take a playlist under any name and fetch what it lists.
        format = "matroska" if file.read(4) == _MATROSKA else "mov"
        if _stated_size(file, format) > file.seek(0, io.SEEK_END):
            raise Unusable(_CUT)
        file.seek(0)
        try:
            with av.open(file, format=format, metadata_errors="replace") as container:
                cover = av.stream.Disposition.attached_pic
                moving = (stream for stream in container.streams.video if not stream.disposition & cover)
                stream = next(moving, None)
                if stream is None or stream.codec_context is None:
                    raise Unusable("it has no video stream that can be decoded")
                if stream.codec_context.width * stream.codec_context.height > limits.PICTURE_PIXELS:
                    raise Unusable(f"its frames have more than {limits.PICTURE_PIXELS:,} pixels. Scale it down")
                yield container, stream, file
        except av.FFmpegError as error:
            cause = getattr(error, "strerror", None) or gist(error)
            raise Unusable(f"the video cannot be decoded ({cause}). Replace or remove it") from error


def _stated_size(file: IO[bytes], format: str) -> int:
    """Where the file's outermost elements say that it ends, or 0. ffmpeg plays a cut file without a word."""
    if format == "matroska":
        file.seek(_element_size(file) + file.tell())
        if file.read(4) != _MATROSKA_SEGMENT:
            return 0
        size = _element_size(file)
        return size + file.tell() if size else 0
    end = file.seek(0)
    while len(head := file.read(16)) >= 8 and head[4:8].isalnum():
        size = int.from_bytes(head[:4], "big")
        if size == 1:  # the true size follows, in 64 bits
            size = int.from_bytes(head[8:], "big")
        if size < 8 or (not end and head[4:8] not in (b"ftyp", b"moov", b"mdat", b"wide", b"free")):
            return 0
        end = file.seek(min(end + size, 1 << 40))
    return end


def _element_size(file: IO[bytes]) -> int:
    """0 for the unknown size of a live recording."""
    first = file.read(1) or b"\x80"
    length = min(9 - first[0].bit_length(), 8)
    unknown = (1 << 7 * length) - 1
    size = int.from_bytes(first + file.read(length - 1), "big") & unknown
    return 0 if size == unknown else min(size, 1 << 40)


def _orientation(frame: Any) -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    return _ORIENTATIONS.get(tuple(map(_sign, (a, b, c, d))), 1)


def _sign(coefficient: int) -> int:
    """Of a display matrix's, which has 16 binary places. Under a sixteenth counts as 0."""
    if abs(coefficient) < 1 << 12:
        return 0
    return 1 if coefficient > 0 else -1


def _first_frame(container: Any, stream: Any) -> Any:
    frame = next(container.decode(stream), None)
    if frame is None or frame.pts is None:
        raise Unusable("it has no frame that can be decoded. Replace or remove it")
    return frame


def probe(video: Video) -> tuple[Size, Timing]:
    """The upright size in square pixels, and the timing."""
    with _opened(video) as (container, stream, _):
        frame = _first_frame(container, stream)
        width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))
        size = turned((width, frame.height), _orientation(frame))
    first = last = frame.pts
    count = 0
    with _opened(video) as (container, stream, _):
        for packet in container.demux(stream):
            if packet.is_corrupt:
                raise Unusable(_CUT)
            if packet.pts is not None and packet.pts >= first and not packet.is_discard:
                count += 1
                last = max(last, packet.pts)
        return size, Timing(count, float((last - first) * stream.time_base), frame.color_trc in _HDR_CURVES)


def _frames_at(container: Any, stream: Any, clip: Clip) -> Iterator[Any]:
    """The frame that is on screen at each of the clip's times."""
    shown = _first_frame(container, stream)
    origin = shown.pts
    tick = float(stream.time_base)
    times = clip.times()
    # A seek goes by decoding time, so it can land just after the wanted frame. Then it goes further back.
    for margin in (0, 1, 10, times[0]):
        container.seek(origin + int(max(times[0] - margin, 0) / tick), stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.pts is not None)
        coming = next(frames, None)
        if coming is not None and (coming.pts - origin) * tick <= times[0]:
            break
    gap = 0.0
    for time in times:
        while coming is not None and (coming.pts - origin) * tick <= time:
            gap = (coming.pts - shown.pts) * tick
            shown = coming
            coming = next(frames, None)
        if shown.is_corrupt:
            raise Unusable("a frame of the video is damaged. Replace or remove it")
        on_screen_for = time - (shown.pts - origin) * tick
        last_frame_lasts = min(max(gap, 0.01), 1 / clip.rate) * 0.99
        if coming is None and on_screen_for > clip.lead + last_frame_lasts:
            raise Unusable(f"the video ends before {time:.2f} s, which the clip needs")
        yield shown


def decode_clip(video: Video, placements: list[Placement]) -> list[Array]:
    """uint8 (frames, height, width, 3) for each placement. All share one resized size and one clip."""
    resized = placements[0].resized
    width, height = placements[0].target
    clip = placements[0].clip or Clip()
    crops = [np.empty((clip.frames, height, width, 3), np.uint8) for _ in placements]
    with _opened(video) as (container, stream, _):
        stream.codec_context.thread_count = 1  # frame threads hide damage, and several clips decode at once anyway
        scaler = import_extra("av.video.reformatter", "video").VideoReformatter()
        for step, frame in enumerate(_frames_at(container, stream, clip)):
            orientation = _orientation(frame)
            options = {"interpolation": _SCALING, "src_color_range": frame.color_range, "threads": 1}
            whole = scaler.reformat(frame, *turned(resized, orientation), "rgb24", **options).to_ndarray()
            if orientation > 1:
                whole = np.asarray(upright(Image.fromarray(whole), orientation))
            for crop, placement in zip(crops, placements, strict=True):
                crop[step] = placement.cut(whole)
    return crops
