"""Works out a CSV file's delimiter and header, and where its records begin."""

from __future__ import annotations

import collections
import csv
import io
import itertools
import re
from dataclasses import dataclass
from typing import Any

from skate.data._files.listing import BadFileError

_DELIMITERS = ",;\t|"
_ROWS_CHECKED = 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_FRACTION = re.compile(r"\s*-?\d+\.\d+\s*")


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: tuple[str, ...]
    """One for each cell of a row. Those of blank columns at the right are empty."""
    header_bytes: int


def _reader(text: str, delimiter: str, options: Any, strict: bool = False) -> tuple[io.StringIO, Any]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    quoting = {"quotechar": options.quote_char} if options.quote_char else {"quoting": csv.QUOTE_NONE}
    lines = io.StringIO(text, newline="")
    escaping = {"escapechar": options.escape_char or None, "doublequote": options.double_quote}
    return lines, csv.reader(lines, delimiter=delimiter, strict=strict, **quoting, **escaping)


def _is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def find_layout(path: str, head: bytes, delimiter: str | None, reading: Any, parsing: Any) -> Layout | None:
    """None if the file has no rows. `reading` and `parsing` are Arrow's options."""
    text = head.decode().replace("\0", " ")
    start = sum(len(line[0]) for line in itertools.islice(_LINE.finditer(text), reading.skip_rows))
    if declared := re.match(r"sep=(.)\r?\n", text[start:]):  # as Excel writes it
        start, delimiter = start + declared.end(), delimiter or declared[1]
    delimiter = delimiter or _find_delimiter(path, text[start:], parsing)
    lines, rows = _reader(text[start:], delimiter, parsing)
    if (first := next(itertools.filterfalse(_is_blank, rows), None)) is None:
        return None
    if reading.column_names or reading.autogenerate_column_names:
        names = reading.column_names or [f"f{at}" for at in range(len(first))]
        lines, rows = _reader(text[start:], delimiter, parsing)
    else:
        _check_header(path, names := first)
    collections.deque(itertools.islice(rows, reading.skip_rows_after_names), 0)
    return Layout(delimiter, tuple(names), len(text[: start + lines.tell()].encode()))


def _find_delimiter(path: str, text: str, parsing: Any) -> str:
    widths = {}
    for one in _DELIMITERS:
        rows = (row for row in _reader(text, one, parsing)[1] if "".join(row).strip(_DELIMITERS + " "))
        widths[one] = list(map(len, itertools.islice(rows, _ROWS_CHECKED)))
    splitting = [one for one in _DELIMITERS if widths[one] and widths[one][0] > 1]
    fitting = [one for one in splitting if len(set(widths[one])) == 1]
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


def _check_header(path: str, names: list[str]) -> None:
    named = names[: max(at for at, name in enumerate(names) if name.strip()) + 1]
    if 2 * sum(bool(_FRACTION.fullmatch(name)) for name in named) >= len(named):
        raise BadFileError(
            path,
            f"its first row, {named!r:.100}, looks like data and not like a header. Pass column_names=[...], and "
            "skip_rows=1 as well if that row is a header after all.",
        )
    if repeated := [name for name, count in collections.Counter(named).items() if count > 1]:
        raise BadFileError(
            path,
            f"its first row, {named!r:.100}, has the name {repeated[0]!r} twice. If the header is further down, pass "
            "skip_rows=. Otherwise pass column_names=[...] and skip_rows=1.",
        )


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
        lines, rows = _reader(text[line.end() :], layout.delimiter, parsing, True)
        widths = []
        try:
            for row in itertools.islice(itertools.filterfalse(_is_blank, rows), _ROWS_CHECKED):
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
