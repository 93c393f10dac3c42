"""Writes one table as an Excel workbook, with openpyxl."""

from __future__ import annotations

import datetime
import decimal
import io
import math
import os
import uuid
from typing import Any

import pyarrow as pa

from skate._common.packages import require
from skate.data import _batches as batches
from skate.data import _columns as columns
from skate.data._files.encoders import check_flat
from skate.data._files.storage import locate

CREATOR = "skate.data"
MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS, _MOST_DIGITS = 2**20 - 1, 2**14, 2**15 - 1, 15


def write_excel(table: Any, path: Any, *, sheet: str = "Sheet1", filesystem: Any = None) -> None:
    """Write a DataFrame or an Arrow table as an .xlsx file with one sheet, in place of any file of that name.

    Text stays text, even `=1+1`. What Excel would change is written as text too: integers of more than 15 digits,
    infinities, times with a zone, and dates before 1900. Raises ValueError if the table does not fit a sheet.
    """
    table, (storage, target) = batches.from_batch(table), locate(path, filesystem)
    if not target.lower().endswith(".xlsx"):
        raise ValueError(f"A workbook is one file, whose name must end in .xlsx, not {target}.")
    if len(table) > MOST_ROWS or table.num_columns > _MOST_COLUMNS:
        raise ValueError(
            f"A sheet holds at most {MOST_ROWS:,} rows and {_MOST_COLUMNS:,} columns. Write CSV or Parquet."
        )
    check_flat("A sheet", table)
    content, files, (folder, name) = _workbook(table, sheet), storage.files, os.path.split(target)
    draft = target if storage.is_object_store else f"{folder}/.{uuid.uuid4().hex}-{name}"
    if not storage.is_object_store:
        files.create_dir(folder)
    with files.open_output_stream(draft, compression=None) as file:
        file.write(content)
    if draft != target:
        files.move(draft, target)


def _workbook(table: pa.Table, title: str) -> bytes:
    cells = require("openpyxl.cell.cell", "data")
    every = [[name, *map(_storable, columns.to_values(table[name]))] for name in table.column_names]
    for values in every:
        for text in (value for value in values if isinstance(value, str)):
            if len(text) > _MOST_CHARACTERS or cells.ILLEGAL_CHARACTERS_RE.search(text):
                raise ValueError(
                    f"A sheet cannot hold {text!r:.60} in the column {values[0]!r}: a cell has at most "
                    f"{_MOST_CHARACTERS:,} characters, and no control characters. Write CSV or Parquet."
                )
    book = require("openpyxl").Workbook(write_only=True)
    book.properties.creator = CREATOR
    sheet = book.create_sheet(title)

    def as_text(text: str) -> Any:
        cell = cells.WriteOnlyCell(sheet, text)
        cell.data_type, cell.number_format = "s", "@"
        return cell

    def as_number(number: float) -> Any:
        """openpyxl itself would keep 16 digits, and a float needs 17."""
        cell = cells.WriteOnlyCell(sheet, repr(number))
        cell.data_type = "n"
        return cell

    makers: dict[type, Any] = {str: as_text, float: as_number}
    for row in zip(*every, strict=True):
        sheet.append([makers[type(value)](value) if type(value) in makers else value for value in row])
    book.save(content := io.BytesIO())
    return content.getvalue()


def _storable(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, int | decimal.Decimal):
        return str(value) if len(decimal.Decimal(value).as_tuple().digits) > _MOST_DIGITS else value
    if isinstance(value, datetime.date) and (value.year < 1900 or getattr(value, "tzinfo", None)):
        return value.isoformat()
    if isinstance(value, bytes):
        raise TypeError(f"A sheet cannot hold bytes, such as {value!r:.60}. Decode them first.")
    return value
