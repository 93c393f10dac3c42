"""How a version of a fleet has turned out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skate._common.text import printable
from skate.fleet._grid import DAY_NAMES
from skate.fleet._records import mismatches
from skate.fleet._registry import MEMBERS, Registry, Version
from skate.fleet._settings import Method

FACTS = ("state", "model", "error", "mae", "baseline_mae", "rmsse", "baseline_rmsse")
_TESTED = f"{MEMBERS} AND state = 'fitted' AND mae IS NOT NULL"
# Format 1 has only absolute errors.
_ERROR, _BASELINE = "coalesce(rmsse, mae)", "coalesce(baseline_rmsse, baseline_mae)"
# Where the baseline was perfect, any error is infinitely worse.
_RATIO = f"CASE WHEN {_BASELINE} > 0 THEN {_ERROR} / {_BASELINE} WHEN {_ERROR} > 1e-9 THEN 9e999 ELSE 1.0 END"
FILLED = {
    "zeros": "absent rows taken as 0",
    "absent": "absent rows interpolated",
    "blank": "blank cells interpolated",
    "late": "steps without a value at the ends of series",
    "part_periods": "part periods left out",
    "part_loaded": "last steps left out, since most series lack them",
    "estimated": "series without a whole period, estimated from their rows",
}
_NOTES = {
    "short": "too short for the model or for the season",
    "inactive": "stopped, and forecast as 0 after zeros, or else as NaN",
    "exploded": "given the baseline, since a forecast was out of all proportion",
}


@dataclass(frozen=True)
class Status:
    """Printing it gives a report. A series is a dict with `id` and the columns of `Fleet.series()`."""

    version: int
    published: str
    series: int
    reused: int
    """The series that were kept from an earlier fit."""
    states: dict[str, int]
    """How many are "fitted", "short", "inactive", "exploded" and "failed"."""
    models: dict[str, int]
    baseline: str
    median_ratio: float | None
    """The fitted series' backtest error, over the baseline's."""
    better: int
    """The fitted series that beat the baseline."""
    worse: int
    with_errors: int
    """The series for which any candidate failed."""
    failures: list[dict[str, Any]]
    worst: list[dict[str, Any]]
    libraries: str
    """A sentence about the libraries that have changed since the fit, or nothing."""
    filled: dict[str, int] = field(default_factory=dict)
    """Of the table's "steps", how many were absent rows taken as "zeros", interpolated "absent" rows or "blank" cells,
    and "late" ones after a series' last value. Also the "part_periods" and "part_loaded" last steps that were left
    out, and the series whose only period was "estimated"."""
    calendar: str = ""
    """The step, the season and the horizon, in words."""

    def __str__(self) -> str:
        lines = [
            f"Version {self.version}, published {self.published}",
            f"Series     {self.series:,}: {_counts(self.states)}"
            + (f" ({self.reused:,} kept from earlier fits)" if self.reused else ""),
            *(f"           {state}: {_NOTES[state]}" for state in self.states if state in _NOTES),
            f"Models     {_counts(self.models)}",
            f"Calendar   {self.calendar}",
        ]
        if filled := describe_filled(self.filled):
            lines.append(f"Filled     {filled}")
        if self.median_ratio is not None:
            lines.append(
                f"Backtest   median error {self.median_ratio:.2f} times that of {self.baseline}: "
                f"{self.better:,} series better, {self.worse:,} worse"
            )
        if self.libraries:
            lines.append(f"Warning    {self.libraries}")
        if self.failures:
            rows = [[label(one), one["model"], one["error"].replace("\n", "; ")] for one in self.failures]
            lines += ["", f"Errors ({len(rows):,} of {self.with_errors:,})", *_table(["Series", "Uses", "Error"], rows)]
        if self.worst:
            score = "mae" if self.worst[0]["rmsse"] is None else "rmsse"
            header = ["Series", "Model", score.upper(), f"Baseline's {score.upper()}"]
            rows = [[label(x), x["model"], f"{x[score]:.4g}", f"{x[f'baseline_{score}']:.4g}"] for x in self.worst]
            lines += ["", "Worst against the baseline", *_table(header, rows)]
        return "\n".join(map(printable, lines))


def describe_filled(filled: dict[str, int]) -> str:
    told = [f"{filled[kind]:,} {meaning}" for kind, meaning in FILLED.items() if filled.get(kind)]
    return f"Of {filled['steps']:,} steps: {', '.join(told)}" if told else ""


def describe_calendar(method: Method) -> str:
    grid = method.grid
    closed = [
        name.title() for day, name in enumerate(DAY_NAMES) if grid.unit == "weekday" and day not in grid.open_days
    ]
    step = f"{grid} (closed on {', '.join(closed)})" if closed else str(grid)
    start = "the table's end" if method.ends == "table" else "each series' own end"
    return f"Steps of {step}, season {method.season}, horizon {method.horizon}, from {start}"


def label(series: dict[str, Any]) -> str:
    return " / ".join(series["id"].values())


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def read_status(index: Registry, version: Version, top: int) -> Status:
    layout = version.settings.layout

    def query(statement: str) -> list[Any]:
        return index.query(statement, version.number)

    def counts(column: str) -> dict[str, int]:
        return dict(query(f"SELECT {column}, count(*) FROM {MEMBERS} GROUP BY 1 ORDER BY 2 DESC, 1"))

    def listed(rest: str) -> list[dict[str, Any]]:
        return [
            {"id": dict(zip(layout.ids, layout.split(key), strict=True)), **dict(zip(FACTS, facts, strict=True))}
            for key, *facts in query(f"SELECT key, {', '.join(FACTS)} FROM {rest}, key LIMIT {top:d}")
        ]

    ratios = [ratio for (ratio,) in query(f"SELECT {_RATIO} FROM {_TESTED} ORDER BY 1")]
    erring = f"{MEMBERS} AND error IS NOT NULL AND state NOT IN ('short', 'inactive')"
    return Status(
        version=version.number,
        published=version.published,
        series=version.series,
        reused=version.reused,
        states=counts("state"),
        models=counts("model"),
        baseline=version.settings.method.baseline,
        median_ratio=(ratios[len(ratios) // 2] + ratios[~(len(ratios) // 2)]) / 2 if ratios else None,
        better=sum(ratio < 1 for ratio in ratios),
        worse=sum(ratio > 1 for ratio in ratios),
        with_errors=query(f"SELECT count(*) FROM {erring}")[0][0],
        failures=listed(f"{erring} ORDER BY state"),
        worst=listed(f"{_TESTED} ORDER BY {_RATIO} DESC, mae DESC"),
        libraries=mismatches(version.libraries),
        filled=dict(version.settings.filled),
        calendar=describe_calendar(version.settings.method),
    )
