"""What an update's `captions` stands for: a fix of some captions, or the source's own option."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prebake.maintenance.updates.last_build import last_root
from prebake.sources.base import Scan
from prebake.sources.captions.fixes import CaptionFix
from prebake.sources.detect import is_coco
from prebake.sources.folder.source import plain_lines
from prebake.store.format.request import Request
from prebake.store.format.snapshot import Snapshot


def caption_fix(
    snapshot: Snapshot, request: Request, changes: Mapping[str, Any], has_source: bool
) -> CaptionFix | None:
    """A table is a fix wherever it could cost captions, labels or metadata as the source's own."""
    captions = changes.get("captions")
    if not isinstance(captions, str | os.PathLike):
        return None
    fix = CaptionFix.at(captions, changes.get("caption_column"))
    if not has_source:
        return fix
    earlier = request.source.arguments.get("captions") if request.source else None
    has_moved = isinstance(earlier, Path) and not earlier.exists()
    if request.is_guess or has_moved or earlier == fix.path or not _is_table(fix):
        return None
    return None if request.layout in (None, "folder") and _describes_all(fix, snapshot) else fix


def _is_table(fix: CaptionFix) -> bool:
    return fix.place.is_file() and not is_coco(fix.place) and plain_lines(fix.place, Scan()) is None


def _describes_all(fix: CaptionFix, snapshot: Snapshot) -> bool:
    """Whether it has more than captions, and a row for every picture."""
    entries = fix.entries(Scan())
    if not any(entry.metadata or entry.companions for entry in entries):
        return False
    ids = snapshot.picture_ids()
    return len(fix.by_id(entries, ids, last_root(snapshot), Scan())) == len(ids)
