"""Who holds a snapshot's files, so that closing it can make them all let go.

Nothing is ever unmapped from under a reader: each drops its references, and a map goes with its last one.
"""

import weakref
from typing import Any, Protocol


class Holder(Protocol):
    def _let_go(self) -> None: ...


class Holders:
    def __init__(self, closed: bool = False) -> None:
        self.closed = closed
        self._living: weakref.WeakSet[Holder] = weakref.WeakSet()

    def add(self, holder: Holder) -> None:
        self._living.add(holder)

    def close(self) -> None:
        self.closed = True
        for holder in list(self._living):
            holder._let_go()

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process has holders of its own.
        return Holders, (self.closed,)
