"""The validation split: a function of the seed and each picture's digest, never of its name."""

import numpy as np
import xxhash

from prebake._problems import Kind, Problem
from prebake.builder.plan import Plan
from prebake.builder.rows import RowPart
from prebake.errors import InputError, counted
from prebake.store.format.schema import SPLITS
from prebake.store.keys import first_places
from prebake.store.tensor import Array

TRAIN, VAL = SPLITS.index("train"), SPLITS.index("val")


def validation_hashes(identities: Array, seed: int) -> Array:
    salt = b"val %d " % seed
    return np.array([xxhash.xxh3_64_intdigest(salt + identity) for identity in identities.tolist()], np.uint64)


def choose_validation(hashes: Array, val: float, ranked: Array) -> Array:
    """A mask. A count takes the lowest of the `ranked` hashes, and with the last of them all its duplicates."""
    if isinstance(val, float):
        return hashes < np.uint64(int(val * 2.0**64))
    last = min(val, len(ranked)) - 1
    return hashes <= np.partition(ranked, last)[last] if len(ranked) else np.zeros(len(hashes), bool)


def assign_splits(plan: Plan, val: float, seed: int) -> Array:
    """Each row's index into SPLITS."""
    splits = plan.rows.column(lambda part: part.items.splits)
    if val and not plan.rows.is_split:
        rows = np.flatnonzero(plan.alive & (splits == TRAIN))
        hashes = plan.rows.column(lambda part: validation_hashes(part.identities, seed))
        # By picture, so that another size moves none to the other side.
        firsts = rows[plan.rows.column(RowPart.first_sizes)[rows]]
        chosen = choose_validation(hashes[rows], val, hashes[firsts])
        if chosen.all():
            raise InputError(
                f"val={val} would leave nothing to train on: the source has {counted(len(rows), 'training row')}. "
                "Lower it."
            )
        splits[rows[chosen]] = VAL
    return splits


def split_warnings(plan: Plan, splits: Array, val: float) -> list[Problem]:
    sides, found = splits[plan.alive], []
    if val and not plan.rows.is_split and not (sides == VAL).any():
        found.append(Problem("val", f"no row fell in the validation split at {val}. Give a number of rows instead"))
    if not (sides == TRAIN).any():
        found.append(Problem("train", "every row is held out, so there is nothing to train on"))
    if sides.min() == sides.max():
        return found
    firsts = first_places(plan.rows.column(lambda part: part.identities)[plan.alive])
    apart = np.flatnonzero(sides != sides[firsts])
    living = np.flatnonzero(plan.alive)
    rows, twins = living[apart], living[firsts[apart]]
    for row, twin, id, twin_id in zip(rows, twins, plan.rows.ids(rows), plan.rows.ids(twins), strict=True):
        reason = f"it is in {SPLITS[splits[row]]}, and its duplicate {twin_id} is in {SPLITS[splits[twin]]}"
        found.append(Problem(id, reason, Kind.DUPLICATE_ACROSS_SPLITS))
    return found
