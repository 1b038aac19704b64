"""Whether a file is a picture or a video. Its first bytes are read only where its name leaves a doubt."""

from contextlib import suppress

from prebake.media import formats, images, video
from prebake.media.formats import Format
from prebake.sources.paths import read_range

VIDEOS = video.EXTENSIONS - video.AMBIGUOUS_EXTENSIONS
SURELY_MEDIA = images.EXTENSIONS | VIDEOS
# There may be one of these for each picture, and looking would cost a request each in a bucket.
_DATA = {"txt", "caption", "json", "jsonl", "csv", "tsv", "xml", "xmp", "yaml", "toml", "md", "cls"}
_DATA |= {"safetensors", "pt", "pth", "npy", "arrow", "parquet", "tar", "tgz", "gz", "zip"}
_DATA |= {"mjpeg", "mjpg"}  # which would pass for their first frame
# Backups, unfinished downloads, and the thumbnails and proxies that cameras keep.
_COPIES = {"bak", "orig", "old", "tmp", "part", "partial", "crdownload", "thm", "lrv", "lrf"}


def sniff(path: str, stem: str, extension: str) -> Format | None:
    """For a file whose extension is not surely a picture's or a video's."""
    if extension in _DATA or extension in _COPIES or extension.endswith(("~", "_original")):
        return None
    if stem.rpartition(".")[2].lower() in SURELY_MEDIA and "." in stem:  # a copy too, such as a.jpg.1
        return None
    with suppress(OSError):
        return formats.identify(read_range(path, 0, formats.HEAD_BYTES))
    return None
