"""What `Tuner.fit` returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from skate.tune._table import Table, usual_metrics, usual_parameters
from skate.tune.analysis import ExperimentAnalysis, TrialResult, result_of
from skate.tune.experiment.trial import Trial

__all__ = ["ResultGrid"]

_MOST_SHOWN = 10


class ResultGrid:
    """A `Result` for each trial, in the order that they were made."""

    def __init__(self, experiment_analysis: ExperimentAnalysis) -> None:
        self._experiment_analysis = experiment_analysis
        self._results = {trial: result_of(trial) for trial in experiment_analysis.trials}
        self._in_order = list(self._results.values())

    @property
    def experiment_path(self) -> str:
        return self._experiment_analysis.experiment_path

    @property
    def filesystem(self) -> Any:
        return self._experiment_analysis._folder.arrow_filesystem

    @property
    def errors(self) -> list[BaseException]:
        return [trial.error for trial in self._results if trial.error is not None]

    @property
    def num_errors(self) -> int:
        return len(self.errors)

    @property
    def num_terminated(self) -> int:
        return sum(trial.status == Trial.TERMINATED for trial in self._results)

    def get_best_result(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last", filter_nan_and_inf: bool = True
    ) -> TrialResult:
        """That of the best trial that has not failed. NaN is never the best. It raises `RuntimeError` if there is none.

        `scope` is `last`, `all` (a trial's best), `avg`, `last-5-avg` or `last-10-avg`.
        """
        analysis = self._experiment_analysis
        if len(self) == 1 and metric is None and self[0].error is None:
            return self[0]
        if (trial := analysis.get_best_trial(metric, mode, scope, filter_nan_and_inf)) is None:
            raise RuntimeError(analysis._why_none_is_best(metric or analysis.default_metric))
        return self._results[trial]

    def get_dataframe(self, filter_metric: str | None = None, filter_mode: str | None = None) -> Any:
        """A row for each trial: its last report or, given a metric and a mode, its best."""
        return self._experiment_analysis.dataframe(filter_metric, filter_mode)

    def __len__(self) -> int:
        return len(self._in_order)

    def __getitem__(self, index: int) -> TrialResult:
        return self._in_order[index]

    def __iter__(self) -> Iterator[TrialResult]:
        return iter(self._in_order)

    def __repr__(self) -> str:
        return f"ResultGrid of {len(self):,} trials in {self.experiment_path}\n{self._table().text()}"

    def _repr_html_(self) -> str:
        return f"<p>{len(self):,} trials</p>{self._table().html()}"

    def _table(self) -> Table:
        analysis = self._experiment_analysis
        best = analysis._ranked(*analysis._objectives[0]) if analysis._objectives else []
        trials = list(dict.fromkeys([*best[:_MOST_SHOWN], *analysis.trials[:_MOST_SHOWN]]))[:_MOST_SHOWN]
        metrics = usual_metrics(trials, [metric for metric, _ in analysis._objectives])
        return Table.of(trials, usual_parameters(trials), metrics)
