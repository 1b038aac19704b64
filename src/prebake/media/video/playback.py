"""A video's frames in the order in which they are shown, each with its timestamp."""

import struct
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from prebake.media.limits import Unavailable, Unusable
from prebake.media.orientation import turned
from prebake.media.traits import Trait
from prebake.media.video.files import Video, import_av, opened

NO_FRAME = "it has no frame that can be decoded. Replace or remove it"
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
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # ffmpeg's own leave out the alpha channel
_JUMP_BACK, _JUMP_AHEAD = 0.25, 10.0  # seconds, past which a stream's clock is taken to have been reset
_SAME_SHAPE = 0.02
_MOST_REORDERED = 16  # frames


class Shown(NamedTuple):
    stamp: int  # in ticks
    frame: Any
    pixel_shape: Fraction  # width over height, as the codec has it

    @property
    def orientation(self) -> int:
        matrix = self.frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return 1
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        return _ORIENTATIONS.get(tuple(map(_sign, (a, b, c, d))), 1)

    @property
    def shape(self) -> float:
        """Upright, width over height."""
        in_square_pixels = max(1, round(self.frame.width * self.pixel_shape)), self.frame.height
        width, height = turned(in_square_pixels, self.orientation)
        return width / height

    def widening(self, first: "Shown") -> float:
        """How many times as wide its shape is as the first frame's. Rounding a size does not count."""
        ratio = self.shape / first.shape
        return 1.0 if abs(ratio - 1) <= _SAME_SHAPE else ratio


def _sign(coefficient: int) -> int:
    """Of a display matrix's, which has 16 binary places. Under a sixteenth counts as 0."""
    if abs(coefficient) < 1 << 12:
        return 0
    return 1 if coefficient > 0 else -1


def has_alpha_stream(stream: Any) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return stream.codec_context.name in _ALPHA_DECODERS and tags.get("alpha_mode") == "1"


class Player:
    """An open video. `traits` say how it is to be played."""

    def __init__(self, stream: Any, traits: Trait) -> None:
        self.stream = stream
        self.tick = float(stream.time_base)
        self.demuxer: str = stream.container.format.name.partition(",")[0]
        self.stitched = False  # whether any timestamp so far is not the file's own
        self.starts_late = False  # whether packets came before the first keyframe
        self._reordered = Trait.REORDERED in traits
        self.step = max(1, round(1 / ((stream.guessed_rate or 25) * stream.time_base)))  # ticks a frame
        self.decoder = stream.codec_context
        if Trait.TRANSPARENT in traits and has_alpha_stream(stream):
            self.decoder = _alpha_decoder(stream.codec_context)
        self.decoder.thread_count = 1  # frame threads hide damage, and several clips decode at once anyway

    def packets(self) -> Iterator[Any]:
        """From here on. Recordings that were joined end to end get one clock, and bare streams get any."""
        container = self.stream.container
        may_jump = bool(container.format.flags & import_av().format.Flags.ts_discont.value)
        offset = 0
        next_shown = next_decoded = 0  # when another packet would be due
        begun = False
        for packet in container.demux(self.stream):
            if not packet.size:  # it repeats a frame, or marks the end
                continue
            if packet.pts is None and packet.dts is None:
                packet.pts = packet.dts = next_decoded
                self.stitched = True
            elif packet.pts is None:
                packet.pts = packet.dts = packet.dts + offset
            elif may_jump and packet.dts is not None:
                jump = (packet.dts + offset - next_decoded) * self.tick
                if begun and not -_JUMP_BACK - self.step * self.tick <= jump <= _JUMP_AHEAD:
                    offset = next_shown - packet.pts
                    self.stitched = True
                packet.pts += offset
                packet.dts += offset
            duration = packet.duration or self.step
            next_shown = max(next_shown, packet.pts + duration)
            if packet.dts is not None:
                next_decoded, begun = packet.dts + duration, True
            yield packet

    def play(self, packets: Iterable[Any]) -> Iterator[Shown]:
        stamp = None
        pixel_shapes: dict[int, Fraction] = {}  # by timestamp, since the decoder is a few frames ahead of its output
        for frame in self._decode(packets, pixel_shapes):
            own = frame.dts if self._reordered else frame.pts
            if own is None:
                own = (frame.pts or 0) if stamp is None else stamp + self.step
            stamp = own
            yield Shown(own, frame, pixel_shapes.pop(frame.pts, self._pixel_shape()))

    def _pixel_shape(self) -> Fraction:
        return self.decoder.sample_aspect_ratio or Fraction(1)

    def _decode(self, packets: Iterable[Any], pixel_shapes: dict[int, Fraction]) -> Iterator[Any]:
        self.decoder.flush_buffers()
        begun = False
        for packet in packets:
            begun = begun or packet.is_keyframe
            self.starts_late |= not begun
            # Before a keyframe, H.264's decoder knows what it can show. The others give grey smears, or fail.
            if not begun and self.decoder.name != "h264":
                continue
            try:
                frames = self.decoder.decode(packet)
            except import_av().InvalidDataError:
                if begun:
                    raise
                continue
            pixel_shapes[packet.pts] = self._pixel_shape()
            yield from frames
        yield from self.decoder.decode(None)

    def seek(self, stamp: int) -> Iterator[Any]:
        """The packets from a keyframe near there, or none."""
        try:
            self.stream.container.seek(stamp, stream=self.stream)
        except import_av().FFmpegError:
            return iter(())
        return dropwhile(lambda packet: not packet.is_keyframe, self.packets())

    def skim(self, stamp: int) -> Iterator[Any]:
        """The packets from the last keyframe but one before there, by reading all that precede it."""
        packets = self.packets()
        earlier: list[Any] = []
        latest: list[Any] = []
        for packet in packets:
            if packet.is_keyframe and packet.pts < stamp:
                earlier, latest = latest, []
            latest.append(packet)
            if packet.pts >= stamp:
                break
        return chain(earlier, latest, packets)


def _alpha_decoder(usual: Any) -> Any:
    av = import_av()
    if _ALPHA_DECODERS[usual.name] not in av.codecs_available:
        raise Unavailable("it has an alpha channel, which needs libvpx. Install PyAV's own wheel")
    decoder = av.CodecContext.create(_ALPHA_DECODERS[usual.name], "r")
    for name in ("color_range", "colorspace", "color_primaries", "color_trc"):
        setattr(decoder, name, getattr(usual, name))
    return decoder


@contextmanager
def playing(video: Video, traits: Trait) -> Iterator[Player]:
    with opened(video) as stream:
        yield Player(stream, traits)


def frames_from(video: Video, traits: Trait, time: float) -> Generator[tuple[float, Shown], None, None]:
    """The first frame, and then all from the one that is on screen at `time`, or an earlier one. With their times."""
    with playing(video, traits) as player:
        frames = player.play(player.packets())
        if (first := next(frames, None)) is None:
            raise Unusable(NO_FRAME)

        def timed(shown: Shown) -> tuple[float, Shown]:
            return (shown.stamp - first.stamp) * player.tick, shown

        yield timed(first)
        if time < player.step * player.tick:
            yield from map(timed, frames)
            return
        # A program stream's packet may hold several frames, whose times are wrong after a seek into it.
        can_seek = Trait.STITCHED not in traits and player.demuxer != "mpeg"
        # A seek goes by decoding time, so it can land just after the wanted frame. Then it goes further back.
        for margin in (0, 1, 10):
            if not can_seek or margin > time:
                break
            frames = player.play(player.seek(first.stamp + int((time - margin) / player.tick)))
            landed = list(islice(frames, 1))
            needed = 2 if landed and landed[0].frame.interlaced_frame else 1  # deinterlacing needs the frame before
            landed += islice(frames, needed - 1)
            if len(landed) == needed and timed(landed[-1])[0] <= time:
                yield from map(timed, chain(landed, frames))
                return
    with playing(video, traits) as player:
        frames = player.play(player.skim(first.stamp + int(time / player.tick) - _MOST_REORDERED * player.step))
        yield from (timed(shown) for shown in frames if shown.stamp > first.stamp)
