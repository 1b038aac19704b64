"""What planning needs to know of an input, packed: a rebuild handles one record a file, and mostly just slices it."""

import struct

import xxhash

from prebake.media.clips import Timing
from prebake.media.images import Content, picture_header
from prebake.media.limits import Unavailable, Unusable
from prebake.media.sizing import Size
from prebake.media.video import Video, as_video, probe
from prebake.store.tensor import RawTensor

# A digest, an upright size, a timing, an EXIF orientation, and then the reason why it is no picture, if it is none.
DIGEST, SIZE, TIMING, ORIENTATION, REASON = slice(16), slice(16, 24), slice(24, 37), 37, slice(38, None)
ABSENT = bytes(38)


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


def record_size(record: bytes) -> Size:
    return struct.unpack("<2I", record[SIZE])


def record_timing(record: bytes) -> Timing:
    return Timing(*struct.unpack("<Id?", record[TIMING]))
