"""What went wrong or looks wrong, by kind."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake._problems import REJECTIONS, Kind
from prebake.errors import CorruptCacheError
from prebake.store.format.index import positions
from prebake.store.format.parts import read_problems
from prebake.store.format.snapshot import Snapshot

SHOWN = 100  # of each kind
REJECTED = "Rejected"
DAMAGED = "Damaged, of the rows shown"
_HEADINGS = {
    Kind.LOSS: "Losses since the snapshot before",
    Kind.EMPTY_MASK: "Empty masks",
    Kind.MISSING_MASK: "Missing masks",
    Kind.MISSING_CAPTION: "Missing captions",
    Kind.TRUNCATED_CAPTION: "Truncated captions",
    Kind.UPSCALED: "Upscaled pictures",
}


@dataclass
class Problems:
    kinds: dict[str, tuple[int, list[tuple[str, str]]]] = field(default_factory=dict)  # a count, and the first few
    tables: dict[str, pa.Table] = field(default_factory=dict)

    def add(self, kind: str, table: pa.Table) -> None:
        if len(table):
            first = table.slice(0, SHOWN)
            self.kinds[kind] = len(table), list(zip(first["id"].to_pylist(), first["reason"].to_pylist(), strict=True))
            self.tables[kind] = table

    def add_damage(self, rows: list[tuple[str, str]]) -> None:
        if rows:
            self.kinds = {DAMAGED: (len(rows), rows[:SHOWN])} | self.kinds

    def of_rows(self, ids: list[str]) -> dict[str, list[str]]:
        found = defaultdict(list)
        for table in self.tables.values():
            for row in table.filter(pc.is_in(table["id"], pa.array(ids, pa.large_string()))).to_pylist():
                found[row["id"]].append(row["reason"])
        return found


def find_problems(snapshot: Snapshot) -> Problems:
    problems = Problems()
    try:
        tables = read_problems(snapshot.storage, snapshot.notes.problems)
    except CorruptCacheError as error:
        tables = {Kind.OTHER: pa.table({"id": ["the cache"], "reason": [str(error)]})}
    if rejected := [tables.pop(kind) for kind in REJECTIONS if kind in tables]:
        problems.add(REJECTED, pa.concat_tables(rejected).drop_null())
    for kind, heading in _HEADINGS.items():
        if kind in tables:
            problems.add(heading, tables.pop(kind).drop_null())
    encoders = snapshot.content.encoders
    of_pictures = [record for record in encoders if "image" in record.inputs and record.varies != "row"]
    if of_pictures:
        problems.add("Duplicates", _duplicates(snapshot, of_pictures[0].name))
    if tables:
        problems.add("Other warnings", pa.concat_tables(tables.values()).drop_null())
    return problems


def _duplicates(snapshot: Snapshot, encoder: str) -> pa.Table:
    """By key and not by digest, so that a video's chunks are not copies of one another."""
    table = snapshot.rows.table()
    keys = pc.list_element(table[f"keys:{encoder}"], 0).combine_chunks()
    firsts = positions(keys, keys)
    copies = np.flatnonzero(firsts != np.arange(len(firsts)))
    opening, separator = (pa.scalar(text, pa.large_string()) for text in ("it is a copy of", " "))
    reasons = pc.binary_join_element_wise(opening, table["id"].take(firsts[copies]), separator)
    return pa.table({"id": table["id"].take(copies), "reason": reasons})
