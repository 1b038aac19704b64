"""Any torch or Hugging Face data set."""

import json
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from prebake._spool import scratch_folder
from prebake.errors import InputError, PrebakeError, gist, listed
from prebake.media import limits
from prebake.media.images import Content
from prebake.media.limits import Unusable
from prebake.media.records import ABSENT, RECORD_VERSION, content_digest, make_record
from prebake.sources import arrangement, fields
from prebake.sources.base import Item, ItemBatch, Scan, Source, batch_ranges, batched
from prebake.sources.inputs import Home, Input
from prebake.sources.references import checked_columns
from prebake.sources.samples import Sample, sort_sample
from prebake.sources.split_words import split_of
from prebake.store.format.schema import reference_name, role_by_name
from prebake.store.format.values import from_text, tagged
from prebake.store.keys import digests_of
from prebake.store.tensor import RawTensor

_RECENT_BYTES = 64 << 20
_SUMMARY = 2  # in the memo's keys, since the first kind held dates and the like as text
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")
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
        return sum(_size(content) for sample in self._recent.values() for content in sample.inputs.values())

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
        self._file = tempfile.TemporaryFile(dir=scratch_folder(scan.cache))  # noqa: SIM115
        self._places: dict[tuple[int, str], tuple[int, int, Any]] = {}
        weakref.finalize(self, self._file.close)
        scan.resources.callback(self._file.close)  # on Windows it has a name, and keeps its folder from being removed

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
class _Field(Input):
    reader: _Indexed | _Spooled
    index: int
    name: str
    record: bytes
    size: int

    @property
    def home(self) -> Home:
        return Home.OBJECT

    def load(self) -> Content:
        return self.reader.content(self.index, self.name)

    def known_record(self) -> bytes:
        return self.record

    def known_bytes(self) -> int:
        return self.size


class Dataset(Source):
    """A torch or Hugging Face data set, indexed or streamed, or a dict of them by split.

    Pictures go to the encoders, tensors are stored as they are, and other values are the caption, the label
    and metadata. A tuple's parts are named by their types, or by `names`. Every sample is read by every build
    unless `version` is given: that promises that the samples are as they were under the same version.
    With `splits`, a value called `split` says which split its sample is in. A value of `reference_columns` is a
    picture, a list of them, or None.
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
        splits: bool = True,
        reference_columns: Sequence[str] | None = None,
    ) -> None:
        self._splits = dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}
        if unknown := [str(name) for name in self._splits if name and not split_of(str(name))]:
            raise InputError(f"A dict of data sets has the keys train, validation and test, not {listed(unknown)}.")
        if not all(hasattr(part, "__iter__") or hasattr(part, "__len__") for part in self._splits.values()):
            raise InputError(f"A data set needs a length or must be iterable, unlike {type(dataset).__name__}.")
        columns = {"image": image_column, "mask": mask_column, "control": control_column}
        self._sort = partial(sort_sample, names=names, columns=columns)
        self._caption_column = caption_column
        self._label = type(dataset).__name__
        self._reads_splits = splits
        self._references = checked_columns(reference_columns)
        self._version = None if version is None else repr((version, names, columns))

    def __str__(self) -> str:
        return f"Dataset({self._label})"

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        classes: list[str] = []
        return arrangement.with_labels(batched(self._items(scan, classes)), scan, classes, self._reads_splits)

    def _items(self, scan: Scan, classes: list[str]) -> Iterator[Item]:
        """Fills `classes` with the names that the data set gives its labels."""
        has_pictures = has_references = False
        warned: set[tuple[str, str]] = set()
        for split, given in self._splits.items():
            features = getattr(given, "features", None)
            names = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
            classes[:] = [str(name) for name in names or getattr(given, "classes", None) or classes]
            for index, reader, summary in self._summaries(_undecoded(given), split, scan):
                item = Item(f"{split}/{index}".lstrip("/"), {}, split=split_of(split) or "train")
                try:
                    self._fill(item, reader, index, from_text(summary().decode()), scan, warned)
                except Unusable as error:
                    scan.reject(item.id, str(error))
                    continue
                has_pictures |= "image" in item.inputs
                has_references |= reference_name(0) in item.inputs
                yield item
        if self._references and not has_references:
            raise InputError(f"No sample has a usable picture under {listed(self._references)}. Check the name.")
        scan.has_own_names = not (scan.references if self._references is None else self._references)
        scan.pixels_by_default = has_pictures and "image" not in scan.stored

    def _summaries(self, dataset: Any, split: str, scan: Scan) -> Iterator[tuple[int, Any, Any]]:
        """For each sample its index, what reads it again, and a function that gives its summary."""
        sort = partial(
            self._sort, keeps_masks=scan.keeps_masks, asked_references=self._references, taken=scan.references
        )
        summarise = partial(_summary, thorough=scan.checks_jpegs)
        if not hasattr(dataset, "__len__") or "IterableDataset" in [kind.__name__ for kind in type(dataset).__mro__]:
            spool = _Spooled(scan)
            for index, sample in enumerate(dataset):
                yield index, spool, lambda at=index, given=sample: summarise(spool.keep(at, sort(given)))
            return
        reader = _Indexed(dataset, sort)
        checked = partial(self._checked, reader, summarise)
        if self._version is None:
            for index in range(len(dataset)):
                yield index, reader, partial(checked, index)
            return

        def recall(index: int, key: bytes, summary: bytes | None) -> bytes:
            if summary is None:
                scan.memo.put_many([(key, summary := checked(index))])
            return summary

        identity = repr((type(dataset).__qualname__, split, len(dataset), _SUMMARY, RECORD_VERSION, scan.keeps_masks))
        if scan.references or self._references:
            identity += repr((int(scan.references), self._references))
        for indexes in batch_ranges(len(dataset)):
            keys = digests_of(f"{identity} {self._version} {index}".encode() for index in indexes.tolist())
            known = zip(indexes.tolist(), keys.tolist(), scan.memo.get_many(keys).to_pylist(), strict=True)
            for index, key, summary in known:
                yield index, reader, partial(recall, index, key, summary)

    def _checked(self, reader: _Indexed, summarise: Callable[[Sample], bytes], index: int) -> bytes:
        summary = summarise(reader.read(index))
        if index < 8 and summary != summarise(reader.read(index)):
            raise InputError(
                f"{self} gave sample {index} differently twice. Take the random augmentations out of it, "
                "and use flip=, crops= or the loader's transforms."
            )
        return summary

    def _fill(self, item: Item, reader: Any, index: int, summary: Any, scan: Scan, warned: set[Any]) -> None:
        inputs, tensors, values, as_text = summary
        for name, text, size in inputs:
            if (record := bytes.fromhex(text)).startswith(ABSENT):
                raise Unusable(record[len(ABSENT) :].decode())
            item.inputs[name] = _Field(reader, index, name, record, size)
        scan.stored |= {name: role_by_name(name) for name in tensors}
        item.metadata = metadata = dict(values)
        caption = fields.find_column(metadata, fields.CAPTION_COLUMNS, self._caption_column)
        item.captions = fields.caption_tuple(metadata.pop(caption, None))
        for name, kind in as_text:
            if (name, kind) not in warned:
                warned.add((name, kind))
                scan.warn(
                    name, f"a cache cannot hold the type {kind}, so its text is stored. Convert it in the data set"
                )


def _summary(sample: Sample, thorough: bool) -> bytes:
    """All that a plan needs of a sample."""
    inputs = [
        (name, make_record(content, content_digest(content), thorough).hex(), _size(content))
        for name, content in sample.inputs.items()
    ]
    as_text: dict[tuple[str, str], None] = {}  # the names and types of objects that a cache cannot hold
    values = []
    for name, value in sample.values.items():
        try:
            values.append((name, tagged(value, limits.JSON_DEPTH, partial(_as_text, name, as_text))))
        except RecursionError as error:
            reason = f"its {name} is nested more than {limits.JSON_DEPTH} levels deep, or contains itself"
            raise Unusable(reason) from error
    return json.dumps([inputs, sample.tensors, values, list(as_text)]).encode()


def _as_text(name: str, noted: dict[tuple[str, str], None], value: object) -> str:
    kind = type(value).__name__
    text = str(value)
    if _ADDRESS.search(text):  # which tells nothing, and differs in every run
        raise Unusable(f"its {name} has an object of type {kind}, which a cache cannot hold. Convert or remove it")
    noted[name, kind] = None
    return text


def _size(content: Content) -> int:
    return len(content.data if isinstance(content, RawTensor) else content)


def _undecoded(dataset: Any) -> Any:
    """Hugging Face's pictures as their files' bytes, which is quicker and keeps their colour profiles."""
    with suppress(AttributeError):
        if dataset.format["type"] is None:
            for name, feature in dataset.features.items():
                if type(feature).__name__ == "Image":
                    dataset = dataset.cast_column(name, type(feature)(decode=False))
    return dataset
