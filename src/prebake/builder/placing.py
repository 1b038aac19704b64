"""Where each variant of each row lies in its picture or video: pure functions of the inputs' records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from prebake.media.clips import Clip, Timing, choose_clips
from prebake.media.colour import WHITE, Colour
from prebake.media.formats import CUT
from prebake.media.limits import Unusable
from prebake.media.records import DIGEST, Records
from prebake.media.references import Sizing
from prebake.media.sizing import Framing, Placement, Size
from prebake.media.traits import Trait
from prebake.store.tensor import Array

IS_VIDEO = "it is a video. Say how many frames to take (--frames)"
_Header: TypeAlias = tuple[Size, int]  # an upright size and an EXIF orientation
_CLIP = np.dtype([("start", "<u4"), ("frames", "<u4"), ("rate", "<f8"), ("lead", "<f8")])
_STILL = np.array(tuple(Clip()), _CLIP)
_MOST_REMEMBERED = 1 << 15
_FROM_SOME_TIME_ON = int(Trait.INTERLACED | Trait.TRANSPARENT | Trait.RESHAPED)
_SLACK = 0.001  # seconds, for a record's times, which have few digits


@dataclass(frozen=True)
class Placements:
    """A `Placement` for each variant of some rows. Sizes are (width, height)."""

    original: Array  # (rows, 2)
    numbers: Array  # (rows, variants, 7), each a `Placement.numbers`
    clips: Array | None  # of _CLIP
    background: Colour

    @property
    def resized(self) -> Array:
        return self.numbers[:, 0, 0:2]

    @property
    def target(self) -> Array:
        return self.numbers[:, 0, 2:4]

    @property
    def flips(self) -> list[bool]:
        """Of each variant. They are the same for all rows."""
        return [bool(flip) for *_, flip in self.numbers[0].tolist()]

    @property
    def frames(self) -> Array:
        return np.ones(len(self.numbers), np.uint32) if self.clips is None else self.clips["frames"]

    @property
    def pixels(self) -> Array:
        """Of one variant of each row."""
        counts: Array = self.target.prod(axis=1, dtype=np.int64) * self.frames
        return counts

    def crop_top_left(self) -> Array:
        """(rows, variants, 2): y and x within the resized picture as the model sees it, mirrored if it is flipped."""
        resized_width, _, width, _, left, top, flip = np.moveaxis(self.numbers, 2, 0)
        return np.stack([top, np.where(flip, resized_width - width - left, left)], axis=2)

    def codes(self) -> list[list[bytes]]:
        """Each variant's part of its keys."""
        rows, variants, _ = self.numbers.shape
        pieces = [self.numbers.view(np.uint8)]
        if self.clips is not None:
            pieces.append(self.clips.view(np.uint8).reshape(rows, 1, -1).repeat(variants, axis=1))
        if self.background != WHITE:
            pieces.append(np.broadcast_to(np.array(self.background, np.uint8), (rows, variants, 3)))
        joined = np.ascontiguousarray(np.concatenate(pieces, axis=2))
        codes: list[list[bytes]] = joined.view(f"V{joined.shape[2]}")[:, :, 0].tolist()
        return codes

    def of_row(self, row: int, variants: list[int]) -> list[Placement]:
        clip = None if self.clips is None else Clip(*self.clips[row].item())
        numbers = self.numbers[row].tolist()
        return [
            Placement((across, down), (width, height), left, top, bool(flip), clip)
            for across, down, width, height, left, top, flip in map(numbers.__getitem__, variants)
        ]

    def take(self, rows: Array) -> "Placements":
        clips = None if self.clips is None else self.clips[rows]
        return Placements(self.original[rows], self.numbers[rows], clips, self.background)


@dataclass(frozen=True)
class RowInput:
    """All that keys and decoding need to know of one named input of some rows. Each input has its own placements."""

    digests: Array  # zeros where a row lacks it
    turns: Array  # the orientation that a mask or control borrows from the picture, or 0
    traits: Array  # those of its file that bear on each row
    placements: Placements | None
    sized: Mapping[Sizing, Placements] = field(default_factory=dict)  # a reference's, for each way that it is read

    def under(self, sizing: Sizing | None) -> "RowInput":
        return replace(self, placements=self.sized[sizing]) if sizing else self

    def take(self, rows: Array) -> "RowInput":
        placements = self.placements and self.placements.take(rows)
        sized = {sizing: own.take(rows) for sizing, own in self.sized.items()}
        return RowInput(self.digests[rows], self.turns[rows], self.traits[rows], placements, sized)


def row_traits(records: Array, clips: Array | None) -> Array:
    """Each row's file's traits, less those that its clip does not reach, so that such a clip keeps its key."""
    traits: Array = records["traits"].copy()
    if clips is None:
        return traits & ~np.uint16(Trait.ANIMATED)
    first = clips["start"] / clips["rate"] + clips["lead"]
    last = first + (clips["frames"] - 1) / clips["rate"]
    traits[last < records["since"] - _SLACK] &= ~np.uint16(_FROM_SOME_TIME_ON)
    traits[first >= records["until"] + _SLACK] &= ~np.uint16(Trait.LATE_START)
    traits[is_still(clips)] &= ~np.uint16(Trait.ANIMATED)
    return traits


def still_clips(count: int) -> Array:
    return np.full(count, _STILL)


def is_still(clips: Array) -> Array:
    """Which are a picture, or an animation's first frame."""
    found: Array = clips == _STILL
    return found


class Placer:
    """Pictures of one size are placed once, unless their crops are random."""

    def __init__(self, framings: Sequence[Framing]) -> None:
        """They differ only in their size."""
        self._framings, self._framing = framings, framings[0]
        self._known: dict[bytes, list[bytes]] = {}

    def place(self, records: Records, framings: Array, faults: dict[int, str]) -> tuple[Array, Placements]:
        """Each row's item, and the rows' placements. An item gives a row for each clip, and none if it has a fault.

        `framings` has the number of each item's.
        """
        framing, values = self._framing, records.values
        deciding = values.view(np.uint8).reshape(len(values), -1)
        if framing.crops == 1:  # only random crops depend on the digest
            deciding = deciding[:, DIGEST.stop :]
        if len(self._framings) > 1:
            deciding = np.hstack([deciding, framings.astype(np.uint32)[:, None].view(np.uint8)])
        likenesses = np.ascontiguousarray(deciding).view(f"V{deciding.shape[1]}").ravel().tolist()
        if len(self._known) > _MOST_REMEMBERED or framing.crops > 1:
            self._known = {}
        items, codes = [], []
        for item, likeness in enumerate(likenesses):
            if item in faults:
                continue
            if likeness not in self._known:
                try:
                    self._known[likeness] = self._codes(records, item, self._framings[framings[item]])
                except Unusable as error:
                    faults[item] = str(error)
                    continue
            for code in self._known[likeness]:
                items.append(item)
                codes.append(code)
        layout = [("numbers", "<u4", (7,)), ("clip", _CLIP)] if framing.clips else [("numbers", "<u4", (7,))]
        placed = np.frombuffer(b"".join(codes), np.dtype(layout)).reshape(len(items), len(framing.flips))
        clips = placed["clip"][:, 0].copy() if framing.clips else None
        owners = np.array(items, np.int64)
        return owners, Placements(values["size"][owners], placed["numbers"].copy(), clips, framing.background)

    def _codes(self, records: Records, item: int, framing: Framing) -> list[bytes]:
        record = records.values[item]
        size = tuple(record["size"].tolist())
        digest = record["digest"].tobytes()
        return [
            b"".join(placement.code() for placement in framing.place(size, digest, clip))
            for clip in self._clips(records.timing(item), records.traits(item))
        ]

    def _clips(self, timing: Timing, traits: Trait) -> list[Clip] | list[None]:
        if self._framing.clips is None:
            if timing.frames and Trait.ANIMATED not in traits:
                raise Unusable(IS_VIDEO)
            return [None]
        if not timing.frames and not self._framing.stills:
            raise Unusable("it is a still, and this model takes no clip of one frame")
        if Trait.CUT in traits:
            raise Unusable(CUT)
        clips = choose_clips(self._framing.clips, timing)
        if Trait.ANIMATED in traits and len(clips) == 1 and (clips[0].start, clips[0].frames) == (0, 1):
            return [Clip()]  # its first frame alone has a still's key
        return clips


def borrowed_turn(name: str, own: _Header, picture: _Header) -> int | None:
    """The picture's orientation, if a mask or control was drawn on it as stored.

    Another resolution is fine, but another shape is Unusable: stretching would misplace it.
    """
    ((width, height), own_orientation), ((across, down), orientation) = own, picture
    slack = 0.02 + 1 / min(width, height, across, down)
    if abs(width * down / (height * across) - 1) <= slack:
        return None
    if orientation >= 5 > own_orientation and abs(height * down / (width * across) - 1) <= slack:
        return orientation
    raise Unusable(f"its {name} is {width}x{height}, another shape than the picture's {across}x{down}")
