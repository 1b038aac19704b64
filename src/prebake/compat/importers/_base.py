"""Another tool's files as a source."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch

from prebake.media.limits import Unusable
from prebake.sources.base import Item, ItemBatch, Scan, batched
from prebake.sources.dataset import Dataset


class Original(ABC):
    """Indexing gives a row's tensors and plain values under prebake's names, or raises Unusable."""

    tool: ClassVar[str]
    roles: ClassVar[dict[str, str]] = {"text": "text", "text_pooled": "text_pooled"}

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ids: list[str] = []
        self.forms: dict[str, dict[str, str]] = {}  # of each tensor, by id

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._row(index)
        tensors = {name: values for name, values in row.items() if isinstance(values, torch.Tensor)}
        self.forms[self.ids[index]] = {name: sys.intern(self._form(name, values)) for name, values in tensors.items()}
        for name in tensors.keys() & {"latents", "latents_std", "text"}:
            if not tensors[name].isfinite().all():
                raise Unusable(f"its {name} has NaN or infinity in it")
        return row

    @abstractmethod
    def _row(self, index: int) -> dict[str, Any]: ...

    def _form(self, name: str, values: torch.Tensor) -> str:
        """What all rows must have in common."""
        return f"{values.dtype} with {values.ndim} axes"

    @abstractmethod
    def finish(self, items: list[Item], scan: Scan) -> None:
        """Add what is known of the rows together."""


class Imported(Dataset):
    def __init__(self, original: Original) -> None:
        super().__init__(original)
        self._original = original

    def __str__(self) -> str:
        return str(self._original.path)

    def _scan(self, scan: Scan) -> Iterator[ItemBatch]:
        original = self._original
        items = [item for batch in super()._scan(scan) for item in batch.items()]
        for item in items:
            item.id = original.ids[int(item.id)]
        scan.rejected = [problem._replace(id=original.ids[int(problem.id)]) for problem in scan.rejected]
        scan.stored = {name: original.roles.get(name, role) for name, role in scan.stored.items()}
        items = _follow_the_majority(items, scan, original.forms)
        scan.imported = original.tool
        scan.note(f"written by {original.tool}")
        original.finish(items, scan)
        return batched(items)


def _follow_the_majority(items: list[Item], scan: Scan, forms: dict[str, dict[str, str]]) -> list[Item]:
    """A file left over from another run costs its own row, and no others."""
    for name in list(scan.stored):
        ((usual, _),) = Counter(forms[item.id].get(name, "") for item in items).most_common(1)
        odd = {item.id: form for item in items if (form := forms[item.id].get(name, "")) != usual}
        if usual:
            for id, form in odd.items():
                scan.reject(id, f"its {name} is {form or 'missing'}, and most are {usual}")
            items = [item for item in items if item.id not in odd]
        else:
            scan.warn_all(odd, f"its {name} is left out, since most rows have none")
            del scan.stored[name]
    return items
