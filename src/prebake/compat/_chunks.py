"""bevy_zeroverse's chunk files: finding, reading and writing them."""

import re
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, overload

import pyarrow as pa
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from prebake.errors import InputError, StorageError, gist, whole_number
from prebake.media.limits import Unusable
from prebake.sources.walk import local_folder
from prebake.store.storage.base import PathLike, local_path

Sample = dict[str, torch.Tensor]
_NAME = re.compile(r"(\d+)\.safetensors(\.lz4|\.zstd?)?")
_CODECS = {b"\x04\x22\x4d\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd"}
_SKIPPABLE_FRAME = b"\x2a\x4d\x18"
_HEADER_AT = 8  # in safetensors, after its length


def chunk_paths(folder: PathLike) -> list[Path]:
    found = [_NAME.fullmatch(path.name) for path in local_folder("The folder of chunks", folder).iterdir()]
    names = sorted((int(match[1]), match[0]) for match in found if match)
    return [local_path("The folder of chunks", folder) / name for _, name in names]


def unsupported(cause: str) -> Unusable:
    return Unusable(f"its layout is unsupported: {cause}")


def read_chunk(path: Path) -> Sample:
    """The first bytes say how it is compressed, whatever its name. Raises Unusable."""
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER_AT + 1)
        codec = _CODECS.get(start[:4])
        if start[1:4] == _SKIPPABLE_FRAME:  # which both codecs allow
            codec = "lz4" if path.suffix == ".lz4" else "zstd"
        if codec:
            with pa.input_stream(str(path), compression=codec) as stream:
                tensors = safetensors.torch.load(stream.read())
            return dict(sorted(tensors.items()))  # which come in a random order
        if start[_HEADER_AT:] not in (b"{", b""):
            raise unsupported("it does not begin as safetensors, an lz4 frame or a zstd frame does")
        return safetensors.torch.load_file(path)
    except KeyError as error:
        raise unsupported(f"safetensors {safetensors.__version__} cannot load the dtype {error}") from error
    except (PermissionError, MemoryError) as error:
        raise Unusable(f"it cannot be read here ({gist(error)})") from error
    except (SafetensorError, OSError, pa.ArrowException) as error:
        raise Unusable(f"not a whole chunk ({gist(error)}). Replace or remove it") from error


class SavedSamples(Sequence[Sample]):
    """The samples just written, each read when it is asked for."""

    def __init__(self, paths: list[Path], counts: list[int], fields: list[str]) -> None:
        self._paths = paths
        self._starts = [0, *accumulate(counts)]
        self._fields = fields

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> list[Sample]: ...

    def __getitem__(self, index: int | slice) -> Sample | list[Sample]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[at] for at in chosen]
        number = bisect_right(self._starts, chosen) - 1
        with safe_open(self._paths[number], "pt") as file:
            return {name: file.get_tensor(f"{chosen - self._starts[number]}_{name}").clone() for name in self._fields}


def write_chunks(dataset: Any, folder: PathLike, budget: int) -> SavedSamples:
    budget = whole_number("bytes_per_chunk", budget)
    target = local_path("output_dir", folder).absolute()
    counts: list[int] = []
    try:
        target.mkdir(parents=True, exist_ok=True)
        # The old chunks go only once all the new are written, so a failure loses nothing.
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=target) as staging:
            for number, samples in enumerate(_grouped(dataset, budget)):
                safetensors.torch.save_file(_flat(samples), Path(staging, f"{number:06d}.safetensors"))
                counts.append(len(samples))
                fields = list(samples[0])
                samples.clear()  # or memory would hold this chunk while the next is made
            if not counts:
                raise InputError("The data set has no samples, so nothing was written.")
            for path in chunk_paths(target):
                path.unlink()
            for path in chunk_paths(staging):
                path.replace(target / path.name)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"{folder}: the chunks cannot be written ({gist(error)}).") from error
    return SavedSamples(chunk_paths(target), counts, fields)


def _flat(samples: list[Sample]) -> Sample:
    return {f"{number}_{name}": values for number, sample in enumerate(samples) for name, values in sample.items()}


def _grouped(dataset: Any, budget: int) -> Iterator[list[Sample]]:
    # By index where there is a length, since some data sets answer for any index and so never end.
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not hasattr(dataset, "__iter__")
    given: Iterable[Any] = (dataset[at] for at in range(len(dataset))) if indexed else dataset
    samples = []
    size = 0
    fields = None
    for number, sample in enumerate(given):
        is_tensors = isinstance(sample, Mapping) and all(map(torch.is_tensor, sample.values()))
        if is_tensors and fields is None:
            fields = set(sample)
        if not is_tensors or not sample or sample.keys() != fields:
            raise InputError(f"Every sample must be a dict of tensors with the same keys, unlike sample {number}.")
        # Copies, since safetensors refuses tensors that share memory.
        samples.append({name: values.detach().cpu().contiguous().clone() for name, values in sample.items()})
        size += sum(values.nbytes for values in sample.values())
        if size >= budget:
            yield samples
            samples, size = [], 0
    if samples:
        yield samples
