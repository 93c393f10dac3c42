"""Shows a bar for each stage of a run on a terminal, and a line now and then in a log. A short run shows nothing."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from skate.data._execution.stats import StageStats

_QUIET_S = 0.5
_LOG_EVERY_S = 30.0
_screen = threading.Lock()


class Progress:
    def __init__(self, stages: Sequence[StageStats]) -> None:
        self._stages = stages
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._due = time.monotonic() + (_QUIET_S if self._redraws else _LOG_EVERY_S)
        self._display: Any = None
        self._bars: dict[StageStats, Any] = {}

    def tick(self) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (0.1 if self._redraws else _LOG_EVERY_S)
        begun = sorted((stage for stage in self._stages if stage.began), key=lambda stage: stage.began)
        if not self._redraws:
            print("; ".join(f"{stage.name}: {stage.rows[-1]:,} rows" for stage in begun), file=sys.stderr, flush=True)
        elif self._display or self._open():
            for stage in begun:
                if stage not in self._bars:
                    self._bars[stage] = self._display.add_task(stage.name, total=None, rows=0)
                done = {"completed": stage.tasks, "total": stage.expected_tasks, "rows": stage.rows[-1]}
                self._display.update(self._bars[stage], **done)
            self._display.refresh()

    def _open(self) -> bool:
        if not _screen.acquire(blocking=False):
            return False
        from rich import console, progress

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[rows]:,} rows"),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._display.start()
        return True

    def close(self) -> None:
        if display := self._display:
            self._display, self._due = None, float("inf")
            display.stop()
            _screen.release()
