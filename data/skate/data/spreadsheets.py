"""Tools for tables as people save them, for programs that take the cells as text and decide the types themselves."""

from __future__ import annotations

from typing import Any

from skate.data._files.csv import CSV
from skate.data._files.excel import Excel
from skate.data._files.excel_writing import write_excel
from skate.data._files.json import JSON
from skate.data._files.listing import extension_of, list_files
from skate.data._files.numbers import NumberStyle, read_numbers
from skate.data._files.parquet import Parquet
from skate.data._files.reading import Read
from skate.data._files.totals import TOTAL_WORDS
from skate.data.dataset import Dataset

__all__ = ["TOTAL_WORDS", "NumberStyle", "file_format", "read_numbers", "usual_decimal_mark", "write_excel"]

_FORMATS = {extension: kind.__name__.lower() for kind in (CSV, Excel, JSON, Parquet) for extension in kind.extensions}


def file_format(path: Any) -> str:
    """Whether a file, folder or glob holds "parquet", "csv", "excel" or "json", by its files' names.

    A file whose name does not tell is Parquet if it begins as Parquet does, and otherwise CSV. Raises ValueError if a
    folder holds several formats.
    """
    files = list_files(path, None, list(_FORMATS), None, False, "detect")
    found = {_FORMATS[extension] for file in files if (extension := extension_of(file.path)) in _FORMATS}
    found = found - {"json"} or found  # beside tables, such a file describes them
    if len(found) > 1:
        raise ValueError(f"{path} holds files of several formats, {sorted(found)}. Name one, as in {path}/*.csv.")
    if found:
        return found.pop()
    with files[0].stream() as stream:
        return "parquet" if stream.read(4) == b"PAR1" else "csv"


def usual_decimal_mark(dataset: Dataset) -> str | None:
    """What the point in 1.200 is if no other cell tells: "." unless the dataset is CSV that commas do not divide."""
    source = dataset._plan.source
    return source.format.usual_mark if isinstance(source, Read) and isinstance(source.format, CSV) else "."
