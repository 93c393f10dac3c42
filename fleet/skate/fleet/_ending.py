"""Finds where a table ends. Every series is forecast from there, so a few rows must not move it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from skate.fleet._calendar import Spacing
from skate.fleet._errors import DataError, option
from skate.fleet._grid import DAY, HOUR, Grid, Moment, Times, latest
from skate.fleet._settings import Settings

_FEW_DAYS, _LEAST_EARLIER, _MOST_EARLIER = 5, 7, 28


@dataclass(frozen=True)
class Ending:
    """The last values of a table. Those of its parts add up to the table's."""

    rows: list[tuple[Moment, str]]
    """Among them are the time and the key of the latest row that has a value."""
    series: Counter[int]
    """How many series have a value on each of the last days, or plain steps, that have any."""

    def __add__(self, other: Ending) -> Ending:
        return Ending(self.rows + other.rows, self.series + other.series)


def ending_of(table: pa.Table, wall: Times, offset: Times, starts: Times, are_dates: bool) -> Ending:
    """The table is ordered, and `starts` has each series' first row and the end."""
    if not len(known := np.flatnonzero(table.columns[3].is_valid().to_numpy())):
        return Ending([], Counter())
    times, unit = wall[known], DAY if are_dates else 1
    last, days = int(known[(times - offset[known]).argmax()]), times // unit
    is_new = np.append(True, days[1:] != days[:-1])
    is_new[np.searchsorted(known, starts[starts <= known[-1]])] = True
    found, counts = (part[-_FEW_DAYS - _MOST_EARLIER :] for part in np.unique(days[is_new], return_counts=True))
    row = Moment(int(wall[last]), int(offset[last])), table["key"][last].as_py()
    return Ending([row], Counter(dict(zip((found * unit).tolist(), counts.tolist(), strict=True))))


def find_end(ending: Ending, spacing: Spacing, settings: Settings, counts: Counter[str]) -> Moment:
    """When the table's last whole step is. What is left out is added to `counts`."""
    method, end = settings.method, latest(*np.array([moment for moment, _ in ending.rows]).T)
    grid, unit = method.grid.rows or method.grid, DAY if spacing.are_dates else 1
    days, series = np.array(sorted(ending.series.items())[-_FEW_DAYS - _MOST_EARLIER :]).T
    cuts = range(max(_LEAST_EARLIER, len(days) - _FEW_DAYS), len(days))
    if cut := next((cut for cut in cuts if _are_strays(days, series, cut)), None):
        last, before = Grid("time" if spacing.are_dates else "step", unit).labels(days[[-1, cut - 1]])
        raise DataError(
            f"The series {settings.layout.name(dict(ending.rows)[end])} has a row at {last}, long after the table's "
            f"other rows end at {before}, and every forecast would start from there. Correct it, or remove it. If each "
            f"series has a time of its own, pass {option('ends', 'own')}."
        )
    if grid.follows_utc:
        return end
    # Only then would the rows that have yet to be loaded count as values.
    if method.missing == "zero" and (cut := next((c for c in cuts if 2 * series[c:].max() < series[:c].min()), None)):
        counts["part_loaded"] += len(days) - cut
        return end._replace(wall=int(spacing.times[spacing.times < days[cut - 1] + unit].max()))
    return _without_part_day(spacing, end) if spacing.are_dates and method.duplicates == "sum" else end


def _are_strays(days: Times, series: Times, cut: int) -> bool:
    """Whether the days from `cut` on have few of the series, and follow a gap far longer than the table's usual."""
    gaps = np.diff(days[:cut])
    is_late = days[cut] - days[cut - 1] > max(4 * np.quantile(gaps, 0.9), gaps.max())
    return bool(is_late and 2 * series[cut:].max() <= np.median(series[:cut]))


def _without_part_day(spacing: Spacing, end: Moment) -> Moment:
    """A last day that closes earlier than any other is not a whole one."""
    earlier = spacing.times[spacing.times // DAY < end.wall // DAY]
    closings = earlier[np.diff(earlier // DAY, append=end.wall // DAY) > 0] % DAY
    is_part = len(closings) >= 14 and end.wall % DAY < closings.min() - HOUR
    return end._replace(wall=end.wall - DAY) if is_part else end
