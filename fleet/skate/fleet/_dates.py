"""Reads dates and periods that are written as text or as numbers. One pattern must suit the whole table.

Each block is tried with every pattern, and what all blocks have shown together chooses one.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skate.fleet._errors import DataError, option

STEPS, ORDER, ISO = "steps", "order", "ISO8601"
ASK_FOR_ORDER = (
    f"To take the table's periods as consecutive steps, pass {option('date_format', ORDER)} and no freq, with the "
    f"periods in a year as {option('season')}."
)
_EXCEL, _UNIX = "excel", "unix"
_DAYS = (
    *(mark.join(order) for mark in "/-." for order in (("%d", "%m", "%Y"), ("%d", "%m", "%y"), ("%y", "%m", "%d"))),
    *("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y", "%m-%d-%y", "%Y/%m/%d", "%Y.%m.%d"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%y-%b-%d", "%b %d, %Y", "%B %d, %Y"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_PERIODS = (
    *("%m/%Y", "%m-%Y", "%m.%Y", "%Y/%m", "%YM%m", "%b %Y", "%B %Y", "%b-%Y", "%Y-%b", "%b-%y", "%b %y", "%y-%b"),
    *("%G-W%V", "%GW%V", "%G-%V", "%YQ%q", "%Y-Q%q", "%Y Q%q", "Q%q %Y", "Q%q-%Y"),
)
_YEAR = r"(?:19|20)\d\d"
_NUMBERS = {
    "%Y%q": _YEAR + "[1-4]",
    "%Y%m": _YEAR + r"\d{2}",
    "%G%V": _YEAR + r"\d{2}",
    "%Y%j": _YEAR + r"\d{3}",
    "%Y%m%d": _YEAR + r"\d{4}",
    "%Y%m%d%H": _YEAR + r"\d{6}",
    "%Y%m%d%H%M": _YEAR + r"\d{8}",
    "%Y%m%d%H%M%S": _YEAR + r"\d{10}",
    _EXCEL: r"[345]\d{4}(?:\.\d+)?",  # 1982 to 2064
    _UNIX: r"1[0-8]\d{8}(?:\d{3})?",  # 2001 to 2030, in seconds or milliseconds
}
"""The patterns of digits alone, and what a number must look like to be taken for one."""
_FORMS = (ISO, *(day + clock for day in _DAYS for clock in _CLOCKS), *_PERIODS, *_NUMBERS, STEPS)
_OFFSET = r"^(.*:\d\d(?:\.\d+)?) ?(?:Z|UTC|([+-])(\d\d):?(\d\d)?)$"


class Evidence(NamedTuple):
    """What some cells show of their pattern."""

    obstacles: dict[str, str | None]
    """For each pattern, the first cell that it cannot read."""
    extremes: set[str]
    """Among them are the least cell and the greatest."""


def merge(parts: Iterable[Evidence]) -> Evidence:
    merged = Evidence({}, set())
    for part in parts:
        merged.extremes.update(part.extremes)
        for form, obstacle in part.obstacles.items():
            merged.obstacles[form] = merged.obstacles.get(form) or obstacle
    return merged


def _texts(distinct: Any) -> Any:
    if pa.types.is_floating(distinct.type):  # which Arrow would write with an exponent
        distinct = pa.array([np.format_float_positional(number, trim="-") for number in distinct.to_numpy()])
    return pc.replace_substring_regex(distinct.cast(pa.string()), r"^(-?\d+)\.0*$", r"\1").to_pandas()


def try_forms(column: Any, given: str | None) -> Evidence:
    if (cells := _texts(pc.unique(column))).empty:
        return Evidence({}, set())
    obstacles: dict[str, str | None] = {}
    for form in [given] if given else (*_NUMBERS, STEPS) if cells[0].isdigit() else _FORMS:
        # Most forms fail on the first cell, which saves trying the rest.
        unread = _unread(cells[:1], form, bool(given)) or _unread(cells, form, bool(given))
        obstacles[form] = unread[0] if unread else None
    return Evidence(obstacles if given else dict.fromkeys(_FORMS, cells[0]) | obstacles, {cells.min(), cells.max()})


def _unread(cells: Any, form: str, is_given: bool) -> list[str]:
    if form == STEPS:
        return list(cells[~cells.str.fullmatch(r"-?\d{1,18}")][:1])
    if form in _NUMBERS and not is_given and not (looks_right := cells.str.fullmatch(_NUMBERS[form])).all():
        return list(cells[~looks_right][:1])
    if "%V" in form:  # so that a week which its year lacks is refused for what it is, once the form is chosen
        return list(cells[_dates(_week_earlier(cells), form)[0].isna()][:1])
    return list(cells[_dates(cells, form)[0].isna()][:1])


def _week_earlier(cells: Any) -> Any:
    """With 52 for each week 53."""
    return cells.str.replace(r"(^|\D|\d{4})53(\D|$)", r"\g<1>52\2", regex=True)


def _check_weeks(cells: Any, form: str) -> None:
    lasts = cells[cells != _week_earlier(cells)]
    following = _dates(_week_earlier(lasts), form)[0] + pd.Timedelta(weeks=1)
    if len(lacking := lasts[(following.dt.isocalendar()["week"] == 1).to_numpy(bool)]):
        raise DataError(
            f"The time {lacking.iloc[0]!r} is week 53 of a year that has 52 in ISO 8601, so these may be fiscal weeks. "
            f"{ASK_FOR_ORDER}"
        )


def in_order(name: str, distinct: Any) -> Any:
    """For each of a column's distinct periods, its number in order of time, from 1."""
    if pa.types.is_string(distinct.type):
        distinct = _sortable(name, distinct)
    return pc.rank(distinct, tiebreaker="dense").cast(pa.int64())


def _sortable(name: str, distinct: Any) -> Any:
    with contextlib.suppress(DataError):
        return pa.array(read_times(distinct, choose_form(name, try_forms(distinct, None)))[0])
    cells = distinct.to_pandas()
    if len(odd := cells[~cells.str.fullmatch(r"\D*\d{4}\D*\d{1,2}|(?:FY ?)\d\d\D+\d{1,2}|\D*\d+")]):
        raise DataError(f"The order of {odd.iloc[0]!r} in the column {name!r} is unknown. Write it as in 2024-05.")
    if cells.str.replace(r"\d", "", regex=True).nunique() > 1:
        raise DataError(f"The periods in the column {name!r} have different words. Write them all as in 2024-05.")
    return pa.array([" ".join(number.zfill(20) for number in re.findall(r"\d+", cell)) for cell in cells])


def choose_form(name: str, evidence: Evidence) -> str:
    obstacles, extremes = evidence
    fitting = [form for form, obstacle in obstacles.items() if obstacle is None]
    has_one_year = len({cell[:4] for cell in extremes}) == 1
    if len(obstacles) > 1 and STEPS in fitting and all(re.fullmatch(_YEAR + r"(\d\d)+", cell) for cell in extremes):
        fitting.remove(STEPS)  # a mistyped period does not make steps of the others
    if "%Y%m" in fitting and not has_one_year:  # weeks would have run past 12
        return "%Y%m"
    if not fitting:
        # Nearly every form fails on the first cell. One that got further has found the odd one out.
        cells = list(filter(None, obstacles.values()))
        raise DataError(
            f"The column {name!r} has {min(cells, key=cells.count)!r}, which cannot be read as a time along with the "
            f"others. Correct it, or give the pattern, such as {option('date_format', '%d/%m/%Y')}."
            + f" If the numbers count steps, pass {option('date_format', STEPS)}."
            * all(map(str.isdigit, extremes))
        )
    rivals = {
        "".join(re.findall("%([dmbyGV])", form.replace("%Y", "%y").replace("%B", "%b"))): form for form in fitting
    }
    if fitting[0] != ISO and len(forms := [form for order, form in rivals.items() if order]) > 1:
        doubt = "the day first or with the month first"
        if any(form.startswith("%y") for form in forms):
            doubt = "the year first or with the year last"
        elif "%G%V" in forms:
            doubt = "a month or with a week after the year"
        raise DataError(
            f"The dates in the column {name!r}, such as {max(extremes)!r}, can be read with {doubt}. "
            f"Pass {' or '.join(option('date_format', form) for form in forms)}."
        )
    return fitting[0]


def read_times(column: Any, form: str) -> tuple[Any, Any]:
    """Whole numbers or microseconds as a clock on the wall shows them, and how far those clocks are ahead of UTC."""
    if form == STEPS and pa.types.is_integer(column.type):
        return column.cast(pa.int64()).to_numpy(), None
    cells = _texts(distinct := pc.unique(column))
    rows = pc.index_in(column, distinct).to_numpy()
    if form == STEPS:
        return cells.to_numpy(np.int64)[rows], None
    if "%V" in form:
        _check_weeks(cells, form)
    times, offsets = _dates(cells, form)
    return times.to_numpy("datetime64[us]").view(np.int64)[rows], None if offsets is None else offsets[rows]


def _dates(cells: Any, form: str) -> tuple[Any, Any]:
    """A period is read as its first day."""
    if form in (_EXCEL, _UNIX):
        numbers = pd.to_numeric(cells, errors="coerce")
        seconds = (numbers - 25_569) * 86_400 if form == _EXCEL else numbers.where(numbers < 1e11, numbers / 1000)
        return pd.to_datetime(seconds, unit="s", errors="coerce").dt.round("s" if form == _EXCEL else "ms"), None
    given = form
    if "%q" in form:  # which strptime lacks
        if sorted(re.findall("%.", form.replace("%Y", "%y"))) != ["%q", "%y"]:
            raise DataError(f"The date_format {form!r} must have one %q, one %Y or %y, and nothing else with a %.")
        pattern = re.escape(form).replace("%Y", r"(?P<y>\d{4})").replace("%y", r"(?P<y>\d\d)")
        parts = cells.str.extract("^" + pattern.replace("%q", "(?P<q>[1-4])") + "$")
        months = parts["q"].map({"1": "-01", "2": "-04", "3": "-07", "4": "-10"}).fillna("")
        cells, form = parts["y"].fillna("") + months, "%Y-%m" if "%Y" in form else "%y-%m"
    elif re.search("%[VWU]", form) and not re.search("%[uwaA]", form):
        cells = cells + (" 0" if "%U" in form else " 1")
        form = form.replace("%Y", "%G") + " %u" if "%V" in form else form + " %w"
    offsets = None
    if form == ISO or form.endswith("%z"):
        parts = cells.str.extract(_OFFSET)
        if (has_offset := parts[0].notna()).any():
            minutes = parts[2].fillna("0").astype(int) * 60 + parts[3].fillna("0").astype(int)
            offsets = (minutes.where(parts[1] != "-", -minutes) * 60 * 10**6).to_numpy(np.int64)
            cells, form = parts[0].where(has_offset), form.removesuffix("%z").rstrip()
    if form == ISO:  # pandas takes "2024.5" and "today" for that too, and writes a week as its first and last days
        cells = cells.where(cells.str.match(r"\d{4}-\d", na=False), "").str.replace(r"/\d{4}-.*", "", regex=True)
    try:
        return pd.to_datetime(cells, format=form, errors="coerce"), offsets
    except (ValueError, re.error) as error:
        raise DataError(f"The date_format {given!r} is not a pattern for strptime: {error}") from None
