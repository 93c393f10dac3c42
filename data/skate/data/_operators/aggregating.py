"""Aggregates by key. Each task first combines its own rows, so only one row for each of its keys is ever sent."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from skate.data import _tables as tables
from skate.data._execution.blocks import Call, count_bytes, schema_of
from skate.data._execution.run import Downstream, Run
from skate.data._operators.exchange import merged
from skate.data._operators.keys import Keys
from skate.data._operators.ranges import exchange_ranges
from skate.data._plan import Derived, Need, Plan
from skate.data._steps import Step, Wanted, blaming
from skate.data._tables import Chunk
from skate.data.aggregate import AggregateFn, _Groups


def aggregated(plan: Plan, keys: Keys, aggregates: Sequence[AggregateFn]) -> Plan:
    for one in aggregates:
        if not isinstance(one, AggregateFn):
            raise TypeError(f'aggregate() takes aggregates such as Sum("x") or an AggregateFn, not {one!r}.')
    names = list(keys.names)
    for one in aggregates:
        names.append(next(name for name in _numbered(one.name, len(names) + 1) if name not in names))
    return Plan(Aggregate(plan.then(Combine(keys, aggregates)), keys, aggregates, names))


def _numbered(name: str, most: int) -> list[str]:
    return [name, *(f"{name}_{number}" for number in range(2, most + 1))]


@dataclass
class Combine(Step):
    """Its columns are the keys, and then each aggregate's states, named by their places."""

    keys: Keys
    aggregates: Sequence[AggregateFn]
    is_light = True

    def needs(self, wanted: Wanted) -> Wanted:
        each = [one._columns() for one in self.aggregates]
        return None if None in each else frozenset(self.keys.names).union(*filter(None, each))

    def gather(self, chunks: Iterator[Chunk], block_bytes: int) -> Iterator[Chunk]:
        return tables.coalesce(chunks, block_bytes)

    def transform(self, table: pa.Table) -> Iterator[pa.Table]:
        keys = self.keys.of(table) if self.keys.names else pa.table({"key0": np.zeros(len(table), np.int8)})
        names, given, requests = keys.column_names, dict(zip(keys.column_names, keys.columns, strict=True)), []
        asked = [one._requests(table) for one in self.aggregates]
        for at, (values, kernel, options) in enumerate(request for some in asked for request in some):
            given[f"value{at}"] = values
            requests.append((f"value{at}", kernel, options))
        grouped = pa.table(given).group_by(names, use_threads=False).aggregate(requests)
        made = {name: grouped[name] for name in names}
        # A column of nothing but nulls has no type, and must not force one on the other blocks.
        made |= {
            name: pa.nulls(len(grouped))
            for name, original in zip(names, self.keys.names, strict=False)
            if pa.types.is_null(table[original].type)
        }
        results = (grouped[f"{name}_{kernel}"] for name, kernel, _ in requests)
        for at, (one, some) in enumerate(zip(self.aggregates, asked, strict=True)):
            states = one._states(table, grouped.select(names[: len(self.keys.names)]), [next(results) for _ in some])
            made |= {f"state{at}_{index}": state for index, state in enumerate(states)}
        yield pa.table(made)


@dataclass(eq=False)
class Aggregate(Derived):
    keys: Keys
    aggregates: Sequence[AggregateFn]
    names: list[str]

    def describe(self, need: Need) -> str:
        return f"Aggregate({', '.join(self.names)})"

    def calls(self, run: Run, after: Downstream, need: Need) -> list[Call]:
        blocks = self.plan.collect(run)
        keys, schema = Keys(tuple(f"key{at}" for at in range(len(self.keys.names)))), schema_of(blocks)
        if not schema:
            return []
        for name, placed in zip(self.keys.names, keys.names, strict=True):
            Keys((name,)).of(pa.table({name: pa.nulls(0, schema.field(placed).type)}))
        count = run.sizing.sparing_count(count_bytes(blocks))
        partitions = list(filter(None, exchange_ranges(run, self.name, blocks, schema, keys, count))) or [[]]
        return [
            Call(inputs, functools.partial(_finished, keys, schema, self.aggregates, self.names))
            for inputs in partitions
        ]


def _finished(
    keys: Keys, schema: pa.Schema, aggregates: Sequence[AggregateFn], names: list[str], *chunks: Chunk
) -> Iterator[Chunk]:
    table, sources = merged(schema, chunks)
    table = keys.sort(table)
    groups = _Groups(keys.starts(table))
    made: list[Any] = [table[name].take(groups.starts) for name in keys.names]
    with blaming("Aggregate", sources):
        for at, one in enumerate(aggregates):
            made.append(one._finish(groups, [table[name] for name in schema.names if name.startswith(f"state{at}_")]))
    yield Chunk(pa.Table.from_arrays(made, names=names), sources)
