"""Finds a table's calendar from its times: the step, the closed days, and the periods that rows merge into."""

from __future__ import annotations

import datetime
import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from msgspec.structs import replace

from skate.fleet._dates import ASK_FOR_ORDER
from skate.fleet._errors import DataError, option
from skate.fleet._grid import (
    DAY,
    DAY_NAMES,
    HOUR,
    WEEK,
    Freq,
    Grid,
    Times,
    parse_freq,
    weeks_and_days,
)
from skate.fleet._settings import Layout

_LAST_DAY, _A_MONDAY = 31, 4 * DAY
_COMMON = 0.05
"""The least share of the distances between rows that one must have, to be taken for the step."""
_MOST = 0.8


@dataclass(frozen=True)
class Spacing:
    """When the rows are, and how far apart within each series. Those of a table's parts add up to the table's."""

    are_dates: bool
    wall: Counter[int]
    utc: Counter[int]
    months: Counter[int]
    times: Times
    """Distinct and in order. Of each day only the first and the last are kept, since a log may have millions."""
    offsets: frozenset[int]
    last_offsets: frozenset[int]
    """Those of each series' last row."""
    first_row: tuple[int, str]
    """Its time and its series' key."""
    last_row: tuple[int, str]

    def __add__(self, other: Spacing) -> Spacing:
        return Spacing(
            self.are_dates,
            self.wall + other.wall,
            self.utc + other.utc,
            self.months + other.months,
            thinned(np.concatenate([self.times, other.times]), self.are_dates),
            self.offsets | other.offsets,
            self.last_offsets | other.last_offsets,
            min(self.first_row, other.first_row),
            max(self.last_row, other.last_row),
        )

    @functools.cached_property
    def days(self) -> Times:
        """The distinct midnights, or else the distinct whole numbers."""
        return np.unique(self.times - self.times % DAY) if self.are_dates else self.times

    @functools.cached_property
    def day_of_month(self) -> int | None:
        """The one that all dates fall on."""
        dates = pd.DatetimeIndex(self.days.astype("datetime64[us]"))
        day, *others = set(dates.day[~dates.is_month_end]) or [_LAST_DAY]
        return None if others or (dates.day[dates.is_month_end] > day).any() else int(day)


def thinned(times: Times, are_dates: bool) -> Times:
    distinct: Times = np.sort(pd.unique(times))
    if not are_dates:
        return distinct
    is_new_day = np.diff(distinct // DAY) > 0
    return distinct[np.append(True, is_new_day) | np.append(is_new_day, True)]


def distances(times: Times, starts: Times) -> Counter[int]:
    """The rows are sorted by series and then by time, and `starts` has each series' first row and the end."""
    found, counts = np.unique(np.delete(np.abs(np.diff(times)), starts[1:-1] - 1), return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:1000]
    return Counter(dict(zip(found[commonest].tolist(), counts[commonest].tolist(), strict=True)))


def check_far_times(spacing: Spacing, layout: Layout) -> None:
    """Refuse up to three times at either end that lie far from the rest, since one would move every forecast."""
    gaps, unit = np.diff(spacing.days), DAY if spacing.are_dates else 1
    if len(gaps) < 4:
        return
    usual = gaps[3:-3].max() if len(gaps) >= 10 else np.median(gaps)
    # A shop that was shut for some weeks and has just opened again has a few such days, but no typing error.
    limits = np.maximum(5 * usual, np.array([28, 300, 300]) * unit)
    for outer, (time, key) in ((gaps[:3], spacing.first_row), (gaps[:-4:-1], spacing.last_row)):
        if (outer > limits).any():
            (label,) = Grid("time" if spacing.are_dates else "step", unit).labels(np.array([time]))
            raise DataError(
                f"The series {layout.name(key)} has a row at {label}, which is {outer.max() // unit:,} "
                f"{'days' if spacing.are_dates else 'steps'} from the table's other times. Correct it, or remove it."
            )


def find_grid(spacing: Spacing, freq: str | int | None, zone: str | None, merges_rows: bool) -> Grid:
    """The step that `freq` asks for, or else that of the rows."""
    own = _own_grid(spacing, zone)
    if own and own.unit == "time" and own.size >= 4 * WEEK:
        _check_uneven_months(spacing, own, freq)
    if freq is not None:
        grid = _asked_grid(spacing, freq, own, zone)
        if merges_rows and own and own.length < _MOST * grid.length:
            grid = replace(grid, rows=_grid_of_rows(spacing, own, grid))
    elif own or not spacing.are_dates:
        grid = own or Grid("step", 1)
    else:
        raise DataError(f"No series has two times, so the step between them is unknown. Pass {option('freq', 'D')}.")
    if not grid.follows_utc:
        return grid
    grid = replace(grid, zone=zone or ("UTC" if spacing.offsets else None))
    if wall_zone := _wall_zone(spacing, grid, zone):
        return replace(grid, wall_zone=wall_zone, rows=grid.rows or grid)
    return grid


def _wall_zone(spacing: Spacing, grid: Grid, zone: str | None) -> str | None:
    """The zone whose days the season follows, if its clock may change, and does so by whole steps."""
    is_even = HOUR % grid.size == 0 and len({offset % grid.size for offset in spacing.offsets}) == 1
    if not is_even or zone == "UTC" or np.ptp(spacing.times) < 2 * DAY:
        return None
    if zone or max(spacing.offsets) - min(spacing.offsets) != HOUR or len(spacing.last_offsets) > 1:
        return zone
    # Offsets alone do not say when the clock will change again, so it stays as it last was.
    return str(datetime.timezone(datetime.timedelta(microseconds=min(spacing.last_offsets))))


def _check_uneven_months(spacing: Spacing, own: Grid, freq: str | int | None) -> None:
    """Rows that are four to five weeks apart are months that have no fixed day, or else fiscal periods."""
    wall, rows = spacing.wall, spacing.wall.total() - spacing.wall[0]
    uneven = sum(count for distance, count in wall.items() if distance % own.size and distance <= 5 * WEEK)
    if uneven < 0.15 * rows:
        return
    if spacing.months[0] == wall[0]:
        if freq is None:
            raise DataError(f"The rows are one in each month, on different days of it. Pass {option('freq', 'M')}.")
    elif wall[4 * WEEK] + wall[5 * WEEK] >= _MOST * rows:
        raise DataError(
            f"The rows are four or five weeks apart, as fiscal periods are, and fit no step of the calendar. "
            f"{ASK_FOR_ORDER}"
        )


def _own_grid(spacing: Spacing, zone: str | None) -> Grid | None:
    if (step := _step(spacing.wall)) is None or not spacing.are_dates:
        return Grid("step", step) if step else None
    if step >= 28 * DAY and spacing.day_of_month:
        return Grid("month", _step(spacing.months) or 1, spacing.day_of_month, zone)
    if step % DAY:
        return Grid("time", _step(spacing.utc) or step, zone=zone)
    return (step < WEEK and _with_closed_days(spacing, zone)) or Grid("time", step, zone=zone)


def _step(distances: Counter[int]) -> int | None:
    """The least distance that is common, since gaps make longer ones and a stray row makes rare ones."""
    counts = {distance: count for distance, count in distances.items() if distance}
    enough = min(_COMMON * sum(counts.values()), max(counts.values(), default=0))
    return min((distance for distance, count in counts.items() if count >= enough), default=None)


def _with_closed_days(spacing: Spacing, zone: str | None) -> Grid | None:
    """A grid of the days of the week that the table has, if it lacks the others too often for that to be chance."""
    days = spacing.days
    seen = tuple(np.unique(weeks_and_days(days)[1]).tolist())
    if not 1 < len(seen) < 7 or days[-1] - days[0] < (1 if seen[:5] == (0, 1, 2, 3, 4) else 3) * WEEK:
        return None
    grid = Grid("weekday", 1, zone=zone, open_days=seen)
    return grid if len(days) >= min(_MOST * (np.ptp(grid.ticks(days, days)) + 1), 8 * len(seen)) else None


def _daily(spacing: Spacing, zone: str | None) -> Grid:
    return replace(_with_closed_days(spacing, zone) or Grid("time", DAY, zone=zone), rounds=True)


def _is_regular(spacing: Spacing, own: Grid) -> bool:
    """Whether the rows are readings at this step, and not events at any time."""
    if own.follows_utc:
        return spacing.utc[own.size] * own.size >= 0.9 * sum(length * count for length, count in spacing.utc.items())
    return len(np.unique(own.ticks(spacing.times, spacing.times) % own.size)) == 1


def _grid_of_rows(spacing: Spacing, own: Grid, grid: Grid) -> Grid | None:
    if own.unit != "time" or (own.size != DAY and _is_regular(spacing, own)):
        return replace(own, rounds=True)
    return _daily(spacing, own.zone) if grid.length > DAY else None


def _asked_grid(spacing: Spacing, freq: str | int, own: Grid | None, zone: str | None) -> Grid:
    unit, size, day = asked = parse_freq(freq)
    if unit == "step" and spacing.are_dates:
        raise DataError(
            f"freq is {freq!r}, but the time column has dates, so it needs a unit, as in 7D. "
            f"If the column has numbers that only count steps, pass {option('date_format', 'steps')}."
        )
    if unit != "step" and not spacing.are_dates:
        raise DataError(f"freq is {freq!r}, but the time column has whole numbers, so it takes no unit.")
    grid = Grid(unit, size, zone=zone, rounds=True)
    if own and len(spacing.days) >= 4 and _is_regular(spacing, own) and _contradicts(spacing, asked, own):
        shown = ", ".join(map(str, own.labels(own.ticks(spacing.times[-3:], np.zeros(3, np.int64)))))
        raise DataError(
            f"freq is {freq!r}, which contradicts the table's times, such as {shown}. "
            f"Pass {option('freq', str(own))}, or leave it out."
        )
    if unit == "time" and size == DAY:
        return _daily(spacing, zone)
    if grid.follows_utc:
        return grid
    ticks = np.unique(grid.ticks(spacing.times, spacing.times))
    phase, count = Counter((ticks % size).tolist()).most_common(1)[0]
    if day in DAY_NAMES:
        last_day = _monday(int(ticks[0])) + DAY_NAMES.index(day) * DAY
        return replace(grid, anchor=last_day % size, lead=size - DAY)
    if count >= _MOST * len(ticks):  # the rows are a step apart already
        early = (phase - ticks) % size  # as when a holiday moves Friday's row to Thursday
        anchor, lead = phase, int(early[early < size / 2].max()) if unit == "time" and size == WEEK else 0
    elif unit == "month":
        anchor = lead = size - 1 if day == "E" else 0
    else:
        anchor, lead = _monday(int(ticks[0])) if unit == "time" and size % WEEK == 0 else int(ticks[0]), 0
    if unit == "month":
        own_day = spacing.day_of_month if count == len(ticks) else None
        grid = replace(grid, day_of_month=_LAST_DAY if day == "E" else own_day or 1)
    return replace(grid, anchor=anchor % size, lead=lead)


def _monday(time: int) -> int:
    return time - (time - _A_MONDAY) % WEEK


def _contradicts(spacing: Spacing, asked: Freq, own: Grid) -> bool:
    """Whether the rows are whole calendar periods, and `freq` asks for shorter ones or names another day."""
    if (own.unit, own.size) == asked[:2]:
        weekday = DAY_NAMES[weeks_and_days(spacing.days)[1][0]]
        return asked.day not in ("", weekday, {1: "S", _LAST_DAY: "E"}.get(own.day_of_month))
    is_period = own.unit in ("month", "weekday") or (own.unit == "time" and own.size in (HOUR, DAY, WEEK))
    return is_period and Grid(asked.unit, asked.size).length < own.length
