"""Small videos whose frames say which they are."""

import shutil
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

CODECS = {".mp4": "libx264", ".mov": "mpeg4", ".mkv": "libx264", ".webm": "libvpx-vp9"}
RAW_FRAMES = "-an -sws_flags lanczos+full_chroma_int+accurate_rnd -pix_fmt rgb24 -f rawvideo"
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")


def ffmpeg(*arguments):
    """Runs the real program. A string is several arguments, and a path is one."""
    words = [word for given in arguments for word in (given.split() if isinstance(given, str) else [given])]
    result = subprocess.run(["ffmpeg", "-nostdin", "-v", "error", "-y", *words], capture_output=True, check=False)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def pattern(frames=30, size="64x48", rate=25):
    """ffmpeg's arguments for an input in which no frame is like another.

    It is pale, since ffmpeg's releases differ in where they place chroma.
    """
    return f"-f lavfi -i testsrc2=s={size}:r={rate},scroll=h=0.0285,hue=s=0.1,trim=end_frame={frames}"


def played(path, size=(64, 48), before="", after="-fps_mode passthrough"):
    """The frames that ffmpeg itself gives, as (F, H, W, 3)."""
    frames = ffmpeg(before, "-i", path, after, RAW_FRAMES, "-")
    return np.frombuffer(frames, np.uint8).reshape(-1, size[1], size[0], 3)


def numbered(number, size=(64, 32)):
    """Its number in binary, as eight bars."""
    bits = np.unpackbits(np.array([number], np.uint8)) * 255
    return np.broadcast_to(bits.repeat(size[0] // 8)[None, :, None], (size[1], size[0], 3)).astype(np.uint8)


def numbers(pixels):
    """From a stored (3, F, H, W) clip."""
    width = pixels.shape[-1]
    return np.packbits((pixels[0, :, pixels.shape[2] // 2, width // 16 :: width // 8] > 128).numpy(), 1)[:, 0].tolist()


def film(path, frames, fps=16, times=None, prepare=None, options=None, **reformat):
    """`frames` is a count, or arrays. `times` are in milliseconds."""
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(CODECS[path.suffix], fps, options={"g": "12", "crf": "12"})
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24").reformat(
                format="yuv420p", **reformat
            )
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
