"""Progress with a rate and the time left: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self

_SECONDS_BETWEEN_LINES = 15.0


def say(message: str) -> None:
    """Tell the user something on standard error, as plain text."""
    print(message, file=sys.stderr, flush=True)


class Progress:
    """Use as `with Progress("Encoding", total, "frames") as progress:`, and call `advance` as work finishes.

    `done` is work that an earlier run finished. It counts towards the total and not towards the rate.
    """

    def __init__(self, label: str, total: int, unit: str, *, done: int = 0, enabled: bool = True) -> None:
        self._label, self._total, self._unit, self._enabled = label, total, unit, enabled
        self._done = self._done_at_start = done
        self._note = ""
        self._started = self._printed = time.monotonic()
        self._bar = None
        if enabled and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = (
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(bar_width=24),
                progress.TextColumn("{task.fields[status]}", markup=False),
            )
            self._bar = progress.Progress(
                *columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._task = self._bar.add_task(label, total=total, completed=done, status="")

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()
        if self._enabled and self._done > self._done_at_start:
            say(f"{self._label}: {self._status()}")

    def advance(self, amount: int = 1, note: str | None = None) -> None:
        self._done += amount
        if note is not None:
            self._note = note
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done, status=self._status())
        elif self._enabled and time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES and self._done < self._total:
            self._printed = time.monotonic()
            say(f"{self._label}: {self._status()}")

    def _status(self) -> str:
        elapsed = max(time.monotonic() - self._started, 1e-9)
        rate = (self._done - self._done_at_start) / elapsed
        parts = [f"{self._done}/{self._total} {self._unit}", f"{rate:.0f}/s" if rate >= 100 else f"{rate:.3g}/s"]
        if self._done >= self._total:
            parts.append(f"took {timedelta(seconds=round(elapsed))}")
        elif rate > 0:
            parts.append(f"{timedelta(seconds=round((self._total - self._done) / rate))} left")
        return ", ".join([*parts, self._note] if self._note else parts)


def track[Item](items: Iterable[Item], label: str, total: int, unit: str, *, enabled: bool = True) -> Iterator[Item]:
    """Yield `items`, showing progress as the caller finishes each."""
    with Progress(label, total, unit, enabled=enabled) as progress:
        for item in items:
            yield item
            progress.advance()
