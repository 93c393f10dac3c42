"""Turns blocks of a long table into keys, times and numbers. Tasks do this for a fit, and the caller for a forecast."""

from __future__ import annotations

import functools
import itertools
import json
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from skate.data import spreadsheets
from skate.fleet import _dates as dates
from skate.fleet._errors import DataError, option
from skate.fleet._grid import Times
from skate.fleet._settings import SEPARATOR, Layout, normal_id
from skate.fleet.models import Values


class Survey(NamedTuple):
    """What one block shows of how its table is written."""

    times: dates.Evidence
    numbers: spreadsheets.NumberStyle
    id_types: tuple[str, ...]
    time_type: Any


class Rows(NamedTuple):
    """One series' rows, in order of time."""

    key: str
    wall: Times
    offset: Times
    values: Values
    """A column for each of the layout's numbers."""


def is_text(column: Any) -> bool:
    return bool(types.is_string(column.type))


def tidy(table: pa.Table, layout: Layout) -> pa.Table:
    """The layout's columns in plain types, with null for empty text, and without blank rows."""
    columns = {}
    for name in layout.columns:
        column = table[name]
        if types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if name == layout.time and (period := _period_of(table.field(name))):
            column = _first_days(column, period)
        elif str(column.type) in ("large_string", "string_view", "null"):
            column = column.cast(pa.string())
        if is_text(column):
            if name not in layout.ids:
                column = pc.utf8_trim_whitespace(column)
            elif layout.normalises_ids:
                distinct = pc.unique(column)
                normal = pa.array([text and normal_id(text) for text in distinct.to_pylist()], pa.string())
                column = column if normal.equals(distinct) else normal.take(pc.index_in(column, distinct))
            # With a plain None, pyarrow 17 corrupts a slice.
            column = pc.if_else(pc.equal(column, ""), pa.nulls(len(column), pa.string()), column)
        elif types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        columns[name] = column
    table = pa.table(columns)
    if all(column.null_count for column in table.columns):
        table = table.filter(np.any([column.is_valid().to_numpy() for column in table.columns], axis=0))
    for name in (*layout.ids, layout.time):
        if table[name].null_count:
            (row,) = table.filter(table[name].is_null())[:1].to_pylist()
            raise DataError(f"The row {row!r:.200} has no {name!r}. Fill it in, or remove the row.")
    return table


def _period_of(field: pa.Field) -> str | None:
    """The frequency of a column of pandas' periods. Arrow knows their type only where pandas has met one."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    facts = field.metadata or {}
    is_period = facts.get(b"ARROW:extension:name") == b"pandas.period"
    return json.loads(facts[b"ARROW:extension:metadata"])["freq"] if is_period else None


def _first_days(column: Any, freq: str) -> Any:
    ordinals = column.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
    return pa.chunked_array([pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=freq).to_timestamp())])


def survey(table: pa.Table, layout: Layout) -> Survey:
    times = table[layout.time]
    is_written = is_text(times) or types.is_integer(times.type) or types.is_floating(times.type)
    if not (is_written or types.is_timestamp(times.type) or types.is_date(times.type)):
        raise DataError(f"The time column {layout.time!r} holds {times.type}, and not dates or whole numbers.")
    styles = (_style(name, table[name]) for name in layout.numbers if is_text(table[name]))
    return Survey(
        dates.try_forms(times, layout.date_format) if is_written else dates.merge([]),
        functools.reduce(operator.or_, styles, spreadsheets.NumberStyle()),
        tuple(str(table[name].type) for name in layout.ids),
        times.type,
    )


def _style(name: str, column: Any) -> spreadsheets.NumberStyle:
    style = spreadsheets.NumberStyle.of(name, column)
    if not style.fitting_marks() and pc.any(pc.match_substring_regex(column, r"^\p{Pd}+$")).as_py():
        raise DataError(
            f"The column {name!r} has a dash for a number, which may mean 0 or an unknown value. Write 0 in those "
            "cells, or leave them empty."
        )
    return style


def settle(layout: Layout, surveys: Iterable[Survey], usual_decimal: str | None) -> Layout:
    """The layout with the one way of writing dates and numbers that suits every block."""
    times, numbers, *_ = zip(*surveys, strict=True)
    evidence, style = dates.merge(times), functools.reduce(operator.or_, numbers)
    return msgspec.structs.replace(
        layout,
        date_format=dates.choose_form(layout.time, evidence) if evidence.obstacles else None,
        decimal=style.decimal_mark(layout.decimal, usual_decimal, option=functools.partial(option, "decimal")),
    )


def parse(table: pa.Table, layout: Layout) -> pa.Table:
    """The columns key, wall and offset, and then the numbers. An offset is null where the table gives none."""
    wall, offset = _times(table[layout.time], layout)
    return pa.table(
        {
            "key": keys(table, layout),
            "wall": wall,
            "offset": pa.nulls(len(table), pa.int64()) if offset is None else offset,
            **{f"number {at}": _numbers(name, table[name], layout) for at, name in enumerate(layout.numbers)},
        }
    )


def keys(table: pa.Table, layout: Layout) -> Any:
    texts = []
    for name in layout.ids:
        kind = table[name].type
        if not (is_text(table[name]) or types.is_primitive(kind)) or types.is_timestamp(kind):
            raise DataError(f"The id column {name!r} holds {kind}. Make it text, or numbers.")
        texts.append(table[name].cast(pa.string()))
        if len(layout.ids) > 1 and pc.any(pc.match_substring(texts[-1], SEPARATOR)).as_py():
            raise DataError(f"An id in the column {name!r} has the control character {SEPARATOR!r}. Remove it.")
    return pc.binary_join_element_wise(*texts, SEPARATOR)


def _times(column: Any, layout: Layout) -> tuple[Times, Times | None]:
    if layout.date_format:
        return dates.read_times(column, layout.date_format)
    zone = getattr(column.type, "tz", None)
    utc = column.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).to_numpy()
    if zone is None:
        return utc, None
    wall = pd.DatetimeIndex(utc.astype("datetime64[us]"), tz="UTC").tz_convert(zone).tz_localize(None).asi8
    return wall, wall - utc


def _numbers(name: str, column: Any, layout: Layout) -> Any:
    if is_text(column):
        column = spreadsheets.read_numbers(column, layout.decimal)
    elif types.is_temporal(column.type) or not (types.is_primitive(column.type) or types.is_decimal(column.type)):
        raise DataError(f"The column {name!r} holds {column.type}, and not numbers.")
    numbers = column.cast(pa.float64(), safe=False)
    if pc.any(pc.is_inf(numbers)).as_py():
        raise DataError(f"The column {name!r} has an infinite value. Leave the cell of an unknown one empty.")
    return numbers


def ordered(parsed: pa.Table) -> pa.Table:
    """Rows with one time are ordered too, so that their sum does not depend on the table's order."""
    utc = pc.subtract(parsed["wall"], parsed["offset"].fill_null(0))
    keyed = parsed.add_column(1, "utc", utc)
    is_later = pc.and_(pc.equal(parsed["key"][1:], parsed["key"][:-1]), pc.greater(utc[1:], utc[:-1]))
    if pc.all(pc.or_(is_later, pc.greater(parsed["key"][1:], parsed["key"][:-1]))).as_py():
        return parsed.take(np.arange(len(parsed)))  # a copy, since a slice would be pickled with all of its source
    return parsed.take(pc.sort_indices(keyed, [(name, "ascending") for name in keyed.column_names]))


def starts(table: pa.Table) -> Times:
    """Where each series of an ordered table begins, and where the last one ends."""
    is_new = pc.not_equal(table["key"][1:], table["key"][:-1]).to_numpy()
    return np.concatenate([[0], np.flatnonzero(is_new) + 1, [len(table)]])


def by_series(table: pa.Table) -> Iterator[Rows]:
    """The table is ordered."""
    bounds, wall, offset = starts(table), table["wall"].to_numpy(), table["offset"].fill_null(0).to_numpy()
    values = np.empty((len(table), table.num_columns - 3))
    for at, column in enumerate(table.columns[3:]):
        values[:, at] = column.to_numpy()
    spans = itertools.starmap(slice, itertools.pairwise(bounds.tolist()))
    for key, span in zip(table["key"].take(bounds[:-1]).to_pylist(), spans, strict=True):
        yield Rows(key, wall[span], offset[span], values[span])
