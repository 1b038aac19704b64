"""From a clip's times to its pixels."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from prebake.media import limits
from prebake.media.cicp import ColourTags
from prebake.media.clips import Clip, check_reaches
from prebake.media.colour import Colour, to_srgb
from prebake.media.limits import Unusable
from prebake.media.orientation import turned, upright
from prebake.media.sizing import Placement, Size
from prebake.media.traits import Trait
from prebake.media.video.files import Video, import_av
from prebake.media.video.playback import Shown, frames_from
from prebake.store.tensor import Array

_SCALING = 0x200 | 0x2000 | 0x40000  # swscale's Lanczos, with full chroma and exact rounding
_LEAST_TO_DEINTERLACE = 8  # pixels on a side


class _Moment(NamedTuple):
    """A frame that is on screen, and its neighbours."""

    before: Shown | None
    shown: Shown
    coming: Shown | None


def decode_clip(video: Video, placements: list[Placement], background: Colour, traits: Trait) -> list[Array]:
    """uint8 (frames, height, width, 3) for each placement. All share one resized size and one clip."""
    width, height = placements[0].target
    clip = placements[0].clip or Clip()
    crops = [np.empty((clip.frames, height, width, 3), np.uint8) for _ in placements]
    with closing(frames_from(video, traits, clip.times()[0])) as frames:
        _, first = next(frames)
        painter = _Painter(first, placements[0].resized, background, traits)
        for step, moment in enumerate(_moments(first, frames, clip)):
            whole = painter.paint(moment)
            for crop, placement in zip(crops, placements, strict=True):
                crop[step] = placement.cut(whole)
    return crops


def _moments(first: Shown, frames: Iterator[tuple[float, Shown]], clip: Clip) -> Iterator[_Moment]:
    """One for each of the clip's times."""
    before, shown = None, first
    since = gap = 0.0
    coming = next(frames, None)
    for time in clip.times():
        while coming is not None and coming[0] <= time:
            before, gap = shown, coming[0] - since
            since, shown = coming
            coming = next(frames, None)
        if shown.frame.is_corrupt:
            raise Unusable("a frame of the video is damaged. Replace or remove it")
        if coming is None:
            check_reaches(clip, time - since, gap)
        yield _Moment(before, shown, None if coming is None else coming[1])


class _Painter:
    """Makes frames upright sRGB of one size."""

    def __init__(self, first: Shown, size: Size, background: Colour, traits: Trait) -> None:
        self._first, self._size, self._background, self._traits = first, size, background, traits
        self._av = import_av()
        self._scaler = self._av.video.reformatter.VideoReformatter()
        self._profile = ColourTags(first.frame.color_primaries, first.frame.color_trc).profile

    def paint(self, moment: _Moment) -> Array:
        width, height = self._size
        # A frame of another shape is scaled to cover the first one's, and cropped.
        widening = moment.shown.widening(self._first)
        covering = round(width * max(widening, 1)), round(height / min(widening, 1))
        if covering[0] * covering[1] > limits.PICTURE_PIXELS:
            raise Unusable("a frame of the video is too long and thin to scale. Replace or remove it")
        orientation = moment.shown.orientation
        try:
            frame = self._flattened(self._deinterlaced(moment))
            whole = _converted(self._scaler, frame, turned(covering, orientation), "rgb24")
        except self._av.FFmpegError as error:
            raise Unusable(f"its frames cannot be converted ({error.strerror}). Encode it again") from error
        if orientation > 1 or self._profile:
            image = upright(Image.fromarray(whole), orientation)
            image.info["icc_profile"] = self._profile
            whole = np.asarray(to_srgb(image))
        left, top = (covering[0] - width) // 2, (covering[1] - height) // 2
        return whole[top : top + height, left : left + width]

    def _deinterlaced(self, moment: _Moment) -> Any:
        """Each frame gets a filter of its own, so that its pixels never depend on where decoding began."""
        frame = moment.shown.frame
        if not frame.interlaced_frame or min(frame.width, frame.height) < _LEAST_TO_DEINTERLACE:
            return frame
        graph = self._av.filter.Graph()
        graph.threads = 1
        layout = _layout(frame)
        source = graph.add("buffer", time_base="1/1", **layout)
        graph.link_nodes(source, graph.add("bwdif", mode="send_frame"), graph.add("buffersink")).configure()
        alike = [shown for shown in moment if shown is not None and _layout(shown.frame) == layout]
        for shown in alike:
            graph.vpush(shown.frame)
        graph.vpush(None)
        if alike[0] is not moment.shown:
            graph.vpull()
        return graph.vpull()

    def _flattened(self, frame: Any) -> Any:
        """On the background. Scaling first would let the hidden colour seep in at the edges."""
        if Trait.TRANSPARENT not in self._traits:
            return frame
        scaler = self._av.video.reformatter.VideoReformatter()
        pixels = _converted(scaler, frame, (frame.width, frame.height), "rgba")
        flat = to_srgb(Image.fromarray(pixels), self._background)
        return self._av.VideoFrame.from_ndarray(np.asarray(flat), "rgb24")


def _converted(scaler: Any, frame: Any, size: Size, format: str) -> Array:
    scaled = scaler.reformat(frame, *size, format, interpolation=_SCALING, src_color_range=frame.color_range, threads=1)
    pixels: Array = scaled.to_ndarray()
    return pixels


def _layout(frame: Any) -> dict[str, str]:
    """As ffmpeg's buffer filter wants it."""
    return {
        "video_size": f"{frame.width}x{frame.height}",
        "pix_fmt": frame.format.name,
        "colorspace": str(int(frame.colorspace)),
        "range": str(int(frame.color_range)),
    }
