"""The step in time between a series' values: how it is found, and how times and positions map to each other.

A time is a whole number: the table's own, or microseconds since 1970. Steps of a day or more follow the clock on the
wall, so that a change of daylight saving time moves nothing. Shorter ones follow UTC, so that no hour is skipped or
repeated.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from skate.fleet._errors import DataError, option

Times: TypeAlias = NDArray[np.int64]

DAY = 86_400 * 10**6
_LENGTHS = {"W": 7 * DAY, "D": DAY, "h": 3600 * 10**6, "min": 60 * 10**6, "s": 10**6, "ms": 1000, "us": 1}
_MONTHS = {"Y": 12, "Q": 3, "M": 1}
_LAST_DAY = 31
_COMMON = 0.05
"""The least share of the distances between rows that one must have, to be taken for the step."""


class Grid(msgspec.Struct, frozen=True):
    unit: str
    """One of "step", "time", "weekday" and "month"."""
    size: int
    day_of_month: int = 1
    """A shorter month takes its last day."""
    zone: str | None = None
    rounds: bool = False
    """Whether a row between two steps belongs to the earlier one. Otherwise it is an error."""

    @property
    def follows_utc(self) -> bool:
        return self.unit == "time" and self.size % DAY != 0

    def ticks(self, wall: Times, offset: Times) -> Times:
        """Times as a count of this grid's units."""
        if self.unit == "month":
            return _months(wall)
        if self.unit == "weekday":
            weeks, days = np.divmod(wall // DAY + 3, 7)  # 1970 began on a Thursday
            return weeks * 5 + np.minimum(days, 4)
        if self.rounds and self.unit == "time":
            wall = wall - wall % min(self.size, DAY)
        return wall - offset if self.follows_utc else wall

    def localised(self, wall: Times, offset: Times | None) -> tuple[Times, Times]:
        """Another table's times, on this grid's clock. Those without an offset are taken to be on it already."""
        if self.zone is None:
            return wall, np.zeros_like(wall)
        if offset is None:
            utc = self._zoned(pd.DatetimeIndex(wall.astype("datetime64[us]"))).asi8
        else:
            utc = wall - offset
            wall = pd.DatetimeIndex(utc.astype("datetime64[us]"), tz="UTC").tz_convert(self.zone).tz_localize(None).asi8
        return wall, wall - utc

    def _zoned(self, times: Any) -> Any:
        return times.tz_localize(self.zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")

    def times(self, ticks: Times) -> Any:
        """The column that shows these ticks to the user."""
        if self.unit == "step":
            return ticks
        if self.unit == "month":
            first, following = np.stack([ticks, ticks + 1]).astype("M8[M]").astype("M8[D]").view(np.int64)
            ticks = np.minimum(first + (self.day_of_month - 1), following - 1) * DAY
        elif self.unit == "weekday":
            ticks = (ticks // 5 * 7 + ticks % 5 - 3) * DAY
        times = pd.DatetimeIndex(ticks.astype("datetime64[us]"))
        if self.zone is None:
            return times
        return times.tz_localize("UTC").tz_convert(self.zone) if self.follows_utc else self._zoned(times)

    def labels(self, ticks: Times) -> list[Any]:
        """The same, for JSON and messages."""
        times = self.times(ticks)
        if self.unit == "step":
            return list(times.tolist())
        if self.follows_utc or self.zone or (self.unit == "time" and (ticks % DAY).any()):
            return [time.isoformat() for time in times]
        return list(np.datetime_as_string(times.to_numpy(), "D").tolist())

    def __str__(self) -> str:
        if self.unit == "step":
            return str(self.size)
        sizes = {"time": _LENGTHS, "month": _MONTHS, "weekday": {"B": 1}}[self.unit]
        name = next(name for name, size in sizes.items() if self.size % size == 0)
        count = self.size // sizes[name]
        return name if count == 1 else f"{count}{name}"


def _months(wall: Times) -> Times:
    return wall.astype("datetime64[us]").astype("datetime64[M]").view(np.int64)


@dataclass
class Spacing:
    """How far apart the rows of each series are. Those of a table's blocks add up to the table's."""

    wall: Counter[int] = field(default_factory=Counter)
    utc: Counter[int] = field(default_factory=Counter)
    months: Counter[int] = field(default_factory=Counter)
    days_of_month: set[int] = field(default_factory=set)
    """Of the dates that are not the last of their month."""
    short_months: set[int] = field(default_factory=set)
    """The days of the month of those that are."""
    weekdays: set[int] = field(default_factory=set)
    longest: int = 0
    has_offsets: bool = False
    compact_dates: set[str] = field(default_factory=lambda: {"%Y%m%d", "%Y%m"})
    """The patterns that every one of the table's whole numbers would fit."""

    @classmethod
    def of(cls, wall: Times, offset: Times, starts: Times, are_dates: bool) -> Spacing:
        """The rows are sorted by series and then by time, and `starts` has each series' first row and the end."""
        is_inside = np.ones(len(wall) - 1, bool)
        is_inside[starts[1:-1] - 1] = False

        def distances(times: Times) -> Counter[int]:
            found, counts = np.unique(np.abs(np.diff(times))[is_inside], return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[:1000]
            return Counter(dict(zip(found[commonest].tolist(), counts[commonest].tolist(), strict=True)))

        on_the_wall, distinct = distances(wall), pd.unique(wall)
        spacing = cls(on_the_wall, distances(wall - offset) if offset.any() else on_the_wall.copy())
        if not are_dates:
            patterns = {"%Y%m": r"(19|20)\d\d(0[1-9]|1[0-2])", "%Y%m%d": r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"}
            spacing.compact_dates = {
                form for form, pattern in patterns.items() if all(re.fullmatch(pattern, str(one)) for one in distinct)
            }
            return spacing
        dates = pd.DatetimeIndex(distinct.astype("datetime64[us]"))
        spacing.months, spacing.weekdays = distances(_months(wall)), set(dates.day_of_week)
        spacing.days_of_month = set(dates.day[~dates.is_month_end])
        spacing.short_months = set(dates.day[dates.is_month_end])
        spacing.longest = int((wall[starts[1:] - 1] - wall[starts[:-1]]).max())
        return spacing

    def add(self, other: Spacing) -> None:
        self.wall += other.wall
        self.utc += other.utc
        self.months += other.months
        self.days_of_month |= other.days_of_month
        self.short_months |= other.short_months
        self.weekdays |= other.weekdays
        self.longest = max(self.longest, other.longest)
        self.has_offsets |= other.has_offsets
        self.compact_dates &= other.compact_dates

    @property
    def day_of_month(self) -> int | None:
        """The one that all dates fall on."""
        day, *others = self.days_of_month or [_LAST_DAY]
        return None if others or any(last > day for last in self.short_months) else int(day)


def parse_freq(freq: str | int) -> tuple[str, int]:
    """Its unit and size."""
    found = re.fullmatch(r"([1-9]\d*)?(?:([YQM])[SE]?|(B)|(W|D|h|H|min|s|ms|us))?", str(freq))
    if not found or not found[0]:
        raise ValueError(
            f"freq must be a whole number, or one of Y, Q, M, W, D, B, h, min and s with an optional multiple such as "
            f"15min. It is {freq!r}."
        )
    count, months, weekdays, length = int(found[1] or 1), *found.groups()[1:]
    if length:
        return "time", count * _LENGTHS["h" if length == "H" else length]
    return ("month", count * _MONTHS[months]) if months else ("weekday" if weekdays else "step", count)


def find_grid(spacing: Spacing, freq: str | int | None, are_dates: bool, zone: str | None) -> Grid:
    if freq is not None:
        unit, size = parse_freq(freq)
        if (unit != "step") != are_dates:
            kinds = "dates, so it needs a unit, as in 7D" if are_dates else "whole numbers, so it takes no unit"
            raise DataError(f"freq is {freq!r}, but the time column has {kinds}.")
    elif are_dates:
        unit, size = _date_step(spacing)
    elif spacing.compact_dates:
        raise DataError(
            "The time column's numbers look like dates. If they are, pass "
            f"{option('date_format', spacing.compact_dates.pop())}. If they count steps, pass {option('freq', '1')}."
        )
    else:
        unit, size = "step", _step(spacing.wall) or 1
    day = (spacing.day_of_month or 1) if unit == "month" else 1
    grid = Grid(unit, size, day, zone, rounds=freq is not None)
    return msgspec.structs.replace(grid, zone="UTC") if spacing.has_offsets and not zone and grid.follows_utc else grid


def _date_step(spacing: Spacing) -> tuple[str, int]:
    wall = _step(spacing.wall)
    if wall is None:
        raise DataError(f"No series has two times, so the step between them is unknown. Pass {option('freq', 'D')}.")
    if wall >= 28 * DAY and spacing.day_of_month:
        return "month", _step(spacing.months) or 1
    if wall == DAY and max(spacing.weekdays) < 5 and spacing.longest >= 7 * DAY:
        return "weekday", 1
    return "time", wall if wall % DAY == 0 else _step(spacing.utc) or wall


def _step(distances: Counter[int]) -> int | None:
    """The least distance that is common, since gaps make longer ones and a stray row makes rare ones."""
    counts = {distance: count for distance, count in distances.items() if distance}
    enough = min(_COMMON * sum(counts.values()), max(counts.values(), default=0))
    return min((distance for distance, count in counts.items() if count >= enough), default=None)
