"""A snapshot's validation prompts, as one batch."""

import numpy as np
import torch

from prebake.errors import InputError
from prebake.loading.columns import StoredColumn, decoded
from prebake.store.format.schema import Column, EncoderRecord
from prebake.store.format.snapshot import Snapshot
from prebake.store.read.entries import Entries, choose_methods
from prebake.store.tensor import Array
from prebake.transforms.base import Batch


def read_prompts(snapshot: Snapshot, unconditional: bool) -> Batch:
    content = snapshot.content
    batch: Batch = {"caption": [""] * len(content.prompts) if unconditional else list(content.prompts)}
    for record in content.encoders:
        if not record.prompt_keys:
            continue
        index = snapshot.index(record)
        (method,) = choose_methods([(snapshot.storage, [index])], "pread", False)
        entries = Entries(snapshot, record, index, method, True)
        for column in content.columns:
            if column.encoder == record.name:
                batch |= _read(entries, column, _slots(record, unconditional))
                if unconditional and column.unconditional == "zeros":
                    batch[column.name].zero_()
    return batch


def _slots(record: EncoderRecord, unconditional: bool) -> Array:
    count = len(record.prompt_keys)
    if not unconditional:
        return record.slots - len(record.rowless_keys) + np.arange(count)
    if not record.empty_key:
        raise InputError(f"{record.name} has no entry for the empty caption, since it fails on that.")
    return np.full(count, record.slots - 1)


def _read(entries: Entries, column: Column, slots: Array) -> Batch:
    read = StoredColumn(entries, column).prepare(slots)
    padding = column.padding
    if padding is None:
        return {column.name: decoded(read(slice(None), None), column)}
    field = entries.field(column.field)
    lengths = field.shapes[field.shape_ids[slots], 0]
    length = padding.length if padding.exact else int(lengths.max())
    batch = {column.name: decoded(read(slice(None), length), column)}
    if padding.mask:
        batch[padding.mask] = torch.from_numpy(np.arange(length) < lengths[:, None])
    return batch
