"""What a build has to tell about an item, a file or an encoder."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """Logs and the report's page group problems by this, and never by parsing their words."""

    REJECTED = "rejected"
    MISSHAPEN = "misshapen"
    UNPLACEABLE = "unplaceable"
    BADLY_DESCRIBED = "badly described"
    LOSS = "loss"
    EMPTY_MASK = "empty mask"
    FAINT_MASK = "faint mask"
    MISSING_MASK = "missing mask"
    MISSING_CAPTION = "missing caption"
    TRUNCATED_CAPTION = "truncated caption"
    SHARED_CAPTION = "shared caption"
    TEXT_ENCODING = "text encoding"
    UPSCALED = "upscaled"
    REPEATED_FRAMES = "repeated frames"
    SECOND_FILE = "second file"
    MOVED_SPLIT = "moved split"
    DUPLICATE_ACROSS_SPLITS = "duplicate across splits"
    OTHER = "other"


# Those that cost their row: for a mask's shape, a picture's size or a video's length, a caption or a table, or else.
REJECTIONS = (Kind.MISSHAPEN, Kind.UNPLACEABLE, Kind.BADLY_DESCRIBED, Kind.REJECTED)


class Problem(NamedTuple):
    id: str  # or whatever else it is about
    reason: str
    kind: Kind = Kind.OTHER
