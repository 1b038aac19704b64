"""The cropped pixels themselves."""

from contextlib import nullcontext
from dataclasses import dataclass

from prebake.encoders.base import Encoder, Output, Prepared, Read, Setup, Traits
from prebake.store.shard import MAIN


@dataclass(frozen=True, kw_only=True)
class Pixels(Encoder):
    """uint8 pixels, channels first."""

    name: str = "pixels"
    input: str = "image"

    def _prepare(self, setup: Setup) -> Prepared:
        return Prepared(
            self.name,
            "pixels",
            {},
            (Read(self.input, "picture"),),
            lambda: nullcontext(lambda pictures: Output({MAIN: pictures})),
            {MAIN: Traits("pixels")},
            entry_bytes=lambda size, frames, _: 3 * frames * size[0] * size[1],
            batch_pixels=1 << 20,
        )
