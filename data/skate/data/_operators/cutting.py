"""Operators that line rows up by their positions: repartition and zip."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from skate.data import _tables as tables
from skate.data._execution.blocks import Block, Call, count_rows, cut_at, schema_of, take_rows
from skate.data._execution.run import Downstream, Run
from skate.data._operators.exchange import merged
from skate.data._plan import Need, Plan, Rearranged, Source
from skate.data._tables import Chunk


def _joined(*chunks: Chunk) -> Iterator[Chunk]:
    yield tables.merge(chunks)


@dataclass(eq=False)
class Repartition(Rearranged):
    count: int
    is_exact = True

    def describe(self, need: Need) -> str:
        return f"Repartition({self.count})"

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        blocks = self.plan.collect(run, need.columns)
        return [Call(inputs, _joined) for inputs in cut_at(blocks, tables.even_bounds(count_rows(blocks), self.count))]


@dataclass(eq=False)
class Rechunk(Rearranged):
    """Blocks of so many rows, made as the rows arrive."""

    rows: int
    is_exact = True

    def calls(self, run: Run, after: Downstream, need: Need) -> Iterator[Call]:
        held: deque[Block] = deque()
        held_rows = 0
        for block in self.plan.blocks(run, after, need.columns):
            held.append(block)
            held_rows += block.rows
            while held_rows >= self.rows:
                yield Call(take_rows(held, self.rows), _joined)
                held_rows -= self.rows
        if held:
            yield Call(held, _joined)


@dataclass(eq=False)
class Zip(Source):
    left: Plan
    right: Plan

    @property
    def inputs(self) -> tuple[Plan, ...]:
        return self.left, self.right

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        left, right = self.left.collect(run), self.right.collect(run)
        if count_rows(left) != count_rows(right):
            raise ValueError(f"Cannot zip a dataset of {count_rows(left):,} rows with one of {count_rows(right):,}.")
        schemas = schema_of(left), schema_of(right)
        # Cutting at the borders of both keeps each task's share of either within a block.
        bounds = sorted({0}.union(*(itertools.accumulate(block.rows for block in side) for side in (left, right))))
        pairs = list(zip(cut_at(left, bounds), cut_at(right, bounds), strict=True)) or [([], [])]
        return [Call([*one, *other], functools.partial(_zipped, schemas, len(one))) for one, other in pairs]


def _zipped(schemas: tuple[pa.Schema, pa.Schema], split: int, *chunks: Chunk) -> Iterator[Chunk]:
    left, right = merged(schemas[0], chunks[:split]), merged(schemas[1], chunks[split:])
    made = dict(zip(left.table.column_names, left.table.columns, strict=True))
    for name, column in zip(right.table.column_names, right.table.columns, strict=True):
        choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        made[next(choice for choice in choices if choice not in made)] = column
    yield Chunk(pa.table(made), left.sources + right.sources)
