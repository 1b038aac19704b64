"""The table of rows that a snapshot stores."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prebake.builder.keys import NO_CAPTION
from prebake.builder.plan import Plan
from prebake.builder.splits import TRAIN
from prebake.builder.survey import Survey
from prebake.media.text import storable
from prebake.sources.base import Item
from prebake.store.format.index import key_array
from prebake.store.tensor import Array


def row_table(plan: Plan, splits: Array, taken: Collection[str]) -> Any:
    """The living rows, without their buckets. Metadata avoids the names in `taken`."""
    survey, items = plan.survey, plan.survey.items
    captions = pa.array([text for item in items for text in item.captions or NO_CAPTION], pa.large_string())
    columns = {
        "id": survey.ids,
        "captions": pa.LargeListArray.from_arrays(plan.slots.starts("caption"), captions),
        "split": pa.array(splits),
        # Repeats weight the training draw, and would only distort a validation figure.
        "repeats": pa.array(np.where(splits == TRAIN, [item.repeats for item in items], 1).astype(np.int32)),
    }
    if plan.scan.classes:
        columns["label"] = pa.array([-1 if item.label is None else item.label for item in items], pa.int64())
    if survey.frames:
        columns |= _geometry(survey)
    for name, digests in survey.digests.items():
        columns[f"digest:{name}"] = key_array(b"".join(digests))
    for task in plan.tasks:
        columns[f"keys:{task.encoder.name}"] = pa.LargeListArray.from_arrays(task.starts, task.keys)
    columns |= _metadata(items, taken)
    table = pa.record_batch(columns)
    return table if plan.alive.all() else table.filter(pa.array(plan.alive))


def _geometry(survey: Survey) -> dict[str, Any]:
    frames, ids = survey.frames, np.array(survey.frame_ids)
    values = {
        "original_size": [frame.size[::-1] for frame in frames],
        "resized_size": [frame.placements[0].resized[::-1] for frame in frames],
        "crop_top_left": [[side for each in frame.placements for side in each.crop_top_left()] for frame in frames],
    }
    matrices = {name: np.array(rows, np.int32)[ids] for name, rows in values.items()}
    return {name: pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1]) for name, rows in matrices.items()}


def _metadata(items: Sequence[Item], taken: Collection[str]) -> dict[str, Any]:
    names = dict.fromkeys(name for item in items if item.metadata for name in item.metadata)
    columns = {}
    for name in names:
        free = storable(name)
        while free in taken or (free != name and free in names):
            free = f"meta_{free}"
        columns[f"meta:{free}"] = _metadata_column([(item.metadata or {}).get(name) for item in items])
    return columns


def _metadata_column(values: list[Any]) -> Any:
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        # Rows that disagree on a type are kept as JSON text, not dropped.
        column = pa.array([value if value is None else json.dumps(value, default=str) for value in values])
    if pa.types.is_string(column.type):
        column = column.cast(pa.large_string())
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
