"""An amoe cache file: a dict of stacked tensors."""

from pathlib import Path
from typing import Any

import torch

from prebake.compat._torch_files import is_mappable, load_weights
from prebake.compat.importers._base import Original
from prebake.errors import InputError
from prebake.media.limits import Unusable
from prebake.sources.base import Item, Scan

_COLUMNS = {"lat": "latents", "ehs": "text", "blob": "mask"}
_SPLITS = {"train": "", "val": "val_"}
_MAPPED_BYTES = 64 << 20  # read through one map, whose pages count as this process's until it is dropped


class AmoeFile(Original):
    tool = "amoe"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._content = self._load()
        self._bytes_read = 0
        if not isinstance(self._content, dict) or not {"lat", "ehs"} <= self._content.keys():
            raise InputError(f"{path} is not an amoe cache, which is a dict with lat and ehs.")
        self._keys = [key for key in _COLUMNS if self._content.get(key) is not None]
        self._is_mapped = is_mappable(path)
        self.ids = [f"{split}/{row}" for split, prefix in _SPLITS.items() for row in range(self._count(prefix))]

    def _load(self) -> Any:
        try:
            return load_weights(self.path)
        except Unusable as error:
            raise InputError(f"{self.path}: {error}.") from error

    def _count(self, prefix: str) -> int:
        values = {prefix + key: self._content.get(prefix + key) for key in self._keys}
        if all(tensor is None for tensor in values.values()):
            return 0
        counts = {key: _row_count(tensor) for key, tensor in values.items()}
        if len(set(counts.values())) > 1 or None in counts.values():
            raise InputError(f"{self.path}: its tensors must have the same number of rows, but have {counts}.")
        return counts[f"{prefix}lat"] or 0

    def _row(self, index: int) -> dict[str, Any]:
        if self._is_mapped and self._bytes_read > _MAPPED_BYTES:
            self._content = self._load()
            self._bytes_read = 0
        split, _, row = self.ids[index].partition("/")
        found = {_COLUMNS[key]: self._content[_SPLITS[split] + key][int(row)].clone() for key in self._keys}
        self._bytes_read += sum(tensor.nbytes for tensor in found.values())
        return found

    def finish(self, items: list[Item], scan: Scan) -> None:
        for item in items:
            item.split = item.id.partition("/")[0]
        known = {prefix + key for prefix in _SPLITS.values() for key in self._keys} | {"blob_empty_count"}
        scan.warn_all(map(str, self._content.keys() - known), "ignored: not one of amoe's tensors")


def _row_count(value: Any) -> int | None:
    return len(value) if torch.is_tensor(value) and value.ndim > 1 else None
