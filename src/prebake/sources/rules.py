"""A rule must see all the items before it can speak of any. So it takes `Items`, and returns what to do to a batch."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeAlias

from prebake.sources.base import ItemBatch, Items

Rule: TypeAlias = Callable[[ItemBatch], ItemBatch]


def unchanged(batch: ItemBatch) -> ItemBatch:
    return batch


def applied(rules: Iterable[Rule], items: Items) -> Iterator[ItemBatch]:
    batches: Iterator[ItemBatch] = iter(items)
    for rule in rules:
        batches = map(rule, batches)
    return batches


def folder_counts(items: Items) -> Counter[str]:
    """How many items each folder has. Its name ends in a slash, or is empty."""
    counts: Counter[str] = Counter()
    for batch in items.without_inputs():
        counts.update(batch.folders())
    return counts


def all_metadata(items: Items) -> Iterator[dict[str, Any] | None]:
    return chain.from_iterable(batch.metadata() for batch in items.without_inputs())


def metadata_key(items: Items, name: str) -> str | None:
    """How the items spell this column, if any has it."""
    batches = (batch for batch in items.without_inputs() if batch.may_have_metadata(name))
    keys = (key for batch in batches for own in batch.metadata() for key in own or ())
    return next((key for key in keys if key.lower() == name), None)
