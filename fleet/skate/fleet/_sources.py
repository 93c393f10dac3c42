"""Opens what a user gives as a table, and finds its columns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pandas as pd
import pyarrow as pa

from skate import data
from skate._common.text import hint
from skate.data import spreadsheets
from skate.exceptions import RayTaskError
from skate.fleet import _wide as wide
from skate.fleet._errors import DataError, option
from skate.fleet._settings import Layout


@dataclass(frozen=True)
class FileOptions:
    encoding: str | None = None
    delimiter: str | None = None
    skip_rows: int | None = None
    sheet: str | int | None = None
    earlier_encoding: str | None = None
    """That of an earlier file. This one has it only if it is not UTF-8, which other text is not by chance."""


@dataclass(frozen=True)
class Source:
    dataset: data.Dataset
    usual_decimal: str | None = "."
    """What the mark in 1.234 is, if no other cell tells. Where commas do not divide the columns, it may be either."""


def open_table(given: Any, options: FileOptions) -> Source:
    if isinstance(given, data.Dataset):
        return Source(given)
    if isinstance(given, pd.DataFrame):
        return Source(data.from_pandas(given.rename(columns=str)))  # a wide one's labels may be dates
    if isinstance(given, pa.Table):
        return Source(data.from_arrow(given))
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"A table is a DataFrame, a Dataset or a path, not a {type(given).__name__}.")
    path = os.fspath(given)
    location = path if "://" in path else f"local://{path}"  # since other nodes may not see this disk
    as_text: dict[str, Any] = {"column_types": str, "skip_rows": options.skip_rows or None}
    match spreadsheets.file_format(location):
        case "parquet":
            return Source(data.read_parquet(location))
        case "json":
            return Source(data.read_json(location))
        case "excel":
            return Source(data.read_excel(location, sheet=options.sheet, **as_text), None)  # a cell may be text
    as_text["delimiter"] = options.delimiter
    encoding = options.encoding or "utf-8"
    if options.earlier_encoding and not options.encoding:
        try:
            data.read_csv(location, **as_text).materialize()
        except (ValueError, RayTaskError):
            encoding = options.earlier_encoding
    dataset = data.read_csv(location, encoding=encoding, **as_text)
    return Source(dataset, spreadsheets.usual_decimal_mark(dataset))


def long_table(source: Source, wanted: Layout) -> tuple[data.Dataset, Layout]:
    """The layout's columns, with a row for each series and time, and the layout as the table spells it."""
    if not (columns := source.dataset.columns()):
        raise DataError("The table is empty.")
    if wanted.target and not find_column(wanted.time, columns) and not find_column(wanted.target, columns):
        others = [name for name in columns if not any(find_column(one, [name]) for one in wanted.ids)]
        if periods := wide.period_columns(others, wanted.date_format):
            if wanted.regressors:
                raise DataError("A table with a column for each period cannot hold regressors. Give it a time column.")
            layout = as_in_table(wanted, [*columns, wanted.time, wanted.target])
            chosen = source.dataset.select_columns([*layout.ids, *periods])
            return chosen.map_batches(wide.melted, fn_args=[layout], batch_format="pyarrow"), layout
    layout = as_in_table(wanted, columns)
    return source.dataset.select_columns(layout.columns), layout


def find_column(name: str, columns: Sequence[str]) -> str | None:
    """The table's own spelling of a name, which may differ in case and in the spaces around it."""
    alike = [name] if name in columns else [one for one in columns if one.strip().casefold() == name.strip().casefold()]
    if len(alike) > 1:
        raise DataError(f"The table has the columns {alike}, and {name!r} may mean either. Spell it exactly.")
    return alike[0] if alike else None


def as_in_table(layout: Layout, columns: Sequence[str]) -> Layout:
    """The layout with the table's own spelling of each name."""

    def find(name: str, role: str) -> str:
        if found := find_column(name, columns):
            return found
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
