"""Which frames of a video make a row: pure functions of its length."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from prebake.errors import InputError, one_of, whole_number
from prebake.media.limits import Unusable

_ROUNDING = 0.002  # seconds, which cover times that were rounded to milliseconds
_USUAL_GAP = 1.55  # times the median, or its inverse. Film on a DVD alternates between gaps of 2 and 3 fields
_MOST_REPEATS = 1000  # of each frame, on average. One wild timestamp could otherwise make a billion clips
_MOST_DRIFT = 0.4  # of a frame
_FASTEST_STEADY = 250  # frames a second. Beyond that they came in bursts, as over a network


class Timing(NamedTuple):
    """A video's frames. A still has none."""

    frames: int = 0
    span: float = 0.0  # seconds from the first to the last
    steady: float = 0.0  # the rate between gaps and held frames, if it has any
    jittery: bool = False  # whether frames then come later than that rate says

    @property
    def average(self) -> float:
        return (self.frames - 1) / self.span if self.span else 1.0

    @property
    def rate(self) -> float:
        return self.steady or self.average


def timing_of(stamps: Sequence[int], tick: Fraction) -> Timing:
    """From the time at which each frame appears, in ticks and in order."""
    even = Timing(len(stamps), float((stamps[-1] - stamps[0]) * tick))
    times = (np.array(stamps, np.float64) - stamps[0]) * float(tick)
    if not even.span or np.abs(times * even.rate - np.arange(len(times))).max() < _MOST_DRIFT:
        return even
    gaps = np.diff(times)
    median = np.quantile(gaps[gaps > 0], 0.5, method="lower")
    usual = gaps[(gaps < median * _USUAL_GAP) & (gaps > median / _USUAL_GAP)]
    # From whole ticks, so that every machine gets the same number for the keys.
    steady = float(len(usual) / (int(np.rint(usual / float(tick)).astype(np.int64).sum()) * tick))
    if round(even.span * steady) == len(gaps) or steady > _FASTEST_STEADY:
        return even
    lateness = times - np.rint(times * steady) / steady
    return even._replace(steady=steady, jittery=bool(lateness.max() > _ROUNDING))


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


def check_reaches(clip: Clip, beyond: float, gap: float) -> None:
    """Raises Unusable if a time `beyond` the last frame's is past the end. `gap` is the one before that frame."""
    last_frame_lasts = min(max(gap, 0.01), 1 / clip.rate) * 0.99
    if beyond > clip.lead + last_frame_lasts:
        raise Unusable(f"the video ends before {clip.times()[-1]:.2f} s, which the clip needs")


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


def _lead(rate: float, timing: Timing, asked: bool) -> float:
    """At the video's own rate, half a frame's lead absorbs jitter that would drop or repeat frames."""
    own_rates = [timing.average, timing.rate] if timing.jittery or not asked else [timing.average]
    return 0.5 / rate if any(abs(rate / own - 1) < 0.01 for own in own_rates) else _ROUNDING


def choose_clips(clips: Clips, timing: Timing) -> list[Clip]:
    if not timing.frames:
        return [Clip()]
    rate = float(clips.fps or timing.rate)
    lead = _lead(rate, timing, asked=clips.fps is not None)
    available = math.floor((timing.span + lead) * rate) + 1
    if clips.take != "head" and available > _MOST_REPEATS * max(timing.frames, 100):
        raise Unusable(f"its {timing.frames} frames span {timing.span:,.0f} s, so a timestamp is damaged. Replace it")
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
