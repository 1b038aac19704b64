"""A progress bar on a terminal, and elsewhere a log line now and then."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

_log = logging.getLogger("prebake")
_BAR_AFTER = 0.3  # seconds; quick steps show nothing
_LINE_EVERY = 10.0


class Progress:
    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._started = time.monotonic()
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = self._started + (_BAR_AFTER if self._terminal else _LINE_EVERY)
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def advance(self, count: int) -> None:
        self._done += count
        if (now := time.monotonic()) < self._due:
            return
        if self._terminal:
            self._draw()
        else:
            _log.info("%s: %s", self._label, self._status())
        self._due = now + (0.1 if self._terminal else _LINE_EVERY)

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._draw()
            self._bar.stop()

    def _status(self) -> str:
        rate = self._done / max(time.monotonic() - self._started, 1e-9)
        left = timedelta(seconds=round((self._total - self._done) / rate)) if rate else "?"
        return f"{self._done:,} of {self._total:,}, {rate:,.{1 if rate < 100 else 0}f} a second, {left} left"

    def _draw(self) -> None:
        if self._bar is None:
            from rich import progress
            from rich.console import Console

            label, status = (
                progress.TextColumn(f"{{task.fields[{key}]}}", markup=False) for key in ("label", "status")
            )
            self._bar = progress.Progress(
                label, progress.BarColumn(24), status, console=Console(stderr=True), redirect_stdout=False
            )
            self._bar.add_task("", total=self._total, label=self._label, status="")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, status=self._status())
