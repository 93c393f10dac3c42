"""How a version of a fleet has turned out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from skate._common.text import printable
from skate.fleet._records import mismatches
from skate.fleet._registry import MEMBERS, Registry, Version

_TESTED = f"{MEMBERS} AND state = 'fitted' AND mae IS NOT NULL"
# Where the baseline was perfect, any error is infinitely worse.
_RATIO = "CASE WHEN baseline_mae > 0 THEN mae / baseline_mae WHEN mae > 1e-9 THEN 9e999 ELSE 1.0 END"


@dataclass(frozen=True)
class Status:
    """Printing it gives a report. A series is a dict with id, state, model, error, mae and baseline_mae."""

    version: int
    published: str
    series: int
    reused: int
    """The series that were kept from an earlier fit."""
    states: dict[str, int]
    """How many are "fitted", and how many have the baseline because they are "short" or "failed"."""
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

    def __str__(self) -> str:
        lines = [
            f"Version {self.version}, published {self.published}",
            f"Series     {self.series:,}: {_counts(self.states)}"
            + (f" ({self.reused:,} kept from earlier fits)" if self.reused else ""),
            f"Models     {_counts(self.models)}",
        ]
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
            rows = [[label(one), one["model"], f"{one['mae']:.4g}", f"{one['baseline_mae']:.4g}"] for one in self.worst]
            lines += ["", "Worst against the baseline", *_table(["Series", "Model", "MAE", "Baseline's MAE"], rows)]
        return "\n".join(map(printable, lines))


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
        names = "state", "model", "error", "mae", "baseline_mae"
        return [
            {"id": dict(zip(layout.ids, layout.split(key), strict=True)), **dict(zip(names, facts, strict=True))}
            for key, *facts in query(f"SELECT key, {', '.join(names)} FROM {rest}, key LIMIT {top:d}")
        ]

    ratios = [ratio for (ratio,) in query(f"SELECT {_RATIO} FROM {_TESTED} ORDER BY 1")]
    erring = f"{MEMBERS} AND error IS NOT NULL AND state != 'short'"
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
    )
