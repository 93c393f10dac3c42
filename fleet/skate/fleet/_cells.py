"""Reads dates and numbers that are written as text. A reading must suit the whole table, and be the only one that does.

Each block is tried with every reading, and the verdicts of all blocks together choose one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skate.fleet._errors import DataError, option

Verdict = dict[str, str | None]
"""For each reading, the first cell that it cannot read."""

STEPS, ISO = "steps", "ISO8601"
_DAYS = (
    *("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y", "%d.%m.%y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%Y.%m.%d"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE_FORMATS = (STEPS, ISO, *(day + clock for day in _DAYS for clock in _CLOCKS), "%m/%Y", "%b %Y", "%B %Y")
_OFFSET = r"^(.*:\d\d(?:\.\d+)?) ?(?:Z|UTC|([+-])(\d\d):?(\d\d)?)$"

_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none"])
_NUMBER = r"^[-+]?(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|{mark}\d+)({mark}\d*)?([eE][-+]?\d+)?$"
_GROUPING = {".": r"[, '\x{a0}\x{202f}]", ",": r"[. '\x{a0}\x{202f}]"}
_PLAIN = "plain"
"""Fails on a cell with a point or a comma in it. While there is none, the decimal mark does not matter."""


def is_text(column: Any) -> bool:
    return bool(pa.types.is_string(column.type))


def merge(verdicts: Iterable[Verdict]) -> Verdict:
    merged: Verdict = {}
    for verdict in verdicts:
        for reading, obstacle in verdict.items():
            merged[reading] = merged.get(reading) or obstacle
    return merged


def try_dates(column: Any, given: str | None) -> Verdict:
    cells = pc.unique(column).to_pandas()
    if cells.empty:
        return {}
    verdict: Verdict = {}
    for form in [given] if given else _DATE_FORMATS:
        # Most forms fail on the first cell, which saves trying the rest.
        unread = _unread(cells[:1], form) or _unread(cells, form)
        verdict[form] = unread[0] if unread else None
    return verdict


def _unread(cells: Any, form: str) -> list[str]:
    is_read = cells.str.fullmatch(r"-?\d{1,18}(\.0*)?") if form == STEPS else _dates(cells, form)[0].notna()
    return list(cells[~is_read][:1])


def choose_date_format(name: str, verdict: Verdict) -> str:
    fitting = [form for form, obstacle in verdict.items() if obstacle is None]
    if not fitting:
        # Nearly every form fails on the first cell. One that got further has found the odd one out.
        obstacles = list(verdict.values())
        cell = min(obstacles, key=obstacles.count)
        raise DataError(
            f"The column {name!r} has {cell!r}, which cannot be read as a time along with the others. Correct it, "
            f"or give the pattern, such as {option('date_format', '%d/%m/%Y')}."
        )
    rivals = [form for form in fitting if form.startswith(("%d/%m", "%m/%d", "%d-%m", "%m-%d"))]
    if len(rivals) > 1:
        raise DataError(
            f"The dates in the column {name!r} can be read with the day first or with the month first. "
            f"Pass {' or '.join(option('date_format', form) for form in rivals)}."
        )
    return fitting[0]


def read_times(column: Any, form: str) -> tuple[Any, Any]:
    """Whole numbers or microseconds as a clock on the wall shows them, and how far those clocks are ahead of UTC."""
    if form == STEPS:
        return pc.cast(pc.replace_substring_regex(column, r"\.0*$", ""), pa.int64()).to_numpy(), None
    distinct = pc.unique(column)
    times, offsets = _dates(distinct.to_pandas(), form)
    rows = pc.index_in(column, distinct).to_numpy()
    return times.to_numpy("datetime64[us]").view(np.int64)[rows], None if offsets is None else offsets[rows]


def _dates(cells: Any, form: str) -> tuple[Any, Any]:
    offsets = None
    if form == ISO or form.endswith("%z"):
        parts = cells.str.extract(_OFFSET)
        if (has_offset := parts[0].notna()).any():
            minutes = parts[2].fillna("0").astype(int) * 60 + parts[3].fillna("0").astype(int)
            offsets = (minutes.where(parts[1] != "-", -minutes) * 60 * 10**6).to_numpy(np.int64)
            cells, form = parts[0].where(has_offset), form.removesuffix("%z").rstrip()
    if form == ISO:  # pandas takes "2024.5" and "today" for that too
        cells = cells.where(cells.str.match(r"\d{4}-\d", na=False))
    try:
        return pd.to_datetime(cells, format=form, errors="coerce"), offsets
    except (ValueError, re.error) as error:
        raise DataError(f"The date_format {form!r} is not a pattern for strptime: {error}") from None


def try_numbers(name: str, column: Any) -> Verdict:
    cells = pc.unique(_without_missing(column)).drop_null()
    patterns = {mark: _NUMBER.format(mark=re.escape(mark), group=group) for mark, group in _GROUPING.items()}
    verdict: Verdict = {}
    for reading, pattern in (patterns | {_PLAIN: "^[^.,]*$"}).items():
        unread = cells.filter(pc.invert(pc.match_substring_regex(cells, pattern)))
        verdict[reading] = f"{unread[0].as_py()!r} in the column {name!r}" if len(unread) else None
    return verdict


def choose_decimal(verdict: Verdict, given: str | None, usual: str | None) -> str | None:
    """None if no cell shows which it is. `usual` is the mark that settles a doubt, if one does."""
    marks = [given] if given else list(_GROUPING)
    fitting = [mark for mark in marks if verdict.get(mark) is None]
    if not fitting:
        obstacles = list(dict.fromkeys(str(verdict[mark]) for mark in marks))
        raise DataError(
            f"Cannot read {' or '.join(obstacles)} as a number, with one decimal mark for the whole table. "
            "Write numbers without units, and leave the cell of an unknown one empty."
        )
    if len(fitting) == 1:
        return fitting[0]
    if (doubtful := verdict.get(_PLAIN)) is None:
        return None
    if usual is not None and doubtful.split("'")[1].count(usual):
        return usual
    raise DataError(
        f"The mark in {doubtful} may stand before decimals or between thousands. Say which one is the decimal mark: "
        f"pass {option('decimal', '.')} or {option('decimal', ',')}."
    )


def read_numbers(column: Any, decimal: str | None) -> Any:
    cells = pc.replace_substring_regex(_without_missing(column), _GROUPING[decimal or "."], "")
    return pc.cast(pc.replace_substring(cells, ",", "."), pa.float64())


def _without_missing(column: Any) -> Any:
    return pc.if_else(pc.is_in(pc.utf8_lower(column), _MISSING), None, column)
