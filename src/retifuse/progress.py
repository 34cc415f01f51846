"""Progress with time left, on standard error: a bar in a terminal, plain lines in a log."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Self, TypeVar

from rich import progress
from rich.console import Console

log = logging.getLogger("retifuse")

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 15


@contextmanager
def quietly() -> Iterator[None]:
    """Log only errors inside the block."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


class ProgressBar:
    """Counts finished work against a total. Set the `retifuse` logger to ERROR to silence it."""

    def __init__(self, title: str, total: int, *, done: int = 0) -> None:
        self.title, self._total, self._done, self._done_before = title, total, done, done
        self._started = self._last_line = time.monotonic()
        self._console = Console(stderr=True)
        self._shown = log.isEnabledFor(logging.WARNING)
        self._live = self._console.is_terminal or self._console.is_jupyter
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,
        )
        self._task = self._bar.add_task(title, total=total, completed=done)

    def __enter__(self) -> Self:
        if self._shown and self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._shown and self._live:
            self._bar.stop()

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        if self._live:
            self._bar.update(self._task, completed=self._done, description=self.title)
        elif self._shown and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            seconds_each = (now - self._started) / (self._done - self._done_before)
            left = timedelta(seconds=round(seconds_each * (self._total - self._done)))
            self._console.out(f"{self.title}: {self._done}/{self._total}, {left} left")


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with ProgressBar(title, total) as bar:
        for item in items:
            yield item
            bar.advance()
