"""Finding where a video's frames change shape or become interlaced, by decoding few of them."""

from contextlib import suppress
from typing import Any

from prebake.media.traits import ORDINARY, Trait
from prebake.media.video.files import import_av
from prebake.media.video.playback import Player, Shown

# These codecs' sizes change only with a header, which the filters pick out of a keyframe.
_HEADER_FILTERS = {
    "h264": "h264_mp4toannexb,extract_extradata",
    "hevc": "hevc_mp4toannexb,extract_extradata",
    **dict.fromkeys(("av1", "mpeg1video", "mpeg2video", "mpeg4"), "extract_extradata"),
}
_SIZE_BYTES = {"vp8": slice(6, 10), "vp9": slice(0, 9)}  # of a keyframe
_SAMPLE_SECONDS = 2.0  # between the keyframes that are decoded, of any other codec


class Keyframes:
    """Is shown each keyframe's packet in turn."""

    def __init__(self, player: Player) -> None:
        self.traits = ORDINARY
        self.since: int | None = None  # the timestamp before which no frame has those traits
        self._player = player
        self._codec = player.decoder.codec.canonical_name
        self._av = import_av()
        self._filter = None
        if self._codec in _HEADER_FILTERS:
            with suppress(self._av.FFmpegError):
                self._filter = self._av.BitStreamFilterContext(_HEADER_FILTERS[self._codec], player.stream)
        self._first: Shown | None = None
        self._header: bytes | None = None
        self._decoded = 0  # the last timestamp that was
        self._passed: Any = None  # the last packet, if it was not

    def see(self, packet: Any) -> None:
        header = self._header_of(packet)
        if self._first is None or packet.has_sidedata("new_extradata") or (header and header != self._header):
            self._decode(packet, packet.pts)
        elif header is None and (packet.pts - self._decoded) * self._player.tick >= _SAMPLE_SECONDS:
            self._decode(packet, self._decoded)
        elif header is None:
            self._passed = packet
        self._header = header or self._header

    def finish(self) -> None:
        if self._passed is not None:
            self._decode(self._passed, self._decoded)

    def _header_of(self, packet: Any) -> bytes | None:
        """Empty if this keyframe has none of its own, and None if there is no telling."""
        if self._codec in _SIZE_BYTES:
            return bytes(memoryview(packet)[_SIZE_BYTES[self._codec]])
        if self._filter is not None:
            with suppress(self._av.FFmpegError):
                filtered = self._filter.filter(self._copy(packet))
                stating = [own for own in filtered if own.has_sidedata("new_extradata")]
                return b"".join(bytes(own.get_sidedata("new_extradata")) for own in stating)
        return None

    def _copy(self, packet: Any) -> Any:
        """A filter empties the packet that it is given, and a decoder hides one that an edit list leaves out."""
        copy = self._av.Packet(bytes(packet))
        copy.pts, copy.time_base, copy.is_keyframe = packet.pts, packet.time_base, True
        for side_data in packet.iter_sidedata():
            copy.set_sidedata(side_data)
        return copy

    def _decode(self, packet: Any, earliest: int) -> None:
        """Whatever it shows may have begun at `earliest`."""
        self._decoded, self._passed = packet.pts, None
        shown = None
        with suppress(self._av.FFmpegError):  # damage counts only in a clip
            shown = next(self._player.play([self._copy(packet)]), None)
        if shown is None:
            return
        self._first = self._first or shown
        if shown.frame.interlaced_frame:
            self.traits |= Trait.INTERLACED
        if shown.widening(self._first) != 1:
            self.traits |= Trait.RESHAPED
        if self.traits and self.since is None:
            self.since = earliest
