"""Video files, through PyAV: probed with little decoding, and decoded a clip at a time."""

from prebake.media.video.decoding import decode_clip as decode_clip
from prebake.media.video.files import AMBIGUOUS_EXTENSIONS as AMBIGUOUS_EXTENSIONS
from prebake.media.video.files import EXTENSIONS as EXTENSIONS
from prebake.media.video.files import Video as Video
from prebake.media.video.files import as_video as as_video
from prebake.media.video.probing import probe as probe
