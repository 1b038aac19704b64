"""Why entries are missing, and how much disk they will take."""

from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow.compute as pc

from prebake.builder.keys import NO_CAPTION
from prebake.builder.plan import Plan, Task
from prebake.errors import CorruptCacheError
from prebake.store.format.index import key_array, positions
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array


def why_missing(plan: Plan, task: Task, slots: Array, previous: Snapshot | None) -> dict[str, int]:
    if not len(slots):
        return {}
    if previous is None:
        return {"new": len(slots)}
    encoder = task.encoder
    before = next((each for each in previous.content.encoders if each.name == encoder.name), None)
    if before is None:
        return {"new encoder": len(slots)}
    if before.fingerprint != encoder.fingerprint:
        identity = encoder.behaving(0).identity
        changed = [name for name, value in identity.items() if _differ(value, before.identity.get(name))]
        if not changed and encoder.behaviour != before.identity.get("behaviour", 0):
            changed = ["behaviour"]
        return {f"{' and '.join(changed) or 'settings'} changed": len(slots)}
    with suppress(CorruptCacheError):
        return dict(Counter(_row_reasons(plan, task, slots, previous)).most_common())
    return {"not in the cache": len(slots)}


def _differ(now: object, before: object) -> bool:
    return (list(now) if isinstance(now, tuple) else now) != before


def _row_reasons(plan: Plan, task: Task, slots: Array, previous: Snapshot) -> list[str]:
    old, items = previous.rows.table(), plan.survey.items
    reasons = np.full(len(slots), "size, crop, flip or clip changed", object)
    rows = np.minimum(task.owners(slots), len(items) - 1)
    olds = positions(plan.survey.ids.take(rows), old["id"].combine_chunks())
    known = old.take(np.maximum(olds, 0))
    for read in task.encoder.reads[::-1]:
        if read.form == "caption":
            now = [list(items[row].captions or NO_CAPTION) for row in rows.tolist()]
            same = [a == b for a, b in zip(now, known["captions"].to_pylist(), strict=True)]
        else:
            digests = key_array(b"".join(plan.survey.digests[read.input][row] for row in rows.tolist()))
            stored = f"digest:{read.input}"
            same = pc.equal(digests, known[stored]).to_pylist() if stored in known.column_names else [False] * len(rows)
        reasons[~np.array(same)] = f"{'picture' if read.input == 'image' else read.input} changed"
    reasons[olds < 0] = "new"
    had = positions(task.keys.take(slots), pc.list_flatten(old[f"keys:{task.encoder.name}"]).combine_chunks())
    reasons[(had >= 0) | (slots >= task.starts[-1])] = "lost or damaged"
    return list(reasons)


def estimate_bytes(plan: Plan, task: Task, slots: Array) -> int:
    """From an even sample, so that it stays quick at any size."""
    estimate, slots = task.encoder.entry_bytes, slots[slots < task.starts[-1]]
    if estimate is None or not len(slots):
        return 0
    rows, captions, _ = plan.slots.locate(task.encoder.varies, slots[:: max(1, len(slots) // 2000)])
    sizes = [
        estimate(
            plan.survey.frame(row).placements[0].target if task.encoder.framed else (0, 0),
            plan.survey.frame(row).length if task.encoder.framed else 1,
            (plan.survey.items[row].captions or NO_CAPTION)[caption],
        )
        for row, caption in zip(rows.tolist(), captions.tolist(), strict=True)
    ]
    return sum(sizes) * len(slots) // len(sizes)
