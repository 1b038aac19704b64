"""What planning needs to know of an input. It is packed, so that many are one array and the memo holds it as is."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
import xxhash

from prebake.media.clips import Timing
from prebake.media.images import Content, picture_header
from prebake.media.limits import Unavailable, Unusable
from prebake.media.video import Video, as_video, probe
from prebake.store.tensor import Array, RawTensor

# The size is upright. After these bytes comes the reason why it is no picture, if it is none.
RECORD = np.dtype(
    [("digest", "V16"), ("size", "<u4", 2), ("frames", "<u4"), ("span", "<f8"), ("hdr", "?"), ("orientation", "u1")]
)
DIGEST, REASON = slice(16), slice(RECORD.itemsize, None)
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

    def timing(self, position: int) -> Timing:
        record = self.values[position]
        return Timing(int(record["frames"]), float(record["span"]), bool(record["hdr"]))


def content_digest(content: Content | Video) -> bytes:
    if not isinstance(content, Video):
        return content.digest() if isinstance(content, RawTensor) else xxhash.xxh3_128_digest(content)
    hasher = xxhash.xxh3_128()
    with content.open() as file:
        while chunk := file.read(1 << 22):
            hasher.update(chunk)
    return hasher.digest()


def make_record(content: Content | Video, digest: bytes) -> bytes:
    orientation, timing = 1, Timing()
    try:
        if isinstance(content := as_video(content) or content, Video):
            size, timing = probe(content)
        else:
            size, orientation = picture_header(content)
    except Unusable as error:
        head = ABSENT if isinstance(error, Unavailable) else digest.ljust(len(ABSENT), b"\0")
        return head + str(error).encode(errors="replace")
    return digest + struct.pack("<3Id?B", *size, *timing, orientation)
