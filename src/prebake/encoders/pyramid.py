"""A picture's pyramid, one column a level."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass

import torch

from prebake.encoders.base import Encoder, Output, Prepared, Read, Setup, Traits
from prebake.encoders.precision import storage_dtype
from prebake.errors import EncoderError, whole_number
from prebake.geometry import gaussian_pyramid, laplacian_pyramid
from prebake.store.shard import MAIN


@dataclass(frozen=True)
class Pyramid(Encoder):
    """`pyramid_0`, the finest level, `pyramid_1` and so on, of the pixels scaled to 0 to 1."""

    levels: int = 4
    _: KW_ONLY
    laplacian: bool = False
    name: str = "pyramid"
    input: str = "image"
    dtype: torch.dtype | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("levels", self.levels)
        storage_dtype(self.dtype)

    def _prepare(self, setup: Setup) -> Prepared:
        storage = storage_dtype(self.dtype) or torch.float16
        values = 3 * storage.itemsize * sum(0.25**level for level in range(self.levels))
        return Prepared(
            self.name,
            "pyramid",
            {"levels": int(self.levels), "laplacian": bool(self.laplacian)},
            (Read(self.input, "picture"),),
            lambda: nullcontext(self._encode),
            {MAIN: Traits("pyramid")},
            entry_bytes=lambda size, frames, _: round(values * frames * size[0] * size[1]),
            storage=storage,
            batch_pixels=1 << 20,
        )

    def _encode(self, pictures: torch.Tensor) -> Output:
        levels = (laplacian_pyramid if self.laplacian else gaussian_pyramid)(pictures / 255, self.levels)
        if len(levels) < self.levels:
            size = f"{pictures.shape[-1]}x{pictures.shape[-2]}"
            raise EncoderError(f"{self.name}: a picture of {size} has only {len(levels)} levels. Ask for fewer.")
        return Output({str(at): level for at, level in enumerate(levels)})
