"""What went wrong or looks wrong, by kind."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prebake.errors import CorruptCacheError
from prebake.store.format.documents import parsing
from prebake.store.format.index import positions
from prebake.store.format.parts import part_path, read_part
from prebake.store.format.snapshot import Snapshot

SHOWN = 100  # of each kind
DAMAGED = "Damaged, of the rows shown"
_KINDS = {
    "Losses since the snapshot before": "this build ",
    "Empty masks": "is empty within the crop",
    "Missing masks": "is missing, so zeros",
    "Missing captions": "it has no caption",
    "Truncated captions": "caption was truncated",
    "Upscaled pictures": "it is upscaled",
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
    problems, digest = Problems(), snapshot.notes.problems
    try:
        with parsing(snapshot.storage, part_path(digest)):
            kinds = pa.schema({"id": pa.large_string(), "reason": pa.large_string(), "rejected": pa.bool_()})
            rest = pa.table(read_part(snapshot.storage, digest)).cast(kinds).drop_null()
    except CorruptCacheError as error:
        rest = pa.table({"id": ["the cache"], "reason": [str(error)], "rejected": [False]})
    problems.add("Rejected", rest.filter(rest["rejected"]))
    rest = rest.filter(pc.invert(rest["rejected"]))
    for kind, words in _KINDS.items():
        matches = pc.match_substring(rest["reason"], words)
        problems.add(kind, rest.filter(matches))
        rest = rest.filter(pc.invert(matches))
    with suppress(StopIteration):
        problems.add("Duplicates", _duplicates(snapshot))
    problems.add("Other warnings", rest)
    return problems


def _duplicates(snapshot: Snapshot) -> pa.Table:
    """By key and not by digest, so that a video's chunks are not copies of one another."""
    record = next(each for each in snapshot.content.encoders if "image" in each.inputs and each.varies != "row")
    table = snapshot.rows.table()
    keys = pc.list_element(table[f"keys:{record.name}"], 0).combine_chunks()
    firsts = positions(keys, keys)
    copies = np.flatnonzero(firsts != np.arange(len(firsts)))
    words = [pa.scalar(text, pa.large_string()) for text in ("it is a copy of", " ")]
    reasons = pc.binary_join_element_wise(words[0], table["id"].take(firsts[copies]), words[1])
    return pa.table({"id": table["id"].take(copies), "reason": reasons})
