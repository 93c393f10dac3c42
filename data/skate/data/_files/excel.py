"""Reads Excel workbooks with openpyxl. A cell keeps its own type, but amounts stored as text are numbers."""

from __future__ import annotations

import contextlib
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import types

from skate._common.packages import require
from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._columns import ARROW_ERRORS
from skate.data._files import header, totals
from skate.data._files.excel_writing import CREATOR
from skate.data._files.listing import BadFileError, File, extension_of
from skate.data._files.number_columns import find_numbers, misfit, without_nulls
from skate.data._files.reading import Format, Part, check_named, chosen_columns, unified
from skate.data._plan import Need

_OTHER_WORKBOOKS = ("xls", "xlsb", "ods")
_FORMULA, _MERGED = re.compile(rb"<(\w+:)?f[ >/]"), re.compile(rb"<(\w+:)?mergeCell ")


class _Text(str):
    """The value of a cell that is formatted as text, which is never taken for anything else."""


@dataclass(frozen=True)
class _Sheet(Part):
    table: pa.Table = None


@dataclass
class Excel(Format):
    sheet: str | int | None
    skip_rows: int | None
    column_names: Sequence[str]
    column_types: Mapping[str, pa.DataType]
    is_all_text: bool
    decimal_point: str | None
    null_values: list[str]
    keep_totals: bool | None
    extensions = ("xlsx", "xlsm", *_OTHER_WORKBOOKS)

    def survey(self, files: Sequence[File]) -> list[Part]:
        """Parsing takes so long that it is done once, and each part carries its rows."""
        found = [self._table(file) for file in files]
        schemas = {file.path: table.schema for file, table in zip(files, found, strict=True)}
        self.schema = unified(schemas, "column_types")
        check_named(files[0], self.column_types, self.schema.names)
        return [_Sheet(file, one.nbytes, len(one), table=one) for file, one in zip(files, found, strict=True)]

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        assert isinstance(part, _Sheet) and self.schema is not None
        if self.schema:
            yield tables.conform(part.table, pa.schema(map(self.schema.field, chosen_columns(self.schema, need))))

    def _table(self, file: File) -> pa.Table:
        rows = _read_sheet(file, self.sheet)[self.skip_rows :]
        if self.skip_rows is None and not self.column_names:
            first_rows = [[_spelled(value) or "" for value in row] for row in rows[: 2 * header.ROWS_CHECKED]]
            if not (title_rows := header.count_title_rows(first_rows)):
                header.check_no_title(file.path, first_rows)
            rows = rows[title_rows:]
        rows = [row for row in rows if any(value is not None for value in row)]
        if not rows:
            return tables.EMPTY
        if self._drops_last_row(file, rows if self.column_names else rows[1:]):
            rows.pop()
        every = list(itertools.zip_longest(*rows))
        every = list(itertools.dropwhile(lambda values: all(value is None for value in values), every))
        names = self.column_names or header.checked_names(file.path, [_spelled(values[0]) or "" for values in every])
        cells, width = {}, header.extent(names)
        for at, values in enumerate(every):
            body = values if self.column_names else values[1:]
            is_empty = all(value is None for value in body)
            if at >= width and not is_empty:
                raise header.unnamed_column(file.path, at)
            if at < width and (names[at] or not is_empty):
                cells[names[at]] = body
        return pa.table(self._typed(file.path, cells))

    def _drops_last_row(self, file: File, rows: Sequence[Sequence[Any]]) -> bool:
        last = [_spelled(value) or "" for value in rows[-1]] if rows else []
        if self.keep_totals or (place := totals.label_place(last)) is None:
            return False
        if self.keep_totals is None and isinstance(rows[-1][place], _Text) and _is_own(file):
            return False
        texts = [pa.array(map(_spelled, values), pa.string()) for values in itertools.zip_longest(*rows)]
        return totals.drops_last_row(file.path, last, [pa.table(texts, [""] * len(texts))], self.keep_totals)

    def _typed(self, path: str, cells: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        kinds = (dict.fromkeys(cells, pa.string()) if self.is_all_text else {}) | dict(self.column_types)
        given = {name: kind for name, kind in kinds.items() if columns.is_number(kind)}
        texts = {}
        for name, values in cells.items():
            found = set(map(type, values)) - {type(None)}
            is_open = name not in kinds and (found & {int, float} or (found == {str} and not _needs_spelling(values)))
            if (is_open or name in given) and found & {str, _Text} and found <= {str, _Text, int, float}:
                strings = [value if isinstance(value, str) else None for value in values]
                texts[name] = without_nulls(pa.array(strings, pa.string()), self.null_values)
        numbers = find_numbers(path, texts, given, self.decimal_point, None)
        made = {}
        for name, values in cells.items():
            if name in numbers and (texts[name].null_count < len(values) or not all(map(_is_text, values))):
                read = numbers[name].read(path, texts[name], lambda cells: cells).to_pylist()
                values = [new if isinstance(old, str) else old for old, new in zip(values, read, strict=True)]
            if name in kinds:
                made[name] = _as_type(path, name, values, kinds[name])
                continue
            made[name] = _inferred(path, name, values, self.null_values)
            if columns.is_text(made[name].type) and name in texts and not all(map(_is_text, values)):
                # It raises if a stray cell is all that keeps the column from being numbers.
                find_numbers(path, {name: without_nulls(made[name], self.null_values)}, {}, None, ".")
        return made


def _is_own(file: File) -> bool:
    """Whether `write_excel` made it, and no spreadsheet program has saved it since."""
    facts = require("openpyxl", "data").load_workbook(io.BytesIO(file.content()), read_only=True).properties
    return bool(facts.creator == CREATOR and not facts.lastModifiedBy)


def _needs_spelling(texts: Sequence[str | None]) -> bool:
    """Whether a number would lose something of a text, as of the code 1E5, or of the version 1.10 beside 1.1."""
    distinct = {text.strip() for text in texts if text}
    if any(re.fullmatch(r"[\d.]+[eE]\d+", text) for text in distinct):
        return True
    decimals = [found[1] or "" for text in distinct if (found := re.fullmatch(r"\d+(?:\.(\d+))?", text))]
    return len(set(map(len, decimals))) > 1 and any(one.endswith("0") for one in decimals)


def _is_text(value: Any) -> bool:
    return value is None or isinstance(value, str)


def _as_type(path: str, name: str, values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    texts = pa.array(list(map(_spelled, values)), pa.string())
    try:
        return texts.cast(kind)
    except ARROW_ERRORS as error:
        raise misfit(path, name, kind, str(error)) from None


def _inferred(path: str, name: str, values: Sequence[Any], null_values: list[str]) -> pa.Array:
    found = set(map(type, values)) - {type(None)}
    if found <= {int, float} or found in ({bool}, {datetime.time}, {datetime.timedelta}):
        with contextlib.suppress(*ARROW_ERRORS, OverflowError):
            return pa.array(values)
        return pa.array([value and float(value) for value in values], pa.float64())
    texts = _as_type(path, name, values, pa.string())
    if (
        _Text not in found
        and not found & {int, float}
        and len(present := without_nulls(texts, null_values).drop_null())
    ):
        for kind in (pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.bool_()):
            with contextlib.suppress(*ARROW_ERRORS):
                if not (types.is_boolean(kind) and {"0", "1"} & {*present.to_pylist()}):
                    return without_nulls(texts, null_values).cast(kind)
    return texts


def _spelled(value: Any) -> str | None:
    """As a program would write it in a CSV file. Excel has no type for a date without a time."""
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0")
    return None if value is None else str(value)


def _read_sheet(file: File, wanted: str | int | None) -> list[list[Any]]:
    content = file.content()
    try:
        with warnings.catch_warnings(), zipfile.ZipFile(io.BytesIO(content)) as archive:
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and charts, which are not read
            parts = [archive.read(name) for name in archive.namelist() if "worksheets/" in name]
            has_formulas, has_merged = (any(map(pattern.search, parts)) for pattern in (_FORMULA, _MERGED))
            # Only the slower, whole reading knows of merged cells.
            sheet = _chosen(file, _sheets(content, data_only=True, read_only=not has_merged), wanted)
            if sheet is None:
                return []
            if has_formulas:
                _check_computed(file, sheet, _sheets(content, read_only=True)[sheet.title])
            rows = [list(map(_value, row)) for row in sheet.iter_rows()]
    except BadFileError:
        raise
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, TypeError, ValueError) as error:
        cause = "it is not an .xlsx workbook" if extension_of(file.path) in _OTHER_WORKBOOKS else str(error)
        raise BadFileError(file.path, f"{cause}. Save it as .xlsx, without a password.") from None
    for merged in sheet.merged_cells.ranges if has_merged else ():
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def _sheets(content: bytes, **options: bool) -> dict[str, Any]:
    sheets = require("openpyxl", "data").load_workbook(io.BytesIO(content), keep_links=False, **options).worksheets
    for sheet in sheets if options["read_only"] else ():
        sheet.reset_dimensions()  # many programs state them wrongly, which would cut rows off
    return {sheet.title: sheet for sheet in sheets}


def _chosen(file: File, sheets: Mapping[str, Any], wanted: str | int | None) -> Any:
    if wanted is None:
        shown = {name: sheet for name, sheet in sheets.items() if sheet.sheet_state == "visible"}
        filled = [name for name, sheet in shown.items() if any(any(row) for row in sheet.iter_rows(values_only=True))]
        if len(filled) > 1:
            raise BadFileError(file.path, f"it has the sheets {filled}. Choose one, as in sheet={filled[0]!r}.")
        return sheets[filled[0]] if filled else next(iter(shown.values()), None)
    if (sheet := (dict(enumerate(sheets.values())) | dict(sheets)).get(wanted)) is None:
        raise BadFileError(file.path, f"it has no sheet {wanted!r}, but has {list(sheets)}.")
    return sheet


def _check_computed(file: File, values: Any, formulas: Any) -> None:
    for computed, written in zip(values.iter_rows(), formulas.iter_rows(), strict=False):
        for value, formula in zip(computed, written, strict=False):
            if formula.data_type == "f" and value.value is None and value.data_type == "n":
                raise BadFileError(
                    file.path,
                    f"the formula in {formula.coordinate} was saved without its value. Open the workbook in a "
                    "spreadsheet program, and save it again.",
                )


def _value(cell: Any) -> Any:
    value = cell.value
    if value is None or value == "" or cell.data_type == "e":
        return None
    if isinstance(value, str):
        return _Text(value) if cell.number_format == "@" else value
    if type(value) is int and cell.number_format.startswith("00") and not cell.number_format.strip("0"):
        return _Text(str(value).zfill(len(cell.number_format)))  # an id, which shows its leading zeros
    return value
