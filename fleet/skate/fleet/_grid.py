"""The step in time between a series' values, and how times and positions map to each other.

A time is a whole number: the table's own, or microseconds since 1970. Steps of a day or more follow the clock on the
wall, so that a change of daylight saving time moves nothing. Shorter rows and forecasts follow UTC, so that no hour
is skipped or repeated, while their models may still follow the wall, as seasons do.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

Times: TypeAlias = NDArray[np.int64]

DAY = 86_400 * 10**6
WEEK, HOUR = 7 * DAY, DAY // 24
DAY_NAMES = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
_LENGTHS = {"W": WEEK, "D": DAY, "h": HOUR, "min": 60 * 10**6, "s": 10**6, "ms": 1000, "us": 1}
_MONTHS = {"Y": 12, "Q": 3, "M": 1}
_WEEKDAYS = (0, 1, 2, 3, 4)


class Moment(NamedTuple):
    wall: int
    offset: int


def latest(wall: Times, offset: Times) -> Moment:
    at = (wall - offset).argmax()
    return Moment(int(wall[at]), int(offset[at]))


class Grid(msgspec.Struct, frozen=True):
    unit: str
    """One of "step", "time", "weekday" and "month"."""
    size: int
    day_of_month: int = 1
    """A shorter month takes its last day."""
    zone: str | None = None
    rounds: bool = False
    """Whether a row between two steps belongs to one of them. Otherwise it is an error."""
    open_days: tuple[int, ...] = _WEEKDAYS
    """The days that the unit "weekday" counts, with 0 for Monday."""
    anchor: int | None = None
    """The tick of one step, which puts all series on the same weeks. Without it, each counts from its first row."""
    lead: int = 0
    """The ticks by which a period begins before the time that names it."""
    rows: Grid | None = None
    """The shorter step of the table's rows, where several are merged into each of these steps."""
    wall_zone: str | None = None
    """The zone whose clock these short steps follow, while `rows` follows UTC."""

    @property
    def follows_utc(self) -> bool:
        return self.unit == "time" and self.size % DAY != 0 and not self.wall_zone

    @property
    def of_forecasts(self) -> Grid:
        return msgspec.structs.replace(self, wall_zone=None) if self.wall_zone else self

    def in_utc(self, tick: int) -> int:
        """For a grid with a `wall_zone`. A repeated hour is taken for the first of the two."""
        return tick - int(self.localised(np.array([tick]), None)[1][0])

    def steps_ahead(self, end: int, horizon: int) -> Times:
        """For each step in UTC that follows the tick `end`, its place among those that follow on the wall."""
        utc = self.in_utc(end) + np.arange(1, horizon + 1) * self.size
        return np.maximum((self.localised(utc, np.zeros_like(utc))[0] - end) // self.size - 1, 0)

    @property
    def length(self) -> int:
        """Roughly, in the unit of times."""
        return self.size * {"month": 30 * DAY, "weekday": DAY}.get(self.unit, 1)

    @property
    def season(self) -> int:
        """The steps in the year, week, day, hour or minute that they usually repeat in, or else 1."""
        if self.unit == "time":
            size = self.size
            cycles = [52 * WEEK] if size >= WEEK else [WEEK] if size >= DAY else [DAY, HOUR, HOUR // 60]
        else:
            cycles = [{"month": 12, "weekday": len(self.open_days), "step": 1}[self.unit]]
        return next((cycle // self.size for cycle in cycles if cycle % self.size == 0 and cycle <= 288 * self.size), 1)

    def ticks(self, wall: Times, offset: Times) -> Times:
        """Times as a count of this grid's units."""
        if self.unit == "month":
            ticks = months(wall)
        elif self.unit == "weekday":
            weeks, days = weeks_and_days(wall)
            ticks = weeks * len(self.open_days) + np.searchsorted(self.open_days, days, "right") - 1
        else:
            ticks = wall - wall % min(self.size, DAY) if self.rounds and self.unit == "time" else wall
            ticks = ticks - offset if self.follows_utc else ticks
        if self.anchor is None:
            return ticks
        return (ticks + (self.lead - self.anchor)) // self.size * self.size + self.anchor

    def tick(self, moment: Moment) -> int:
        return int(self.ticks(*np.array([moment]).T)[0])

    def starts(self, ticks: Times) -> Times:
        """The times of these ticks: in UTC if the grid follows it, and otherwise on the wall."""
        if self.unit == "month":
            first, following = np.stack([ticks, ticks + 1]).astype("M8[M]").astype("M8[D]").view(np.int64)
            ticks = np.minimum(first + (self.day_of_month - 1), following - 1) * DAY
        elif self.unit == "weekday":
            weeks, days = np.divmod(ticks, len(self.open_days))
            ticks = (weeks * 7 + np.take(self.open_days, days) - 3) * DAY
        return ticks

    def localised(self, wall: Times, offset: Times | None) -> tuple[Times, Times]:
        """Another table's times, on this grid's clock. Those without an offset are taken to be on it already."""
        if self.zone is None:
            return wall, np.zeros_like(wall)
        if offset is None:
            utc = self._zoned(pd.DatetimeIndex(wall.astype("datetime64[us]"))).asi8
        else:
            utc = wall - offset
            times = pd.DatetimeIndex(utc.astype("datetime64[us]"), tz="UTC")
            wall = times.tz_convert(self.wall_zone or self.zone).tz_localize(None).asi8
        return wall, wall - utc

    def _zoned(self, times: Any) -> Any:
        zone = self.wall_zone or self.zone
        return times.tz_localize(zone, ambiguous=np.ones(len(times), bool), nonexistent="shift_forward")

    def times(self, ticks: Times) -> Any:
        """The column that shows these ticks to the user."""
        if self.unit == "step":
            return ticks
        times = pd.DatetimeIndex(self.starts(ticks).astype("datetime64[us]"))
        if self.zone is None:
            return times
        return (times.tz_localize("UTC") if self.follows_utc else self._zoned(times)).tz_convert(self.zone)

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
        if self.unit == "weekday" and self.open_days != _WEEKDAYS:
            return "D"
        sizes = {"time": _LENGTHS, "month": _MONTHS, "weekday": {"B": 1}}[self.unit]
        name = next(name for name, size in sizes.items() if self.size % size == 0)
        count = self.size // sizes[name]
        return name if count == 1 else f"{count}{name}"


def months(wall: Times) -> Times:
    return wall.astype("datetime64[us]").astype("datetime64[M]").view(np.int64)


def weeks_and_days(wall: Times) -> tuple[Times, Times]:
    """The weeks since 1970, which began on a Thursday, and the days since Monday."""
    weeks, days = np.divmod(wall // DAY + 3, 7)
    return weeks, days


class Freq(NamedTuple):
    unit: str
    size: int
    day: str
    """The day that names each period, as pandas spells it: S, E, a weekday such as FRI, or nothing."""


def parse_freq(freq: str | int) -> Freq:
    pattern = rf"([1-9]\d*)?(?:([YQM])([SE])?|(B)|(W|D|h|H|min|s|ms|us)(?:(?<=W)-({'|'.join(DAY_NAMES)}))?)?"
    if not (found := re.fullmatch(pattern, str(freq))) or not found[0]:
        raise ValueError(
            f"freq must be a whole number, or one of Y, Q, M, W, W-SAT, D, B, h, min and s with an optional multiple "
            f"such as 15min. It is {freq!r}."
        )
    count, (_, month, edge, weekdays, length, last_day) = int(found[1] or 1), found.groups("")
    if length:
        return Freq("time", count * _LENGTHS["h" if length == "H" else length], last_day)
    return Freq("month", count * _MONTHS[month], edge) if month else Freq("weekday" if weekdays else "step", count, "")
