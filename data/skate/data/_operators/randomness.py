"""Shuffles and samples. A row's luck depends only on the seed and its position, so block boundaries change nothing."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skate.data import _tables as tables
from skate.data._execution.blocks import Block, Call, bundle, count_bytes, count_rows, drain, schema_of
from skate.data._execution.run import Downstream, Run
from skate.data._operators.exchange import exchange, merged
from skate.data._plan import Derived, Need, Rearranged, Relay
from skate.data._steps import Wanted
from skate.data._tables import Chunk

_DRAW = "skate.draw"


def _draws(seed: int, position: int, rows: int) -> np.ndarray:
    """A part of one endless stream of 64-bit numbers."""
    return np.random.PCG64(seed).advance(position).random_raw(rows)


def _seed(given: int | None, run: Run) -> int:
    return run.draw_seed() if given is None else int(given)


@dataclass(eq=False)
class RandomShuffle(Rearranged):
    """Sorts the rows by a random number."""

    seed: int | None

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        seed, blocks = _seed(self.seed, run), self.plan.collect(run, need.columns)
        schema, rows = schema_of(blocks), count_rows(blocks)
        wide_enough = min(len(blocks), run.sizing.count(0), rows // need.least_rows)
        count = max(run.sizing.sparing_count(count_bytes(blocks)), wide_enough)
        if count == 1 or not rows:
            return [Call(blocks, functools.partial(_shuffled_whole, seed, schema))]
        partitions = exchange(run, self.name, blocks, schema, count, functools.partial(_assign, seed, count))
        return [Call(inputs, _in_drawn_order) for inputs in partitions if inputs]


def _assign(seed: int, count: int, table: pa.Table, position: int) -> tuple[pa.Table, np.ndarray]:
    draws = _draws(seed, position, len(table))
    return table.append_column(_DRAW, pa.array(draws)), (draws >> np.uint64(32)) * np.uint64(count) >> np.uint64(32)


def _in_drawn_order(*chunks: Chunk) -> Iterator[Chunk]:
    table, sources = tables.merge(chunks)
    yield Chunk(table.drop_columns(_DRAW).take(np.argsort(table[_DRAW].to_numpy())), sources)


def _shuffled_whole(seed: int, schema: pa.Schema, *chunks: Chunk) -> Iterator[Chunk]:
    table, sources = merged(schema, chunks)
    yield Chunk(table.take(np.argsort(_draws(seed, 0, len(table)))) if len(table) else table, sources)


@dataclass(eq=False)
class RandomSample(Derived):
    fraction: float
    seed: int | None

    def known_schema(self) -> pa.Schema | None:
        return self.plan.known_schema()

    def asks(self, need: Need) -> Wanted:
        return need.columns

    def calls(self, run: Run, after: Downstream, need: Need) -> Iterator[Call]:
        seed, position = _seed(self.seed, run), 0
        for inputs in bundle(self.plan.blocks(run, after, need.columns), rows=need.least_rows):
            yield Call(inputs, functools.partial(_sampled, seed, position, self.fraction))
            position += count_rows(inputs)


def _sampled(seed: int, position: int, fraction: float, *chunks: Chunk) -> Iterator[Chunk]:
    table, sources = tables.merge(chunks)
    is_kept = _draws(seed, position, len(table)) >> np.uint64(11) < fraction * 2**53
    yield Chunk(pc.filter(table, is_kept) if len(table) else table, sources)


@dataclass(eq=False)
class RandomizeBlockOrder(Rearranged, Relay):
    seed: int | None

    def blocks(self, run: Run, after: Downstream, wanted: Wanted) -> Iterator[Block]:
        order, blocks = random.Random(_seed(self.seed, run)), self.plan.collect(run, wanted)
        order.shuffle(blocks)
        return drain(blocks)
