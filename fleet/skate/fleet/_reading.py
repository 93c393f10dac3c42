"""Reads a long table as series, in tasks. All that is wrong with a table is found here, before any model is fitted."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from skate import data
from skate.exceptions import RayTaskError
from skate.fleet import _rows as rows
from skate.fleet._errors import DataError
from skate.fleet._grid import Grid, Spacing, find_grid
from skate.fleet._series import Series, to_series
from skate.fleet._settings import OUTPUT_COLUMNS, Layout, Settings
from skate.fleet._sources import Source, as_in_table

_BUCKETS = 32
_ROWS_IN_A_BUCKET = 500_000


@dataclass(frozen=True)
class Table:
    layout: Layout
    id_types: tuple[str, ...]
    grid: Grid
    buckets: data.Dataset
    """Each row holds an ordered table of whole series, and its spacing."""

    def series(self, settings: Settings) -> tuple[int, Iterator[Series]]:
        def regular(batch: pa.Table) -> pa.Table:
            tables = (pickle.loads(content.as_buffer()) for content in batch["table"])
            made = [to_series(one, settings) for table in tables for one in rows.by_series(table)]
            return pa.table(dict(zip(Series._fields, map(list, zip(*made, strict=True)), strict=True)))

        with plain_errors():
            kept = self.buckets.map_batches(regular, batch_format="pyarrow", batch_size=1).materialize()
        return kept.count(), (Series(**row) for row in kept.iter_rows())


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """A mistake in a table needs no task's traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, ValueError):
            raise DataError(str(error.cause)) from None
        raise
    except DataError:
        raise
    except ValueError as error:
        raise DataError(str(error)) from None


def read_table(source: Source, wanted: Layout, freq: str | int | None) -> Table:
    with plain_errors():
        if not (columns := source.dataset.columns()):
            raise DataError("The table is empty.")
        layout = as_in_table(wanted, columns)
        if taken := {*layout.ids, layout.time} & {*OUTPUT_COLUMNS}:
            raise DataError(f"Rename the column {taken.pop()!r}, since forecasts have a column of that name.")
        tidy = functools.partial(rows.tidy, layout=layout, trims_ids=source.is_csv)
        blocks = _each(source.dataset.select_columns(layout.columns), tidy).materialize()
        if not blocks.count():
            raise DataError("The table has a header, but no rows.")
        surveys = _gathered(_each(blocks, lambda table: _pickled(survey=rows.survey(table, layout))), "survey")
        settled = rows.settle(layout, surveys, source.usual_decimal)
        are_dates = rows.has_dates(settled, surveys[0].time_type)
        count = max(min(_BUCKETS, blocks.count() // 10_000 + 1), blocks.count() // _ROWS_IN_A_BUCKET)
        parsed = _each(blocks, lambda table: _bucketed(rows.parse(table, settled), count))
        buckets = parsed.groupby("bucket").map_groups(_ordered, fn_args=[are_dates], batch_format="pyarrow")
        buckets = buckets.materialize()
        spacing, *others = _gathered(buckets, "spacing")
        for other in others:
            spacing.add(other)
        grid = find_grid(spacing, freq, are_dates, getattr(surveys[0].time_type, "tz", None))
    return Table(settled, surveys[0].id_types, grid, buckets)


def _each(dataset: data.Dataset, function: Callable[[pa.Table], pa.Table]) -> data.Dataset:
    return dataset.map_batches(function, batch_format="pyarrow")


def _pickled(**values: object) -> pa.Table:
    return pa.table({name: pa.array([pickle.dumps(value)], pa.large_binary()) for name, value in values.items()})


def _gathered(dataset: data.Dataset, column: str) -> list[Any]:
    return [pickle.loads(row[column]) for row in dataset.select_columns(column).iter_rows()]


def _bucketed(parsed: pa.Table, count: int) -> pa.Table:
    """Series are handled a bucket at a time, since a call for each would cost more than a quick model does."""
    distinct = pc.unique(parsed["key"])
    buckets = (pd.util.hash_array(distinct.to_numpy(zero_copy_only=False)) % count).astype(np.int32)
    return parsed.append_column("bucket", pa.array(buckets).take(pc.index_in(parsed["key"], distinct)))


def _ordered(bucket: pa.Table, are_dates: bool) -> pa.Table:
    table = rows.ordered(bucket.drop_columns("bucket"))
    offset = table["offset"].fill_null(0).to_numpy()
    spacing = Spacing.of(table["wall"].to_numpy(), offset, rows.starts(table), are_dates)
    spacing.has_offsets = table["offset"].null_count < len(table)
    return _pickled(table=table, spacing=spacing)
