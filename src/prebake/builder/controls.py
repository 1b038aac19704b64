"""Which frames of a control video go with its target's: pure functions of the two files' timing."""

from dataclasses import replace

import numpy as np

from prebake.builder.placing import Placements, is_still
from prebake.media.clips import Clip, Timing
from prebake.media.records import Records
from prebake.store.tensor import Array

_SPARE_FRAMES = 2.0  # by which two lengths may differ, since tools drop a frame or two at the end


def follow(placements: Placements, owners: Array, own: Records, target: Records) -> tuple[Placements, Array]:
    """The control's placements, and which rows go frame for frame. The others go by time, as their target does."""
    paired = np.zeros(len(owners), bool)
    if placements.clips is None:
        return placements, paired
    clips = placements.clips.copy()
    for row in np.flatnonzero((own.values["frames"][owners] > 0) & ~is_still(clips)).tolist():
        clip = Clip(*clips[row].item())
        stretch = _stretch(own.timing(owners[row]), target.timing(owners[row]))
        if abs(stretch - 1) * clip.times()[-1] >= clip.lead / 2:
            clips[row] = clip._replace(rate=clip.rate / stretch, lead=clip.lead * stretch)
            paired[row] = True
    return replace(placements, clips=clips), paired


def _stretch(own: Timing, target: Timing) -> float:
    """How many times as long the control lasts, if it was made frame by frame and saved at another rate. Else 1."""
    if own.frames != target.frames or own.steady or target.steady or not (own.span and target.span):
        return 1.0
    return own.span / target.span if abs(own.span - target.span) * target.rate >= 0.5 else 1.0


def mismatch(name: str, own: Timing, target: Timing, rate: float, is_mask: bool) -> str | None:
    """A warning, if `own` is a video that does not fit its target as it stands. Clips are taken at `rate`."""
    if not own.frames:
        return None
    if not target.frames or is_mask:
        return f"its {name} has {own.frames} frames, of which only the first is used"
    lengths = f"{own.frames} frames at {own.rate:.4g} fps, and it has {target.frames} at {target.rate:.4g}"
    if _stretch(own, target) != 1:
        return f"its {name} has {lengths}, so they are matched frame for frame"
    lasts_as_long = abs(own.span - target.span) * min(own.rate, target.rate) <= _SPARE_FRAMES
    paced_otherwise = own.frames == target.frames and abs(own.rate - target.rate) * target.span >= 0.5
    if not lasts_as_long or paced_otherwise or own.rate < 0.95 * min(target.rate, rate):
        return f"its {name} has {lengths}, so they are matched by time and may not fit"
    return None
