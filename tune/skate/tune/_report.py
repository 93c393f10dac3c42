"""One HTML page about an experiment. `report.html` draws the data that is gathered here."""

from __future__ import annotations

import json
import math
import re
from importlib import resources
from typing import Any

from skate._common.packages import require
from skate.train._metrics import flatten, score
from skate.tune._progress import own_metrics
from skate.tune.analysis import ExperimentAnalysis
from skate.tune.experiment.trial import Trial

_MOST_CURVES = 500
_MOST_POINTS = 200
_MOST_PARAMETERS = 40
_MOST_METRICS = 20


def page(analysis: ExperimentAnalysis, ranked: list[Trial], metric: str, mode: str) -> str:
    data = json.dumps(_data(analysis, ranked, metric, mode), allow_nan=False).replace("<", "\\u003c")
    parts = {"plotly": require("plotly.offline", "tune").get_plotlyjs(), "data": data}
    template = resources.files("skate.tune").joinpath("report.html").read_text(encoding="utf-8")
    return re.sub(r"/\*(plotly|data)\*/", lambda found: parts[found[1]], template)


def _data(analysis: ExperimentAnalysis, ranked: list[Trial], metric: str, mode: str) -> dict[str, Any]:
    trials = analysis.trials
    configs = [flatten(trial.config) for trial in trials]
    results = [flatten(own_metrics(trial.last_result)) for trial in trials]
    parameters = _varying(configs)[:_MOST_PARAMETERS]
    numeric = (name for result in results for name, value in result.items() if isinstance(value, int | float))
    metrics = list(dict.fromkeys([metric, *numeric]))[:_MOST_METRICS]
    ranks = {trial: rank for rank, trial in enumerate(ranked, 1)}
    # Of a large experiment: the best, and an even sample of the others.
    with_curves = {*ranked[: _MOST_CURVES // 5], *trials[:: math.ceil(len(trials) / (_MOST_CURVES * 0.8)) or 1]}
    return {
        "name": analysis._folder.name,
        "metric": metric,
        "mode": mode,
        "parameters": parameters,
        "metrics": metrics,
        "trials": [
            {
                "name": str(trial),
                "status": trial._status_text,
                "rank": ranks.get(trial),
                "error": trial.error and str(trial.error).strip().rpartition("\n")[2][:300],
                "iterations": _cell(trial.last_result.get("training_iteration")),
                "seconds": _cell(trial.last_result.get("time_total_s")),
                "parameters": [_cell(config[name], "None") if name in config else None for name in parameters],
                "metrics": [_cell(_last(trial, metric)), *(_cell(result.get(name)) for name in metrics[1:])],
                "curve": _curve(trial, metric) if trial in with_curves else None,
            }
            for trial, config, result in zip(trials, configs, results, strict=True)
        ],
    }


def _varying(configs: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if any(config.get(name) != configs[0].get(name) for config in configs)]


def _last(trial: Trial, metric: str) -> Any:
    reports = (flatten(json.loads(row.metrics)) for row in reversed(trial._rows))
    return next((report[metric] for report in reports if metric in report), None)


def _cell(value: Any, none: str | None = None) -> float | str | None:
    if value is None:
        return none
    return value if type(value) in (int, float) and abs(value) < 1e300 else str(value)[:200]


def _curve(trial: Trial, metric: str) -> list[tuple[float, float]]:
    rows = trial._rows[:: -(math.ceil(len(trial._rows) / _MOST_POINTS) or 1)]
    reports = (json.loads(row.metrics) for row in reversed(rows))
    points = ((score(report, "training_iteration"), score(report, metric)) for report in reports)
    return [(x, y) for x, y in points if x is not None and y is not None and math.isfinite(x + y)]
