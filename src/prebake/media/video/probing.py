"""What planning needs to know of a video. An ordinary one costs a read through, and two decoded frames."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, NamedTuple

from prebake.media.cicp import ColourTags
from prebake.media.clips import Timing, timing_of
from prebake.media.formats import CUT
from prebake.media.limits import Unusable
from prebake.media.orientation import turned
from prebake.media.sizing import Size
from prebake.media.traits import ORDINARY, Trait
from prebake.media.video.files import Video, import_av
from prebake.media.video.keyframes import Keyframes
from prebake.media.video.playback import NO_FRAME, Player, Shown, has_alpha_stream, playing

_INDEXED = ("mov", "matroska")  # whose packets are frames, each with the time at which it is shown
_IN_DECODING_ORDER = ("avi", "asf")
_BROADCAST = ("mpegts", "mpeg")  # which may begin and end anywhere, and be joined anywhere
_SAMPLE_FRAMES = 32  # that are decoded to check any other timestamps
_OPAQUE = 250  # of 255, since lossy codecs and deep formats fall a little short


class Probed(NamedTuple):
    size: Size  # upright, in square pixels
    timing: Timing
    traits: Trait
    since: float  # seconds before which no frame is interlaced, transparent or reshaped
    until: float  # and from which a late start makes no difference


@dataclass
class _Survey:
    """Of the packets that stand for a frame, in decoding order."""

    shown_at: list[int] = field(default_factory=list)
    decoded_at: list[int | None] = field(default_factory=list)
    hidden: int = 0  # those that only other frames refer to
    end: float = math.inf  # the timestamp from which frames are damaged or missing
    traits: Trait = ORDINARY
    since: int | None = None


def probe(video: Video) -> Probed:
    with playing(video, ORDINARY) as player:
        survey = _survey(player)
        demuxer, delay, tick = player.demuxer, player.decoder.reorder_depth, player.stream.time_base
    traits = survey.traits
    # A copy of a bare stream, or of an AVI file, has its frames' times in the order of their packets.
    doubtful = demuxer not in _INDEXED or Trait.INTERLACED in traits or (delay and _ascend(survey.shown_at))
    if doubtful and delay and (demuxer in _IN_DECODING_ORDER or not _ascend(_decoded(video, traits, _SAMPLE_FRAMES))):
        traits |= Trait.REORDERED
    with playing(video, traits) as player:
        frames = player.play(player.packets())
        if (first := next(frames, None)) is None:
            raise Unusable(NO_FRAME)
        width = max(1, round(first.frame.width * (player.stream.sample_aspect_ratio or 1)))
        size = turned((width, first.frame.height), first.orientation)
        stamps = expected = _expected_stamps(survey, first, player, traits)
        if doubtful:
            # Packets are not always frames: a camcorder has one for each field.
            sample = [first.stamp, *(shown.stamp for shown in islice(frames, min(_SAMPLE_FRAMES, len(stamps)) - 1))]
            if sample != stamps[:_SAMPLE_FRAMES]:
                stamps = sorted(stamp for stamp in _decoded(video, traits) if stamp < survey.end) or [first.stamp]
        may_be_clear = has_alpha_stream(player.stream) or _has_alpha(first.frame)
        starts_well = demuxer not in _INDEXED or _starts_well(player, first)
    starts = [] if survey.since is None else [survey.since]
    if first.frame.interlaced_frame:
        traits |= Trait.INTERLACED
        starts.append(first.stamp)
    if may_be_clear and (clear := _first_clear_stamp(video, traits)) is not None:
        traits |= Trait.TRANSPARENT
        starts.append(clear)
    until = 0.0 if starts_well else _misread_until(video, stamps)
    timing = timing_of(stamps, tick)
    traits |= ColourTags(first.frame.color_primaries, first.frame.color_trc).traits
    if until:
        traits |= Trait.LATE_START
    if survey.hidden or stamps != expected:
        traits |= Trait.RETIMED
    since = float((min(starts, default=first.stamp) - first.stamp) * tick)
    return Probed(size, timing, traits, 0.0 if Trait.REORDERED in traits else since, until)


def _survey(player: Player) -> _Survey:
    survey = _Survey()
    keyframes = Keyframes(player)
    is_vp8 = player.decoder.name == "vp8"
    last_stamp = None
    last_is_corrupt = False
    place = 0
    for packet in player.packets():
        last_stamp, last_is_corrupt = packet.pts, packet.is_corrupt
        place = packet.pos or place
        if packet.is_corrupt and player.demuxer not in _BROADCAST:
            raise Unusable(CUT)
        if is_vp8 and not memoryview(packet)[0] & 0x10:
            survey.hidden += 1
        elif not packet.is_discard:
            survey.shown_at.append(packet.pts)
            survey.decoded_at.append(packet.dts)
        if packet.is_keyframe:
            keyframes.see(packet)
    keyframes.finish()
    survey.traits, survey.since = keyframes.traits, keyframes.since
    if player.stitched:
        survey.traits |= Trait.STITCHED
    if last_stamp is not None and (last_is_corrupt or _stops_within_a_packet(player, place)):
        survey.end = last_stamp
    return survey


def _stops_within_a_packet(player: Player, start_of_one: int) -> bool:
    """A transport stream states no length, and a recording often just stops. Its last frame is then left out."""
    rest = player.stream.container.size - start_of_one
    return player.demuxer == "mpegts" and all(rest % size for size in (188, 192, 204))


def _ascend(stamps: list[int]) -> bool:
    return all(earlier <= later for earlier, later in pairwise(stamps))


def _decoded(video: Video, traits: Trait, most: int | None = None) -> list[int]:
    """The timestamps of its first frames, or of all, as far as they can be decoded."""
    stamps = []
    with playing(video, traits) as player, suppress(import_av().InvalidDataError):
        for shown in islice(player.play(player.packets()), most):
            stamps.append(shown.stamp)
    return stamps


def _expected_stamps(survey: _Survey, first: Shown, player: Player, traits: Trait) -> list[int]:
    """The frames' timestamps, as far as the packets tell."""
    stated = survey.decoded_at if Trait.REORDERED in traits else survey.shown_at
    stamps = sorted(stamp for stamp in stated if stamp is not None and stamp >= first.stamp) or [first.stamp]
    if Trait.REORDERED in traits:  # the last few come out after the last packet has gone in
        for _ in range(min(len(stated) - len(stamps), player.decoder.reorder_depth)):
            stamps.append(stamps[-1] + player.step)
    return [stamp for stamp in stamps if stamp < survey.end] or [first.stamp]


def _has_alpha(frame: Any) -> bool:
    return bool(frame.format.has_palette or any(component.is_alpha for component in frame.format.components))


def _first_clear_stamp(video: Video, traits: Trait) -> int | None:
    """None if it is opaque throughout, or clear throughout, which means that the channel is only padding."""
    stamp, visible = None, False
    with playing(video, traits | Trait.TRANSPARENT) as player, suppress(import_av().InvalidDataError):
        for shown in player.play(player.packets()):
            alpha = shown.frame.to_ndarray(format="rgba", threads=1)[..., 3]
            if stamp is None and alpha.min() < _OPAQUE:
                stamp = shown.stamp
            visible = visible or alpha.any()
            if visible and stamp is not None:
                return stamp
    return None


def _starts_well(player: Player, first: Shown) -> bool:
    """Whether it begins with a keyframe, to which a seek returns."""
    packet = next(player.seek(first.stamp), None)
    return packet is not None and packet.pts <= first.stamp and not player.starts_late


def _misread_until(video: Video, stamps: list[int]) -> float:
    """The time before which release 1 got a clip wrong, or refused it.

    It counted from the first frame that the decoder gave, whatever that looked like, and then always sought.
    """
    with playing(video, ORDINARY) as player:
        container, stream = player.stream.container, player.stream

        def next_stamp() -> float:
            return next((frame.pts for frame in container.decode(stream) if frame.pts is not None), math.inf)

        with suppress(import_av().FFmpegError):
            if next_stamp() != stamps[0]:
                return math.inf
        for stamp in stamps[:_SAMPLE_FRAMES]:
            with suppress(import_av().FFmpegError):
                container.seek(stamp, stream=stream)
                if next_stamp() <= stamp:
                    return (stamp - stamps[0]) * player.tick
    return math.inf
