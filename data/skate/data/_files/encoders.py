"""Writes one table to one open file, in each format.

Each function returns whether the file is exact: whether all that is quoted in it is text, and nothing is decoration.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import inspect
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv, types

from skate.data import _batches as batches
from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._extensions import holds_objects

CSV_OPTIONS: tuple[str, ...] = ("delimiter", "include_header", "write_options")
PARQUET_OPTIONS = [*inspect.signature(pq.write_table).parameters][2:-1]
PARQUET_OPTIONS.remove("filesystem")

_ROWS_AT_ONCE = 2**14
_SAMPLE_ROWS = 2**11


def write_parquet(options: Mapping[str, Any], table: pa.Table, file: Any) -> bool:
    for one in table.schema:
        if holds_objects(one.type):
            raise TypeError(
                f"Cannot write the column {one.name!r}, which holds Python objects or values of mixed types. Give it "
                "one plain type first, or drop it."
            )
    pq.write_table(table, file, **{"use_dictionary": _repetitive_columns(table), **options})
    return False  # it holds its own types


def _repetitive_columns(table: pa.Table) -> list[str] | bool:
    """Arrow would build a dictionary for every column, and give it up only when it is full."""
    if len(table) < 8 * _SAMPLE_ROWS or any(
        kind.num_fields or isinstance(kind, pa.BaseExtensionType) for kind in table.schema.types
    ):
        return True
    sample = table.slice(0, _SAMPLE_ROWS)
    is_plain = {one.name for one in table.schema if columns.is_number(one.type) and not types.is_float16(one.type)}
    return [name for name in table.column_names if name not in is_plain or len(pc.unique(sample[name])) < _SAMPLE_ROWS]


def check_flat(holder: str, table: pa.Table) -> None:
    for one in table.schema:
        if types.is_nested(one.type) or isinstance(one.type, pa.BaseExtensionType):
            raise TypeError(f"{holder} cannot hold the column {one.name!r}, which is {one.type}. Use write_parquet().")


def write_csv(options: Mapping[str, Any], table: pa.Table, file: Any) -> bool:
    check_flat("CSV", table)
    csv.write_csv(table, file, options.get("write_options") or csv.WriteOptions(**options))
    return not options.get("write_options")


def write_json(table: pa.Table, file: Any) -> bool:
    """Floats keep every digit, and NaN becomes null."""
    encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_for_json).encode

    def line(row: dict[str, Any]) -> str:
        try:
            return encode(row)
        except ValueError:
            return _with_nan(_without_nan(row))

    for name in table.column_names:
        table = tables.with_column(table, name, columns.nan_as_null(table[name]))
    for start in range(0, len(table), _ROWS_AT_ONCE):
        file.write(("\n".join(map(line, batches.to_rows(table.slice(start, _ROWS_AT_ONCE)))) + "\n").encode())
    return not any(map(_holds_times, table.schema.types))


def _holds_times(kind: pa.DataType) -> bool:
    inner = (kind.field(at).type for at in range(kind.num_fields))
    return bool(types.is_date(kind) or types.is_timestamp(kind) or any(map(_holds_times, inner)))


def _with_nan(value: Any) -> str:
    """JSON has no infinity, and null would hide it. Most readers take this spelling."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_for_json)


def _without_nan(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_nan(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and math.isnan(value) else value


def _for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal):
        return str(value)
    raise TypeError(f"JSON cannot hold {value!r:.80}. Convert it to a plain value first.")
