"""The rows that are one picture at several sizes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from prebake.store.format.schema import SIZE_IN_ID, Content
from prebake.store.format.snapshot import Snapshot


def without_size(id: str, content: Content) -> str:
    return re.sub(SIZE_IN_ID, r"\1", id) if "sizes" in content.recipe else id


def with_other_sizes(snapshot: Snapshot, rows: Sequence[int]) -> list[list[int]]:
    """For each picture that one of `rows` is of, all its rows. The smallest is first."""
    if "sizes" not in snapshot.content.recipe:
        return [[row] for row in rows]
    names: Any = pc.replace_substring_regex(snapshot.rows.table()["id"], SIZE_IN_ID, r"\1").combine_chunks()
    related = np.flatnonzero(pc.is_in(names, names.take(np.array(rows))).to_numpy(zero_copy_only=False))
    groups = defaultdict(list)
    for row, name in zip(related.tolist(), names.take(related).to_pylist(), strict=True):
        groups[name].append(row)
    return list(groups.values())
