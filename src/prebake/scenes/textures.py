"""A scene's textures, with their mip levels, in one array; and the user's pictures as textures."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from prebake.errors import InputError
from prebake.media.images import decode_picture, picture_header
from prebake.media.limits import Unusable
from prebake.media.records import content_digest
from prebake.media.sizing import Framing
from prebake.store.tensor import Array

_PICTURE_SIDE = 256
_LANES = np.uint64(0x00FF00FF00FF)


class Picture(NamedTuple):
    digest: bytes
    path: str


@lru_cache(maxsize=256)
def picture_texture(picture: Picture) -> Array:
    try:
        with open(picture.path, "rb") as file:
            content = file.read()
        if content_digest(content) != picture.digest:
            raise Unusable("it has changed since the textures were listed. Start again")
        framing = Framing((_PICTURE_SIDE, _PICTURE_SIDE), False, 1, 0)
        return decode_picture(content, list(framing.place(picture_header(content)[0], picture.digest)))[0]
    except (OSError, Unusable) as error:
        raise InputError(f"The texture {picture.path}: {getattr(error, 'strerror', None) or error}.") from error


class Atlas:
    """A texel is one uint64 with 16 bits a channel, so that one multiplication weights all three."""

    def __init__(self, textures: Sequence[Array]) -> None:
        count = len(textures)
        self.side = len(textures[0])
        wide = np.zeros((count, self.side, self.side, 4), "<u2")
        wide[..., :3] = textures
        levels = [wide.view("<u8")[..., 0]]
        while len(levels[-1][0]) > 1:
            pairs = levels[-1][:, ::2] + levels[-1][:, 1::2]
            levels.append((pairs[:, :, ::2] + pairs[:, :, 1::2] + np.uint64(0x000200020002)) >> np.uint64(2) & _LANES)
        self._starts = np.cumsum([0, *(level.size for level in levels[:-1])])
        self._texels = np.concatenate([level.ravel() for level in levels])

    def read(self, textures: Array, uv: Array, footprint: Array) -> Array:
        """Bilinear sRGB (3, N) from 0 to 1, at the level whose texels are about `footprint` of a tile wide."""
        top = len(self._starts) - 1
        levels = np.log2(np.maximum(footprint * (1.3 * self.side), 1)).astype(np.int32).clip(0, top)
        bits = top - levels
        last = (1 << bits) - 1
        x, y = (uv * (256 << bits).astype(np.float32) - 128).astype(np.int32)
        across, down = (x & 255).astype(np.uint64), (y & 255).astype(np.uint64)
        base = self._starts.take(levels) + (textures << 2 * bits)
        left, right = x >> 8 & last, (x >> 8) + 1 & last
        upper, lower = (
            self._texels.take(row + left) * (256 - across) + self._texels.take(row + right) * across >> np.uint64(8)
            & _LANES
            for row in (base + ((y >> 8 & last) << bits), base + (((y >> 8) + 1 & last) << bits))
        )
        lanes = (upper * (256 - down) + lower * down).astype("<u8", copy=False).view("<u2").reshape(-1, 4)
        colours: Array = lanes.T[:3].astype(np.float32, order="C") * np.float32(1 / (255 * 256))
        return colours
