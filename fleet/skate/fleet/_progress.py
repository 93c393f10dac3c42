"""Shows a fit's progress on standard error: a bar in a terminal or a notebook, and a line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections import Counter

import rich.console
import rich.progress

from skate._common.text import printable

_LOG_EVERY_S = 10.0


class Progress:
    def __init__(self, total: int, is_wanted: bool) -> None:
        self._total, self._is_wanted, self._counts = total, is_wanted, Counter[str]()
        console = rich.console.Console(stderr=True)
        self._is_live = is_wanted and (console.is_terminal or console.is_jupyter)
        columns = rich.progress.BarColumn(), "{task.description}", rich.progress.TimeRemainingColumn()
        self._bar = rich.progress.Progress(*columns, console=console, transient=True, auto_refresh=False)
        self._task = self._bar.add_task("", total=total)
        self._began = time.monotonic()
        self._due = self._began + (0.5 if self._is_live else _LOG_EVERY_S)

    def count(self, state: str) -> None:
        self._counts[state] += 1
        if self._is_wanted and (now := time.monotonic()) >= self._due:
            self._due = now + (0.2 if self._is_live else _LOG_EVERY_S)
            line = f"{self._counts.total():,} of {self._total:,} series: {self._tally()}"
            if self._is_live:
                self._bar.start()
                self._bar.update(self._task, completed=self._counts.total(), description=line, refresh=True)
            else:
                print(line, file=sys.stderr, flush=True)

    def say(self, sentence: str) -> None:
        if self._is_wanted and sentence:
            print(f"{printable(sentence)}.", file=sys.stderr)

    def finish(self, is_new: bool, version: int) -> None:
        self.close()
        if self._is_wanted:
            ending = f"Published version {version}." if is_new else f"Version {version} is up to date."
            elapsed_s = time.monotonic() - self._began
            print(f"{self._total:,} series in {elapsed_s:.1f} s: {self._tally()}. {ending}", file=sys.stderr)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _tally(self) -> str:
        return ", ".join(f"{count:,} {state}" for state, count in self._counts.most_common())
