"""bevy_zeroverse's Python data sets, on prebake's renderer."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from prebake.compat._chunk_layouts import stacked_fields
from prebake.compat._chunks import Sample, chunk_paths, read_chunk, write_chunks
from prebake.errors import InputError, NotFoundError
from prebake.media.limits import Unusable
from prebake.scenes.dataset import Scenes
from prebake.store.storage.base import PathLike, local_path

__all__ = ["BevyZeroverseDataset", "ChunkedDataset", "chunk_and_save"]

_CHUNK_BYTES = 256 << 20


class BevyZeroverseDataset(Dataset[Sample]):
    """Room scenes in that tool's five fields. `editor` and `headless` concern its window, and are ignored.

    As there, `view_from_world` is really camera-to-world, transposed, and `depth` is a picture: sRGB of 1 / z.
    `prebake.scenes.Scenes` has the same scenes with true poses and depth.
    """

    def __init__(
        self, editor: bool, headless: bool, num_cameras: int, width: int, height: int, num_samples: int, seed: int = 0
    ) -> None:
        self._scenes = Scenes(num_samples, seed=seed, views=num_cameras, width=width, height=height)
        self.editor, self.headless, self.num_cameras, self.num_samples = editor, headless, num_cameras, num_samples
        self.width, self.height, self.seed = width, height, seed

    def __len__(self) -> int:
        return len(self._scenes)

    def __getitem__(self, index: int) -> Sample:
        sample = self._scenes[index]
        return {
            "color": _rgba(sample["color"]),
            "depth": _rgba(_srgb(1 / sample["depth"])[:, None].expand(-1, 3, -1, -1)),
            "normal": _rgba(_srgb(sample["normal"] / 2 + 0.5)),
            "view_from_world": sample["world_from_view"].mT.contiguous(),
            "fovy": sample["fovy"],
        }

    def chunk_and_save(self, output_dir: PathLike, bytes_per_chunk: int = _CHUNK_BYTES) -> Sequence[Sample]:
        """As the function of this name."""
        return chunk_and_save(self, output_dir, bytes_per_chunk)


def _srgb(linear: torch.Tensor) -> torch.Tensor:
    linear = linear.clamp(0, 1)
    return (torch.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055) * 255).round().byte()


def _rgba(planes: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(planes.movedim(1, -1), (0, 1), value=255).contiguous()


def chunk_and_save(dataset: Any, output_dir: PathLike, bytes_per_chunk: int = _CHUNK_BYTES) -> Sequence[Sample]:
    """Write dicts of tensors as 000000.safetensors and so on, in place of any earlier chunks in `output_dir`.

    Memory holds one chunk. Returns the samples, as a sequence that reads each from its file.
    """
    return write_chunks(dataset, output_dir, bytes_per_chunk)


class ChunkedDataset(Dataset[Sample]):
    """One element for each chunk, read when it is asked for, with each field stacked over the chunk's samples."""

    def __init__(self, output_dir: PathLike) -> None:
        self.output_dir = local_path("output_dir", output_dir).absolute()
        self.chunk_files = chunk_paths(self.output_dir)
        if not self.chunk_files:
            raise NotFoundError(f"{output_dir} holds no chunks, such as 000000.safetensors. Check the path.")

    def __len__(self) -> int:
        return len(self.chunk_files)

    def __getitem__(self, index: int) -> Sample:
        return _read(stacked_fields, self.chunk_files[index])

    @staticmethod
    def load_chunk(path: PathLike) -> Sample:
        """A file's tensors under their own keys."""
        return _read(read_chunk, local_path("The chunk", path))


def _read(reader: Callable[[Path], Sample], path: Path) -> Sample:
    try:
        return reader(path)
    except Unusable as error:
        raise InputError(f"{path}: {error}.") from error
