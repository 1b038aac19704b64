"""Progress through a model's bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prebake._progress import Progress
from prebake.errors import printable

_MEGABYTE = 1_000_000


@contextmanager
def megabytes(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes that is done."""
    done = 0
    with Progress(f"{printable(label)} (MB)", total // _MEGABYTE) as progress:

        def advance(count: int) -> None:
            nonlocal done
            progress.advance((done + count) // _MEGABYTE - done // _MEGABYTE)
            done += count

        yield advance
