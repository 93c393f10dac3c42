"""An experiment's trials, ranked and tabulated."""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Sequence
from typing import Any

from skate._common.checks import check_choice
from skate._common.packages import require
from skate.train import Checkpoint, Result
from skate.train._metrics import flatten, score
from skate.train._storage import Folder
from skate.tune._goals import check_mode_carries_over
from skate.tune._home import reading
from skate.tune._progress import ANONYMOUS_METRIC, reported_names
from skate.tune.error import _MissingMetricError
from skate.tune.experiment.trial import AVERAGES, Row, Trial

__all__ = ["ExperimentAnalysis"]

_SCOPES = ("last", "all", *AVERAGES)


class ExperimentAnalysis:
    """Reads an experiment's folder, even while it runs. It needs no cluster, and loads no pickle and no code.

    Configs and metrics that are read like this are as JSON has them: a tuple is a list, and a class is its name.
    """

    default_metric: str | None
    default_mode: str | None

    def __init__(
        self,
        experiment_checkpoint_path: str | os.PathLike[str],
        *,
        storage_filesystem: Any = None,
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        check_choice("default_mode", default_mode, ("min", "max", None))
        with reading(experiment_checkpoint_path, storage_filesystem) as (folder, database):
            self._fill(folder, database.trials(folder), database.settings()["objectives"])
        if default_metric not in (None, self.default_metric):
            self.default_metric, self.default_mode = default_metric, dict(self._objectives).get(default_metric or "")
        self.default_mode = default_mode or self.default_mode

    @classmethod
    def _of(cls, folder: Folder, trials: list[Trial], objectives: Sequence[Sequence[str]]) -> ExperimentAnalysis:
        analysis = cls.__new__(cls)
        analysis._fill(folder, trials, objectives)
        return analysis

    def _fill(self, folder: Folder, trials: list[Trial], objectives: Sequence[Sequence[str]]) -> None:
        self._folder, self.trials = folder, trials
        for trial in trials:
            trial._forget_untried_config()
        self._objectives = [(metric, mode) for metric, mode in objectives]
        self.default_metric = objectives[0][0] if len(objectives) == 1 else None
        self.default_mode = objectives[0][1] if len(objectives) == 1 else None

    @property
    def experiment_path(self) -> str:
        return self._folder.path

    def get_best_trial(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> Trial | None:
        """The best trial that has not failed, or None. NaN is never the best.

        `scope` is `last`, `all` (a trial's best), `avg`, `last-5-avg` or `last-10-avg`.
        """
        check_choice("scope", scope, _SCOPES)
        if len(self.trials) == 1 and not (metric or self.default_metric or mode):
            return self.trials[0] if self.trials[0].error is None else None
        return next(iter(self._ranked(*self._goal(metric, mode), scope, filter_nan_and_inf)), None)

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> dict[str, Any] | None:
        trial = self.get_best_trial(metric, mode, scope)
        return None if trial is None else trial.config

    def get_best_logdir(self, metric: str | None = None, mode: str | None = None, scope: str = "last") -> str | None:
        trial = self.get_best_trial(metric, mode, scope)
        return None if trial is None else trial.path

    def get_best_checkpoint(
        self, trial: Trial | str, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        """Among those that are kept of one trial, which may be given by its folder."""
        if isinstance(trial, str):
            trial = {each.path: each for each in self.trials}[trial]
        if trial.checkpoint is None:
            return None
        goal = self._goal(metric, mode) if metric or self.default_metric else ("training_iteration", mode or "max")
        return result_of(trial).get_best_checkpoint(*goal)

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> Checkpoint | None:
        """That of `trial`, or by default of the one that got furthest, even if it then failed."""
        trial = trial or next(iter(self._ranked(*self._goal(metric, mode), with_failed=True)), None)
        return None if trial is None else trial.checkpoint

    def get_all_configs(self, prefix: bool = False) -> dict[str, dict[str, Any]]:
        return {trial.path: flatten(trial.config, "config/") if prefix else trial.config for trial in self.trials}

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> Any:
        """A row for each trial: its last report or, given a metric and a mode, its best."""
        goal = self._goal(metric, mode) if mode or metric else None
        rows = []
        for trial in self.trials:
            if result := trial.last_result if goal is None else _best_report(trial, *goal):
                rows.append(flatten(result) | {"logdir": trial.trial_id, "end_reason": trial.end_reason})
        return require("pandas", "tune").DataFrame(rows)

    @property
    def best_trial(self) -> Trial:
        if (trial := self.get_best_trial()) is None:
            raise RuntimeError(self._why_none_is_best(self.default_metric))
        return trial

    @property
    def best_config(self) -> dict[str, Any]:
        return self.best_trial.config

    @property
    def best_result(self) -> dict[str, Any]:
        return self.best_trial.last_result

    @property
    def best_path(self) -> str:
        return self.best_trial.path

    best_logdir = best_path

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_dataframe(self) -> Any:
        return result_of(self.best_trial).metrics_dataframe

    @property
    def best_result_df(self) -> Any:
        return _by_trial([self.best_trial])

    @property
    def results(self) -> dict[str, dict[str, Any]]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> Any:
        return _by_trial(self.trials)

    @functools.cached_property
    def trial_dataframes(self) -> dict[str, Any]:
        return {trial.trial_id: result_of(trial).metrics_dataframe for trial in self.trials}

    def _goal(self, metric: str | None, mode: str | None) -> tuple[str, str]:
        check_choice("mode", mode, ("min", "max", None))
        metric = metric or self.default_metric or (ANONYMOUS_METRIC if mode and not self._objectives else None)
        if mode is None and metric != self.default_metric:
            mode = dict(self._objectives).get(metric or "")
        is_carried_over, mode = mode is None, mode or self.default_mode
        if metric is None or mode is None:
            raise ValueError(
                f"Give a metric and a mode ('min' or 'max'), here or in TuneConfig. The metrics are {self._names()}."
            )
        if any(trial.last_result for trial in self.trials) and not any(_has(trial, metric) for trial in self.trials):
            raise _MissingMetricError(f"No trial reported {metric!r}. The metrics are {self._names()}.")
        if is_carried_over and self.default_metric:
            check_mode_carries_over(mode, self.default_metric, metric, "Give a mode with it.")
        return metric, mode

    def _names(self) -> list[str]:
        return list({name: None for trial in self.trials for name in reported_names(trial.last_result)})

    def _ranked(
        self, metric: str, mode: str, scope: str = "last", only_finite: bool = True, *, with_failed: bool = False
    ) -> list[Trial]:
        """Best first, without those that have no number."""
        entrants = (trial for trial in self.trials if with_failed or trial.error is None)
        values = {trial: _value(trial, metric, mode, scope) for trial in entrants}
        usable = {
            trial: value
            for trial, value in values.items()
            if value is not None and not math.isnan(value) and not (only_finite and math.isinf(value))
        }
        return sorted(usable, key=usable.__getitem__, reverse=mode == "max")

    def _why_none_is_best(self, metric: str | None) -> str:
        failed = [trial for trial in self.trials if trial.error is not None]
        wanted = f"has a finite number for {metric!r}" if metric else "has a result"
        hint = f" without having failed. {len(failed)} of them failed: see {failed[0].error_file}" if failed else ""
        return f"None of the {len(self.trials)} trials {wanted}{hint}."


class TrialResult(Result):
    """A trial's `Result`."""

    end_reason: str | None = None
    """As `Trial.end_reason`."""


def result_of(trial: Trial) -> TrialResult:
    result = TrialResult(
        trial.last_result or {"trial_id": trial.trial_id},
        trial.checkpoint,
        trial.error,
        trial.path,
        best_checkpoints=trial._kept_checkpoints(),
        _storage_filesystem=trial._experiment.filesystem,
        config=trial.last_result.get("config", trial.config),
        history=trial._history,
    )
    result.end_reason = trial.end_reason
    return result


def _reports(rows: list[Row], metric: str) -> list[dict[str, Any]]:
    reports = (flatten(json.loads(row.line)) for row in rows)
    return [report for report in reports if metric in report]


def _has(trial: Trial, metric: str) -> bool:
    return metric in flatten(trial.last_result) or bool(_reports(trial._rows, metric))


def _value(trial: Trial, metric: str, mode: str, scope: str) -> float | None:
    if scope == "last" and (metric in trial.last_result or metric in flatten(trial.last_result)):
        return score(trial.last_result, metric)
    values = [score(report, metric) for report in _reports(trial._matching_rows(), metric)]
    if scope == "all":
        finite = [value for value in values if value is not None and math.isfinite(value)]
        return (max if mode == "max" else min)(finite, default=None)
    span = values[AVERAGES.get(scope, slice(-1, None))]
    return sum(math.nan if value is None else value for value in span) / len(span) if span else None


def _best_report(trial: Trial, metric: str, mode: str) -> dict[str, Any]:
    scored = [report for report in _reports(trial._rows, metric) if score(report, metric) is not None]
    return (max if mode == "max" else min)(
        scored, key=lambda report: score(report, metric) or 0, default=trial.last_result
    )


def _by_trial(trials: Sequence[Trial]) -> Any:
    rows = [
        flatten(trial.last_result or {"config": trial.config})
        | {"trial_id": trial.trial_id, "end_reason": trial.end_reason}
        for trial in trials
    ]
    frame = require("pandas", "tune").DataFrame(rows)
    return frame.set_index("trial_id") if rows else frame
