"""The validation split: a function of the seed and each picture's digest, never of its name."""

from collections.abc import Sequence

import numpy as np
import xxhash

from prebake.builder.plan import Plan
from prebake.errors import InputError, counted
from prebake.store.format.index import key_array, positions
from prebake.store.format.schema import SPLITS
from prebake.store.format.snapshot import Snapshot
from prebake.store.tensor import Array

TRAIN, VAL = SPLITS.index("train"), SPLITS.index("val")


def choose_validation(identities: Sequence[bytes], val: float, seed: int) -> Array:
    """A mask. A count takes the lowest hashes, and with the last of them all its duplicates."""
    salt = b"val %d " % seed
    hashes = np.array([xxhash.xxh3_64_intdigest(salt + each) for each in identities], np.uint64)
    if isinstance(val, float):
        return hashes < np.uint64(int(val * 2.0**64))
    last = min(val, len(hashes)) - 1
    return hashes <= np.partition(hashes, last)[last] if len(hashes) else hashes.astype(bool)


def assign_splits(plan: Plan, val: float, seed: int) -> Array:
    """Each item's index into SPLITS."""
    codes = {name: code for code, name in enumerate(SPLITS)}
    splits = np.array([codes[item.split] for item in plan.survey.items], np.uint8)
    if val:
        rows = np.flatnonzero(plan.alive & (splits == TRAIN))
        chosen = choose_validation([plan.survey.identities[row] for row in rows.tolist()], val, seed)
        if chosen.all():
            raise InputError(
                f"val={val} would leave nothing to train on: the source has {counted(len(rows), 'training row')}. "
                "Lower it."
            )
        splits[rows[chosen]] = VAL
    return splits


def split_warnings(plan: Plan, splits: Array, val: float, previous: Snapshot | None) -> list[tuple[str, str]]:
    rows, items = np.flatnonzero(plan.alive), plan.survey.items
    sides, found = splits[rows], []
    if val and not (sides == VAL).any():
        found.append(("val", f"no row fell in the validation split at {val}. Give a number of rows instead"))
    if sides.min() != sides.max():
        identities = key_array(b"".join(plan.survey.identities)).take(rows)
        firsts = positions(identities, identities)
        for row, twin in zip(rows[sides != sides[firsts]], rows[firsts[sides != sides[firsts]]], strict=True):
            reason = f"it is in {SPLITS[splits[row]]}, and its duplicate {items[twin].id} is in {SPLITS[splits[twin]]}"
            found.append((items[row].id, reason))
    if previous is not None and (sides.any() or previous.content.split_sizes()["train"] < len(previous.rows)):
        old = previous.rows.table()
        olds = positions(plan.survey.ids.take(rows), old["id"].combine_chunks())
        before = previous.rows.numbers("split")[olds]
        for place in np.flatnonzero((olds >= 0) & (before != sides)).tolist():
            found.append((items[rows[place]].id, f"it moved from {SPLITS[before[place]]} to {SPLITS[sides[place]]}"))
    return found
