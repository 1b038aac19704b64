"""Captions longer than CLIP's window, in chunks, as sd-scripts has them under max_token_length."""

from collections.abc import Sequence
from typing import Any

import torch

from prebake.errors import InputError

_MARKS = 2  # the start token and the end token, which each chunk has


def chunked_length(max_length: int, window: int) -> int:
    """With the marks, which `max_length` may count or not: 225 and 227 both give 227."""
    step = window - _MARKS
    count, rest = divmod(max_length, step)
    if not count or rest not in (0, _MARKS):
        raise InputError(
            f"max_length is {max_length}, but CLIP takes {window} tokens, and more only in whole chunks of {step}. "
            f"Try {2 * step} or {3 * step}."
        )
    return count * step + _MARKS


def in_chunks(rows: Sequence[list[int]], tokenizer: Any, length: int, window: int) -> torch.Tensor:
    """Captions' tokens, with their marks and no more than `length`, as (captions x chunks, window)."""
    end, pad, step = tokenizer.eos_token_id, tokenizer.pad_token_id or 0, window - _MARKS
    chunks = []
    for row in rows:
        padded = row + [pad] * (length - len(row))
        for start in range(1, length - 1, step):
            chunk = [padded[0], *padded[start : start + step], padded[-1]]
            if chunk[-2] not in (end, pad):
                chunk[-1] = end
            if chunk[1] == pad:
                chunk[1] = end
            chunks.append(chunk)
    return torch.tensor(chunks)


def joined(states: torch.Tensor, captions: int) -> torch.Tensor:
    """(captions, length, width), without the marks between the chunks."""
    chunks = torch.unflatten(states, 0, (captions, -1))
    return torch.cat([chunks[:, 0, :1], chunks[:, :, 1:-1].flatten(1, 2), chunks[:, -1, -1:]], dim=1)


def of_first_chunks(pooled: torch.Tensor, captions: int) -> torch.Tensor:
    return pooled[:: len(pooled) // captions]
