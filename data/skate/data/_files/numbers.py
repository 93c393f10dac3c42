"""Reads numbers as people write them: with thousands marks, decimal commas, currency signs and brackets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_SPACE = r"[ \x{a0}\x{202f}]"
_CURRENCY = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|\b(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr|zł)(?:{_SPACE}|$))"
_TIDYING = (
    (rf"^{_CURRENCY}{_SPACE}*-$", "0"),  # the zero of Excel's accounting format
    (r"^\x{2212}", "-"),
    (rf"^([-+(]?){_SPACE}*{_CURRENCY}{_SPACE}*|{_SPACE}*{_CURRENCY}(\)?)$", r"\1\2"),
    (r"^\((.+)\)$|^(.*\d)-$", r"-\1\2"),
)
_GROUPING = {".": rf"(?:[,'\x{{2019}}]|{_SPACE})", ",": rf"(?:[.'\x{{2019}}]|{_SPACE})"}
_NUMBER = (
    r"(?i)^[-+]?(((\d+|[1-9]\d{{0,2}}({group}\d{{3}})+{more})({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|inf(inity)?|nan)$"
)
_PATTERNS = (
    _NUMBER.format(mark=r"\.", group=_GROUPING["."], more=r"|[1-9]\d?(,\d\d)+,\d{3}"),  # India's 12,34,567
    _NUMBER.format(mark=",", group=_GROUPING[","], more=""),
)
_WORDS = dict.fromkeys(["", "na", "n/a", "#n/a", "nan", "null", "none"]) | {"true": "1", "false": "0"}
_WORDS |= {"yes": "1", "no": "0"}


@dataclass(frozen=True)
class NumberStyle:
    """What some cells of text show about a table's decimal mark.

    Make one for each block and column with `of`, join them with `|`, and then ask for the `decimal_mark`. Each field
    describes the first cell of its kind.
    """

    not_point: str | None = None
    """It is no number if the decimal mark is a point."""
    not_comma: str | None = None
    marked: str | None = None
    """It has a point or a comma."""
    currencies: frozenset[tuple[str, str]] = frozenset()
    """The columns, and the signs in each."""

    @classmethod
    def of(cls, name: str, column: Any) -> NumberStyle:
        """The style of an Arrow column of text. Errors call it `name`."""
        return style_of(name, _without_words(pc.unique(column)))

    def __or__(self, other: NumberStyle) -> NumberStyle:
        return NumberStyle(
            self.not_point or other.not_point,
            self.not_comma or other.not_comma,
            self.marked or other.marked,
            self.currencies | other.currencies,
        )

    def fitting_marks(self) -> list[str]:
        """The decimal marks with which every cell is a number."""
        return [mark for mark, obstacle in ((".", self.not_point), (",", self.not_comma)) if obstacle is None]

    def decimal_mark(
        self,
        given: str | None = None,
        usual: str | None = None,
        option: Callable[[str], str] = 'decimal_point="{}"'.format,
    ) -> str | None:
        """The one mark that suits all the cells, or None if it makes no difference.

        `given` is the user's choice, and `usual` settles a doubt. `option` spells how a user chooses a mark. Raises
        ValueError if a cell is no number, if a column mixes currencies, or if the cells could mean two things.
        """
        for name, _ in self.currencies:
            if len(signs := sorted(sign for other, sign in self.currencies if other == name)) > 1:
                raise ValueError(
                    f"The column {name!r} has amounts in several currencies, {signs}. Convert them to one."
                )
        fitting = [mark for mark in self.fitting_marks() if given in (None, mark)]
        if not fitting:
            obstacles = {".": [self.not_point], ",": [self.not_comma]}.get(
                given or "", [self.not_point, self.not_comma]
            )
            raise ValueError(
                f"Cannot read {' or '.join(dict.fromkeys(map(str, obstacles)))} as a number, with one decimal mark for "
                "the whole table. Write numbers without units, and leave the cell of an unknown one empty."
            )
        if len(fitting) == 1:
            return fitting[0]
        if self.marked is None or usual:
            return self.marked and usual
        raise ValueError(
            f"The mark in {self.marked} may stand before decimals or between thousands. Say which one is the decimal "
            f"mark: pass {option('.')} or {option(',')}."
        )


def read_numbers(column: Any, decimal_mark: str | None) -> Any:
    """An Arrow column of text as floats, given the mark that its `NumberStyle` chose.

    True and yes are 1, and False and no are 0. Empty cells, NA, n/a, #N/A, NaN, null and None are null.
    """
    distinct = pc.unique(column)
    return plain_text(_without_words(distinct), decimal_mark).cast(pa.float64()).take(pc.index_in(column, distinct))


def style_of(name: str, cells: Any) -> NumberStyle:
    """Unlike `NumberStyle.of`, it takes no word for a number."""
    cells = pc.unique(cells).drop_null()
    tidied = _tidied(cells)

    def first(is_chosen: Any) -> str | None:
        found = cells.filter(is_chosen)
        return f"{found[0].as_py()!r} in the column {name!r}" if len(found) else None

    not_point, not_comma = (first(pc.invert(pc.match_substring_regex(tidied, one))) for one in _PATTERNS)
    priced = cells.filter(pc.not_equal(cells, tidied))
    signs = pc.unique(pc.struct_field(pc.extract_regex(priced, f"(?P<sign>{_CURRENCY})"), "sign")).drop_null()
    currencies = frozenset((name, sign.strip()) for sign in signs.to_pylist())
    return NumberStyle(not_point, not_comma, first(pc.match_substring_regex(tidied, "[.,]")), currencies)


def are_numbers(cells: Any) -> Any:
    """For each cell, whether it is a number with the decimal mark that suits most of them."""
    tidied = _tidied(cells)
    return max((pc.match_substring_regex(tidied, one) for one in _PATTERNS), key=lambda found: found.true_count)


def sum_of(cells: Any, decimal_mark: str) -> float:
    """Of those cells that are numbers with this mark."""
    numbers = cells.filter(pc.match_substring_regex(_tidied(cells), _PATTERNS[".,".index(decimal_mark)]))
    return float(pc.sum(plain_text(numbers, decimal_mark).cast(pa.float64()), min_count=0).as_py())


def plain_text(cells: Any, decimal_mark: str | None) -> Any:
    """The numbers as a program would write them."""
    ungrouped = pc.replace_substring_regex(_tidied(cells), rf"^\+|{_GROUPING[decimal_mark or '.']}", "")
    return pc.replace_substring(ungrouped, ",", ".")


def _tidied(cells: Any) -> Any:
    cells = pc.utf8_trim_whitespace(cells)
    if pc.any(pc.match_substring_regex(cells, "[^-0-9.,]|-$")).as_py():
        for pattern, replacement in _TIDYING:
            cells = pc.replace_substring_regex(cells, pattern, replacement, max_replacements=1)
    return cells


def _without_words(cells: Any) -> Any:
    places = pc.index_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(list(_WORDS), cells.type))
    return pc.if_else(places.is_null(), cells, pa.array(list(_WORDS.values()), cells.type).take(places))
