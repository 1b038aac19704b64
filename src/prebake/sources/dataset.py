"""Any torch or Hugging Face data set."""

import json
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xxhash

from prebake.errors import InputError, PrebakeError, gist, listed
from prebake.media.images import Content
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, DIGEST, content_digest, make_record
from prebake.sources import arrangement, fields
from prebake.sources.base import Item, Scan, Source
from prebake.sources.samples import Sample, sort_sample
from prebake.store.format.schema import role_by_name
from prebake.store.tensor import RawTensor

_RECENT_BYTES = 64 << 20
_lock = threading.RLock()  # few data sets are safe to index from several threads


class _Indexed:
    """Reads a sample again when it is needed."""

    def __init__(self, dataset: Any, sort: Any) -> None:
        self._dataset, self._sort = dataset, sort
        self._recent: dict[int, Sample] = {}

    def sample(self, index: int) -> Sample:
        with _lock:
            if index not in self._recent:
                self._recent[index] = self.read(index)
                while len(self._recent) > 8 or (len(self._recent) > 2 and self._held() > _RECENT_BYTES):
                    del self._recent[next(iter(self._recent))]
            return self._recent[index]

    def _held(self) -> int:
        contents = (content for sample in self._recent.values() for content in sample.inputs.values())
        return sum(len(content.data if isinstance(content, RawTensor) else content) for content in contents)

    def read(self, index: int) -> Sample:
        try:
            return self._sort(self._dataset[index])  # type: ignore[no-any-return]
        except (PrebakeError, Unusable):
            raise
        except Exception as error:
            raise Unusable(f"the data set raised {type(error).__name__}: {gist(error)}") from error

    def content(self, index: int, name: str) -> Content:
        return self.sample(index).inputs[name]


class _Spooled:
    """A stream cannot be asked for a sample again, so its inputs wait in a temporary file."""

    def __init__(self, scan: Scan) -> None:
        disk = next((each for each in scan.cache.parents if each.is_dir()), None) if scan.cache else None
        self._file = tempfile.TemporaryFile(dir=disk)  # noqa: SIM115
        self._places: dict[tuple[int, str], tuple[int, int, Any]] = {}
        weakref.finalize(self, self._file.close)

    def keep(self, index: int, sample: Sample) -> Sample:
        for name, content in sample.inputs.items():
            data = content.data.data if isinstance(content, RawTensor) else content
            kind = (content.dtype, content.shape) if isinstance(content, RawTensor) else None
            self._places[index, name] = self._file.tell(), self._file.write(data), kind
        return sample

    def content(self, index: int, name: str) -> Content:
        start, size, kind = self._places[index, name]
        with _lock:
            self._file.seek(start)
            data = self._file.read(size)
        return RawTensor(kind[0], kind[1], np.frombuffer(data, np.uint8)) if kind else data


@dataclass(slots=True)
class _Field:
    reader: _Indexed | _Spooled
    index: int
    name: str
    stamp: bytes

    def load(self) -> Content:
        return self.reader.content(self.index, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the sample, since a data set may be huge, or a stream."""
        try:
            return _Sent, (self.load(), "")
        except Unusable as error:
            return _Sent, (None, str(error))


@dataclass(slots=True)
class _Sent:
    content: Content | None
    fault: str
    stamp: None = None

    def load(self) -> Content:
        if self.content is None:
            raise Unusable(self.fault)
        return self.content


class Dataset(Source):
    """A torch or Hugging Face data set, indexed or streamed, or a dict of them by split.

    Pictures go to the encoders, tensors are stored as they are, and other values are the caption, the label
    and metadata. A tuple's parts are named by their types, or by `names`. Every sample is read by every build
    unless `version` is given: that promises that the samples are as they were under the same version.
    """

    def __init__(
        self,
        dataset: Any,
        version: str | None = None,
        *,
        names: Sequence[str] | None = None,
        image_column: str | None = None,
        caption_column: str | None = None,
        mask_column: str | None = None,
        control_column: str | None = None,
    ) -> None:
        self._splits = dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}
        if unknown := [str(name) for name in self._splits if name and not arrangement.split_of(str(name))]:
            raise InputError(f"A dict of data sets has the keys train, validation and test, not {listed(unknown)}.")
        if not all(hasattr(each, "__iter__") or hasattr(each, "__len__") for each in self._splits.values()):
            raise InputError(f"A data set needs a length or must be iterable, unlike {type(dataset).__name__}.")
        columns = {"image": image_column, "mask": mask_column, "control": control_column}
        self._sort = partial(sort_sample, names=names, columns=columns)
        self._caption_column, self._label = caption_column, type(dataset).__name__
        self._version = None if version is None else repr((version, names, columns))

    def __str__(self) -> str:
        return f"Dataset({self._label})"

    def _scan(self, scan: Scan) -> None:
        classes: list[str] = []
        for split, given in self._splits.items():
            features = getattr(given, "features", None)
            names = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
            classes = [str(name) for name in names or getattr(given, "classes", None) or classes]
            for index, reader, summary in self._summaries(_undecoded(given), split, scan):
                item = Item(f"{split}/{index}".lstrip("/"), {}, split=arrangement.split_of(split) or "train")
                try:
                    self._fill(item, reader, index, json.loads(summary()), scan)
                    scan.items.append(item)
                except Unusable as error:
                    scan.rejected.append((item.id, str(error)))
        arrangement.labels_from_metadata(scan.items, scan, classes)
        scan.pixels_by_default = "image" not in scan.stored and any("image" in item.inputs for item in scan.items)

    def _summaries(self, dataset: Any, split: str, scan: Scan) -> Iterator[tuple[int, Any, Any]]:
        if not hasattr(dataset, "__len__") or "IterableDataset" in [kind.__name__ for kind in type(dataset).__mro__]:
            spool = _Spooled(scan)
            for index, sample in enumerate(dataset):
                yield index, spool, lambda at=index, given=sample: _summary(spool.keep(at, self._sort(given)))
            return
        reader, identity = _Indexed(dataset, self._sort), repr((type(dataset).__qualname__, split, len(dataset)))
        for index in range(len(dataset)):
            key = self._version and xxhash.xxh3_128_digest(f"{identity} {self._version} {index}".encode())
            yield index, reader, partial(scan.memo.recall, key or None, partial(self._checked, reader, index))

    def _checked(self, reader: _Indexed, index: int) -> bytes:
        summary = _summary(reader.read(index))
        if index < 8 and summary != _summary(reader.read(index)):
            raise InputError(
                f"{self} gave sample {index} differently twice. Take the random augmentations out of it, "
                "and use flip=, crops= or the loader's transforms."
            )
        return summary

    def _fill(self, item: Item, reader: Any, index: int, summary: Any, scan: Scan) -> None:
        records, tensors, item.metadata = summary
        for name, record in ((name, bytes.fromhex(text)) for name, text in records.items()):
            if record.startswith(ABSENT):
                raise Unusable(record[len(ABSENT) :].decode())
            scan.memo.put(record[DIGEST], record)
            item.inputs[name] = _Field(reader, index, name, record[DIGEST])
        scan.stored |= {name: role_by_name(name) for name in tensors}
        caption = fields.find_column(summary[2], fields.CAPTION_COLUMNS, self._caption_column)
        item.captions = fields.caption_tuple(summary[2].pop(caption, None))


def _summary(sample: Sample) -> bytes:
    """All that a plan needs of a sample."""
    records = {name: make_record(content, content_digest(content)).hex() for name, content in sample.inputs.items()}
    plain = json.dumps(
        [records, sample.tensors, sample.values], default=lambda each: getattr(each, "tolist", each.__str__)()
    )
    return plain.encode()


def _undecoded(dataset: Any) -> Any:
    """Hugging Face's pictures as their files' bytes, which is quicker and keeps their colour profiles."""
    with suppress(AttributeError):
        if dataset.format["type"] is None:
            for name, feature in dataset.features.items():
                if type(feature).__name__ == "Image":
                    dataset = dataset.cast_column(name, type(feature)(decode=False))
    return dataset
