"""What planning needs to know of an input, packed: a rebuild handles one record a file, and mostly just slices it."""

import struct

import xxhash

from prebake.media.images import Content, picture_header
from prebake.media.limits import Unavailable, Unusable
from prebake.media.sizing import Size
from prebake.store.tensor import RawTensor

# A digest, an upright size, an EXIF orientation, and then the reason why it is no picture, if it is none.
DIGEST, SIZE, ORIENTATION, REASON = slice(16), slice(16, 24), 24, slice(25, None)
ABSENT = bytes(25)


def content_digest(content: Content) -> bytes:
    return content.digest() if isinstance(content, RawTensor) else xxhash.xxh3_128_digest(content)


def make_record(content: Content, digest: bytes) -> bytes:
    try:
        size, orientation = picture_header(content)
    except Unusable as error:
        head = ABSENT if isinstance(error, Unavailable) else digest.ljust(len(ABSENT), b"\0")
        return head + str(error).encode(errors="replace")
    return digest + struct.pack("<2IB", *size, orientation)


def record_size(record: bytes) -> Size:
    return struct.unpack("<2I", record[SIZE])
