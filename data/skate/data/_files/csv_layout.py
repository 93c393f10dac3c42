"""Works out a CSV file's delimiter and header, and where its records begin."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import re
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from skate.data._files.header import ROWS_CHECKED, Row, check_no_title, checked_names, count_title_rows, extent
from skate.data._files.lines import as_text
from skate.data._files.listing import BadFileError, File, extension_of
from skate.data._files.totals import label_place

_DELIMITERS = ",;\t|"
_TAIL_BYTES = 2**14
_QUOTED_ROW = re.compile(r'(?:"[^"]*")+(?:[^"\r\n](?:"[^"]*")+)*(?:\r?\n|$)')
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: tuple[str, ...]
    """One for each cell of a row. Those of blank columns at the right are empty."""
    header_bytes: int
    is_spaced: bool = False
    """Whether spaces follow each delimiter, and so are no part of the cells."""


def _reader(text: str, delimiter: str, options: Any, **dialect: Any) -> tuple[io.StringIO, Any]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    quoting = {"quotechar": options.quote_char} if options.quote_char else {"quoting": csv.QUOTE_NONE}
    lines = io.StringIO(text, newline="")
    escaping = {"escapechar": options.escape_char or None, "doublequote": options.double_quote}
    return lines, csv.reader(lines, delimiter=delimiter, **dialect, **quoting, **escaping)


def _first_rows(text: str, delimiter: str, parsing: Any, skips_spaces: bool = True) -> list[Row]:
    """So many rows that are not blank, and the blank ones between them."""
    rows, filled = [], 0
    for row in _reader(text, delimiter, parsing, skipinitialspace=skips_spaces and delimiter != " ")[1]:
        rows.append(row if "".join(row).strip(_DELIMITERS + " ") else [])
        if (filled := filled + bool(rows[-1])) == ROWS_CHECKED:
            break
    return rows


def find_layout(
    file: File, head: bytes, delimiter: str | None, reading: Any, parsing: Any, finds_title: bool
) -> Layout | None:
    """None if the file has no rows. `reading` and `parsing` are Arrow's options."""
    text = head.decode().replace("\0", " ")
    start = sum(len(line[0]) for line in itertools.islice(_LINE.finditer(text), reading.skip_rows))
    if declared := re.match(r"sep=(.)\r?\n", text[start:]):  # as Excel writes it
        start, delimiter = start + declared.end(), delimiter or declared[1]
    has_header = not (reading.column_names or reading.autogenerate_column_names)
    body, finds_title = text[start:], finds_title and has_header and not file.is_own
    delimiter = delimiter or _find_delimiter(file.path, body, parsing, finds_title)
    first_rows = _first_rows(body, delimiter, parsing)
    title_rows = count_title_rows(first_rows) if finds_title else 0
    if finds_title and not title_rows:
        check_no_title(file.path, first_rows)
    is_spaced = not file.is_own and f"{delimiter} " in body and _is_spaced(body, delimiter, parsing, title_rows)
    lines, rows = _reader(body, delimiter, parsing, skipinitialspace=is_spaced)
    if (first := next(filter(extent, itertools.islice(rows, title_rows, None)), None)) is None:
        return None
    if has_header:
        names = first if file.is_own and _QUOTED_ROW.match(body) else checked_names(file.path, first)
    else:
        names = reading.column_names or [f"f{at}" for at in range(len(first))]
        lines, rows = _reader(body, delimiter, parsing)
    collections.deque(itertools.islice(rows, reading.skip_rows_after_names), 0)
    return Layout(delimiter, tuple(names), len(text[: start + lines.tell()].encode()), is_spaced)


def _is_spaced(text: str, delimiter: str, parsing: Any, title_rows: int) -> bool:
    """The header alone may lack the spaces, and a space inside quotes is the cell's own."""
    both = (_first_rows(text, delimiter, parsing, skips)[title_rows:] for skips in (False, True))
    pairs = [(kept, skipped) for kept, skipped in zip(*both, strict=False) if extent(kept) > 1][:3]
    each = [
        kept != skipped and (len(kept) != len(skipped) or all(cell[:1] in " " for cell in kept[1:]))
        for kept, skipped in pairs
    ]
    return any(each[:1]) or (len(each) > 2 and all(each[1:]))


def without_spaces(data: bytes, layout: Layout, parsing: Any) -> bytes:
    """Arrow would keep the spaces around cells, and miss a quote that follows one."""
    quote, delimiter = (rf"\x{ord(one):02x}" for one in (parsing.quote_char or "\0", layout.delimiter))
    pattern = rf"(?m) *({delimiter}|^|\r?$) *((?:{quote}[^{quote}]*{quote})*)"
    stripped: bytes = pc.replace_substring_regex(as_text(data), pattern, r"\1\2")[0].as_buffer().to_pybytes()
    return stripped


def find_totals(data: bytes, layout: Layout, parsing: Any) -> tuple[int, Row] | None:
    """Where the last row begins and its cells, if it has a label for totals."""
    tail = data[-_TAIL_BYTES:].rstrip(f"{layout.delimiter} \r\n\x1a".encode())
    start = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
    rows = _first_rows(tail[start:].decode().replace("\0", " "), layout.delimiter, parsing) if start else []
    start += max(0, len(data) - _TAIL_BYTES)
    return (start, rows[0]) if rows and label_place(rows[0]) is not None else None


def _find_delimiter(path: str, text: str, parsing: Any, finds_title: bool) -> str:
    in_first_line = set(_DELIMITERS).intersection(text.lstrip("\r\n").partition("\n")[0])
    if extension_of(path) == "tsv" and ("\t" in in_first_line or not in_first_line):
        return "\t"
    widths, titles = {}, {}
    for one in _DELIMITERS:
        rows = _first_rows(text, one, parsing) if one in text else []
        titles[one] = count_title_rows(rows) if finds_title else 0
        widths[one] = [len(row) for row in rows[titles[one] :] if row]
    splitting = [one for one in _DELIMITERS if widths[one] and widths[one][0] > 1]
    fitting = [one for one in splitting if len(set(widths[one])) == 1]
    fitting = [one for one in fitting if titles[one] == min(map(titles.__getitem__, fitting))]
    if len(fitting) > 1:
        raise BadFileError(path, f"its columns could be divided by any of {fitting}. Pass delimiter=.")
    if not splitting and (
        later := [one for one in _DELIMITERS[1:] if len({*widths[one][-3:]} - {1}) == 1 and 1 not in widths[one][-3:]]
    ):
        raise BadFileError(
            path,
            f"its first row has no {later[0]!r}, but later ones do. If a title stands above the header, pass "
            'skip_rows=. If the file has one column, pass delimiter=",".',
        )
    return [*fitting, *sorted(splitting, key=lambda one: -widths[one][0]), ","][0]


def find_record(data: bytes, layout: Layout, parsing: Any) -> int | None:
    """The first line's start from which the rows have the header's width, and so that is not inside quotes.

    A text could imitate such rows. The piece before it then ends inside quotes, which the reader notices.
    """
    first = data.find(b"\n") + 1
    if not (parsing.quote_char and parsing.quote_char.encode() in data):
        return first or None
    text = data[: data.rfind(b"\n") + 1].decode("latin-1").replace("\0", " ")
    quote, doubtful = re.escape(parsing.quote_char), None
    quoted_cell = re.compile(f"(?<![^{re.escape(layout.delimiter)}\r\n])(?:{quote}[^{quote}]*(?:{quote}|$))+")
    for line in itertools.islice(re.finditer("\n", text), 200):
        lines, rows = _reader(
            text[line.end() :], layout.delimiter, parsing, strict=True, skipinitialspace=layout.is_spaced
        )
        widths = []
        try:
            for row in itertools.islice(filter(extent, rows), ROWS_CHECKED):
                widths.append(len(row))
        except csv.Error as error:
            if "end of data" not in str(error):
                continue
        if set(widths) == {len(layout.names)}:
            # A quote in the middle of a cell is allowed, but is more likely to close one that began before this line.
            if parsing.quote_char not in quoted_cell.sub("", text[line.end() : line.end() + lines.tell()]):
                return line.end()
            doubtful = doubtful or line.end()
    return doubtful
