"""Decides which columns of text are numbers and which are ids, for CSV files and workbooks alike.

Cells that stand for a missing value must be null already.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from skate.data import _columns as columns
from skate.data._files.listing import BadFileError
from skate.data._files.numbers import NumberStyle, are_numbers, plain_text, style_of

_FIRST_CELLS = 200
_PADDED = r"^\s*-?0[0-9]"
_CODE = r"^\s*(-?0[xX]|\+([0-9]{7,}|[0-9]{1,3}([.\pZ][0-9]{3}){2,})\s*$)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_ADDRESS, _PHONE = rf"^{_OCTET}(\.{_OCTET}){{3}}$", r"^\d{3}([ .]\d{3}){2,}$"
_ITEMS = r"^[1-9]\d\d([, ][1-9]\d\d)*$"
"""A list of ids as much as an amount, which would sometimes begin with fewer digits or have a group such as 050."""
_UNKNOWN = r"none|nil|unknown|unk|missing|tb[acd]|n\.?[ad]\.?|no data|not (available|applicable|known)"
_ERRORS = ["#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"]
_LONG_INTEGER = r"^\s*[-+]?[0-9]{16,}\s*$"


@dataclass(frozen=True)
class NumberColumn:
    name: str
    kind: pa.DataType
    mark: str | None
    """The decimal mark. None while no cell has shown it."""
    is_given: bool = False
    """Whether the user chose the type. Otherwise whole numbers may widen to floats, and 007 is no number."""

    def read(self, path: str, cells: Any, with_nulls: Callable[[Any], Any]) -> Any:
        """`with_nulls` makes the missing values null, which costs more than trying without it."""
        cells = columns.whole(cells)
        if types.is_integer(self.kind) and not _may_be_ids(cells) and (numbers := self.cast(cells, False)) is not None:
            return numbers
        cells = with_nulls(cells)
        if (numbers := self.converted(cells)) is not None:
            return numbers
        if self.mark is None and (style := style_of(self.name, cells)).fitting_marks():
            _decimal_mark(path, style, None)
        while len(cells) > 1:
            half = len(cells) // 2
            cells = cells[:half] if self.converted(cells[:half]) is None else cells[half:]
        raise misfit(path, self.name, self.kind, repr(cells[0].as_py()))

    def converted(self, cells: Any) -> Any:
        """None if a cell is no number, or would lose something: a leading zero, or the last digits of a long id."""
        cells = columns.whole(cells)
        if not self.is_given and _may_be_ids(cells) and _any_match(cells, f"{_PADDED}|{_CODE}"):
            return None
        if self.mark == "." or (types.is_integer(self.kind) and not _any_match(cells[:_FIRST_CELLS], "[.,]")):
            numbers = self.cast(cells, may_widen=self.mark == ".")
            if numbers is not None:
                return numbers
        try:
            mark = style_of(self.name, cells).decimal_mark(self.mark)
        except ValueError:
            return None
        return self.cast(plain_text(cells, mark), may_widen=True)

    def cast(self, cells: Any, may_widen: bool) -> Any:
        """None unless all the cells are numbers as a program writes them."""
        # Arrow takes far longer to fail on many cells than to succeed.
        for target in dict.fromkeys([self.kind, pa.float64()] if may_widen else [self.kind]):
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:_FIRST_CELLS].cast(target)
                numbers = cells.cast(target)
                if self.is_given:
                    return numbers.cast(self.kind)
                is_large = types.is_floating(target) and (pc.max(pc.abs(numbers)).as_py() or 0) >= 2**53
                return None if is_large and _any_match(cells, _LONG_INTEGER) else numbers
        return None


def find_numbers(
    path: str, sample: Mapping[str, Any], given: Mapping[str, pa.DataType], mark: str | None, usual: str | None
) -> dict[str, NumberColumn]:
    """The columns that are numbers. `given` and `mark` are the user's, and `usual` is the mark that settles a doubt."""
    styles = {}
    for name, column in sample.items():
        cells = columns.whole(column).drop_null()
        plain = NumberColumn(name, pa.int64(), ".").cast(cells, may_widen=True)
        # Patterns are slow, and plain numbers need none unless they are to show the decimal mark.
        is_settled = plain is not None and (usual or types.is_integer(plain.type))
        style = NumberStyle() if is_settled else style_of(name, cells[:_FIRST_CELLS])
        if name not in given and (not style.fitting_marks() or _are_ids(path, name, cells)):
            _check_strays(path, name, cells)
            continue
        if not is_settled and (plain is None or style.fitting_marks() != ["."]):
            style = style_of(name, cells)
        if name in given or (style.fitting_marks() and len(style.currencies) < 2):
            styles[name] = style
        else:
            _check_strays(path, name, cells)
    shown = {marks[0] for style in styles.values() if len(marks := style.fitting_marks()) == 1}
    common = usual or (shown.pop() if len(shown) == 1 else None)
    found = {}
    for name, style in styles.items():
        own = mark or (_decimal_mark(path, style, common) if style.fitting_marks() else None) or common
        if usual and not mark and own != usual:
            raise _ambiguous(path, name, f"values such as {style.not_point}", f'decimal_point="{own}"')
        if name not in given and not mark and own != "," and (pair := _doubtful_pair(sample[name])):
            raise _ambiguous(path, name, f"values such as {pair!r} in the column {name!r}, which may be lists")
        if name in given:
            found[name] = NumberColumn(name, given[name], own, True)
        elif (numbers := NumberColumn(name, pa.int64(), own).converted(sample[name])) is not None:
            found[name] = NumberColumn(name, numbers.type, own)
    return found


def _doubtful_pair(column: Any) -> str | None:
    """A cell such as 101,102, if no other shows that the column holds amounts."""
    if _all_match(cells := columns.whole(column).drop_null(), _ITEMS):
        return next(iter(cells.filter(pc.greater(pc.utf8_length(cells), 3))[:1].to_pylist()), None)
    return None


def _decimal_mark(path: str, style: NumberStyle, usual: str | None) -> str | None:
    try:
        return style.decimal_mark(None, usual)
    except ValueError as error:
        raise BadFileError(path, f"{error} If the column is text, say so in column_types.") from None


def _check_strays(path: str, name: str, cells: pa.Array) -> None:
    """Raises if a few words or dashes would turn a column of amounts into text. Codes such as V27 are no such words."""
    if 4 * are_numbers(first := cells[:_FIRST_CELLS]).true_count < 3 * len(first):
        return
    strays = cells.filter(pc.invert(is_number := are_numbers(cells)))
    if _any_match(cells, _CODE) or _are_codes(numbers := cells.filter(is_number)):
        return
    distinct = pc.unique(strays).to_pylist()
    # Whole numbers among words may be labels, as in 1, 2, 3, "more".
    pattern = rf"(?i)\W+|{re.escape(name)}" + ("" if _any_match(numbers, _PADDED) else f"|{_UNKNOWN}")
    if _any_match(numbers, r"[.,]|\p{Sc}"):
        pattern += r"|[^0-9]+|.* .*|\d+[.,]\d+"
    if 0 < len(distinct) <= 3 and 4 * len(strays) <= len(cells) and all(re.fullmatch(pattern, one) for one in distinct):
        raise BadFileError(
            path,
            f"the column {name!r} has numbers, and also {distinct!r:.100}. Correct those, or if they are missing, pass "
            f"null_values={distinct!r:.100}. If the column is text, pass column_types={{{name!r}: str}}.",
        )


def _are_codes(cells: pa.Array) -> bool:
    """Network addresses, phone numbers and lists of ids, whose marks only look like those between thousands."""
    if _all_match(cells, _ADDRESS) or (_all_match(cells, _PHONE) and not _all_match(cells, "000$")):
        return True
    if not _any_match(cells[:_FIRST_CELLS], ","):
        return False
    lists = cells.filter(pc.match_substring(cells, ","))
    return _all_match(lists, _ITEMS) and _any_match(lists, ",.*,")


def _are_ids(path: str, name: str, cells: pa.Array) -> bool:
    """Raises if a few short cells are padded, and the others show that the column as a whole is not."""
    if _are_codes(cells) or (_may_be_ids(cells) and _any_match(cells, _CODE)):
        return True
    if (
        len(cells)
        and re.fullmatch(r"\d+([ .]\d{3}){2,}", cells[0].as_py())
        and len(pc.unique(pc.utf8_length(cells))) == 1
    ):
        if style_of(name, cells).fitting_marks():  # amounts seldom all have one length
            raise _ambiguous(path, name, f"values such as {cells[0].as_py()!r} in the column {name!r}")
        return True
    if not _may_be_ids(cells):
        return False
    cells = pc.utf8_trim_whitespace(cells)
    padded = cells.filter(pc.match_substring_regex(cells, _PADDED))
    if len(padded) and 2 * len(padded) < len(cells) and style_of(name, cells).fitting_marks():
        width, (least, most) = len(padded[0].as_py()), pc.min_max(pc.utf8_length(cells)).as_py().values()
        is_lone = width == 2 and len(pc.unique(padded)) == 1
        if least < most and (is_lone or least < width < 5 or _any_match(cells, "[-.,]")):
            raise _ambiguous(path, name, f"{padded[0].as_py()!r} in the column {name!r}, among unpadded values")
    return len(padded) > 0


def _ambiguous(path: str, name: str, what: str, option: str | None = None) -> BadFileError:
    option = option or f"column_types={{{name!r}: float}}"
    return BadFileError(
        path,
        f"it has {what}. If they are numbers, pass {option}. If they are text, pass column_types={{{name!r}: str}}.",
    )


def misfit(path: str, name: str, kind: pa.DataType, value: str) -> BadFileError:
    return BadFileError(
        path,
        f"the column {name!r} is read as {kind}, but has the value {value:.80}. Give its type, as in "
        f'column_types={{{name!r}: "string"}}.',
    )


def without_nulls(cells: Any, null_values: list[str]) -> Any:
    if _has_spaces(cells := columns.whole(cells)):
        cells = pc.utf8_trim_whitespace(cells)
    is_null = pc.is_in(cells, pa.array([*null_values, *_ERRORS], pa.string()))
    # With a null scalar, pyarrow 17 corrupts a slice of text.
    return pc.if_else(is_null, pa.nulls(len(cells), pa.string()), cells) if pc.any(is_null).as_py() else cells


def _has_spaces(cells: pa.Array) -> bool:
    data = cells.buffers()[2]
    return data is not None and bool((np.frombuffer(data, np.uint8) <= ord(" ")).any())


def _any_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _all_match(cells: pa.Array, pattern: str) -> bool:
    """The first few cells nearly always settle it. False if there are none."""
    return all(pc.all(pc.match_substring_regex(some, pattern)).as_py() for some in (cells[:_FIRST_CELLS], cells))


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
