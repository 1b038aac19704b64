"""Each item's variants and clips, from its picture's record."""

from dataclasses import replace
from typing import NamedTuple

from prebake.media.clips import Clip, Timing, choose_clips
from prebake.media.limits import Unusable
from prebake.media.records import DIGEST, ORIENTATION, SIZE, TIMING, record_size, record_timing
from prebake.media.sizing import Framing, Placement, Size
from prebake.sources.base import Item

IS_VIDEO = "it is a video. Say how many frames to take (--frames)"


class Frame(NamedTuple):
    """One picture's variants. Pictures of one size share a Frame, unless their crops are random."""

    size: Size
    placements: tuple[Placement, ...]
    codes: tuple[bytes, ...]

    @property
    def length(self) -> int:
        return clip.frames if (clip := self.placements[0].clip) else 1

    @property
    def pixels(self) -> int:
        return self.placements[0].target[0] * self.placements[0].target[1] * self.length


def place(records: list[bytes], framing: Framing, faults: dict[int, str]) -> tuple[list[Frame], list[range]]:
    """The distinct frames, and which of them each item has: one for each clip."""
    frames: list[Frame] = []
    known: dict[bytes, range] = {}
    found = []
    deciding = slice(SIZE.start if framing.crops == 1 else 0, TIMING.stop)
    for row, record in enumerate(records):
        span = known.get(record[deciding], range(0))
        if not span and row not in faults:
            try:
                size, clips = record_size(record), _clips(framing, record_timing(record))
                placed = [framing.place(size, record[DIGEST], clip) for clip in clips]
            except Unusable as error:
                faults[row] = str(error)
            else:
                span = known[record[deciding]] = range(len(frames), len(frames) + len(placed))
                frames += (Frame(size, each, tuple(map(framing.code, each))) for each in placed)
        found.append(span)
    return frames, found


def _clips(framing: Framing, timing: Timing) -> list[Clip] | list[None]:
    if framing.clips is None:
        if timing.frames:
            raise Unusable(IS_VIDEO)
        return [None]
    if not timing.frames and not framing.stills:
        raise Unusable("it is a still, and this model takes no clip of one frame")
    return choose_clips(framing.clips, timing)


def clip_item(item: Item, frame: Frame, number: int | None, timing: Timing) -> Item:
    """The row of one clip. `number` is its place among a video's chunks."""
    clip = frame.placements[0].clip or Clip()
    described = {"frames": clip.frames, "fps": clip.rate if timing.frames else 0.0, "start": clip.start / clip.rate}
    id = item.id if number is None or not timing.frames else f"{item.id}#{number}"
    return replace(
        item, id=id, metadata=(item.metadata or {}) | {f"clip_{key}": each for key, each in described.items()}
    )


def clip_warnings(frame: Frame, timing: Timing) -> list[str]:
    clip, found = frame.placements[0].clip, []
    if clip and timing.frames and timing.rate < 0.95 * clip.rate:
        found.append(f"it has {timing.rate:.3g} frames a second, so some are repeated to make {clip.rate:.3g}")
    return found + ["it is HDR, which is not tone-mapped and will look pale"] * timing.hdr


def borrowed_turn(name: str, record: bytes, picture: bytes) -> int | None:
    """The picture's orientation, if a mask or control was drawn on it as stored.

    Another resolution is fine, but another shape is Unusable: stretching would misplace it.
    """
    (width, height), (across, down) = record_size(record), record_size(picture)
    slack = 0.02 + 1 / min(width, height, across, down)
    if abs(width * down / (height * across) - 1) <= slack:
        return None
    if picture[ORIENTATION] >= 5 > record[ORIENTATION] and abs(height * down / (width * across) - 1) <= slack:
        return picture[ORIENTATION]
    raise Unusable(f"its {name} is {width}x{height}, another shape than the picture's {across}x{down}")
