"""Judging caches and batches by others."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

import torch

import prebake
from gpu.runner import Finding


def agreement(title: str, found: prebake.Cache, expected: prebake.Cache, column: str, limit: float) -> Finding:
    """The worst relative error over `expected`'s rows. Two of those must differ by more, or a swap would pass."""
    rows = [_unpadded(row, column) for row in expected]
    errors = [_error(_unpadded(found[number], column), row) for number, row in enumerate(rows)]
    worst = torch.stack(errors).max().item()  # which passes NaN on
    shorter = min(len(rows[0]), len(rows[1]))
    apart = _error(rows[0][:shorter], rows[1][:shorter]).item()
    text = f"{title}: off by {worst:.3%}. The limit is {limit:.0%}, and two rows differ by {apart:.0%}"
    return Finding(text, worst <= limit < apart)


def _unpadded(row: dict[str, Any], column: str) -> torch.Tensor:
    mask = row.get(f"{column}_mask")
    return row[column] if mask is None else row[column][mask]


def _error(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found.float() - expected.float()).norm() / expected.float().norm()


def equal_batches(title: str, found: Sequence[dict[str, Any]], expected: Sequence[dict[str, Any]]) -> Finding:
    wrong = sum(not _is_same(*pair) for pair in zip(found, expected, strict=True))
    return Finding(f"{title}: {wrong} of {len(found)} batches differ from the CPU's", bool(found) and not wrong)


def _is_same(found: dict[str, Any], expected: dict[str, Any]) -> bool:
    tensors = [name for name, value in expected.items() if isinstance(value, torch.Tensor)]
    return all(torch.equal(found[name].cpu(), expected[name]) for name in tensors)


@contextmanager
def warnings_logged() -> Iterator[list[logging.LogRecord]]:
    handler, logger = BufferingHandler(capacity=1 << 20), logging.getLogger("prebake")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def was_said(words: str, records: Sequence[logging.LogRecord]) -> Finding:
    said = [record.getMessage() for record in records if words in record.getMessage()]
    return Finding(f"the build said: {said[-1]}" if said else f"the build never said {words!r}", bool(said))
