"""Reads CSV. A sample settles each column's type, and a later value that does not fit is refused by name.

Arrow parses the cells. Numbers are converted afterwards, because Arrow alone would read the id 007 as 7.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, types

from skate.data import _columns as columns
from skate.data import _tables as tables
from skate.data._files.csv_layout import Layout, find_layout, find_record, find_totals, without_spaces
from skate.data._files.header import unnamed_column
from skate.data._files.lines import LineFormat
from skate.data._files.listing import BadFileError, File, extension_of
from skate.data._files.number_columns import NumberColumn, find_numbers, misfit, without_nulls
from skate.data._files.reading import Part, check_named, chosen_columns
from skate.data._files.totals import drops_last_row
from skate.data._plan import Need

_HEAD_BYTES, _SUMMED_BYTES = 2**17, 2**23
_SURE_EXTENSIONS = ("csv", "tsv", "psv")
_NOTES = re.compile(r"(?i)/(notes?|about|info|manifest|requirements|(data.?)?dictionary|codebook)(\.txt)?$")
_END = "end of piece"
_BLANK = "skate.blank"
_SEARCHED_BYTES = 2**28
"""How much is read in search of the first values of columns that are empty in the sample."""
_QUOTED = re.compile(rb'(?:"[^"]*")+')
_IF_CUT_IN_A_CELL = "If a quoted cell holds many lines, pass parse_options=ParseOptions(newlines_in_values=True)."


class _OpenQuote(Exception):
    """A piece has ended inside a quoted cell."""


@dataclass
class _Sample:
    file: File
    usual_mark: str | None
    cells: pa.Table
    """As text."""
    kinds: dict[str, pa.DataType]
    """What Arrow takes each column for."""


@dataclass
class CSV(LineFormat):
    delimiter: str | None
    reading: Any
    parsing: Any
    converting: Any
    column_types: Mapping[str, pa.DataType]
    is_all_text: bool
    decimal_point: str | None
    finds_title: bool
    keep_totals: bool | None
    usual_mark: str | None = field(default=".", init=False)
    _numbers: dict[str | None, dict[str, NumberColumn]] = field(default_factory=dict, init=False)
    """Apart for the files that commas divide, where a point is the usual decimal mark, and for the others."""
    _unseen: list[str] = field(default_factory=list, init=False)
    """The columns in which no value was found, though there may be one further on."""
    _layouts: dict[str, Layout | None] = field(default_factory=dict, init=False)
    extensions = (*_SURE_EXTENSIONS, "txt", "tab", "dat", "data")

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
            self._layouts[file.path] = find_layout(
                file, head, self.delimiter, self.reading, self.parsing, self.finds_title
            )
        return self._layouts[file.path]

    def next_record(self, file: File, data: bytes) -> int | None:
        layout = self._layout(file)
        return find_record(data, layout, self.parsing) if layout else super().next_record(file, data)

    def survey(self, files: Sequence[File]) -> list[Part]:
        files = self._without_notes(files)
        chosen, size_bytes = self.sampled(files)
        samples = [one for one in files[0].storage.each(functools.partial(self._sample, size_bytes), chosen) if one]
        _check_related(samples)
        kinds = _widened({}, samples)
        check_named(files[0], self.column_types, kinds)
        self.usual_mark = "." if all(one.usual_mark for one in samples) else None
        is_whole = len(chosen) == len(files) and all(
            one.size_bytes <= size_bytes and not one.compression for one in files
        )
        if not is_whole:
            samples += self._search(files, [name for name, kind in kinds.items() if types.is_null(kind)])
        # Text can hold whatever a column that is empty so far may have further on.
        kinds = _widened(kinds, samples) | dict.fromkeys(self._unseen, pa.string())
        self.schema = pa.schema(self._with_numbers(kinds | dict(self.column_types), samples).items())
        return super().survey(files)

    def _without_notes(self, files: Sequence[File]) -> Sequence[File]:
        """A table may have such a name too, but then it shares a column with the other tables."""
        notes = {file.path for file in files if _NOTES.search(file.path)}
        sure = (file for file in files if extension_of(file.path) in _SURE_EXTENSIONS)
        if not notes or not (known := next(filter(None, map(self._layout, sure)), None)):
            return files

        def is_table(file: File) -> bool:
            with contextlib.closing(self.pieces(Part(file, 0), _HEAD_BYTES)) as pieces:  # type: ignore[type-var]
                cells = re.split(rf"[,;\t|\r\n{re.escape(known.delimiter)}]", next(pieces, b"").decode())
            return bool(self.reading.column_names or {cell.strip(' "') for cell in cells} & {*known.names} - {""})

        return [file for file in files if file.path not in notes or is_table(file)]

    def _sample(self, size_bytes: int, file: File) -> _Sample | None:
        if not (layout := self._layout(file)):
            return None
        with contextlib.closing(self._parsed(Part(file, 0), layout, size_bytes, {})) as parsed:  # type: ignore[type-var]
            return self._described(file, layout, *next(parsed))

    def _described(self, file: File, layout: Layout, data: bytes, cells: pa.Table) -> _Sample:
        kinds = dict.fromkeys(cells.column_names, pa.string())
        if not self.is_all_text:
            # Skate quotes all text and nothing else, so that a text such as "12" need not be taken for a number.
            guessed = self._parse(file, layout, _QUOTED.sub(b"x", data) if file.is_exact else data, {}).schema
            kinds = {name: guessed.field(name).type for name in kinds}
        if file.is_own and not file.is_exact:
            # Quotes tell nothing here, so padded ids are known by their digits alone.
            for name in [name for name, kind in kinds.items() if columns.is_number(kind)]:
                numbers = NumberColumn(name, kinds[name], self.decimal_point or ".")
                if numbers.converted(self._values(file, cells[name])) is None:
                    kinds[name] = pa.string()
        return _Sample(file, _usual_mark(file, layout), cells, kinds)

    def _search(self, files: Sequence[File], names: list[str]) -> list[_Sample]:
        """Further samples, with the first values of these columns."""
        samples, left_bytes = [], _SEARCHED_BYTES
        self._unseen = [name for name in names if name not in self.column_types]
        for file in itertools.takewhile(lambda _: self._unseen, files):
            if not (layout := self._layout(file)):
                continue
            for data, cells in self._parsed(Part(file, 0), layout, self.piece_bytes(Need(), left_bytes), {}):
                present = [name for name in self._unseen if name in cells.column_names]
                if found := [name for name in present if self._values(file, cells[name]).null_count < len(cells)]:
                    samples.append(self._described(file, layout, data, cells.select(found)))
                    self._unseen = [name for name in self._unseen if name not in found]
                if (left_bytes := left_bytes - max(len(data), 2**20)) <= 0 or not self._unseen:
                    return samples
        self._unseen = []
        return samples

    def _with_numbers(self, kinds: dict[str, pa.DataType], samples: list[_Sample]) -> dict[str, pa.DataType]:
        """Arrow's guesses, with the columns of numbers decided afresh."""
        given = {name: kind for name, kind in self.column_types.items() if columns.is_number(kind)}
        texts = {name for one in samples if one.file.is_own for name in one.kinds if columns.is_text(one.kinds[name])}
        settled = (kinds.keys() if self.is_all_text else {*self.column_types, *self._unseen, *texts}) - given.keys()
        names = [name for name, kind in kinds.items() if columns.is_number(kind) or columns.is_text(kind)]
        names = [name for name in names if name not in settled]
        for usual in (".", None):
            alike = [one for one in samples if one.usual_mark == usual]
            sample = {
                name: pa.chunked_array(
                    [self._values(one.file, one.cells[name]) for one in alike if name in one.kinds],
                    pa.string(),
                )
                for name in names
            }
            path = (alike or samples)[0].file.path if samples else ""
            self._numbers[usual] = find_numbers(path, sample, given, self.decimal_point, usual)
        for name in names:
            found = [numbers[name].kind if name in numbers else pa.string() for numbers in self._numbers.values()]
            kinds[name] = _widest(*found)
        self._numbers = {
            usual: {name: replace(one, kind=kinds[name]) for name, one in found.items() if kinds[name] != pa.string()}
            for usual, found in self._numbers.items()
        }
        return kinds

    def _values(self, file: File, cells: Any) -> Any:
        """The cells of a column of numbers, with null for each that stands for a missing one."""
        null_values = [one for one in self.converting.null_values if not (file.is_exact and one == "nan")]
        return without_nulls(cells, null_values)

    def read(self, part: Part, need: Need, block_bytes: int) -> Iterator[pa.Table]:
        assert self.schema is not None
        file, names = part.file, chosen_columns(self.schema, need)
        kinds = {name: self.schema.field(name).type for name in names}
        if not (layout := self._layout(file)):
            yield tables.empty(pa.schema(kinds.items()))
            return
        numbers = self._numbers[usual := _usual_mark(file, layout)]
        arrows = {name: kind for name, kind in kinds.items() if name not in numbers}
        for _, cells in self._parsed(part, layout, self.piece_bytes(need, block_bytes), arrows):
            present = set(cells.column_names)
            made = {
                name: cells[name] if name in present else pa.nulls(len(cells), kind) for name, kind in kinds.items()
            }
            for name in present.intersection(numbers, kinds):
                made[name] = numbers[name].read(file.path, cells[name], functools.partial(self._values, file))
            for name in present.intersection(self._unseen, kinds):
                values = self._values(file, cells[name])
                if values.null_count < len(values) and find_numbers(file.path, {name: values}, {}, None, usual):
                    raise BadFileError(
                        file.path,
                        f"the column {name!r} is empty in the first {_SEARCHED_BYTES // 2**20} MiB, and has numbers "
                        f"later. Give its type, as in column_types={{{name!r}: float}}.",
                    )
            for name in present.difference(self.schema.names):
                raise BadFileError(
                    file.path,
                    f"it has the column {name!r}, which the sampled files lack. Read it apart, and use union().",
                )
            yield pa.table(made)

    def _parsed(
        self, part: Part, layout: Layout, size_bytes: int, kinds: Mapping[str, pa.DataType], has_totals: bool = False
    ) -> Iterator[tuple[bytes, pa.Table]]:
        """Each piece, and its rows that are not blank. Columns without a type in `kinds` are text."""
        held, skipped = b"", 0 if part.start else layout.header_bytes
        pieces = self.pieces(part, size_bytes)
        for piece in pieces if has_totals else self._without_totals(part, layout, pieces):
            held, skipped = held + piece[skipped:], max(0, skipped - len(piece))
            data = without_spaces(held, layout, self.parsing) if layout.is_spaced else held
            try:
                cells = self._parse(
                    part.file, layout, data, dict.fromkeys(_cell_names(layout), pa.string()) | dict(kinds)
                )
            except _OpenQuote:
                continue
            except BadFileError as error:
                if not part.start:
                    raise
                raise BadFileError(part.file.path, f"{error.args[1]} {_IF_CUT_IN_A_CELL}") from None
            if not skipped:
                yield data, cells if part.file.is_exact else _without_blanks(part.file, cells)
            held = b""
        if held:
            is_cut = part.start > 0 or (part.stop is not None and part.stop < part.file.size_bytes)
            raise BadFileError(
                part.file.path,
                "a quote is never closed. "
                + f"{_IF_CUT_IN_A_CELL} " * is_cut
                + "If its quotes are plain text, pass parse_options=ParseOptions(quote_char=False), from pyarrow.csv.",
            )

    def _without_totals(self, part: Part, layout: Layout, pieces: Iterator[bytes]) -> Iterator[bytes]:
        may_have = not (self.keep_totals or part.file.is_own) and part.stop in (None, part.file.size_bytes)
        for piece in pieces:
            while may_have and (found := find_totals(piece, layout, self.parsing)):
                if (following := next(pieces, None)) is None:
                    every = self._parsed(Part(part.file, 0), layout, _SUMMED_BYTES, {}, has_totals=True)
                    if drops_last_row(part.file.path, found[1], (cells for _, cells in every), self.keep_totals):
                        piece = piece[: found[0]]
                    may_have = False
                else:
                    piece += following
            yield piece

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
        if file.is_exact:
            # An empty line is a null in a table of one column, and only a quoted cell is an empty text.
            parsing.ignore_empty_lines, converting.quoted_strings_can_be_null = len(names) > 1, False
            converting.null_values = [one for one in converting.null_values if one != "nan"]
            converting.strings_can_be_null = True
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
                raise misfit(file.path, names[int(found[1])], kinds[names[int(found[1])]], found[2]) from None
            raise BadFileError(file.path, str(error)) from None
        if not seen:
            raise _OpenQuote
        return cells


def _usual_mark(file: File, layout: Layout) -> str | None:
    """Other delimiters are chosen above all where the comma is the decimal mark."""
    is_undivided = layout.delimiter == "\t" and len(layout.names) == 1
    return "." if layout.delimiter == "," or is_undivided or file.is_own else None


def _check_related(samples: Sequence[_Sample]) -> None:
    """Notes are kept beside tables, under the extensions that tables may have too."""
    known = {name for one in samples if extension_of(one.file.path) in _SURE_EXTENSIONS for name in one.kinds}
    for one in samples:
        if known and known.isdisjoint(one.kinds):
            raise BadFileError(
                one.file.path,
                f"it has none of the columns of the other files, {sorted(known)!r:.100}. If it is no table, leave it "
                'out, as with file_extensions=["csv"]. Otherwise read it apart, and use union().',
            )


def _widened(kinds: Mapping[str, pa.DataType], samples: Sequence[_Sample]) -> dict[str, pa.DataType]:
    kinds = dict(kinds)
    for sample in samples:
        kinds |= {name: _widest(kinds.get(name, kind), kind) for name, kind in sample.kinds.items()}
    return kinds


def _widest(one: pa.DataType, other: pa.DataType) -> pa.DataType:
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
            raise unnamed_column(file.path, int(name.removeprefix(_BLANK)))
        cells = cells.drop_columns(name)
    if cells.num_columns == 1:
        return cells
    is_blank = None
    for column in cells.columns:
        is_blank = is_empty(column) if is_blank is None else pc.and_(is_blank, is_empty(column))
        if not pc.any(is_blank).as_py():
            return cells
    return cells.filter(pc.invert(is_blank))


def _uneven(file: File, layout: Layout, row: Any) -> BadFileError:
    return BadFileError(
        file.path,
        f"the header {list(layout.names)!r:.100} has {row.expected_columns} columns, but the row {row.text!r:.100} has "
        f"{row.actual_columns}. If a title stands above the header, pass skip_rows=. If the delimiter is not "
        f"{layout.delimiter!r}, pass delimiter=. To leave such rows out, pass "
        'parse_options=pyarrow.csv.ParseOptions(invalid_row_handler=lambda row: "skip").',
    )
