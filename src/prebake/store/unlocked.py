"""Looking at a whole cache without its lock, while builds and gc may change it."""

from collections.abc import Callable
from typing import TypeVar

from prebake.errors import CorruptCacheError

_Out = TypeVar("_Out")
_SAME_FAILURES = 3


def despite_writers(look: Callable[[], _Out]) -> _Out:
    """Call `look` again if a file goes from under it.

    A file that has gone is not listed again, so only a real fault keeps giving the same error.
    """
    failures: list[str] = []
    while True:
        try:
            return look()
        except (FileNotFoundError, CorruptCacheError) as error:  # a dropped snapshot is the first too
            failures.append(str(error))
            if failures[-_SAME_FAILURES:] == [str(error)] * _SAME_FAILURES:
                raise
