"""Turns a wide table, which has a row for each series and a column for each period, into a long one."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skate.data.spreadsheets import TOTAL_WORDS
from skate.fleet import _dates as dates
from skate.fleet._settings import Layout


def period_columns(names: Sequence[str], date_format: str | None) -> list[str]:
    """The columns that are named for periods, if there are several.

    They are those with a digit, from the first time on. So a mistyped one is refused later, and not passed over.
    One such as "Total 2021" is no period.
    """
    date_format = None if date_format == dates.ORDER else date_format
    names = [name for name in names if not re.search(rf"(?i)\b({TOTAL_WORDS})\b", name)]

    def is_no_time(name: str) -> bool:
        return all(dates.try_forms(pa.array([name.strip()]), date_format).obstacles.values())

    periods = list(itertools.dropwhile(is_no_time, (name for name in names if re.search(r"\d", name))))
    return periods if len(periods) > 1 else []


def melted(table: pa.Table, layout: Layout) -> pa.Table:
    """The table has the ids and then the periods. An empty cell is an absent row, as it is in a pivot table."""
    ids, periods = table.select(layout.ids), table.drop_columns(list(layout.ids))
    is_text = any(pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in periods.schema.types)
    kind = pa.string() if is_text else pa.float64()
    cells = pa.chunked_array([part for column in periods.columns for part in column.cast(kind).chunks], kind)
    is_empty = pc.equal(pc.utf8_trim_whitespace(cells), "") if is_text else pc.is_nan(cells)
    is_kept = ~is_empty.fill_null(True).to_numpy().reshape(periods.num_columns, len(table))
    columns, rows = np.nonzero(is_kept)
    long = ids.take(rows).append_column(layout.time, pa.array(periods.column_names).take(columns))
    return long.append_column(layout.target, cells.filter(is_kept.ravel()))
