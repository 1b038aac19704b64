"""A source of exactly these items, for ids that no folder can hold."""

from prebake.sources.base import Source, batched


class Given(Source):
    def __init__(self, items):
        self._items = list(items)

    def __str__(self):
        return "given items"

    def _scan(self, scan):
        return batched(self._items)
