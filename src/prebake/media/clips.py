"""Which frames of a video make a row: pure functions of its length."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from prebake.errors import InputError, one_of, whole_number
from prebake.media.limits import Unusable


class Timing(NamedTuple):
    """A video's frames. A still has none."""

    frames: int = 0
    span: float = 0.0  # seconds from the first to the last
    hdr: bool = False

    @property
    def rate(self) -> float:
        return (self.frames - 1) / self.span if self.span else 1.0


class Clip(NamedTuple):
    """The frames that are on screen at (start + k) / rate + lead, for k below `frames`."""

    start: int = 0
    frames: int = 1
    rate: float = 1.0
    lead: float = 0.0

    def times(self) -> list[float]:
        return [(self.start + step) / self.rate + self.lead for step in range(self.frames)]

    def code(self) -> bytes:
        return struct.pack("<2I2d", *self)


@dataclass(frozen=True)
class Clips:
    """How videos become rows.

    `frames` is a count; or several, of which a video gets the largest that it can fill; or "auto" for every
    count that the model takes, up to its usual one. `fps` is the rate to sample at, by default each video's own.
    `take` is "head", "middle", or "chunks" for consecutive clips with the ids `path#k`.
    """

    frames: int | Sequence[int] | Literal["auto"]
    fps: float | None = None
    take: str = "head"

    def __post_init__(self) -> None:
        one_of("take", self.take, ("head", "middle", "chunks"))
        if self.frames != "auto" and not frame_counts(self):
            raise InputError("frames must have at least one count.")
        if self.fps is not None and not (isinstance(self.fps, int | float) and 0 < self.fps < math.inf):
            raise InputError(f"fps must be a number above 0, not {self.fps!r}.")


def frame_counts(clips: Clips) -> list[int]:
    several = clips.frames if isinstance(clips.frames, list | tuple | range) else [clips.frames]
    return sorted({whole_number("frames", count) for count in several})


def choose_clips(clips: Clips, timing: Timing) -> list[Clip]:
    if not timing.frames:
        return [Clip()]
    rate = float(clips.fps or timing.rate)
    # At the video's own rate, half a frame's lead absorbs jitter that would drop or repeat frames.
    # Otherwise the lead only covers times that were rounded to milliseconds.
    lead = 0.5 / rate if abs(rate / timing.rate - 1) < 0.01 else 0.002
    available = math.floor((timing.span + lead) * rate) + 1
    counts = frame_counts(clips)
    if available < counts[0]:
        raise Unusable(f"it is too short: {available} frames at {rate:.4g} fps, and a clip needs {counts[0]}")
    if clips.take != "chunks":
        frames = max(count for count in counts if count <= available)
        start = (available - frames) // 2 if clips.take == "middle" else 0
        return [Clip(start, frames, rate, lead)]
    chunks = []
    start = 0
    while start + counts[0] <= available:
        frames = max(count for count in counts if start + count <= available)
        chunks.append(Clip(start, frames, rate, lead))
        start += frames
    return chunks
