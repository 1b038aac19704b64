"""Other ways to store tensors and read shuffled batches. Each writer returns a function that opens a reader.

A reader is called once for each epoch, and yields dicts of torch tensors. Where a tool has several
fair settings, each is listed, and the benchmark keeps the quickest.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Reader = Callable[[], Iterable[Any]]
Openers = dict[str, Callable[[], Reader]]


def shuffled(rows: int, batch: int, take: Callable[[torch.Tensor], Any]) -> Reader:
    return lambda: map(take, torch.randperm(rows).split(batch))


def in_ram(tensors: Tensors, batch: int) -> Reader:
    def take(rows: torch.Tensor) -> Tensors:
        return {name: values.index_select(0, rows) for name, values in tensors.items()}

    return shuffled(len(tensors["latents"]), batch, take)


def on_two_threads(reader: Reader) -> Reader:
    def read() -> Iterator[Any]:
        torch.set_num_threads(2)
        yield from reader()
        torch.set_num_threads(1)

    return read


def tensordict(tensors: Tensors, batch: int, folder: Path) -> Openers:
    from tensordict import TensorDict

    rows = len(tensors["latents"])
    TensorDict(tensors, [rows]).memmap(str(folder))
    return {
        "index_select": lambda: in_ram(dict(TensorDict.load_memmap(folder).items()), batch),
        "2 threads": lambda: on_two_threads(in_ram(dict(TensorDict.load_memmap(folder).items()), batch)),
        "indexing": lambda: shuffled(rows, batch, TensorDict.load_memmap(folder).__getitem__),
    }


def datasets(tensors: Tensors, batch: int, folder: Path) -> Openers:
    import datasets as library

    library.disable_progress_bars()
    rows, arrays = len(tensors["latents"]), {name: values.numpy() for name, values in tensors.items()}
    flat = {
        name: values if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), values[0].size)
        for name, values in arrays.items()
    }
    library.Dataset(pa.table(flat)).save_to_disk(str(folder))

    def convert(table: Any) -> Tensors:
        columns = {name: table[name].combine_chunks() for name in arrays}
        return {
            name: torch.from_numpy(getattr(column, "flatten", lambda c=column: c)().to_numpy()).view(
                -1, *arrays[name].shape[1:]
            )
            for name, column in columns.items()
        }

    def opener(direct: bool) -> Reader:
        opened = library.load_from_disk(str(folder)).with_format("arrow")
        if direct:
            return shuffled(rows, batch, lambda some: convert(opened.data.fast_gather(some.numpy())))
        return shuffled(rows, batch, lambda some: convert(opened[some.tolist()]))

    return {"Arrow format": partial(opener, False), "fast_gather": partial(opener, True)}


def litdata(tensors: Tensors, batch: int, folder: Path) -> Openers:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.cache import Cache

    # One array of bytes a row, since litdata's cost is by the value.
    rows = len(tensors["latents"])
    pieces = {name: values.reshape(rows, -1).view(torch.uint8) for name, values in tensors.items()}
    widths = [piece.shape[1] for piece in pieces.values()]
    cache = Cache(str(folder), chunk_bytes="64MB")
    for row in range(rows):
        cache[row] = torch.cat([piece[row] for piece in pieces.values()]).numpy()
    cache.done()
    cache.merge()

    def collate(some: list[Any]) -> Tensors:
        parts = zip(tensors.items(), torch.from_numpy(np.stack(some)).split(widths, 1), strict=True)
        return {name: part.view(like.dtype).view(-1, *like.shape[1:]) for (name, like), part in parts}

    def opener(workers: int, decode: int | str) -> Reader:
        opened = StreamingDataset(str(folder), shuffle=True, batch_decode=decode)
        loader = StreamingDataLoader(opened, batch_size=batch, num_workers=workers, collate_fn=collate)
        return lambda: loader

    settings = [(0, "auto"), (0, 0), (2, 0)]
    return {
        f"{workers} workers, batch_decode={decode}": partial(opener, workers, decode) for workers, decode in settings
    }


def file_a_row(tensors: Tensors, batch: int, folder: Path) -> Openers:
    folder.mkdir()
    rows = len(tensors["latents"])
    for row in range(rows):
        save_file({name: values[row] for name, values in tensors.items()}, folder / f"{row}.safetensors")

    class Files(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return rows

        def __getitem__(self, row: int) -> Tensors:
            return load_file(f"{folder}/{row}.safetensors")

    def opener(workers: int) -> Reader:
        loader = torch.utils.data.DataLoader(Files(), batch, True, num_workers=workers, persistent_workers=workers > 0)

        def read() -> Iterator[Any]:
            yield from loader

        return read

    return {"no workers": partial(opener, 0), "2 workers": partial(opener, 2)}


def padded_buckets(rows: int, batch: int, folder: Path) -> Callable[[], Reader]:
    """Workload R by hand: a TensorDict for each bucket, with every variant, and text padded to its longest."""
    from tensordict import TensorDict

    count, shapes = rows // 5, [(64, 64), (72, 56), (56, 72), (80, 48), (48, 80)]
    for bucket, shape in enumerate(shapes):
        pictures = {name: torch.rand(count * 2, 4, *shape).half() for name in ("latents", "std")}
        texts = {"text": torch.randn(count * 3, 77, 768).half(), "mask": torch.ones(count * 3, 77, dtype=torch.bool)}
        TensorDict(pictures | texts).memmap(str(folder / str(bucket)))

    def opener() -> Reader:
        buckets = [dict(TensorDict.load_memmap(folder / str(bucket)).items()) for bucket in range(5)]

        def read() -> Iterator[Tensors]:
            steps = [(bucket, some) for bucket in buckets for some in torch.randperm(count).split(batch)]
            for step in torch.randperm(len(steps)).tolist():
                bucket, some = steps[step]
                drawn = {count * k: some * k + torch.randint(k, some.shape) for k in (2, 3)}
                yield {name: values.index_select(0, drawn[len(values)]) for name, values in bucket.items()}

        return on_two_threads(read)

    return opener


WRITERS = {"tensordict": tensordict, "datasets": datasets, "litdata": litdata, "a file a row": file_a_row}
