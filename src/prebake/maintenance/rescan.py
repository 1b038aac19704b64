"""Reading a cache's source again as its build did, as far as the cache recorded how."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prebake.errors import InputError
from prebake.sources.base import ItemBatch, References, Scan
from prebake.sources.detect import detect_source
from prebake.store.format.snapshot import Snapshot
from prebake.store.memo import Hints


def rescan(snapshot: Snapshot, source: str | Path, scan: Scan) -> Iterator[ItemBatch]:
    recipe = snapshot.content.recipe
    hints = Hints(snapshot.storage)
    options: dict[str, Any] = {}
    if recipe.get("as_trainer"):
        options["as_trainer"] = True
        scan.has_size = not recipe.get("sized_by_source")
    if "reference_size" in recipe:
        scan.references = References.ALL
        places = hints.reference_places()
        if places and all(place.exists() for place in places):
            options["references"] = places
    try:
        found = detect_source(source, **options)
    except InputError:  # it is given in another layout than the build's
        found = detect_source(source)
    return found._scan(scan)
