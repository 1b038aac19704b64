"""Another tool's files as a source."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from prebake.sources.base import Scan
from prebake.sources.dataset import Dataset


class Original(ABC):
    """Indexing gives a row's tensors and plain values under prebake's names, or raises Unusable."""

    tool: ClassVar[str]
    roles: ClassVar[dict[str, str]] = {"text": "text", "text_pooled": "text_pooled"}

    def __init__(self, path: Path) -> None:
        self.path, self.ids = path, list[str]()

    def __len__(self) -> int:
        return len(self.ids)

    @abstractmethod
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def finish(self, scan: Scan) -> None:
        """Add what is known of the rows together."""


class Imported(Dataset):
    def __init__(self, original: Original) -> None:
        super().__init__(original)
        self._original = original

    def __str__(self) -> str:
        return str(self._original.path)

    def _scan(self, scan: Scan) -> None:
        super()._scan(scan)
        original = self._original
        for item in scan.items:
            item.id = original.ids[int(item.id)]
        scan.rejected = [(original.ids[int(id)], reason) for id, reason in scan.rejected]
        scan.stored = {name: original.roles.get(name, role) for name, role in scan.stored.items()}
        scan.imported = original.tool
        scan.note(f"written by {original.tool}")
        original.finish(scan)
