"""Masks on the latent grid."""

from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass

import torch

from prebake.encoders.base import Encoder, Output, Prepared, Read, Setup, Traits
from prebake.errors import whole_number
from prebake.store.shard import MAIN


@dataclass(frozen=True)
class Mask(Encoder):
    """The share of each `stride` x `stride` cell that the mask covers, 0 to 1. A missing mask is zeros."""

    stride: int = 8
    _: KW_ONLY
    name: str = "mask"
    input: str = "mask"

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("stride", self.stride)

    def _prepare(self, setup: Setup) -> Prepared:
        return Prepared(
            self.name,
            "mask",
            {"stride": self.stride},
            (Read(self.input, "mask", self.stride),),
            lambda: nullcontext(_encode),
            {MAIN: Traits("mask")},
            entry_bytes=lambda size, *_: 4 * size[0] * size[1] // self.stride**2,
            multiple=self.stride,
        )


def _encode(cells: torch.Tensor) -> Output:
    covered = cells.flatten(1).any(dim=1).tolist()
    return Output({MAIN: cells}, notes=["" if some else "its mask is empty within the crop" for some in covered])
