"""Converts tables to and from what users' functions see: rows, and batches in three formats."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyarrow import types

from skate._common.checks import check_choice
from skate.data import _columns as columns
from skate.data._tables import EMPTY

Row = dict[str, Any]


def check_format(batch_format: str | None) -> None:
    check_choice("batch_format", batch_format, ("default", "numpy", "pandas", "pyarrow", None))


def to_rows(table: pa.Table) -> list[Row]:
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(columns.to_values, table.columns), strict=True)]


def from_rows(rows: Sequence[Any], before: pa.Table = EMPTY) -> pa.Table:
    for kind in set(map(type, rows)):
        if not issubclass(kind, Mapping):
            found = next(row for row in rows if type(row) is kind)
            raise ValueError(f'A row must be a dict, not {found!r:.80}. Wrap the value, as in {{"item": value}}.')
    names = dict.fromkeys(name for row in rows for name in row)
    if rows and not names:
        raise ValueError("A row must have at least one column, but these are empty dicts.")
    return _from_mapping({name: [row.get(name) for row in rows] for name in names}, before)


def to_batch(table: pa.Table, batch_format: str | None, copy: bool = True) -> Any:
    if batch_format == "pandas":
        return _to_pandas(table)
    if batch_format in ("pyarrow", None):
        return table
    return {name: columns.to_numpy(data, copy) for name, data in zip(table.column_names, table.columns, strict=True)}


def _to_pandas(table: pa.Table) -> Any:
    import pandas as pd

    special = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if columns.needs_objects(column) and not columns.is_of_pandas(column.type):
            values = columns.to_values(column)
            if types.is_integer(column.type):
                special[name] = pd.array(values, "UInt64" if types.is_uint64(column.type) else "Int64")
            else:
                special[name] = pd.Series(columns.object_array(values), dtype=object)
    frame = table.drop_columns(list(special)).to_pandas(ignore_metadata=True, use_threads=False)
    # Arrow hands some arrays over as they are, and read-only.
    return pd.DataFrame({name: special[name] if name in special else frame[name] for name in table.column_names})


def is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def from_batch(batch: Any, before: pa.Table = EMPTY) -> pa.Table:
    """`before` is what the function that made the batch was given."""
    if isinstance(batch, pa.RecordBatch):
        return pa.Table.from_batches([batch])
    if isinstance(batch, pa.Table):
        return batch
    if is_frame(batch):
        if not batch.columns.is_unique:
            raise ValueError(f"The frame has two columns called {batch.columns[batch.columns.duplicated()][0]!r}.")
        # A named index, such as `groupby` leaves, is data. Row numbers are not.
        named = [name for name in batch.index.names if name is not None and name not in batch.columns]
        return _from_mapping(dict((batch.reset_index(named) if named else batch).items()), before)
    if isinstance(batch, Mapping):
        return _from_mapping(batch, before)
    raise ValueError(
        f"A batch must be a dict of arrays, a pandas DataFrame or an Arrow table, not {type(batch).__name__}. "
        'Give the values a column, as in {"results": values}.'
    )


def _from_mapping(batch: Mapping[Any, Any], before: pa.Table) -> pa.Table:
    had = dict(zip(before.column_names, before.columns, strict=True))
    made = {}
    for name, values in batch.items():
        try:
            made[str(name)] = columns.from_any(values, had.get(name))
        except ValueError as error:
            raise ValueError(f"Cannot store the column {name!r}: {error}.") from error
    if len({len(column) for column in made.values()}) > 1:
        lengths = {name: len(column) for name, column in made.items()}
        raise ValueError(f"The columns of a batch must be equally long, but their lengths are {lengths}.")
    return pa.Table.from_arrays(list(made.values()), names=list(made))
