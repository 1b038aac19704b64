"""What a file is, from its first bytes."""

import re
import struct
from contextlib import suppress
from typing import Literal, NamedTuple

HEAD_BYTES = 4096  # all that `identify` looks at
UNKNOWN = "the file is not a picture or video in a known format. Replace or remove it"
EMPTY = "the file is empty. Replace or remove it"
CUT = "the file ends early (half a download?). Replace or remove it"


class Format(NamedTuple):
    kind: Literal["picture", "video", "unread picture", "other"]
    name: str  # as in "the file is ..."
    reader: str = ""  # Pillow's format or ffmpeg's demuxer

    @property
    def is_read(self) -> bool:
        return self.kind in ("picture", "video")

    @property
    def refusal(self) -> str:
        """Why it cannot be decoded as a picture."""
        if self.kind == "unread picture":
            return f"the file is {self.name}, which prebake cannot decode. Convert it to PNG or JPEG"
        if self.kind == "video":
            return f"the file is {self.name}, where a still is needed"
        return f"the file is {self.name}, not a picture or video that can be decoded. Replace or remove it"


_RAW = Format("unread picture", "a camera's RAW picture")
_TIFF = Format("picture", "a TIFF picture", "TIFF")
_HEIF = Format("picture", "a HEIC picture", "HEIF")
_AVIF = Format("picture", "an AVIF picture", "AVIF")
_TRANSPORT = Format("video", "an MPEG transport stream", "mpegts")
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*"

# The first that matches counts, so the commonest come first and the vaguest last.
_SIGNATURES = {
    rb"\xff\xd8\xff": Format("picture", "a JPEG picture", "JPEG"),
    rb"\x89PNG\r\n\x1a\n": Format("picture", "a PNG picture", "PNG"),
    rb"RIFF....WEBP": Format("picture", "a WebP picture", "WEBP"),
    rb"GIF8[79]a": Format("picture", "a GIF picture", "GIF"),
    rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0": Format("picture", "a BMP picture", "BMP"),
    rb"II\*\0....CR\x02|IIR[OS]|MMOR|IIU\0|II\x1a\0\0\0HEAPCCDR|FUJIFILMCCD-RAW|FOVb|\0MRM|....ftypcrx ": _RAW,
    rb"(?:II|MM)(?:\*\0|\0\*)|II\+\0|MM\0\+": _TIFF,
    rb"....ftyp(?:avi|hei|hev|mif|msf)": _HEIF,
    rb"\0\0\0\x0cjP  .{8}ftypmj": Format("video", "a Motion JPEG 2000 video", "mov"),
    rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51": Format("picture", "a JPEG 2000 picture", "JPEG2000"),
    rb"qoif": Format("picture", "a QOI picture", "QOI"),
    rb"P[1-6]\s+[#\d]": Format("picture", "a Netpbm picture", "PPM"),
    rb"DDS \x7c\0\0\0": Format("picture", "a DDS picture", "DDS"),
    rb"\x01\xda[\0\x01][\x01\x02]\0": Format("picture", "an SGI picture", "SGI"),
    rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]": Format("picture", "a PCX picture", "PCX"),
    rb"....ftypM4[ABP] ": Format("other", "a sound recording", "mov"),
    rb"....(?:ftyp|moov|mdat|moof)|\0...(?:wide|free|skip|pnot|styp|sidx)": Format("video", "an MP4 video", "mov"),
    rb"\x1a\x45\xdf\xa3": Format("video", "a Matroska or WebM video", "matroska"),
    rb"RIFF....AVI[ X]": Format("video", "an AVI video", "avi"),
    rb"G.{187}G.{187}G|....G.{191}G.{191}G": _TRANSPORT,
    rb"\0\0\x01\xba|RIFF....CDXA": Format("video", "an MPEG program stream", "mpeg"),
    rb"FLV\x01": Format("video", "a Flash video", "flv"),
    rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11": Format("video", "a Windows Media video", "asf"),
    rb"OggS\0.*?(?:\x80theora|OVP80)": Format("video", "an Ogg video", "ogg"),
    rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02": Format("video", "an MXF video", "mxf"),
    rb"YUV4MPEG2 ": Format("video", "a Y4M video", "yuv4mpegpipe"),
    rb"DKIF\0\0": Format("video", "an IVF video", "ivf"),
    rb"nut/multimedia container": Format("video", "a NUT video", "nut"),
    rb"\.RMF\0": Format("video", "a RealMedia video", "rm"),
    rb"\x1f\x07\0[\x3f\xbf]": Format("video", "a DV video", "dv"),
    rb"\0\0\x01\xb3": Format("video", "an MPEG video stream", "mpegvideo"),
    rb"\0\0\x01\xb0": Format("video", "an MPEG-4 video stream", "m4v"),
    rb"\0\0\0\x01[\x40\x46]\x01": Format("video", "an HEVC stream", "hevc"),
    rb"\0\0\0\x01(?:[\x27\x47\x67]|\x09.\0\0)": Format("video", "an H.264 stream", "h264"),
    rb"\xff\x0a|\0\0\0\x0cJXL ": Format("unread picture", "a JPEG XL picture"),
    rb"II\xbc": Format("unread picture", "a JPEG XR picture"),
    rb"8BPS\0": Format("unread picture", "a Photoshop document"),
    rb"gimp xcf": Format("unread picture", "a GIMP document"),
    rb"\x76\x2f\x31\x01": Format("unread picture", "an OpenEXR picture"),
    rb"#\?(?:RADIANCE|RGBE)": Format("unread picture", "a Radiance HDR picture"),
    rb"P[Ff]\s+\d+\s+\d+\s": Format("unread picture", "a PFM picture"),
    rb".{128}DICM": Format("unread picture", "a DICOM picture"),
    rb"%PDF-": Format("unread picture", "a PDF document"),
    rb"%!PS|\xc5\xd0\xd3\xc6": Format("unread picture", "a PostScript document"),
    _TEXT_START + rb"(?i:(?:<[?!][^>]*>\s*)*<(?:!doctype\s+html|html|head|body)\b)": Format("other", "an HTML page"),
    _TEXT_START + rb"(?:<[?!][^>]*>\s*)*<svg\b": Format("unread picture", "an SVG drawing"),
    _TEXT_START + rb"<\?xml": Format("other", "an XML document"),
    _TEXT_START + rb'\{\s*"': Format("other", "a JSON document"),
    _TEXT_START + rb"#EXTM3U|ffconcat version": Format("other", "a playlist"),
    rb"version https://git-lfs": Format("other", "a Git LFS pointer (run `git lfs pull`)"),
    rb"(?:\.\./)*(?:\.git)?/annex/objects/": Format("other", "a git-annex pointer (run `git annex get`)"),
    rb"\0\x05\x16\x07": Format("other", "macOS's notes on another file"),
    rb"PK\x03\x04": Format("other", "a ZIP archive"),
    rb"\x1f\x8b\x08": Format("other", "compressed with gzip"),
    rb"\x93NUMPY": Format("other", "a NumPy array"),
    rb"OggS\0|RIFF....WAVE|fLaC|ID3[\x02-\x04]\0": Format("other", "a sound recording"),
    # TGA has no signature, only a header in which few values make sense: without a palette, or with one.
    rb".(?:\0[\x02\x03\x0a\x0b]\0{4}.|\x01[\x01\x09]\0\0..[\x0f\x10\x18\x20])\0{4}(?:(?!\0\0)..){2}"
    rb"[\x01\x08\x10\x18\x20][\0-\x3f]": Format("picture", "a TGA picture", "TGA"),
    rb"\0\0\x01\0[^\0]\0": Format("unread picture", "a Windows icon"),
    rb".{1,191}?G(?:(?:.{187}G){7}|(?:.{191}G){7})": _TRANSPORT,  # that begins part of the way through a packet
}
_PATTERNS = [(re.compile(signature, re.DOTALL), format) for signature, format in _SIGNATURES.items()]
DEMUXERS = sorted({format.reader for format in _SIGNATURES.values() if format.kind == "video"})

_SUBFILE_TYPE, _PHOTOMETRIC, _MAKE, _SUB_PICTURES, _DNG_VERSION = 254, 262, 271, 330, 50706  # TIFF's tags
_THUMBNAIL = 1  # a subfile type
_SENSOR_DATA = (32803, 34892)  # photometric interpretations


def identify(head: bytes) -> Format | None:
    """`head` is the file's first HEAD_BYTES, or more. None if it is nothing that we know."""
    for pattern, format in _PATTERNS:
        if not pattern.match(head, 0, HEAD_BYTES):
            continue
        if format is _TIFF and _is_raw(head[:HEAD_BYTES]):
            return _RAW
        if format is _HEIF and b"avi" in head[8 : min(int.from_bytes(head[:4], "big"), 72)]:
            return _AVIF
        return format
    return None


def is_picture(head: bytes) -> bool:
    format = identify(head)
    return format is not None and format.kind == "picture"


def _is_raw(head: bytes) -> bool:
    """Most RAW formats are TIFF files whose first picture is a thumbnail, which is all that Pillow would read."""
    order = "<" if head.startswith(b"II") else ">"
    tags = {}
    with suppress(struct.error):
        version, start = struct.unpack_from(order + "HI", head, 2)
        if version != 42:
            return False
        (count,) = struct.unpack_from(order + "H", head, start)
        for place in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", head, place)
            (tags[tag],) = struct.unpack_from(order + ("H" if kind == 3 else "I"), head, place + 8)
    has_more = _DNG_VERSION in tags or (_MAKE in tags and _SUB_PICTURES in tags)
    return (tags.get(_SUBFILE_TYPE) == _THUMBNAIL and has_more) or tags.get(_PHOTOMETRIC) in _SENSOR_DATA
