"""CIFAR-10 and CIFAR-100, as they are published."""

import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prebake.errors import InputError, NotFoundError, gist, listed, one_of
from prebake.media import limits
from prebake.media.text import storable
from prebake.sources.base import ItemBatch, Scan, Source, batch_ranges
from prebake.sources.download import download
from prebake.sources.pickles import load_dict
from prebake.sources.tensors import TensorRows
from prebake.sources.walk import is_cache
from prebake.store.format.schema import SPLITS
from prebake.store.storage.base import PathLike, local_path
from prebake.store.tensor import Array, RawTensor

_PICTURE = 3 * 32 * 32
_HOME = "https://www.cs.toronto.edu/~kriz/"
_MD5 = {"cifar10": "c32a1d4ab5d03f1284b67883e8d87530", "cifar100": "03b5dce01913d631647c71ecec9e9cb8"}


class _Layout(NamedTuple):
    dataset: str
    folder: str
    archive: str
    names: str  # the file of class names
    batches: tuple[str, ...]  # the last is the test split

    @property
    def binary(self) -> bool:
        return self.names.endswith(".txt")


_TEN = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_TEN_BINARY = tuple(f"{name}.bin" for name in _TEN)
_HUNDRED_BINARY = ("train.bin", "test.bin")
_LAYOUTS = (
    _Layout("cifar10", "cifar-10-batches-bin", "cifar-10-binary.tar.gz", "batches.meta.txt", _TEN_BINARY),
    _Layout("cifar10", "cifar-10-batches-py", "cifar-10-python.tar.gz", "batches.meta", _TEN),
    _Layout("cifar100", "cifar-100-binary", "cifar-100-binary.tar.gz", "fine_label_names.txt", _HUNDRED_BINARY),
    _Layout("cifar100", "cifar-100-python", "cifar-100-python.tar.gz", "meta", ("train", "test")),
)
_FILES = {name for layout in _LAYOUTS for name in (layout.names, *layout.batches)}


def is_cifar(path: Path) -> bool:
    return any(path.name == layout.archive or _place(path, layout) for layout in _LAYOUTS)


def _place(root: Path, layout: _Layout) -> Path | None:
    """A folder that was only half unpacked gives way to the archive."""
    needed = (layout.names, *layout.batches)
    folders = [folder for folder in (root, root / layout.folder) if (folder / layout.batches[0]).is_file()]
    whole = [folder for folder in folders if all((folder / name).is_file() for name in needed)]
    archives = [root / layout.archive] if (root / layout.archive).is_file() else []
    return next(iter(whole + archives + folders), None)


@dataclass(frozen=True)
class Cifar(Source):
    """`root` is an archive, an unpacked folder, or a folder that holds either. With no encoder it stores `pixels`.

    `dataset` is "cifar10" or "cifar100", by default the one that is there. `download` fetches it if it is
    missing, from its home page or from `url`, and checks it against the published checksum or `md5`.
    """

    root: PathLike
    _: KW_ONLY
    dataset: str | None = None
    download: bool = False
    url: str | None = None
    md5: str | None = None

    def __post_init__(self) -> None:
        if self.dataset is not None:
            one_of("dataset", self.dataset, _MD5)

    def __str__(self) -> str:
        return str(self.root)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        layouts = [layout for layout in _LAYOUTS if self.dataset in (None, layout.dataset)]
        place = self._find(layouts)
        files = _read_files(place)
        layout = next((layout for layout in layouts if layout.batches[0] in files), layouts[0])
        if missing := [name for name in (layout.names, *layout.batches) if name not in files]:
            raise InputError(f"{place} lacks {listed(missing)}. Download or unpack it again.")
        name = layout.names
        try:
            scan.classes = _class_names(layout, files[name])
            first = 0
            for name in layout.batches:
                pictures, labels = _batch(layout, files.pop(name))
                _check(pictures, labels, len(scan.classes))
                if name == layout.batches[-1]:
                    yield from _items("test", 0, pictures, labels)
                else:
                    yield from _items("train", first, pictures, labels)
                first += len(labels)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{place / name}: not a CIFAR file ({gist(error)}). Download it again.") from error
        scan.warn_all(self._others(place), "ignored: not a file of CIFAR's")
        scan.pixels_by_default = True
        scan.note(f"{layout.dataset}, in the {'binary' if layout.binary else 'Python'} layout")

    def _others(self, place: Path) -> list[str]:
        """Folders are not entered, since a root often holds other data sets."""
        root = local_path("root", self.root)
        known = {*_FILES, "readme.html", "file.txt~", "coarse_label_names.txt"}
        known |= {name for layout in _LAYOUTS for name in (layout.folder, layout.archive)}
        found = [path for folder in {root, place} if folder.is_dir() for path in folder.iterdir()]
        strays = [path for path in found if path.name not in known and not path.name.startswith(".")]
        return [storable(path.relative_to(root).as_posix()) for path in strays if not is_cache(path)]

    def _find(self, layouts: list[_Layout]) -> Path:
        root = local_path("root", self.root)
        if root.is_file():
            return root
        found = {layout.dataset: place for layout in layouts[::-1] if (place := _place(root, layout))}
        if len(found) > 1:
            raise InputError(f"{root} holds both CIFAR-10 and CIFAR-100. Choose with dataset=, or give one's path.")
        if found:
            return next(iter(found.values()))
        if not self.download:
            raise NotFoundError(f"{root} holds no {self.dataset or 'CIFAR'} files. Check the path, or download=True.")
        wanted = layouts[0]
        download(self.url or _HOME + wanted.archive, root / wanted.archive, self.md5 or _MD5[wanted.dataset])
        return root / wanted.archive


def _read_files(place: Path) -> dict[str, bytes]:
    try:
        if place.is_dir():
            return {name: (place / name).read_bytes() for name in _FILES if (place / name).is_file()}
        files = {}
        with tarfile.open(place) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if member.isfile() and name in _FILES and (file := archive.extractfile(member)):
                    if member.size > limits.MEMBER_BYTES:
                        raise tarfile.TarError(f"{name} is larger than {limits.MEMBER_BYTES >> 20:,} MiB")
                    files[name] = file.read()
            while archive.fileobj.read(1 << 20):  # gzip's checksum is at the very end
                pass
        return files
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"{place}: cannot be read ({gist(error)}). Delete it and download it again.") from error


def _class_names(layout: _Layout, content: bytes) -> list[str]:
    if layout.binary:
        return content.decode("utf-8-sig").split()
    names = load_dict(content)["label_names" if layout.dataset == "cifar10" else "fine_label_names"]
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]


def _batch(layout: _Layout, content: bytes) -> tuple[Array, Array]:
    """The pictures, and their labels with the fine one last."""
    keys = ["labels"] if layout.dataset == "cifar10" else ["coarse_labels", "fine_labels"]
    if not layout.binary:
        table = load_dict(content)
        return np.asarray(table["data"]), np.array([table[key] for key in keys], np.int64).T
    if not content or len(content) % (len(keys) + _PICTURE):
        raise ValueError("it ends early")
    records = np.frombuffer(content, np.uint8).reshape(-1, len(keys) + _PICTURE)
    return records[:, len(keys) :], records[:, : len(keys)]


def _check(pictures: Array, labels: Array, classes: int) -> None:
    if pictures.dtype != np.uint8 or pictures.shape != (len(labels), _PICTURE):
        raise ValueError(f"it has {len(labels)} labels, and data of {pictures.dtype} {pictures.shape}")
    if not 0 <= labels[:, -1].min() <= labels[:, -1].max() < classes:
        raise ValueError(f"it has a label outside its {classes} classes")


def _items(split: str, first: int, pictures: Array, labels: Array) -> Iterator[ItemBatch]:
    column = TensorRows(RawTensor.of(pictures.reshape(-1, 3, 32, 32)))
    for rows in batch_ranges(len(labels)):
        ids = pa.array([f"{split}/{number:05}" for number in (first + rows).tolist()], pa.large_string())
        batch = replace(
            ItemBatch.plain(ids, {"image": column.take(rows)}),
            splits=np.full(len(rows), SPLITS.index(split), np.uint8),
            labels=labels[rows, -1].astype(np.int64),
        )
        if labels.shape[1] > 1:
            batch = batch.with_metadata([{"coarse_label": label} for label in labels[rows, 0].tolist()])
        yield batch
