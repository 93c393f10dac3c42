"""Opens what a user gives as a table, and finds its columns."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
import pyarrow as pa

from skate import data
from skate._common.text import hint
from skate.fleet._errors import DataError, option
from skate.fleet._settings import Layout

_PARQUET = (".parquet", ".pq")
_SPREADSHEETS = (".ods", ".xls", ".xlsx")


@dataclass(frozen=True)
class Source:
    dataset: data.Dataset
    is_csv: bool = False
    usual_decimal: str | None = "."
    """What the mark in 1.234 is, if no other cell tells. Where commas do not divide the columns, it may be either."""


def open_table(given: Any, encoding: str, delimiter: str | None, skip_rows: int) -> Source:
    if isinstance(given, data.Dataset):
        return Source(given)
    if isinstance(given, pd.DataFrame | pa.Table):
        return Source(data.from_pandas(given) if isinstance(given, pd.DataFrame) else data.from_arrow(given))
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"A table is a DataFrame, a Dataset or a path, not a {type(given).__name__}.")
    path = os.fspath(given)
    name = path.partition("?")[0].rstrip("/").lower() if "://" in path else path.lower()
    if name.endswith(_SPREADSHEETS):
        raise DataError(f"{path} is a spreadsheet. Save it as CSV.")
    is_parquet = name.endswith(_PARQUET) or any(one.suffix in _PARQUET for one in Path(path).rglob("*"))
    location = path if "://" in path else f"local://{path}"  # since other nodes may not see this disk
    if is_parquet:
        return Source(data.read_parquet(location))
    dataset = data.read_csv(location, column_types=str, encoding=encoding, delimiter=delimiter, skip_rows=skip_rows)
    lines = data.read_text(location if "://" in path else f"local://{dataset.input_files()[0]}", encoding=encoding)
    has_commas = not any(re.search(r"[;\t|]", row["text"]) for row in lines.take(skip_rows + 1)[-1:])
    return Source(dataset, True, "." if has_commas else None)


def as_in_table(layout: Layout, columns: Sequence[str]) -> Layout:
    """The layout with the table's own spelling of each name, which may differ in case and in the spaces around it."""

    def find(name: str, role: str) -> str:
        alike = [one for one in columns if one.strip().casefold() == name.strip().casefold()]
        if name in columns or len(alike) == 1:
            return name if name in columns else alike[0]
        if alike:
            raise DataError(f"The table has the columns {alike}, and {name!r} may mean either. Spell it exactly.")
        raise DataError(
            f"The table has no column {name!r}, but has {list(columns)!r:.300}.{hint(name, columns)} "
            f"To fit a fleet, name it with {option(role)}. "
            f"If a title stands above the header, pass {option('skip_rows', 1)}."
        )

    found = msgspec.structs.replace(
        layout,
        ids=tuple(find(name, "id") for name in layout.ids),
        time=find(layout.time, "time"),
        target=layout.target and find(layout.target, "target"),
        regressors=tuple(find(name, "regressors") for name in layout.regressors),
    )
    if len(set(found.columns)) < len(found.columns):
        raise ValueError(f"The id, time, target and regressors must all differ, but they are {list(found.columns)}.")
    return found
