"""Puts a series' rows on its grid, and says what stands in for those that are missing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from skate.fleet._errors import DataError, option
from skate.fleet._grid import Times
from skate.fleet._rows import Rows
from skate.fleet._settings import Settings
from skate.fleet.models import Values

MAX_STEPS = 10_000_000


class Series(NamedTuple):
    key: str
    start: int
    """The tick of its first step."""
    content: bytes
    """For each step, the target and then the regressors as doubles. NaN is missing."""

    def values(self, regressors: int) -> Values:
        return np.frombuffer(self.content).reshape(-1, 1 + regressors)


def to_series(rows: Rows, settings: Settings) -> Series:
    """Unless missing values are zeros, it runs from the first known one to the last."""
    method = settings.method
    ticks = method.grid.ticks(rows.wall, rows.offset)
    start = int(ticks.min())
    values = on_grid(rows, ticks, start, settings)
    check_missing(rows.key, values, start, settings)
    if method.missing != "zero" and np.isnan(values[[0, -1], 0]).any():
        known = np.flatnonzero(~np.isnan(values[:, 0])).tolist() or [len(values) - 1]
        start, values = start + known[0] * method.grid.size, values[known[0] : known[-1] + 1]
    return Series(rows.key, start, values.tobytes())


def on_grid(rows: Rows, ticks: Times, start: int, settings: Settings) -> Values:
    """A row for each step from the tick `start` on. Earlier rows are left out."""
    grid, duplicates = settings.method.grid, settings.method.duplicates
    steps, beyond = np.divmod(ticks - start, grid.size)
    if not grid.rounds and beyond.any():
        raise DataError(
            f"{_at(rows.key, ticks[beyond.argmax()], settings)} is not a whole number of steps of {grid} from the "
            f"others. Correct it, or give the step when you fit, as in {option('freq', str(grid))}: a row between two "
            "steps then belongs to the earlier one."
        )
    if np.array_equal(steps, np.arange(len(steps))):
        return rows.values
    steps, values = steps[steps >= 0], rows.values[steps >= 0]
    if (length := int(steps.max(initial=-1)) + 1) > MAX_STEPS:
        raise DataError(
            f"{_at(rows.key, ticks.max(), settings)} is {length:,} steps of {grid} from the first, and the most is "
            f"{MAX_STEPS:,}. Look for a mistyped date, or give a longer step with {option('freq')}."
        )
    if duplicates == "error" and (repeats := np.bincount(steps, minlength=1)).max() > 1:
        raise DataError(
            f"{_at(rows.key, start + repeats.argmax() * grid.size, settings)} has {repeats.max()} rows. If another "
            f"column tells them apart, add it to the ids. To merge them, fit with {option('duplicates', 'sum')} or "
            f"{option('duplicates', 'mean')}."
        )
    is_known = ~np.isnan(values)
    totals, counts = np.zeros((2, length, values.shape[1]))
    np.add.at(totals, steps, np.where(is_known, values, 0))
    np.add.at(counts, steps, is_known)
    if duplicates == "sum" and settings.layout.target is not None:
        counts[:, 0] = counts[:, 0] > 0  # regressors, such as prices, are still averaged
    with np.errstate(invalid="ignore"):
        return totals / counts


def check_missing(key: str, values: Values, start: int, settings: Settings) -> None:
    if settings.method.missing == "error" and (is_missing := np.isnan(values).any(axis=1)).any():
        raise DataError(
            f"{_at(key, start + is_missing.argmax() * settings.method.grid.size, settings)} lacks a value. Fill it in, "
            f"or fit with {option('missing', 'interpolate')} or {option('missing', 'zero')}."
        )


def _at(key: str, tick: int, settings: Settings) -> str:
    return f"In the series {settings.layout.name(key)}, {settings.method.grid.labels(np.array([tick]))[0]}"


def filled(values: Values, missing: str) -> tuple[Values, Values | None]:
    """New arrays of the target and the regressors. Call it on what is known at the time, so that nothing leaks back."""
    y, X = values[:, 0].copy(), values[:, 1:]
    if (is_missing := np.isnan(y)).any():
        if missing == "zero":
            y[is_missing] = 0
        elif not is_missing.all():
            y[is_missing] = np.interp(np.flatnonzero(is_missing), np.flatnonzero(~is_missing), y[~is_missing])
    return y, _carried(X) if X.shape[1] else None


def _carried(X: Values) -> Values:
    """A regressor keeps its last value. Before its first it has that one, and without any it is 0."""
    is_known = ~np.isnan(X)
    rows = np.maximum.accumulate(np.where(is_known, np.arange(len(X))[:, None], is_known.argmax(axis=0)), axis=0)
    return np.nan_to_num(np.take_along_axis(X, rows, axis=0))
