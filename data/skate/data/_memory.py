"""Sources of rows that are computed, or are already in this process."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from skate.data import _batches as batches
from skate.data import _tables as tables
from skate.data._execution.blocks import Block, Call
from skate.data._execution.run import Downstream, Run, Sizing
from skate.data._plan import Need, Source
from skate.data._tables import Chunk


@dataclass(eq=False)
class Range(Source):
    rows: int
    shape: tuple[int, ...] | None
    count: int | None
    is_exact = True

    def known_rows(self) -> int:
        return self.rows

    def known_schema(self) -> pa.Schema:
        return next(_numbers(self.shape, 0, 0)).table.schema

    def describe(self, need: Need) -> str:
        return f"Range({self.rows})"

    def calls(self, run: Run, after: Downstream, need: Need) -> Iterator[Call]:
        fitting = run.sizing.count(8 * self.rows * math.prod(self.shape or ()))
        count = self.count or max(1, min(fitting, self.rows // need.least_rows))
        # Blocks hold whole batches where they can.
        unit = 1 if self.count else need.least_rows
        size, extra = divmod(math.ceil(self.rows / unit) if unit > 1 else self.rows, count)
        for at in range(count):
            start, stop = (min(self.rows, unit * (index * size + min(index, extra))) for index in (at, at + 1))
            stop = stop if need.most_rows is None else min(stop, start + need.most_rows)
            yield Call((), functools.partial(_numbers, self.shape, start, stop))


def _numbers(shape: tuple[int, ...] | None, start: int, stop: int) -> Iterator[Chunk]:
    numbers = np.arange(start, stop)
    if shape is None:
        yield Chunk(pa.table({"id": numbers}))
    else:
        yield Chunk(batches.from_batch({"data": np.repeat(numbers, math.prod(shape)).reshape(-1, *shape)}))


def store(given: Sequence[pa.Table], count: int | None) -> list[Block]:
    """Each table is a block, unless it is large or a count is given."""
    sizing, blocks = Sizing.measure(), []
    for table in [tables.concat(given)] if count or not given else given:
        parts = count or max(1, min(len(table), sizing.sparing_count(table.nbytes)))
        for start, stop in itertools.pairwise(tables.even_bounds(len(table), parts)):
            blocks.append(Block.put(table.slice(start, stop - start)))
    return blocks
