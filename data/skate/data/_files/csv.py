"""Reads CSV. A sample settles each column's type, and a later value that does not fit is refused by name.

Arrow parses the cells. Numbers are converted afterwards, because Arrow alone would read the id 007 as 7.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, types

from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._files.csv_layout import Layout, find_layout, find_record
from skate.data._files.lines import LineFormat
from skate.data._files.listing import BadFileError, File
from skate.data._files.reading import Part, chosen_columns
from skate.data._plan import Need

_HEAD_BYTES = 2**17
_END = "end of piece"
_BLANK = "skate.blank"
_ID = r"^\s*(-?0[0-9xX]|\+[0-9]{7,}\s*$)"
_LONG_INTEGER = r"^\s*[-+]?[0-9]{16,}\s*$"
_IF_CUT_IN_A_CELL = "If a quoted cell holds many lines, pass parse_options=ParseOptions(newlines_in_values=True)."


class _OpenQuote(Exception):
    """A piece has ended inside a quoted cell."""


@dataclass
class CSV(LineFormat):
    delimiter: str | None
    reading: Any
    parsing: Any
    converting: Any
    column_types: Mapping[str, pa.DataType]
    is_all_text: bool
    _layouts: dict[str, Layout | None] = field(default_factory=dict, init=False)
    extensions = ("csv", "tsv", "txt", "tab", "psv", "dat", "data")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}}

    def can_divide(self, file: File) -> bool:
        return super().can_divide(file) and not self.parsing.newlines_in_values

    def _layout(self, file: File) -> Layout | None:
        if file.path not in self._layouts:
            head = b""
            with contextlib.closing(LineFormat(self.encoding).pieces(Part(file, 0), _HEAD_BYTES)) as pieces:  # type: ignore[type-var]
                for piece in pieces:
                    if (head := head + piece).count(b"\n") > self.reading.skip_rows + 1 and head.strip():
                        break
            self._layouts[file.path] = find_layout(file.path, head, self.delimiter, self.reading, self.parsing)
        return self._layouts[file.path]

    def next_record(self, file: File, data: bytes) -> int | None:
        layout = self._layout(file)
        return find_record(data, layout, self.parsing) if layout else super().next_record(file, data)

    def survey(self, files: Sequence[File]) -> list[Part]:
        chosen, size_bytes = self.sampled(files)
        kinds: dict[str, pa.DataType] = {}
        for schema in files[0].storage.each(functools.partial(self._infer, size_bytes), chosen):
            for name, kind in zip(schema.names, schema.types, strict=True):
                kinds[name] = _widest(kinds.get(name, kind), kind)
        is_whole = len(chosen) == len(files) and all(
            one.size_bytes <= size_bytes and not one.compression for one in files
        )
        # Text can hold whatever a column that is empty so far may have further on.
        kinds |= {name: pa.string() for name, kind in kinds.items() if types.is_null(kind) and not is_whole}
        if kinds and (unknown := self.column_types.keys() - kinds.keys()):
            raise BadFileError(
                files[0].path, f"column_types names {sorted(unknown)}, but the columns are {list(kinds)}."
            )
        self.schema = pa.schema((kinds | dict(self.column_types)).items())
        return super().survey(files)

    def _infer(self, size_bytes: int, file: File) -> pa.Schema:
        if not (layout := self._layout(file)):
            return pa.schema([])
        if self.is_all_text:
            return pa.schema((name, pa.string()) for name in _cell_names(layout) if not name.startswith(_BLANK))
        kinds = {}
        with contextlib.closing(self._parsed(Part(file, 0), layout, size_bytes, {})) as parsed:  # type: ignore[type-var]
            data, cells = next(parsed)
        guessed = self._parse(file, layout, data, self.column_types).schema
        for name, column in zip(cells.column_names, cells.columns, strict=True):
            kind = guessed.field(name).type
            if name not in self.column_types:
                if columns.is_number(kind):
                    kind = _type_of(self._numbers(column, kind))
                elif columns.is_text(kind) and layout.delimiter != "," and self.delimiter is None:
                    self._check_decimal_comma(file, name, column)
            kinds[name] = kind
        return pa.schema(kinds.items())

    def _check_decimal_comma(self, file: File, name: str, column: Any) -> None:
        present = self._without_nulls(column).drop_null()
        is_numeric = pc.all(pc.match_substring_regex(present, r"^-?[0-9.]+(,[0-9]+)?$")).as_py()
        examples = present.filter(pc.match_substring(present, ","))[:1].to_pylist()
        if is_numeric and examples and self.converting.decimal_point == ".":
            raise BadFileError(
                file.path,
                f"its column {name!r} has values such as {examples[0]!r}. If they are numbers, pass "
                f'decimal_point=",". If they are text, pass column_types={{{name!r}: "string"}}.',
            )

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        assert self.schema is not None
        file, names = part.file, chosen_columns(self.schema, need)
        kinds = {name: self.schema.field(name).type for name in names}
        if not (layout := self._layout(file)):
            yield tables.empty(pa.schema(kinds.items()))
            return
        ours = {name for name, kind in kinds.items() if columns.is_number(kind) and name not in self.column_types}
        arrows = {name: kind for name, kind in kinds.items() if name not in ours}
        for _, cells in self._parsed(part, layout, self.piece_bytes(need, block_bytes), arrows):
            present = set(cells.column_names)
            made = {
                name: cells[name] if name in present else pa.nulls(len(cells), kind) for name, kind in kinds.items()
            }
            for name in ours & present:
                if (numbers := self._numbers(cells[name], kinds[name])) is None:
                    raise _misfit(file, name, kinds[name], self._first_misfit(cells[name], kinds[name]))
                made[name] = numbers
            for name in present.difference(self.schema.names):
                raise BadFileError(
                    file.path,
                    f"it has the column {name!r}, which the sampled files lack. Read it apart, and use union().",
                )
            yield pa.table(made)

    def _parsed(
        self, part: Part, layout: Layout, size_bytes: int, kinds: Mapping[str, pa.DataType]
    ) -> Iterator[tuple[bytes, pa.Table]]:
        """Each piece, and its rows that are not blank. Columns without a type in `kinds` are text."""
        held, skipped = b"", 0 if part.start else layout.header_bytes
        for piece in self.pieces(part, size_bytes):
            held, skipped = held + piece[skipped:], max(0, skipped - len(piece))
            try:
                cells = self._parse(
                    part.file, layout, held, dict.fromkeys(_cell_names(layout), pa.string()) | dict(kinds)
                )
            except _OpenQuote:
                continue
            except BadFileError as error:
                if not part.start:
                    raise
                raise BadFileError(part.file.path, f"{error.args[1]} {_IF_CUT_IN_A_CELL}") from None
            if not skipped:
                yield held, _without_blanks(part.file, cells)
            held = b""
        if held:
            is_cut = part.start > 0 or (part.stop is not None and part.stop < part.file.size_bytes)
            raise BadFileError(
                part.file.path,
                "a quote is never closed. "
                + f"{_IF_CUT_IN_A_CELL} " * is_cut
                + "If its quotes are plain text, pass parse_options=ParseOptions(quote_char=False), from pyarrow.csv.",
            )

    def _parse(self, file: File, layout: Layout, data: bytes, kinds: Mapping[str, pa.DataType]) -> pa.Table:
        names, parsing, converting = _cell_names(layout), copy.copy(self.parsing), copy.copy(self.converting)
        # Arrow lets an open quote swallow all the rest. It would swallow this row too, which is otherwise invalid.
        end, seen, bad = layout.delimiter * len(names) + _END, [], []
        own = self.parsing.invalid_row_handler

        def on_invalid(row: Any) -> str:
            if row.text == end:
                seen.append(row)
            elif row.text.rstrip().endswith(end):
                pass
            elif row.text.strip(f'{layout.delimiter} \t"\x1a') and not (own and own(row) == "skip"):
                bad.append(row)
                return "error"
            return "skip"

        parsing.delimiter, parsing.newlines_in_values, parsing.invalid_row_handler = layout.delimiter, True, on_invalid
        converting.column_types, converting.include_columns = dict(kinds), []
        data += (b"" if data.endswith((b"\n", b"\r")) or not data else b"\n") + f"{end}\n".encode()
        reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names)
        try:
            cells = csv.read_csv(pa.BufferReader(data), reading, parsing, converting)
        except pa.ArrowInvalid as error:
            if bad:
                raise _uneven(file, layout, bad[0]) from None
            if not seen:
                raise _OpenQuote from None
            if found := re.search(r"column #(\d+).*?value (.*)", str(error), re.DOTALL):
                raise _misfit(file, names[int(found[1])], kinds[names[int(found[1])]], found[2]) from None
            raise BadFileError(file.path, str(error)) from None
        if not seen:
            raise _OpenQuote
        return cells

    def _without_nulls(self, cells: Any) -> Any:
        is_null = pc.is_in(cells, pa.array(self.converting.null_values, pa.string()))
        return pc.if_else(is_null, pa.scalar(None, pa.string()), cells) if pc.any(is_null).as_py() else cells

    def _numbers(self, cells: Any, kind: pa.DataType) -> Any:
        """None if that would lose something: a leading zero, or the last digits of a long id."""
        cells = columns.whole(cells)
        if self.converting.decimal_point != ".":
            if pc.any(pc.match_substring(cells, ".")).as_py():
                return None
            cells = pc.replace_substring(cells, self.converting.decimal_point, ".")
        if types.is_integer(kind) and not _may_be_ids(cells):
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(kind)
        if _may_be_ids(cells) and _any_match(cells, _ID):
            return None
        cells = self._without_nulls(cells)
        for trims in (False, True):
            texts = self._without_nulls(pc.utf8_trim_whitespace(cells)) if trims else cells
            for target in dict.fromkeys([kind, pa.float64()]):
                with contextlib.suppress(pa.ArrowInvalid):
                    numbers = texts.cast(target)
                    is_large = types.is_floating(target) and (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53
                    return None if is_large and _any_match(texts, _LONG_INTEGER) else numbers
        return None

    def _first_misfit(self, cells: Any, kind: pa.DataType) -> str:
        while len(cells) > 1:
            half = len(cells) // 2
            cells = cells[:half] if self._numbers(cells[:half], kind) is None else cells[half:]
        return repr(cells[0].as_py())


def _any_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _may_be_ids(cells: pa.Array) -> bool:
    """A look at each cell's first two bytes, which is many times quicker than the pattern."""
    _, offsets, data = cells.buffers()
    if not (data and data.size and len(cells)):
        return False
    bounds, text = np.frombuffer(offsets, np.int32, len(cells) + 1, 4 * cells.offset), np.frombuffer(data, np.uint8)
    starts = bounds[:-1][np.diff(bounds) > 1]
    first, second = text[starts], text[starts + 1]
    is_negative_zero = (first == ord("-")) & (second == ord("0"))
    third = text[np.minimum(starts[is_negative_zero] + 2, len(text) - 1)]
    return bool(
        ((first == ord("0")) & (second != ord("."))).any() or (first <= ord("+")).any() or (third != ord(".")).any()
    )


def _type_of(numbers: Any) -> pa.DataType:
    return pa.string() if numbers is None else numbers.type


def _widest(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if types.is_date(one) and types.is_timestamp(other):
        one, other = other, one
    if types.is_timestamp(one) and types.is_date(other) and not one.tz:
        return one
    return tables.promoted(one, other) or pa.string()


def _cell_names(layout: Layout) -> list[str]:
    last = max((at for at, name in enumerate(layout.names) if name.strip()), default=len(layout.names))
    return [f"{_BLANK}{at}" if at > last else name for at, name in enumerate(layout.names)]


def _without_blanks(file: File, cells: pa.Table) -> pa.Table:
    """Spreadsheets save the empty rows and columns that once had a value or a colour."""

    def is_empty(column: Any) -> Any:
        return pc.equal(column, "").fill_null(True) if columns.is_text(column.type) else column.is_null()

    for name in [name for name in cells.column_names if name.startswith(_BLANK)]:
        if not pc.all(is_empty(cells[name]), min_count=0).as_py():
            raise BadFileError(
                file.path,
                f"column {int(name.removeprefix(_BLANK)) + 1} has values but no name. If a title stands above the "
                "header, pass skip_rows=. Otherwise pass column_names=[...] and skip_rows=1.",
            )
        cells = cells.drop_columns(name)
    if cells.num_columns == 1:
        return cells
    is_blank = None
    for column in cells.columns:
        is_blank = is_empty(column) if is_blank is None else pc.and_(is_blank, is_empty(column))
        if not pc.any(is_blank).as_py():
            return cells
    return cells.filter(pc.invert(is_blank))


def _misfit(file: File, name: str, kind: pa.DataType, value: str) -> BadFileError:
    return BadFileError(
        file.path,
        f"the column {name!r} is read as {kind}, but has the value {value:.80}. Give its type, as in "
        f'column_types={{{name!r}: "string"}}.',
    )


def _uneven(file: File, layout: Layout, row: Any) -> BadFileError:
    return BadFileError(
        file.path,
        f"the header {list(layout.names)!r:.100} has {row.expected_columns} columns, but the row {row.text!r:.100} has "
        f"{row.actual_columns}. If a title stands above the header, pass skip_rows=. If the delimiter is not "
        f"{layout.delimiter!r}, pass delimiter=. To leave such rows out, pass "
        'parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda row: "skip").',
    )
