"""Rows' reference pictures: which the encoders read, where each is placed, and whether batches can be made of them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from prebake._problems import Problem
from prebake.builder.placing import Placements, RowInput, row_traits, still_clips
from prebake.builder.resolutions import Resolutions
from prebake.builder.rows import Rows
from prebake.encoders.base import Encoder, PreparedEncoder
from prebake.errors import counted
from prebake.media import limits
from prebake.media.limits import Unusable
from prebake.media.records import Records
from prebake.media.references import ReferenceSize, Sizing, place_reference
from prebake.media.traits import Trait
from prebake.sources.base import ItemBatch, Items, Scan
from prebake.store.format.schema import reference_name, reference_number
from prebake.store.keys import is_set
from prebake.store.tensor import Array

_LONELY_SHARE = 0.2
_placed = lru_cache(maxsize=1 << 12)(place_reference)


def reference_count(items: Items, scan: Scan) -> int:
    """The most that any item has."""
    if scan.has_own_names:
        return 0
    names = items.input_names.keys() - scan.stored
    count = 0
    while count < limits.REFERENCES and reference_name(count) in names:
        count += 1
    return count


def with_references(encoders: Sequence[Encoder], items: Items, scan: Scan) -> list[list[Encoder]]:
    """What each becomes for the items' references. One that the user gave is not made a second time."""
    count = reference_count(items, scan)
    given = {encoder.name for encoder in encoders}
    if scan.references and not count and "control" in items.input_names:
        scan.warn("control", "these pictures are not taken as references (see --references and --as-trainer)")
    return [
        [own for own in encoder._for_references(count) if own.name == encoder.name or own.name not in given]
        for encoder in encoders
    ]


def references_by_item(batch: ItemBatch) -> Array:
    counts = np.zeros(len(batch), np.int64)
    for name, column in batch.inputs.items():
        if reference_number(name) is not None:
            counts += column.present()
    return counts


class ReferencePlacer:
    def __init__(
        self, encoders: Sequence[PreparedEncoder], resolutions: Resolutions, asked: ReferenceSize, scan: Scan
    ) -> None:
        self._resolutions = resolutions
        self._asked = [own.reference_size if asked == "auto" else asked for own in scan.treatments] or [asked]
        self._takers = [encoder.takes for encoder in encoders if encoder.takes]
        self.sizings: dict[str, dict[Sizing, None]] = {}  # by input
        for encoder in encoders:
            for spec in encoder.references:
                assert spec.sizing is not None
                self.sizings.setdefault(spec.input, {})[spec.sizing] = None

    def faults(self, counts: Array, records: Mapping[str, Records]) -> dict[int, str]:
        """Of items whose references no placement would make usable. `counts` says how many each has."""
        faults: dict[int, str] = {}
        for name in self.sizings:
            values = records[name].values
            is_video = (values["frames"] > 0) & (values["traits"] & int(Trait.ANIMATED) == 0)
            faults |= dict.fromkeys(np.flatnonzero(is_video).tolist(), f"its {name} is a video, and must be a picture")
        if not self.sizings:
            return faults
        for item in np.flatnonzero(counts > limits.REFERENCES).tolist():
            faults[item] = f"it has {counts[item]:,} references, and a row may have {limits.REFERENCES}"
        for taker in self._takers:
            if taker.needs_one:
                for item in np.flatnonzero(counts == 0).tolist():
                    faults.setdefault(item, f"it has no reference, and {taker.family} needs one")
            if taker.most:
                for item in np.flatnonzero(counts > taker.most).tolist():
                    faults.setdefault(item, f"it has {counts[item]} references, and {taker.family} takes {taker.most}")
        return faults

    def place(
        self, name: str, values: Array, targets: Placements, framings: Array, treatments: Array, faults: dict[int, str]
    ) -> RowInput:
        """All arrays have a value for each row. A row that lacks this reference gets a placement of zeros."""
        sizes = values["size"].tolist()
        placed = {}
        variants = list(range(targets.numbers.shape[1]))
        clips = None if targets.clips is None else still_clips(len(values))
        for sizing in self.sizings[name]:
            numbers = np.zeros_like(targets.numbers)
            for row in np.flatnonzero(is_set(values["digest"])).tolist():
                asked, of_rows = self._asked[treatments[row]], self._resolutions.framings[framings[row]].size
                try:
                    numbers[row] = [
                        _placed(tuple(sizes[row]), sizing, asked, target, of_rows, self._resolutions.multiple).numbers()
                        for target in targets.of_row(row, variants)
                    ]
                except Unusable as error:
                    faults.setdefault(row, f"its {name}: {error}")
            placed[sizing] = replace(targets, original=values["size"], numbers=numbers, clips=clips)
        traits = row_traits(values, None)
        first = next(iter(placed.values()))
        return RowInput(values["digest"].copy(), np.zeros(len(values), np.uint8), traits, first, placed)


def lonely_rows(rows: Rows, training: Array) -> list[Problem]:
    """A warning, if it is their references that leave many of these rows alone in their buckets."""
    together, without = Counter[bytes](), Counter[bytes]()
    are_sized_apart = False
    for span, part in rows:
        references = [own.placements.target for own in part.inputs.values() if own.sized and own.placements]
        if not references or part.placements is None:
            return []
        targets = part.placements.target
        are_sized_apart |= any(((own != targets) & (own > 0)).any() for own in references)
        own = np.column_stack([targets, part.placements.frames])[training[span]]
        without.update(map(np.ndarray.tobytes, own))
        together.update(map(np.ndarray.tobytes, np.hstack([own, np.hstack(references)[training[span]]])))
    alone, anyway = (list(counts.values()).count(1) for counts in (together, without))
    total = int(np.count_nonzero(training))
    if alone - anyway < max(3, _LONELY_SHARE * total):
        return []
    reason = (
        f"their numbers and sizes leave {alone:,} of {counted(total, 'training row')} alone in their buckets, "
        "and so in batches of one"
    )
    if are_sized_apart:
        reason += ". To crop them to their targets' buckets, give --reference-size target"
    return [Problem("references", reason)]
