"""The columns that rows are sorted, grouped or joined by. NaN is null, and nulls come last in either direction."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from skate.data import _columns as columns
from skate.data._checks import check_columns


@dataclass(frozen=True)
class Keys:
    names: tuple[str, ...]
    descending: tuple[bool, ...] = ()

    def __str__(self) -> str:
        ways = itertools.zip_longest(self.names, self.descending, fillvalue=False)
        return ", ".join(f"{name} descending" if is_down else f"{name}" for name, is_down in ways)

    @property
    def _ways(self) -> list[tuple[str, str]]:
        descending = self.descending or [False] * len(self.names)
        return [(f"key{at}", "descending" if is_down else "ascending") for at, is_down in enumerate(descending)]

    def of(self, table: pa.Table) -> pa.Table:
        """The keys, in a form that Arrow's kernels compare rightly, and under names that it cannot take for paths."""
        check_columns(self.names, table.column_names)
        return pa.table({f"key{at}": _comparable(name, table[name]) for at, name in enumerate(self.names)})

    def order(self, keys: pa.Table) -> Any:
        """The indices that sort the result of `of`. Equal keys keep their order."""
        return pc.sort_indices(keys, sort_keys=self._ways)

    def sort(self, table: pa.Table) -> pa.Table:
        return table.take(self.order(self.of(table))) if self.names and len(table) else table

    def starts(self, table: pa.Table) -> np.ndarray:
        """Whether each row of a sorted table is the first with its key."""
        is_first = np.zeros(len(table), bool)
        is_first[:1] = True
        for column in map(columns.whole, self.of(table).columns if len(table) else ()):
            later, earlier = column[1:], column[:-1]
            differs = pc.coalesce(pc.not_equal(later, earlier), pc.xor(later.is_null(), earlier.is_null()))
            is_first[1:] |= differs.to_numpy(zero_copy_only=False)
        return is_first

    def groups(self, table: pa.Table) -> Iterator[pa.Table]:
        """Cut a sorted table wherever the key changes."""
        for start, stop in itertools.pairwise([*np.flatnonzero(self.starts(table)).tolist(), len(table)]):
            yield table.slice(start, stop - start)


def _comparable(name: str, column: Any) -> Any:
    column = columns.decoded(column)
    kind = column.type
    if types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        raise TypeError(
            f"The column {name!r} cannot be a key, because it holds {kind}. A key's values must be all numbers, "
            "all text, all bytes or all times. For any other key, use map_reduce()."
        )
    if types.is_null(kind):
        return column.cast(pa.int8())
    if types.is_floating(kind):
        column = column.cast(pa.float32()) if types.is_float16(kind) else column
        return pc.add(columns.nan_as_null(column), pa.scalar(0, column.type))  # which turns -0.0 into 0.0
    return column
