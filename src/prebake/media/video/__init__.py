"""Video files, through PyAV: probed with little decoding, and decoded a clip at a time."""

from prebake.media.video.decoding import decode_clip
from prebake.media.video.files import AMBIGUOUS_EXTENSIONS, EXTENSIONS, Video, as_video
from prebake.media.video.probing import probe

__all__ = ["AMBIGUOUS_EXTENSIONS", "EXTENSIONS", "Video", "as_video", "decode_clip", "probe"]
