"""What planning needs to know of an input. It is packed, so that many are one array and the memo holds it as is."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash

from prebake.media.animations import animation_timing
from prebake.media.cicp import picture_tags
from prebake.media.clips import Timing
from prebake.media.images import Content, opened, picture_header
from prebake.media.jpeg import check_whole
from prebake.media.limits import Unavailable, Unusable
from prebake.media.orientation import turned
from prebake.media.sizing import Size
from prebake.media.traits import ORDINARY, Trait
from prebake.media.video import Video, as_video, probe
from prebake.store.keys import KEY, halves
from prebake.store.tensor import Array, RawTensor

# Part of the key of whatever remembers a record: raise it when a file would get another record than before.
RECORD_VERSION = 2
# The size is upright, and the rest is as in `Timing` and `Probed`. After these bytes comes the reason why it is no
# picture, if it is none.
RECORD = np.dtype(
    [
        ("digest", "V16"),
        ("size", "<u4", 2),
        ("orientation", "u1"),
        ("traits", "<u2"),
        ("frames", "<u4"),
        ("span", "<f8"),
        ("steady", "<f8"),
        ("since", "<f4"),
        ("until", "<f4"),
    ]
)
_AFTER_DIGEST = struct.Struct("<2IBHI2d2f")
_MEMO_SALT = halves(np.frombuffer(xxhash.xxh3_128_digest(b"record %d" % RECORD_VERSION), KEY))
DIGEST = slice(16)
REASON = slice(RECORD.itemsize, None)
ABSENT = bytes(RECORD.itemsize)


@dataclass(frozen=True)
class Records:
    """An input that is absent, or could not be loaded, has a digest of zeros."""

    values: Array  # of RECORD
    reasons: dict[int, str]  # by position

    @classmethod
    def unpack(cls, packed: Any) -> "Records":
        """From an Arrow array of records, in which a null is an absent input."""
        packed = packed.fill_null(ABSENT)
        faulty = np.flatnonzero(pc.binary_length(packed).to_numpy() > RECORD.itemsize).tolist()
        reasons = {position: packed[position].as_py()[REASON].decode() for position in faulty}
        heads = pc.binary_slice(packed, 0, RECORD.itemsize)
        return cls(np.frombuffer(heads.buffers()[2], RECORD, len(heads)).copy(), reasons)

    def take(self, positions: Array) -> "Records":
        reasons = {}
        if self.reasons:
            reasons = {new: self.reasons[old] for new, old in enumerate(positions.tolist()) if old in self.reasons}
        return Records(self.values[positions], reasons)

    def timing(self, position: int) -> Timing:
        record = self.values[position]
        jittery = Trait.JITTERY in self.traits(position)
        return Timing(int(record["frames"]), float(record["span"]), float(record["steady"]), jittery)

    def traits(self, position: int) -> Trait:
        return Trait(int(self.values["traits"][position]))


def record_keys(stamps: Array) -> Array:
    """Where the memo keeps these files' records. Release 1 keeps its own under the stamps themselves."""
    keys: Array = (halves(stamps) ^ _MEMO_SALT).view(KEY)[:, 0]
    return keys


def content_digest(content: Content | Video) -> bytes:
    if not isinstance(content, Video):
        return content.digest() if isinstance(content, RawTensor) else xxhash.xxh3_128_digest(content)
    hasher = xxhash.xxh3_128()
    with content.open() as file:
        while chunk := file.read(1 << 22):
            hasher.update(chunk)
    return hasher.digest()


def make_record(content: Content | Video, digest: bytes, thorough: bool = False) -> bytes:
    """`thorough` also refuses a JPEG whose data stops early, which otherwise shows only when it is decoded."""
    try:
        if isinstance(content, RawTensor):
            return digest + _packed(*picture_header(content), Timing(), ORDINARY)
        if isinstance(content := as_video(content) or content, Video):
            found = probe(content)
            return digest + _packed(found.size, 1, found.timing, found.traits, found.since, found.until)
        with opened(content) as (image, orientation):
            if thorough:
                check_whole(content, image)
            size = turned(image.size, orientation)
            tags = picture_tags(content, image)
            timing, traits = animation_timing(content, image)
        if tags:
            traits |= tags.traits
        return digest + _packed(size, orientation, timing, traits)
    except Unusable as error:
        head = ABSENT if isinstance(error, Unavailable) else digest.ljust(len(ABSENT), b"\0")
        return head + str(error).encode(errors="replace")


def _packed(size: Size, orientation: int, timing: Timing, traits: Trait, since: float = 0, until: float = 0) -> bytes:
    if timing.steady:
        traits |= Trait.RETIMED
    if timing.jittery:
        traits |= Trait.JITTERY
    return _AFTER_DIGEST.pack(*size, orientation, traits, timing.frames, timing.span, timing.steady, since, until)
