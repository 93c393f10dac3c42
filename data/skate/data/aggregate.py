"""Aggregates, for `Dataset.aggregate` and `groupby(...).aggregate`.

Each asks Arrow for partial results over one block's groups, keeps those as its states, and later merges the states.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skate._common.checks import check_count
from skate.data import _batches as batches
from skate.data import _columns as columns
from skate.data import _extensions as extensions
from skate.data._checks import check_columns

__all__ = ["AbsMax", "AggregateFn", "Count", "Max", "Mean", "Min", "Std", "Sum"]

_Request = tuple[Any, str, Any]
"""Values, the name of one of Arrow's grouped kernels, and its options."""


class _Groups:
    """The runs of rows with one key, in a sorted table of states."""

    def __init__(self, is_first: np.ndarray) -> None:
        self.starts, self.numbers = np.flatnonzero(is_first), np.cumsum(is_first) - 1

    def reduce(self, values: Any, kernel: str, options: Any = None) -> Any:
        table = pa.table({"group": self.numbers, "value": values})
        grouped = table.group_by("group", use_threads=False).aggregate([("value", kernel, options)])
        return grouped.sort_by("group")[f"value_{kernel}"]


class AggregateFn:
    """Your own aggregate. `init(key)` makes a state, one of the `accumulate` functions adds to it, `merge` joins two
    and `finalize` turns the last into the result. `accumulate_block` is given an Arrow table.
    """

    def __init__(
        self,
        init: Callable[[Any], Any],
        merge: Callable[[Any, Any], Any],
        name: str,
        accumulate_row: Callable[[Any, dict[str, Any]], Any] | None = None,
        accumulate_block: Callable[[Any, Any], Any] | None = None,
        finalize: Callable[[Any], Any] | None = None,
    ) -> None:
        if (accumulate_row is None) == (accumulate_block is None):
            raise ValueError("Give exactly one of accumulate_row and accumulate_block.")
        if not isinstance(name, str):
            raise TypeError(f"name must be the name of the result's column, not {name!r}.")
        self.name, self._init, self._merge, self._finalize = name, init, merge, finalize
        self._accumulate_row, self._accumulate_block = accumulate_row, accumulate_block

    def __repr__(self) -> str:
        return self.name

    def _columns(self) -> Sequence[str] | None:
        """Those that it reads. None is all of them."""
        return None

    def _requests(self, table: pa.Table) -> list[_Request]:
        return [(np.arange(len(table)), "list", None)]

    def _states(self, table: pa.Table, keys: pa.Table, results: list[Any]) -> list[Any]:
        table, states = table.combine_chunks(), []
        each = (
            [tuple(row.values()) for row in batches.to_rows(keys)] if keys.num_columns else [(None,)] * len(results[0])
        )
        for key, rows in zip(each, results[0], strict=True):
            state, group = self._init(key[0] if len(key) == 1 else key), table.take(rows.values)
            if self._accumulate_row:
                state = functools.reduce(self._accumulate_row, batches.to_rows(group), state)
            elif self._accumulate_block:
                state = self._accumulate_block(state, group)
            states.append(state)
        return [extensions.pack_objects(states)]

    def _finish(self, groups: _Groups, states: list[Any]) -> Any:
        each = columns.to_values(states[0])
        bounds = itertools.pairwise([*groups.starts, len(each)])
        merged = [functools.reduce(self._merge, each[start:stop]) for start, stop in bounds]
        return columns.from_values(list(map(self._finalize, merged)) if self._finalize else merged)


class _BuiltIn(AggregateFn):
    _label: ClassVar[str]

    def __init__(self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None) -> None:
        if not isinstance(on, str) and not (on is None and isinstance(self, Count)):
            raise TypeError(f'{type(self).__name__} takes the name of a column, as in on="x", not {on!r}.')
        self._on, self._ignores_nulls = on or "", ignore_nulls
        self.name = alias_name or f"{self._label}({self._on})"

    @property
    def _options(self) -> Any:
        return pc.ScalarAggregateOptions(skip_nulls=self._ignores_nulls)

    def _columns(self) -> Sequence[str]:
        return [self._on] if self._on else []

    def _values(self, table: pa.Table) -> Any:
        check_columns([self._on], table.column_names)
        values = columns.decoded(table[self._on])
        return columns.nan_as_null(values.cast(pa.float32()) if pa.types.is_float16(values.type) else values)

    def _numbers(self, table: pa.Table) -> Any:
        values = self._values(table)
        tests = (columns.is_number, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
        if not any(test(values.type) for test in tests):
            raise TypeError(
                f"Cannot compute {self.name}: the column {self._on!r} holds {values.type}, not numbers."
                + (_remedy_for_text(self._on, values) if columns.is_text(values.type) else "")
            )
        return values.cast(pa.int64()) if pa.types.is_null(values.type) or pa.types.is_boolean(values.type) else values

    def _states(self, table: pa.Table, keys: pa.Table, results: list[Any]) -> list[Any]:
        return results


def _remedy_for_text(name: str, texts: Any) -> str:
    words = texts.filter(pc.invert(pc.match_substring_regex(texts, r"^[-+]?[\d.,' ]*\d$|^$")))[:1].to_pylist()
    if words:
        return (
            f" It has {words[0]!r:.60}. If that means a missing number, read the file with null_values={words!r:.60}."
        )
    return f" If they are numbers, read the file with column_types={{{name!r}: float}}."


class Count(_BuiltIn):
    """The rows, or with `on` and `ignore_nulls`, those where that column has a value."""

    _label = "count"

    def __init__(self, on: str | None = None, ignore_nulls: bool = False, alias_name: str | None = None) -> None:
        super().__init__(on, ignore_nulls, alias_name)

    def _requests(self, table: pa.Table) -> list[_Request]:
        values = self._values(table) if self._on else pa.nulls(len(table))
        is_counted = values.is_valid() if self._on and self._ignores_nulls else pa.repeat(True, len(table))
        return [(is_counted, "sum", None)]

    def _finish(self, groups: _Groups, states: list[Any]) -> Any:
        return groups.reduce(states[0], "sum").cast(pa.int64())


def _with_room(values: Any) -> Any:
    """Arrow's sums of integers wrap around, so integers that could add up to so much become decimals."""
    if not pa.types.is_integer(values.type) or values.type.bit_width < 64:
        return values
    largest = max(abs(bound or 0) for bound in pc.min_max(values).as_py().values())
    return values if largest * len(values) < 2**63 else values.cast(pa.decimal128(38))


class Sum(_BuiltIn):
    """A sum of integers is exact. One that 64 bits cannot hold is a Python integer."""

    _label = "sum"

    def _requests(self, table: pa.Table) -> list[_Request]:
        return [(_with_room(self._numbers(table)), "sum", self._options)]

    def _states(self, table: pa.Table, keys: pa.Table, results: list[Any]) -> list[Any]:
        """Blocks of integers and of floats must agree on each state's type, so wide sums have a state of their own."""
        is_wide = pa.types.is_decimal(results[0].type) and not pa.types.is_decimal(self._values(table).type)
        if not is_wide:
            return [results[0], pa.nulls(len(results[0]))]
        return [pc.if_else(results[0].is_valid(), 0, None), results[0]]

    def _finish(self, groups: _Groups, states: list[Any]) -> Any:
        sums = groups.reduce(_with_room(states[0]), "sum", self._options)
        if not pa.types.is_null(states[1].type):
            wide = groups.reduce(states[1], "sum").fill_null(0)
            kind = pa.float64() if pa.types.is_floating(sums.type) else pa.decimal256(40)
            sums = pc.add(sums.cast(kind), wide.cast(kind))
        if not pa.types.is_integer(states[0].type) or pa.types.is_integer(sums.type):
            return sums
        return columns.from_values([None if one is None else int(one) for one in sums.to_pylist()])


class Min(_BuiltIn):
    _label = _kernel = "min"

    def _requests(self, table: pa.Table) -> list[_Request]:
        return [(self._values(table), self._kernel, self._options)]

    def _finish(self, groups: _Groups, states: list[Any]) -> Any:
        return groups.reduce(states[0], self._kernel, self._options)


class Max(Min):
    _label = _kernel = "max"


class AbsMax(Max):
    _label = "abs_max"

    def _requests(self, table: pa.Table) -> list[_Request]:
        return [(pc.abs_checked(self._numbers(table)), "max", self._options)]


class Mean(_BuiltIn):
    _label = "mean"

    def _requests(self, table: pa.Table) -> list[_Request]:
        values = self._numbers(table).cast(pa.float64(), safe=False)
        return [(values, "count", None), (values, "sum", self._options)]

    def _finish(self, groups: _Groups, states: list[Any]) -> Any:
        return pc.divide(groups.reduce(states[1], "sum", self._options), groups.reduce(states[0], "sum"))


class Std(Mean):
    """Blocks' variances are merged about the common mean, which stays accurate where a sum of squares would not."""

    _label = "std"

    def __init__(
        self, on: str | None = None, ddof: int = 1, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        check_count("ddof", ddof, 0)
        super().__init__(on, ignore_nulls, alias_name)
        self._ddof = ddof

    def _requests(self, table: pa.Table) -> list[_Request]:
        requests = super()._requests(table)
        return [*requests, (requests[0][0], "variance", None)]

    def _finish(self, groups: _Groups, states: list[Any]) -> Any:
        counts, sums, variances = states
        means = super()._finish(groups, states).take(groups.numbers)
        offsets = pc.subtract(pc.divide(sums, counts), means)
        squares = groups.reduce(pc.multiply(pc.add(variances, pc.multiply(offsets, offsets)), counts), "sum")
        freedom = pc.subtract(groups.reduce(counts, "sum"), self._ddof)
        return pc.sqrt(pc.divide(squares, pc.if_else(pc.greater(freedom, 0), freedom, None)))
