"""The usual CIFAR-10 loader, on a prebake cache."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import Dataset

from prebake.builder.build import build
from prebake.errors import InputError, one_of, whole_number
from prebake.loading.cache import Cache, open
from prebake.loading.loader import Loader
from prebake.sources.cifar import Cifar
from prebake.store.storage.base import PathLike, local_path
from prebake.transforms import Dequantize, RandomFlip, ToRange
from prebake.transforms.base import BatchFunction

__all__ = [
    "CHANNELS",
    "CIFAR10_SPEC",
    "DATASET",
    "DATA_ROOT",
    "IMAGE_SIZE",
    "DatasetSpec",
    "build_cifar10_loader",
    "infinite_batches",
    "infinite_images",
]

DATA_ROOT = "./data"
DATASET = "cifar10"
IMAGE_SIZE = 32
CHANNELS = 3
_LOWEST = {"zero_one": 0, "minus_one_one": -1}
_Batch = TypeVar("_Batch")


@dataclass(frozen=True)
class DatasetSpec:
    """The shape of a data set's pictures."""

    image_size: int
    in_channels: int


CIFAR10_SPEC = DatasetSpec(IMAGE_SIZE, CHANNELS)


class _Pairs(Dataset[tuple[torch.Tensor, int]]):
    """Single pictures, in the loader's range, with no flip and no noise."""

    def __init__(self, cache: Cache, lowest: int) -> None:
        self._cache = cache
        self._lowest = lowest
        self.classes = cache.classes

    def __len__(self) -> int:
        return len(self._cache)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self._cache[index]
        return row["pixels"] / 255 * (1 - self._lowest) + self._lowest, int(row["label"])


class _PairLoader:
    def __init__(self, loader: Loader, dataset: _Pairs) -> None:
        self._loader = loader
        self.dataset = dataset
        self.batch_size = loader.batch_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((batch["pixels"], batch["label"]) for batch in self._loader)

    def forever(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return ((batch["pixels"], batch["label"]) for batch in self._loader.forever())

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)


def build_cifar10_loader(
    batch_size: int,
    *,
    value_range: str = "zero_one",
    dequantization: str | None = None,
    num_workers: int | None = None,
    drop_last: bool = True,
    root: PathLike | None = None,
    train: bool = True,
    seed: int = 0,
    flip: bool | None = None,
    download: bool = True,
    cache: PathLike | None = None,
) -> _PairLoader:
    """Batches of float32 (B, 3, 32, 32) images and int64 labels.

    The training split is shuffled and, unless `flip` says otherwise, flipped; the test split is neither.
    `root` is DATA_ROOT by default, and `cache` a folder in it. `num_workers` is ignored: one thread is quicker.
    """
    whole_number("batch_size", batch_size)
    lowest = _LOWEST[one_of("value_range", value_range, _LOWEST)]
    steps: list[BatchFunction] = [RandomFlip()] if (train if flip is None else flip) else []
    if dequantization is not None:
        one_of("dequantization", dequantization, ("uniform",))
        steps.append(Dequantize())
    if lowest or dequantization is None:
        steps.append(ToRange(lowest, 1))
    place = local_path("root", DATA_ROOT if root is None else root)
    cache = cache or (place.parent if place.is_file() else place) / "prebake-cifar10"
    build(Cifar(place, dataset=DATASET, download=download), cache, device="cpu", world_size=1)
    rows = open(cache, "train" if train else "test")
    loader = Loader(
        rows, batch_size, shuffle=train, seed=seed, drop_last=drop_last, transforms=steps, columns=["pixels", "label"]
    )
    return _PairLoader(loader, _Pairs(rows, lowest))


def infinite_batches(loader: Iterable[_Batch]) -> Iterator[_Batch]:
    """Epoch after epoch."""
    if isinstance(loader, Loader | _PairLoader):
        # Leaving a plain loop would end its epoch, and a state saved afterwards would skip the rest.
        yield from cast(Iterator[_Batch], loader.forever())
    # A loader that was resumed at the very end of an epoch may rightly give nothing once.
    empty = 0
    while empty < 2:
        empty += 1
        for batch in loader:
            empty = 0
            yield batch
    raise InputError("The loader has no batches. Lower batch_size, or turn drop_last off.")


def infinite_images(loader: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[torch.Tensor]:
    """As `infinite_batches`, without the labels."""
    return (images for images, _ in infinite_batches(loader))
