"""Chooses what the progress display shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from skate._common.checks import check_amount, check_choice, check_count, check_type
from skate.tune.experiment.trial import Trial

__all__ = ["CLIReporter", "JupyterNotebookReporter", "ProgressReporter"]

Columns = Sequence[str] | Mapping[str, str]


class ProgressReporter:
    """Subclass it to replace the display altogether."""

    def should_report(self, trials: list[Trial], done: bool = False) -> bool:
        return done

    def report(self, trials: list[Trial], done: bool, *sys_info: Any) -> None: ...


class CLIReporter(ProgressReporter):
    """Columns are a list of names, or a dict from names to headings. The display suits itself to where it is shown."""

    def __init__(
        self,
        metric_columns: Columns | None = None,
        parameter_columns: Columns | None = None,
        *,
        max_progress_rows: int = 20,
        max_report_frequency: float = 5,
        metric: str | None = None,
        mode: str | None = None,
        **layout: Any,
    ) -> None:
        if unknown := sorted(layout.keys() - _IGNORED):
            raise TypeError(f"{type(self).__name__} has no option {unknown[0]!r}.")
        check_count("max_progress_rows", max_progress_rows, 1)
        check_amount("max_report_frequency", max_report_frequency)
        check_choice("mode", mode, ("min", "max", None))
        self._metric_columns = _headings("metric_columns", metric_columns)
        self._parameter_columns = _headings("parameter_columns", parameter_columns)
        self._adds_metrics = not self._metric_columns
        self._most_rows, self._period_s, self._metric, self._mode = (
            max_progress_rows,
            max_report_frequency,
            metric,
            mode,
        )

    def add_metric_column(self, metric: str, representation: str | None = None) -> None:
        self._metric_columns[metric] = representation or metric

    def add_parameter_column(self, parameter: str, representation: str | None = None) -> None:
        self._parameter_columns[parameter] = representation or parameter


class JupyterNotebookReporter(CLIReporter):
    pass


_IGNORED = frozenset(
    "infer_limit max_column_length max_error_rows overwrite print_intermediate_tables sort_by_metric "  # noqa: SIM905
    "total_samples".split()
)


def _headings(name: str, columns: Columns | None) -> dict[str, str]:
    check_type(name, columns, (list, tuple, Mapping, type(None)), "a list of names, or a dict")
    return dict(columns) if isinstance(columns, Mapping) else {column: column for column in columns or ()}
