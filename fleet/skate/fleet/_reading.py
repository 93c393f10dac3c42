"""Reads a long table as series, in tasks. All that is wrong with a table is found here, before any model is fitted."""

from __future__ import annotations

import contextlib
import functools
import operator
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skate import data
from skate.exceptions import RayTaskError
from skate.fleet import _rows as rows
from skate.fleet import _totals as totals
from skate.fleet._calendar import Spacing, check_far_times, distances, find_grid, thinned
from skate.fleet._dates import ORDER, STEPS, in_order
from skate.fleet._ending import Ending, ending_of, find_end
from skate.fleet._errors import DataError, option
from skate.fleet._grid import Grid, months
from skate.fleet._series import Series, check_gaps, to_series
from skate.fleet._settings import OUTPUT_COLUMNS, Layout, Settings
from skate.fleet._sources import Source, long_table

_BUCKETS = 32
_ROWS_IN_A_BUCKET = 500_000


@dataclass(frozen=True)
class Table:
    layout: Layout
    id_types: tuple[str, ...]
    grid: Grid
    spacing: Spacing
    ending: Ending
    is_dated: bool
    """Whether its times are dates or years, and so mean the same in every series."""
    buckets: data.Dataset
    """Each row holds an ordered table of whole series, and what it shows of the calendar."""

    def series(self, settings: Settings) -> tuple[Counter[str], Iterator[Series]]:
        """How many series, steps and gaps of each kind there are, and the series."""
        left_out = Counter[str]()
        end = find_end(self.ending, self.spacing, settings, left_out) if settings.method.ends == "table" else None

        def regular(batch: pa.Table) -> pa.Table:
            tables, counts = _tables(batch), Counter[str]()
            made = [to_series(one, settings, end, counts) for table in tables for one in rows.by_series(table)]
            columns = dict(zip(Series._fields, map(list, zip(*made, strict=True)), strict=True))
            return pa.table(columns | {"counts": [pickle.dumps(counts), *[None] * (len(made) - 1)]})

        with plain_errors():
            kept = self.buckets.map_batches(regular, batch_format="pyarrow", batch_size=1).materialize()
        counts = sum(_gathered(kept, "counts"), left_out)
        check_gaps(counts, settings)
        return counts, (Series(row["key"], row["start"], row["content"]) for row in kept.iter_rows())


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """A mistake in a table needs no task's traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, ValueError):
            raise DataError(_with_flags(error.cause)) from None
        raise
    except DataError:
        raise
    except ValueError as error:
        raise DataError(_with_flags(error)) from None


def _with_flags(error: Exception) -> str:
    """Data's errors spell its options only as Python does."""
    pattern = r'\b(encoding|delimiter|skip_rows|sheet)=(?:"([^"]+)"|(\d+)\b)(?! \(--)'
    return re.sub(pattern, lambda found: option(found[1], found[2] or int(found[3])), str(error))


def read_table(source: Source, wanted: Layout, freq: str | int | None, duplicates: str) -> Table:
    with plain_errors():
        dataset, layout = long_table(source, wanted)
        if taken := {*layout.ids, layout.time} & {*OUTPUT_COLUMNS}:
            raise DataError(f"Rename the column {taken.pop()!r}, since forecasts have a column of that name.")
        tidy = functools.partial(rows.tidy, layout=layout)
        blocks = _each(dataset, tidy).materialize()
        if not blocks.count():
            raise DataError("The table has a header, but no rows.")
        if is_numbered := layout.date_format == ORDER:
            blocks, layout = _numbered(blocks, layout.time), msgspec.structs.replace(layout, date_format=STEPS)
        surveys = _gathered(_each(blocks, lambda table: _pickled(survey=rows.survey(table, layout))), "survey")
        settled = rows.settle(layout, surveys, source.usual_decimal)
        are_dates = settled.date_format != STEPS
        count = max(min(_BUCKETS, blocks.count() // 10_000 + 1), blocks.count() // _ROWS_IN_A_BUCKET)
        parsed = _each(blocks, lambda table: _bucketed(rows.parse(table, settled), count))
        buckets = parsed.groupby("bucket").map_groups(_ordered, fn_args=[are_dates], batch_format="pyarrow")
        buckets = buckets.materialize()
        spacings, endings, labels = zip(*_gathered(buckets, "facts"), strict=True)
        spacing, ending = functools.reduce(operator.add, spacings), functools.reduce(operator.add, endings)
        if keys := totals.shortest(key for some in labels for key in some):
            summed = _each(buckets, lambda batch: _pickled(sums=[totals.sums(one, keys) for one in _tables(batch)]))
            totals.check_totals([part for parts in _gathered(summed, "sums") for part in parts], settled)
        if not ending.rows:
            raise DataError(f"The column {layout.target!r} has no values. Name another with {option('target')}.")
        check_far_times(spacing, settled)
        grid = find_grid(spacing, freq, getattr(surveys[0].time_type, "tz", None), duplicates != "error")
    is_dated = are_dates or is_numbered or bool(spacing.times[0] >= 1800 and spacing.times[-1] <= 2200)
    return Table(settled, surveys[0].id_types, grid, spacing, ending, is_dated, buckets)


def _numbered(blocks: data.Dataset, time: str) -> data.MaterializedDataset:
    """With 1, 2, 3 and so on in place of the table's periods."""
    parts = _gathered(_each(blocks, lambda table: _pickled(times=pc.unique(table[time]))), "times")
    numbers = in_order(time, distinct := pc.unique(pa.chunked_array(parts)))

    def numbered(table: pa.Table) -> pa.Table:
        return table.drop_columns(time).append_column(time, numbers.take(pc.index_in(table[time], distinct)))

    return _each(blocks, numbered).materialize()


def _tables(batch: pa.Table) -> Iterator[pa.Table]:
    return (pickle.loads(content.as_buffer()) for content in batch["table"])


def _each(dataset: data.Dataset, function: Callable[[pa.Table], pa.Table]) -> data.Dataset:
    return dataset.map_batches(function, batch_format="pyarrow")


def _pickled(**values: object) -> pa.Table:
    return pa.table({name: pa.array([pickle.dumps(value)], pa.large_binary()) for name, value in values.items()})


def _gathered(dataset: data.Dataset, column: str) -> list[Any]:
    blocks = dataset.select_columns(column).iter_batches(batch_size=None, batch_format="pyarrow")
    return [pickle.loads(content) for block in blocks for content in block[column].drop_null().to_pylist()]


def _bucketed(parsed: pa.Table, count: int) -> pa.Table:
    """Series are handled a bucket at a time, since a call for each would cost more than a quick model does."""
    distinct = pc.unique(parsed["key"])
    buckets = (pd.util.hash_array(distinct.to_numpy(zero_copy_only=False)) % count).astype(np.int32)
    return parsed.append_column("bucket", pa.array(buckets).take(pc.index_in(parsed["key"], distinct)))


def _ordered(bucket: pa.Table, are_dates: bool) -> pa.Table:
    table = rows.ordered(bucket.drop_columns("bucket"))
    wall, offset, starts = table["wall"].to_numpy(), table["offset"].fill_null(0).to_numpy(), rows.starts(table)
    on_the_wall, has_offsets = distances(wall, starts), table["offset"].null_count < len(table)
    first, last = ((int(wall[at]), table["key"][int(at)].as_py()) for at in (wall.argmin(), wall.argmax()))
    spacing = Spacing(
        are_dates,
        wall=on_the_wall,
        utc=distances(wall - offset, starts) if offset.any() else on_the_wall,
        months=distances(months(wall), starts) if are_dates else Counter(),
        times=thinned(wall, are_dates),
        offsets=frozenset(pd.unique(offset).tolist() if has_offsets else ()),
        last_offsets=frozenset(pd.unique(offset[starts[1:] - 1]).tolist()),
        first_row=first,
        last_row=last,
    )
    labels = totals.labelled(table["key"].take(starts[:-1]))
    return _pickled(table=table, facts=(spacing, ending_of(table, wall, offset, starts, are_dates), labels))
