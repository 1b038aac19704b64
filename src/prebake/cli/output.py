"""Results go to standard output; progress and errors go to standard error."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from prebake.cli.options import JSON
from prebake.errors import InputError, PrebakeError, printable

CacheArgument = Annotated[str, typer.Argument(show_default=False)]
JsonFlag = Annotated[bool, typer.Option("--json", help=JSON.help)]


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), error=True)


@contextmanager
def reporting() -> Iterator[None]:
    """Show the library's log, and turn its errors into one message and exit status 1."""
    logger = logging.getLogger("prebake")
    handler = _Handler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    except PrebakeError as error:
        for line in f"error: {error}".split("\n"):
            say(line, error=True)
        raise typer.Exit(1) from error
    except KeyboardInterrupt:
        say("Interrupted. Finished work is kept: run the same command to go on.", error=True)
        raise typer.Exit(130) from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def wrong_call() -> Iterator[None]:
    """Errors in here are the command line's own, and exit with status 2."""
    try:
        yield
    except InputError as error:
        say(f"error: {error}", error=True)
        raise typer.Exit(2) from error


def say(line: str, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    stream.write(printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


def say_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=1) + "\n")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say("")
    for row in rows:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
