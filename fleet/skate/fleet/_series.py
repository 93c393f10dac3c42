"""Puts a series' rows on the table's calendar, and says what stands in for those that are missing."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skate.fleet._errors import DataError, option
from skate.fleet._grid import DAY_NAMES, WEEK, Grid, Moment, Times, weeks_and_days
from skate.fleet._rows import Rows
from skate.fleet._settings import Settings
from skate.fleet.models import Values

MAX_STEPS = 10_000_000
_FEW_ZEROS = 2
_FEW_GAPS, _FEW_GAPS_SHARE = 3, 0.1

Mask: TypeAlias = NDArray[np.bool_]


class Series(NamedTuple):
    key: str
    start: int
    """The tick of its first step."""
    content: bytes
    """For each step, the target and then the regressors as doubles. NaN is unknown."""

    def values(self, regressors: int) -> Values:
        return np.frombuffer(self.content).reshape(-1, 1 + regressors)


def to_series(rows: Rows, settings: Settings, end: Moment | None, counts: Counter[str]) -> Series:
    """It runs from its first value to the table's `end` or, without one, to its last value."""
    estimated = counts["estimated"]
    start, values = to_steps(rows, settings, None, end, counts)
    size = settings.method.grid.size
    if not len(values) or np.isnan(values[0, 0]):
        first = int(np.flatnonzero(~np.isnan(values[:, 0])).min(initial=len(values) - 1))
        start, values = start + first * size, values[first:] if len(values) else np.full((1, values.shape[1]), np.nan)
    counts["series"] += 1
    has_stopped = 0 < (seen := known_length(values)) < len(values) - settings.method.patience
    counts["stopped"] += has_stopped
    counts["current"] += seen > 0 and not has_stopped and counts["estimated"] == estimated
    counts["late"] += len(values) - seen if seen else 0
    if seen > _FEW_ZEROS and not values[seen - _FEW_ZEROS : seen, 0].any():
        counts["ending_in_zeros"] += 1
        counts["never_zero_before"] += len(earlier := np.trim_zeros(values[:seen, 0], "b")) > 0 and earlier.all()
    return Series(rows.key, start, values.tobytes())


def known_length(values: Values) -> int:
    """The steps up to the last that has a value."""
    if len(values) and not np.isnan(values[-1, 0]):
        return len(values)
    return int(np.flatnonzero(~np.isnan(values[:, 0])).max(initial=-1)) + 1


def to_steps(
    rows: Rows,
    settings: Settings,
    start: int | None,
    end: Moment | None,
    counts: Counter[str],
    earlier: Values | None = None,
) -> tuple[int, Values]:
    """The tick of the first step, and a row for each step. What is filled in or left out is added to `counts`.

    `start` is a tick of the grid that the rows are on, by default the first row's. `earlier` has the series' steps
    before that, if it has any.
    """
    method = settings.method
    grid = method.grid.rows or method.grid
    ticks = grid.ticks(rows.wall, rows.offset)
    start = int(ticks.min()) if start is None else start
    last = grid.tick(end) if end else int(ticks[~np.isnan(rows.values[:, 0])].max(initial=start - grid.size))
    if (length := (last - start) // grid.size + 1) <= 0:
        start += length * grid.size
    values, is_absent = on_grid(rows, ticks, start, max(length, 0), grid, settings)
    counts["steps"] += len(values)
    if (is_unknown := np.isnan(values)).any():
        if method.missing == "error":
            raise DataError(
                f"{_at(rows.key, start + is_unknown.any(axis=1).argmax() * grid.size, grid, settings)} lacks a value. "
                f"Fill it in, or fit with {option('missing', 'interpolate')} or {option('missing', 'zero')}."
            )
        if method.missing == "zero":
            values = _with_zeros(values, is_absent, earlier)
            counts["zeros"] += int(is_absent.sum())
        _count_gaps(rows.key, values, is_absent, settings, counts)
    if not method.grid.rows:
        return start, values
    around = start + np.arange(-1, len(values) + 1) * grid.size
    offsets = np.append(rows.offset, end.offset if end else rows.offset[-1])[np.searchsorted(ticks, around)]
    periods = method.grid.ticks(grid.starts(around) + offsets * grid.follows_utc, offsets)
    start, merged = _merged(values, periods, settings, counts)
    if earlier is None and not known_length(merged):
        return _from_part_periods(values, periods, settings, counts) or (start, merged)
    return start, merged


def _from_part_periods(
    values: Values, periods: Times, settings: Settings, counts: Counter[str]
) -> tuple[int, Values] | None:
    """For a series that is too new to have a whole period, one at the rate of the rows that it has."""
    grid, seen = settings.method.grid, known_length(values)
    if not grid.rows or 2 * (~np.isnan(values[:seen, 0])).sum() <= seen:
        return None
    last = int(periods[-2]) - grid.size * int(periods[-2] == periods[-1])
    start = min(int(periods[seen]), last)
    totals, known = _totals(values, np.zeros(len(values), np.int64), 1)
    merged = np.full(((last - start) // grid.size + 1, values.shape[1]), np.nan)
    np.divide(totals, known, out=merged[:1], where=known > 0)
    if settings.method.duplicates == "sum":
        open_share = len(grid.rows.open_days) / 7 if grid.rows.unit == "weekday" else 1
        merged[0, 0] *= grid.length / grid.rows.length * open_share
    counts["estimated"] += 1
    return start, merged


def on_grid(rows: Rows, ticks: Times, start: int, length: int, grid: Grid, settings: Settings) -> tuple[Values, Mask]:
    """The values at `length` steps from the tick `start` on, and which of those steps have no row."""
    steps, beyond = np.divmod(ticks - start, grid.size)
    if not grid.rounds and beyond.any():
        raise _between_steps(rows.key, ticks, beyond, grid, settings)
    if length > MAX_STEPS:
        raise DataError(
            f"{_at(rows.key, start + (length - 1) * grid.size, grid, settings)} is {length:,} steps of {grid} from the "
            f"first, and the most is {MAX_STEPS:,}. Look for a mistyped date, or give a longer step with "
            f"{option('freq')}."
        )
    if np.array_equal(steps, np.arange(length)):
        return rows.values, np.zeros(length, bool)
    is_inside, duplicates = (steps >= 0) & (steps < length), settings.method.duplicates
    repeats = np.bincount(steps[is_inside], minlength=length)
    if duplicates == "error" and repeats.max(initial=0) > 1:
        raise DataError(
            f"{_at(rows.key, start + repeats.argmax() * grid.size, grid, settings)} has {repeats.max()} rows. If "
            f"another column tells them apart, add it to the ids. To merge them, fit with "
            f"{option('duplicates', 'sum')} or {option('duplicates', 'mean')}."
        )
    totals, known = _totals(rows.values[is_inside], steps[is_inside], length)
    if duplicates == "sum" and settings.layout.target is not None:
        known[:, 0] = known[:, 0] > 0  # regressors, such as prices, are still averaged
    with np.errstate(invalid="ignore"):
        return totals / known, repeats == 0


def _between_steps(key: str, ticks: Times, beyond: Times, grid: Grid, settings: Settings) -> DataError:
    ((usual, _),) = Counter(beyond.tolist()).most_common(1)
    at = (beyond != (usual := usual if (beyond != usual).any() else 0)).argmax()
    remedy = (
        f"the step, such as D, W or M, in {option('freq')}: a row between two steps then belongs to the earlier one"
    )
    if grid.unit == "time" and grid.size == WEEK and (early := (usual - beyond[at]) % WEEK) < WEEK / 2:
        (day,) = weeks_and_days(ticks[at : at + 1] + early)[1]
        remedy = f"{option('freq', 'W-' + DAY_NAMES[day])}, for weeks that end on that day"
    return DataError(
        f"{_at(key, ticks[at], grid, settings)} is not a whole number of steps of {grid} from the others. "
        f"Correct it, or fit with {remedy}."
    )


def _totals(values: Values, steps: Times, length: int) -> tuple[Values, Values]:
    """At each step, the sum of the known values and their number."""
    is_known = ~np.isnan(values)
    totals, known = np.zeros((2, length, values.shape[1]))
    np.add.at(totals, steps, np.where(is_known, values, 0))
    np.add.at(known, steps, is_known)
    return totals, known


def _merged(values: Values, periods: Times, settings: Settings, counts: Counter[str]) -> tuple[int, Values]:
    """Rows merged into whole periods. `periods` has the tick of each row's, and of the steps before and after them."""
    grid = settings.method.grid
    start = int(periods[1:-1].min()) if len(values) else int(periods[1])
    steps = (periods[1:-1] - start) // grid.size
    sizes = np.bincount(steps)
    totals, known = _totals(values, steps, len(sizes))
    if grid.wall_zone and grid.rows:  # the hour that autumn repeats counts once
        sizes = np.minimum(sizes, grid.size // grid.rows.size)
    if settings.method.duplicates == "sum":
        totals[:, 0] *= sizes  # so that an unknown row counts as the mean of the others
    with np.errstate(invalid="ignore"):
        merged = totals / known
    merged[2 * known[:, 0] < sizes, 0] = np.nan
    if len(merged) and periods[-2] == periods[-1]:
        merged = merged[:-1]
        counts["part_periods"] += 1
    if len(merged) and periods[0] == periods[1]:
        merged[0, 0] = np.nan
        counts["part_periods"] += 1
    return start, merged


def _count_gaps(key: str, values: Values, is_absent: Mask, settings: Settings, counts: Counter[str]) -> None:
    is_unknown = np.isnan(values[:, 0])
    inside = slice(is_unknown.argmin(), known_length(values))
    gaps, absent = int(is_unknown[inside].sum()), int((is_unknown & is_absent)[inside].sum())
    counts.update(absent=absent, blank=gaps - absent)
    if settings.asks_about_gaps and _are_many(gaps, length := len(values[inside])):
        raise _many_gaps(f"The series {settings.layout.name(key)} has", absent, gaps - absent, length, settings)


def check_gaps(counts: Counter[str], settings: Settings) -> None:
    """Refuse a table that lacks too much to be filled in unasked, or to forecast any series."""
    if not counts["current"]:
        raise DataError(
            f"No series has a recent value for a whole step of {settings.method.grid}, so there is nothing to forecast "
            f"from. If an absent row means that nothing was sold, pass {option('missing', 'zero')}. If the table is "
            f"shorter than a step, give a shorter one with {option('freq')}."
        )
    if not settings.asks_about_gaps:
        return
    if 0 < counts["stopped"] >= counts["series"] / 2:  # fewer are closed shops or discontinued items, and so inactive
        raise DataError(
            f"{counts['stopped']:,} of the {counts['series']:,} series end well before the table does. If an absent "
            f"row means that nothing was sold, pass {option('missing', 'zero')}. If each series has a time of its "
            f"own, as in a competition, pass {option('ends', 'own')}. To leave them without a forecast, pass "
            f"{option('missing', 'interpolate')}."
        )
    if 1 < counts["series"] == counts["ending_in_zeros"] <= 2 * counts["never_zero_before"]:
        raise DataError(
            f"All {counts['series']:,} series end in zeros, as in a sheet whose coming periods are filled with 0. "
            f"Clear those cells. If nothing was sold in those periods, pass {option('missing', 'zero')}."
        )
    if _are_many(counts["absent"] + counts["blank"], counts["steps"]):
        raise _many_gaps("The series have", counts["absent"], counts["blank"], counts["steps"], settings)


def _are_many(gaps: int, length: int) -> bool:
    return gaps > max(_FEW_GAPS, _FEW_GAPS_SHARE * length)


def _many_gaps(subject: str, absent: int, blank: int, length: int, settings: Settings) -> DataError:
    lack, zeros = (
        f"no row at {absent:,}",
        f"an absent row means that nothing was sold, fit with {option('missing', 'zero')}",
    )
    if blank > absent:
        lack, zeros = f"a blank cell at {blank:,}", "a blank cell means that nothing was sold, write 0 in it"
    unknown = f" If those values are unknown, fit with {option('missing', 'interpolate')}."
    if (grid := settings.method.grid).rows and not grid.wall_zone and 2 * (absent + blank) > length:
        unknown = ""  # since the periods that they are merged into would be unknown too
    return DataError(f"{subject} {lack} of {length:,} steps. If {zeros}.{unknown}")


def _at(key: str, tick: int, grid: Grid, settings: Settings) -> str:
    return f"In the series {settings.layout.name(key)}, {grid.labels(np.array([tick]))[0]}"


def _with_zeros(values: Values, is_absent: Mask, earlier: Values | None) -> Values:
    """A step without a row sold nothing, on ordinary terms: with no promotion, and at the median price."""
    seen, values = values if earlier is None else np.concatenate([earlier, values]), values.copy()
    values[is_absent, 0] = 0
    for at in range(1, values.shape[1]):
        known = seen[~np.isnan(seen[:, at]), at]
        values[is_absent, at] = 0 if is_promotion(known) else np.median(known)
    return values


def is_promotion(column: Values) -> bool:
    """Whether a regressor is a flag or is mostly 0, as a promotion or a discount is and a price is not."""
    known = column[~np.isnan(column)]
    return bool(((known == 0) | (known == 1)).all() or 2 * np.count_nonzero(known) <= len(known))


def filled(values: Values) -> tuple[Values, Values | None]:
    """New arrays of the target and the regressors. Call it on what is known at the time, so that nothing leaks back."""
    y, X = values[:, 0].copy(), values[:, 1:].copy()
    if (is_unknown := np.isnan(y)).any() and not is_unknown.all():
        y[is_unknown] = np.interp(np.flatnonzero(is_unknown), np.flatnonzero(~is_unknown), y[~is_unknown])
    for column in X.T:
        if (is_unknown := np.isnan(column)).any():
            known = column[~is_unknown]
            latest = np.maximum(np.cumsum(~is_unknown)[is_unknown] - 1, 0)
            column[is_unknown] = 0 if is_promotion(known) else known[latest]
    return y, X if X.shape[1] else None
