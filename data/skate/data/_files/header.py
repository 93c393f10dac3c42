"""Finds the header among the first rows of a CSV file or a sheet."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence

from skate.data._files.listing import BadFileError

Row = Sequence[str]

ROWS_CHECKED = 20
_FRACTION = re.compile(r"\s*-?\d+\.\d+\s*")
_NUMBER = re.compile(r"\W*\d[\d.,' ]*\W*")
_MISSING = ("na", "n/a", "#n/a", "nan", "null", "none", "-")


def extent(row: Row) -> int:
    """The number of cells up to the last that has a value."""
    return next((at for at in range(len(row), 0, -1) if row[at - 1].strip()), 0)


def count_title_rows(rows: Sequence[Row]) -> int:
    """The rows above the header: all are narrower than it, and it is plainly unlike the rows below it."""
    extents = list(map(extent, rows))
    width = max(extents, default=0)
    at = extents.index(width) if width else 0
    if not any(extents[:at]):
        return 0
    header, below = rows[at][:width], [row for row in rows[at + 1 :] if extent(row)]
    if not all(cell.strip() and cell.strip().lower() not in _MISSING for cell in header[1:]):
        return 0
    is_set_apart = not extents[at - 1] and max(extents[:at]) == 1
    is_sure = is_set_apart or (_names_columns(header, below) and not any(map(_NUMBER.fullmatch, header)))
    return at if is_sure or (max(extents[:at]) == 1 and _names_columns(header, below)) else 0


def _names_columns(header: Row, below: Sequence[Row]) -> bool:
    """Whether some cell is a word above figures, or a period such as 2024-01 above plain numbers."""
    for name, *cells in itertools.zip_longest(header, *below, fillvalue=""):
        cells = [cell for cell in cells if cell.strip() and cell.strip().lower() not in _MISSING]
        has_figures = not re.search(r"\d", name) and all(re.search(r"\d", cell) for cell in cells)
        if name and cells and (has_figures or (not _NUMBER.fullmatch(name) and all(map(_NUMBER.fullmatch, cells)))):
            return True
    return False


def check_no_title(path: str, rows: Sequence[Row]) -> None:
    """A title may be as wide as the table, and is then given away by the blank row and the words under it."""
    filled = [at for at, row in enumerate(rows) if extent(row)]
    for before, at, after in zip(filled[:3], filled[1:], filled[2:], strict=False):
        is_words = all(re.fullmatch(r"\D+", cell) and cell.lower() not in _MISSING for cell in rows[at])
        if before + 1 < at == after - 1 and is_words and _names_columns(rows[at], rows[after:]):
            raise BadFileError(
                path,
                f"its header may be {list(rows[filled[0]])!r:.100} or {list(rows[at])!r:.100}. Pass skip_rows=0 for "
                f"the first, or skip_rows={at} for the second.",
            )


def checked_names(path: str, row: Row) -> list[str]:
    """One for each cell. Those of blank columns at the right are empty."""
    names = [cell.strip() for cell in row]
    named = names[: extent(names)]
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
    return names


def unnamed_column(path: str, at: int) -> BadFileError:
    return BadFileError(
        path,
        f"column {at + 1} has values but no name. If a title stands above the header, pass skip_rows=. Otherwise "
        "pass column_names=[...] and skip_rows=1.",
    )
