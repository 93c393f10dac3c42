"""Shows a running experiment: as a live table in a terminal or a notebook, and as plain lines anywhere else."""

from __future__ import annotations

import html
import logging
import math
import sys
import time
from datetime import timedelta
from typing import Any

from skate._common.packages import require
from skate._common.text import printable
from skate.train._metrics import flatten, score
from skate.train._storage import Folder
from skate.tune import _endings
from skate.tune._panel import Notice
from skate.tune._plan import Plan
from skate.tune._sweep import STATUSES, Sweep
from skate.tune._table import Table, cell, usual_metrics, usual_parameters
from skate.tune.experiment.trial import Trial
from skate.tune.progress_reporter import CLIReporter, ProgressReporter

logger = logging.getLogger("skate.tune")

_MOST_TRACEBACKS = 3


class Display:
    def __init__(self, plan: Plan, sweep: Sweep, folder: Folder) -> None:
        self._sweep, self._folder, self._verbose = sweep, folder, plan.options.verbose
        reporter = plan.progress_reporter
        self._own = reporter if reporter and type(reporter).report is not ProgressReporter.report else None
        is_given = isinstance(reporter, CLIReporter)
        self._layout = reporter if isinstance(reporter, CLIReporter) else CLIReporter(max_progress_rows=12)
        self._objectives = plan.objectives()
        if self._layout._metric and self._layout._mode:
            self._objectives.insert(0, (self._layout._metric, self._layout._mode))
        self._screen = _choose_screen(self._layout._period_s if is_given else 30.0)
        self._is_quiet = not self._verbose or self._own is not None
        self._best: list[Trial] = []
        self._shown_at = time.monotonic()
        self._failures = 0
        self._notice = Notice(str(folder))
        for trial in sweep.trials:
            if _has_ended(trial):
                self._rank(trial)

    def __enter__(self) -> Display:
        if not self._is_quiet:
            self._screen.open(printable(f"Tuning in {self._folder}"))
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        is_whole = kind is None and not self._sweep.count(Trial.PENDING) + self._sweep.count(Trial.PAUSED)
        self._notice.post("FINISHED" if is_whole else "INTERRUPTED", self._summary())
        if self._own is not None and self._own.should_report(self._sweep.trials, done=True):
            self._own.report(self._sweep.trials, True)
        if not self._is_quiet:
            self._screen.close(self._summary(), self._table())

    def hear(self, hook: str, trial: Trial, **details: Any) -> None:
        if hook in ("on_trial_complete", "on_trial_error", "on_trial_interrupt"):
            self._rank(trial)
        if hook in ("on_trial_error", "on_trial_recover"):
            self._log_failure(trial, details.get("error") or trial.error, is_final=hook == "on_trial_error")
        elif self._is_quiet or self._verbose < self._screen.verbosity_of_lines:
            return
        elif hook in ("on_trial_complete", "on_trial_interrupt") and trial.end_reason in _endings.IN_WORDS:
            self._screen.line(f"{trial} {_endings.IN_WORDS[trial.end_reason]}: {self._describe(trial)}")
        elif hook == "on_trial_clone":
            self._screen.line(f"{trial} goes on from the checkpoint of {details['source']}")
        elif hook == "on_trial_result" and self._verbose >= 3:
            self._screen.line(f"{trial} reported: {self._describe(trial)}")

    def refresh(self) -> None:
        if self._notice.is_due():
            self._notice.post("RUNNING", self._summary())
        if self._own is not None and self._own.should_report(self._sweep.trials, done=False):
            self._own.report(self._sweep.trials, False)
        if not self._is_quiet and time.monotonic() - self._shown_at >= self._screen.period_s:
            self._shown_at = time.monotonic()
            self._screen.show(self._summary(), self._table())

    def _log_failure(self, trial: Trial, error: Any, *, is_final: bool) -> None:
        """When every trial fails alike, a few tracebacks say it all."""
        self._failures += 1
        cause = getattr(error, "cause", None) or error
        brief = f"{type(cause).__name__}: {printable(str(cause).strip().partition(chr(10))[0][:300])}"
        text = f"\n{error}" if self._failures <= _MOST_TRACEBACKS else f" {brief}"
        verdict = f"failed (see {trial.error_file})" if is_final else "failed, and will be retried"
        logger.log(logging.ERROR if is_final else logging.WARNING, "%s %s:%s", printable(str(trial)), verdict, text)

    def _merit(self, trial: Trial) -> float:
        metric, mode = self._objectives[0]
        value = score(trial.last_result, metric) if trial.error is None else None
        return -math.inf if value is None or math.isinf(value) else value if mode == "max" else -value

    def _rank(self, trial: Trial) -> None:
        """Keep the best that have ended or, without an objective, the latest."""
        ranked = [trial, *(other for other in self._best if other is not trial)]
        if self._objectives:
            ranked.sort(key=lambda each: (-self._merit(each), each.trial_id))
        self._best = ranked[: self._layout._most_rows]

    def _table(self) -> Table:
        layout, sweep = self._layout, self._sweep
        live = [*sweep.get_trials(Trial.RUNNING), *sweep.get_trials(Trial.PAUSED)]
        live = live[: max(layout._most_rows - min(len(self._best), layout._most_rows // 2), 1)]
        trials = list(dict.fromkeys([*live, *filter(_has_ended, self._best)]))[: layout._most_rows]
        return Table.of(trials, *self._columns(trials))

    def _columns(self, trials: list[Trial]) -> tuple[dict[str, str], dict[str, str]]:
        layout = self._layout
        usual = usual_metrics(trials, [metric for metric, _ in self._objectives]) if layout._adds_metrics else {}
        return layout._parameter_columns or usual_parameters(trials), usual | layout._metric_columns

    def _describe(self, trial: Trial) -> str:
        parameters, metrics = self._columns([trial])
        result, config = flatten(trial.last_result), trial.evaluated_params | flatten(trial.config)
        outcome = " ".join(
            f"{name}={cell(result[name])}" for name in [*metrics, "training_iteration"] if name in result
        )
        inputs = " ".join(f"{name}={cell(config[name])}" for name in parameters if name in config)
        return (outcome or "no report") + (f" with {inputs}" if inputs else "")

    def _summary(self) -> str:
        sweep = self._sweep
        counts = ", ".join(self._count(status) for status in STATUSES if sweep.count(status))
        total = "" if math.isinf(sweep.total) else f" of {sweep.total:,}"
        text = f"[{timedelta(seconds=int(sweep.now))}] {counts or 'No trials'}{total}"
        if self._objectives and self._best and self._merit(best := self._best[0]) > -math.inf:
            metric = self._objectives[0][0]
            text += f". Best {metric}: {cell(score(best.last_result, metric))}, from {best}"
        return printable(text)

    def _count(self, status: str) -> str:
        reasons = ", ".join(
            f"{reason}: {count:,}"
            for (its_status, reason), count in self._sweep.endings.items()
            if count and its_status == status and _endings.is_notable(reason)
        )
        return f"{self._sweep.count(status):,} {status.lower()}" + (f" ({reasons})" if reasons else "")


def _has_ended(trial: Trial) -> bool:
    return trial.is_finished() or trial.end_reason is not None


class _Log:
    verbosity_of_lines = 2

    def __init__(self, period_s: float) -> None:
        self.period_s = period_s

    def open(self, title: str) -> None:
        self.line(title)

    def line(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    def show(self, summary: str, table: Table) -> None:
        self.line(summary)

    def close(self, summary: str, table: Table) -> None:
        print(summary, *([table.text()] if table.rows else []), sep="\n", file=sys.stderr, flush=True)


class _Terminal(_Log):
    verbosity_of_lines = 3

    def open(self, title: str) -> None:
        super().open(title)
        console = require("rich.console", "tune").Console(stderr=True)
        live = require("rich.live", "tune").Live
        self._live = live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
        self._live.start()

    def show(self, summary: str, table: Table) -> None:
        parts = require("rich.text", "tune").Text(summary, style="bold"), table.rich()
        self._live.update(require("rich.console", "tune").Group(*parts), refresh=True)

    def close(self, summary: str, table: Table) -> None:
        self.show(summary, table)
        self._live.stop()


class _Notebook(_Log):
    verbosity_of_lines = 3

    def open(self, title: str) -> None:
        self._title = title
        self._output = require("IPython.display").display({"text/plain": title}, raw=True, display_id=True)

    def show(self, summary: str, table: Table) -> None:
        page = f"<p>{html.escape(self._title)}<br><b>{html.escape(summary)}</b></p>{table.html()}"
        self._output.update({"text/plain": f"{summary}\n{table.text()}", "text/html": page}, raw=True)

    def close(self, summary: str, table: Table) -> None:
        self.show(summary, table)


def _choose_screen(log_period_s: float) -> _Log:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook(1.0)
    return _Terminal(0.25) if sys.stderr.isatty() else _Log(log_period_s)
