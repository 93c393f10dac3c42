"""Divides rows among partitions by ranges of their keys, chosen from a sample."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from skate.data import _columns as columns
from skate.data._execution.blocks import Block, Call, count_rows
from skate.data._execution.run import BARRIER, Run
from skate.data._operators.exchange import exchange
from skate.data._operators.keys import Keys
from skate.data._tables import Chunk, conform

_SAMPLES_EACH = 128
_FEW_BOUNDS = 32


@dataclass
class Ranges:
    keys: Keys
    bounds: pa.Table
    """The keys at which each partition but the first begins."""
    positions: np.ndarray
    """Rows that equal a bound are past it only from this position on, which divides a very common key."""

    def __call__(self, table: pa.Table, position: int) -> tuple[pa.Table, np.ndarray]:
        keys, is_reached = self.keys.of(table), self.positions <= position
        first = keys.column(0)
        if keys.num_columns == 1 and columns.is_number(first.type) and not first.null_count:
            find = self._by_comparing if len(self.bounds) <= _FEW_BOUNDS else self._by_searching
            return table, find(first.to_numpy(), is_reached)
        # The sort is stable, so a bound's place in the input decides its place among equal keys.
        early, late = self.bounds.filter(is_reached), self.bounds.filter(~is_reached)
        order = self.keys.order(pa.concat_tables([early, keys, late])).to_numpy()
        partitions = np.empty(len(order), np.uint32)
        partitions[order] = np.cumsum((order < len(early)) | (order >= len(early) + len(keys)))
        return table, partitions[len(early) : len(early) + len(keys)]

    def _by_comparing(self, values: np.ndarray, is_reached: np.ndarray) -> np.ndarray:
        tests = (np.less, np.less_equal) if any(self.keys.descending) else (np.greater, np.greater_equal)
        partitions = np.zeros(len(values), np.uint8)
        for bound, is_inclusive in zip(self.bounds.column(0).to_pylist(), is_reached.tolist(), strict=True):
            if bound is not None:
                partitions += tests[is_inclusive](values, values.dtype.type(bound))
        return partitions

    def _by_searching(self, values: np.ndarray, is_reached: np.ndarray) -> np.ndarray:
        """There are 2n + 1 places among n distinct bounds: between two of them, or on one."""
        bounds = self.bounds.column(0).drop_null().to_numpy()  # nulls are last, and no value is past them
        if not len(bounds):
            return np.zeros(len(values), np.uint32)
        distinct, which = np.unique(bounds, return_inverse=True)
        below = np.searchsorted(distinct, values)
        places = 2 * below + (distinct.take(below, mode="clip") == values)
        # On the way up through the places, a bound is passed on arriving at its own place, or on leaving it.
        is_descending = any(self.keys.descending)
        passed_at = 2 * which + 1 + (is_reached[: len(bounds)] == is_descending)
        passed = np.bincount(passed_at, minlength=2 * len(distinct) + 1).cumsum().astype(np.uint32)
        partitions: np.ndarray = (len(bounds) - passed if is_descending else passed).take(places)
        return partitions


def sample_keys(
    run: Run, name: str, blocks: Sequence[Block], schema: pa.Schema, keys: Keys, count: int
) -> list[pa.Table]:
    """For each block with rows, some of its keys. All rows are equally likely to be chosen."""
    share = _SAMPLES_EACH * count / max(1, count_rows(blocks))
    key_schema = pa.schema([schema.field(name) for name in keys.names])
    calls = [Call([block], functools.partial(_sample, keys, key_schema, share)) for block in blocks if block.rows]
    return [run.fetch(block) for (block,) in run.stage(f"{name}Sample", calls, BARRIER, is_exact=True)]


def _sample(keys: Keys, key_schema: pa.Schema, share: float, chunk: Chunk) -> Iterator[Chunk]:
    rows = len(chunk.table)
    chosen = np.random.default_rng(rows).choice(rows, min(rows, math.ceil(rows * share)), replace=False)
    present = [name for name in keys.names if name in chunk.table.column_names] or chunk.table.column_names[:1]
    yield Chunk(keys.of(conform(chunk.table.select(present).take(chosen), key_schema)))


def choose_ranges(keys: Keys, samples: Sequence[pa.Table], count: int, positions: Sequence[int] = ()) -> Ranges:
    """With the position of each sample's block, one key may be divided among partitions."""
    sample = pa.concat_tables(samples)
    chosen = keys.order(sample).to_numpy()[np.arange(1, count) * len(sample) // count]
    each = np.repeat(positions or [0] * len(samples), list(map(len, samples)))
    return Ranges(keys, sample.take(chosen), each[chosen])


def exchange_ranges(
    run: Run, name: str, blocks: list[Block], schema: pa.Schema, keys: Keys, count: int, *, divides_keys: bool = False
) -> list[list[Block]]:
    """Empty `blocks`, and return partitions in the order of their keys. The rows in each are not yet sorted."""
    sizes = [block.rows for block in blocks if block.rows]
    if count == 1 or not sizes or not keys.names:
        return [[block for block in blocks if block.rows]] + [[] for _ in range(count - 1)]
    positions = [0, *itertools.accumulate(sizes[:-1])] if divides_keys else []
    ranges = choose_ranges(keys, sample_keys(run, name, blocks, schema, keys, count), count, positions)
    return exchange(run, name, blocks, schema, count, ranges)
