"""Tells a last row of totals from a row of data, by its label and by adding up the rows above it."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from skate.data._files.header import Row
from skate.data._files.listing import BadFileError
from skate.data._files.numbers import sum_of

TOTAL_WORDS = (
    r"(grand |sub-? ?)?total[es]?|total général|total general|totaal|sum|somme|soma|summ?[ae]|zwischensumme|"
    r"(ins)?gesamt(summe|ergebnis)?|overall|razem|итого|всего|合計|合计|总计"
)
"""A regular expression for the words that label a row or column of totals, in several languages."""
_LABEL = rf"(?i)^\s*({TOTAL_WORDS}|all):?\s*$"
_ROUNDING = 0.002
"""A report rounds its rows and its total apart, so they may differ by about this share."""


def label_place(row: Row) -> int | None:
    """The column of the label that a row of totals would have."""
    filled = [at for at, cell in enumerate(row) if cell.strip()]
    return filled[0] if len(filled) > 1 and re.match(_LABEL, row[filled[0]]) else None


def drops_last_row(path: str, last: Row, pieces: Iterable[pa.Table], keep_totals: bool | None) -> bool:
    """`pieces` are all the rows as text, the last included. Raises if it is their sum and the user has not chosen."""
    if (place := label_place(last)) is None:
        return False
    label, uses = last[place].strip(), 0
    totals = {(at, mark): sum_of(pa.array([cell]), mark) for at, cell in enumerate(last) for mark in ".,"}
    totals = {key: total for key, total in totals.items() if total}
    sums: dict[tuple[Any, bool], float] = collections.defaultdict(float)
    for piece in pieces:
        labels = pc.utf8_trim_whitespace(piece.column(place)).fill_null("")
        if (uses := uses + pc.sum(pc.equal(labels, label), min_count=0).as_py()) > 1:
            return False  # it is a category like any other
        is_labelled = pc.match_substring_regex(labels, _LABEL)
        for kind, rows in ((True, piece.filter(is_labelled)), (False, piece.filter(pc.invert(is_labelled)))):
            for at, mark in (key for key in totals if key[0] < piece.num_columns):
                sums[(at, mark), kind] += sum_of(rows.column(at), mark)
    if keep_totals is not None:
        return not keep_totals
    for key, total in totals.items():
        # Other rows with such labels may be subtotals, or data.
        for above in (sums[key, False], sums[key, False] + sums[key, True] - total):
            if math.isclose(above, total, rel_tol=_ROUNDING):
                raise BadFileError(
                    path,
                    f"its last row, {label!r}, adds up the rows above it, which a sum would count twice. Pass "
                    "keep_totals=False to leave it out, or keep_totals=True to read it as a row.",
                )
    return False
