"""A few trials as a table of text, for a terminal, a log or a notebook."""

from __future__ import annotations

import html
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skate._common.packages import require
from skate._common.text import printable
from skate.train._metrics import flatten
from skate.tune._configs import described
from skate.tune._progress import own_metrics
from skate.tune.experiment.trial import Trial

_MOST_PARAMETERS = 6
_MOST_METRICS = 3
_WIDEST_CELL = 32
_COLOURS = {Trial.RUNNING: "cyan", Trial.PAUSED: "yellow", Trial.TERMINATED: "green", Trial.ERROR: "red"}


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[str]]

    @staticmethod
    def of(trials: Sequence[Trial], parameters: Mapping[str, str], metrics: Mapping[str, str]) -> Table:
        metrics = {"training_iteration": "iter", "time_total_s": "time (s)", **metrics}
        rows = []
        for trial in trials:
            result = flatten(trial.last_result)
            config = flatten(trial.last_result["config"] if trial._has_untried_config else trial.config)
            values = [config.get(name, trial.evaluated_params.get(name)) for name in parameters]
            rows.append(
                [printable(str(trial)), trial._status_text, *map(cell, values + list(map(result.get, metrics)))]
            )
        return Table(list(map(printable, ["trial", "status", *parameters.values(), *metrics.values()])), rows)

    def text(self) -> str:
        lines = [self.headings, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def html(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(each)}</{tag}>' for each in cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return f"<table><thead>{line('th', self.headings)}</thead><tbody>{body}</tbody></table>"

    def rich(self) -> Any:
        text = require("rich.text", "tune").Text
        table = require("rich.table", "tune").Table(box=require("rich.box", "tune").SIMPLE_HEAD, show_edge=False)
        for position, heading in enumerate(self.headings):
            table.add_column(text(heading), justify="right" if position > 1 else "left", no_wrap=True)
        for name, status, *values in self.rows:
            table.add_row(text(name), text(status, style=_COLOURS.get(status.split()[0], "")), *map(text, values))
        return table


def usual_parameters(trials: Sequence[Trial]) -> dict[str, str]:
    names = {name: name for trial in trials for name in trial.evaluated_params}
    return dict(list(names.items())[:_MOST_PARAMETERS])


def usual_metrics(trials: Sequence[Trial], first: Sequence[str]) -> dict[str, str]:
    results = (flatten(own_metrics(trial.last_result)) for trial in trials)
    others = {name: name for result in results for name, value in result.items() if isinstance(value, numbers.Real)}
    return dict(list(({name: name for name in first} | others).items())[: max(len(first), _MOST_METRICS)])


def cell(value: Any) -> str:
    if value is None:
        return ""
    text = printable(f"{value:.5g}" if isinstance(value, float) else str(described(value)))
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."
