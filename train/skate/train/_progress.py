"""Shows a run on standard error: one line that is redrawn in a terminal, and a line now and then anywhere else."""

from __future__ import annotations

import numbers
import sys
import time
from datetime import timedelta
from typing import Any

from skate._common.packages import require
from skate._common.text import printable
from skate.train._metrics import flatten

_MOST_METRICS = 8
_LOG_PERIOD_S = {1: 10.0, 2: 10.0, 3: 0.0}


class ProgressDisplay:
    def __init__(self, name: str, verbose: int | None) -> None:
        self._name, self._verbose = name, 1 if verbose is None else verbose
        self._began = time.monotonic()
        self._printed_at = -float("inf")
        self._status = "starting"
        self._is_printed = True
        self._live: Any = None

    def __enter__(self) -> ProgressDisplay:
        if self._verbose in (1, 2) and sys.stderr.isatty():
            console = require("rich.console", "train").Console(stderr=True)
            self._live = require("rich.live", "train").Live(
                console=console, get_renderable=self._render, transient=True, redirect_stdout=sys.stdout.isatty()
            )
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_redrawing()

    def started(self, workers: int, nodes: int) -> None:
        self._status = "waiting for the first report"
        self._say(f"training on {workers} worker{'s' * (workers > 1)}" + (f" on {nodes} nodes" if nodes > 1 else ""))

    def reported(self, number: int, metrics: dict[str, Any]) -> None:
        if not self._verbose:
            return
        self._status, self._is_printed = f"report {number}  {_summary(metrics)}".rstrip(), False
        if self._live is None and time.monotonic() - self._printed_at >= _LOG_PERIOD_S[self._verbose]:
            self._printed_at, self._is_printed = time.monotonic(), True
            self._say(self._status)

    def ended(self, status: str, where: str) -> None:
        self._stop_redrawing()
        if not self._is_printed:
            self._say(self._status)
        self._say(f"{status}, with results in {where}")

    def _stop_redrawing(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def _render(self) -> Any:
        return require("rich.text", "train").Text(self._line(self._status), no_wrap=True, overflow="ellipsis")

    def _say(self, text: str) -> None:
        if self._verbose:
            print(self._line(text), file=sys.stderr, flush=True)

    def _line(self, text: str) -> str:
        return printable(f"{self._name} [{timedelta(seconds=int(time.monotonic() - self._began))}] {text}")


def _summary(metrics: dict[str, Any]) -> str:
    shown = [
        f"{name}={value}" if isinstance(value, numbers.Integral) else f"{name}={value:.4g}"
        for name, value in flatten(metrics).items()
        if isinstance(value, numbers.Integral | float)
    ]
    return "  ".join(shown[:_MOST_METRICS])
