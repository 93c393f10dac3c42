"""A progress bar on standard error."""

from __future__ import annotations

import sys
import time
from datetime import timedelta

_WIDTH = 24


class ProgressBar:
    """On a terminal or in a notebook it redraws one line. In a log it adds a line now and then."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total = label, total
        self._done = 0
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._interval_s = 0.1 if self._redraws else 10.0
        self._began = self._drawn = time.monotonic()
        self._length = 0
        if self._redraws:
            self._draw()

    def advance(self, count: int) -> None:
        self._done += count
        if time.monotonic() - self._drawn >= self._interval_s:
            self._draw()

    def close(self) -> None:
        self._draw()
        if self._redraws:
            print(file=sys.stderr)

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        line = self._describe(self._drawn - self._began).ljust(self._length)
        self._length = len(line) if self._redraws else 0
        print(f"\r{line}" if self._redraws else line, end="" if self._redraws else "\n", file=sys.stderr, flush=True)

    def _describe(self, elapsed_s: float) -> str:
        rate = self._done / max(elapsed_s, 1e-9)
        pace = f"in {timedelta(seconds=round(elapsed_s))}, {rate:,.1f}/s"
        if not self._total:
            return f"{self._label} {self._done:,} {pace}"
        bar = ("#" * (_WIDTH * min(self._done, self._total) // self._total)).ljust(_WIDTH, "-")
        line = f"{self._label} [{bar}] {self._done:,}/{self._total:,} {pace}"
        if 0 < self._done < self._total:
            line += f", {timedelta(seconds=round((self._total - self._done) / rate))} left"
        return line
